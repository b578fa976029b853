"""What a file does not say about itself, as the user gives it. A format asks for what it needs, and guesses nothing."""

import math
import re
from dataclasses import asdict, dataclass
from typing import Any

from nirflow.storage.errors import DataError, UsageError
from nirflow.storage.timing.steps import seconds

_EXAMPLES = {"dt": "1ms", "axes": "time,neuron", "time_unit": "ms", "columns": "time,neuron"}


@dataclass(frozen=True)
class Hints:
    """Times may be given as text, such as "1ms", and lists as text with commas. A file's own word comes first."""

    dt: float | None = None
    axes: tuple[str, ...] | None = None
    time_unit: float | None = None
    """In seconds."""
    columns: tuple[str, ...] | None = None
    t0: float | None = None
    t_max: float | None = None
    neurons: int | None = None

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            try:
                object.__setattr__(self, name, _parsed(name, value))
            except (ValueError, TypeError) as error:
                raise UsageError(f"{_option(name)}: {error}") from None

    def given(self) -> dict[str, Any]:
        """As JSON values, from which `Hints(**given)` is the same again."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    def need(self, what: str, *names: str) -> None:
        """Ask for those of `names` that are not given. `what` is a subject, such as "an .npy file"."""
        if missing := [name for name in names if getattr(self, name) is None]:
            asked = " and ".join(f"{_option(name)} (such as {_EXAMPLES[name]})" for name in missing)
            raise DataError(f"{what} does not say its {' or '.join(missing).replace('_', ' ')}; give {asked}")


def _option(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _parsed(name: str, value: Any) -> Any:
    if name in ("axes", "columns"):
        names = tuple(str(item).strip() for item in (re.split("[,;]", value) if isinstance(value, str) else value))
        return tuple(item.lower() for item in names) if name == "axes" else names
    if name == "neurons":
        if not str(value).isdecimal() or int(value) < 1:
            raise ValueError(f"expected a count of at least 1, found {value!r}")
        return int(value)
    time = seconds(value)
    if not math.isfinite(time) or (time <= 0 and name in ("dt", "time_unit")):
        raise ValueError(f"{value!r} is out of range")
    return time
