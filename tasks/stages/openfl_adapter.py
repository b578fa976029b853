"""A transformer written for OpenFL's interface, as a stage."""

import copy
import inspect
import random
import threading
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nirflow.storage.errors import DataError, NirflowError
from nirflow.storage.model import stage_registry
from nirflow.tasks.stages.base import INTERNAL, ArrayStage
from nirflow.tasks.stages.fingerprint import fingerprint

_seeded = threading.Lock()


@dataclass(frozen=True, kw_only=True)
class OpenFLAdapter(ArrayStage):
    """Such code changes its arguments and draws on global random state, so it gets copies and a seed."""

    gives_values = True  # for all that we know
    transformer: Any = field(metadata=INTERNAL)
    registered: str | None = field(metadata=INTERNAL)
    arguments: dict[str, Any] = field(metadata=INTERNAL)
    """What makes another like it."""
    admitted: bool = field(default=False, metadata=INTERNAL)
    state: str = field(default="", metadata=INTERNAL)

    def __post_init__(self) -> None:
        object.__setattr__(self, "state", self.state or fingerprint(self.transformer))

    @classmethod
    def around(cls, transformer: Any, on: str | None = None, lossy: bool = False) -> "OpenFLAdapter":
        """`lossy` overrules one that wrongly says that it is lossless, as OpenFL's random shift does."""
        parameters = inspect.signature(type(transformer)).parameters
        kept = {name: getattr(transformer, name) for name in parameters if hasattr(transformer, name)}
        plain = {name: value for name, value in kept.items() if isinstance(value, bool | int | float | str)}
        return cls(
            transformer=transformer,
            registered=stage_registry.name_of(type(transformer)),
            arguments=plain,
            on=on,
            admitted=lossy,
        )

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.registered or type(self.transformer).__name__

    @property
    def lossy(self) -> bool:  # type: ignore[override]
        transformer = self.transformer
        return self.admitted or bool(
            transformer.is_lossy() if hasattr(transformer, "is_lossy") else getattr(transformer, "lossy", True)
        )

    def options(self) -> dict[str, Any]:
        return self.arguments | super().options()

    def to_json(self) -> dict[str, Any]:
        """An object may have been made with arguments that it does not show, which a rerun must still notice."""
        return super().to_json() | {"state": self.state}

    def forward(self, data: Any) -> tuple[Any, Any]:
        with _seeded:
            states = np.random.get_state(), random.getstate()
            np.random.seed(seed := int(self.random(0).random_raw()) % 2**32)
            random.seed(seed)
            try:
                output, metadata = self._call("forward", copy.copy(data))
            finally:
                np.random.set_state(states[0])
                random.setstate(states[1])
        return output, metadata

    def backward(self, data: Any, metadata: Any) -> Any:
        return self._call("backward", copy.copy(data), copy.deepcopy(metadata))

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self.transformer, method)(*arguments)
        except NirflowError:
            raise
        except Exception as error:
            raise DataError(f"{self.name}'s {method} raised {type(error).__name__}: {error}") from error
