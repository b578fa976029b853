"""This module makes a stage of a transformer that was written for OpenFL's interface."""

import copy
import inspect
import random
import threading
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nirflow.storage.model import stage_registry
from nirflow.tasks.stages.base import INTERNAL, ArrayStage, calling_user_code
from nirflow.tasks.stages.fingerprint import fingerprint

_random_state_lock = threading.Lock()


@dataclass(frozen=True, kw_only=True)
class OpenFLAdapter(ArrayStage):
    """A transformer changes its arguments and draws on global random state, so this gives it copies and a seed."""

    gives_values = True  # for all that we know
    size_may_vary = True
    transformer: Any = field(metadata=INTERNAL)
    registered: str | None = field(metadata=INTERNAL)
    arguments: dict[str, Any] = field(metadata=INTERNAL)
    """These arguments make another transformer like it."""
    declared_lossy: bool = field(default=False, metadata=INTERNAL)
    state: str = field(default="", metadata=INTERNAL)

    def __post_init__(self) -> None:
        object.__setattr__(self, "state", self.state or fingerprint(self.transformer))

    @classmethod
    def around(cls, transformer: Any, on: str | None = None, lossy: bool = False) -> "OpenFLAdapter":
        """Wrap a transformer. `lossy` overrules one that wrongly says it is lossless, as OpenFL's random shift does."""
        parameters = inspect.signature(type(transformer)).parameters
        kept = {name: getattr(transformer, name) for name in parameters if hasattr(transformer, name)}
        plain = {name: value for name, value in kept.items() if isinstance(value, bool | int | float | str)}
        name = stage_registry.name_of(type(transformer))
        return cls(transformer=transformer, registered=name, arguments=plain, on=on, declared_lossy=lossy)

    @property
    def registered_name(self) -> str | None:
        return self.registered

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.registered or type(self.transformer).__name__

    @property
    def lossy(self) -> bool:  # type: ignore[override]
        own = self.transformer
        return self.declared_lossy or bool(own.is_lossy() if hasattr(own, "is_lossy") else getattr(own, "lossy", True))

    def options(self) -> dict[str, Any]:
        return self.arguments | super().options()

    def to_json(self) -> dict[str, Any]:
        """Add a hash of the object, so that a rerun notices arguments that it was made with and does not show."""
        return super().to_json() | {"state": self.state}

    def forward(self, data: Any) -> tuple[Any, Any]:
        with _random_state_lock:
            states = np.random.get_state(), random.getstate()
            np.random.seed(seed := int(self.random(0).random_raw()) % 2**32)
            random.seed(seed)
            try:
                with calling_user_code(f"{self.name}'s forward"):
                    result = self.transformer.forward(copy.copy(data))
            finally:
                np.random.set_state(states[0])
                random.setstate(states[1])
        output, metadata = result
        return output, metadata

    def backward(self, data: Any, metadata: Any) -> Any:
        with calling_user_code(f"{self.name}'s backward"):
            return self.transformer.backward(copy.copy(data), copy.deepcopy(metadata))
