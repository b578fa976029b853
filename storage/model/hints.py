"""What a file does not say about itself, as the user gives it. A format asks for what it needs, and guesses nothing.

`storage/views/apply_hints.py` sees to it that none of these options is dropped in silence.
"""

import difflib
import fnmatch
import math
import re
from dataclasses import dataclass, field, fields, replace
from typing import Any

from nirflow.storage.errors import DataError, UsageError
from nirflow.storage.model.kinds import ObservableKind
from nirflow.storage.model.time import seconds

_EXAMPLES = {"dt": "1ms", "axes": "time,neuron", "time_unit": "ms", "columns": "time,neuron", "sensor": "346x260"}
_NO_OPTION = {"is_option": False}


@dataclass(frozen=True)
class Hints:
    """Times may be given as text, such as "1ms", and lists as text with commas."""

    dt: float | None = None
    axes: tuple[str, ...] | None = None
    time_unit: float | None = None
    """In seconds."""
    columns: tuple[str, ...] | None = None
    t0: float | None = None
    t_max: float | None = None
    neurons: int | None = None
    sensor: tuple[int, int] | None = None
    """The width and the height."""
    spikes: tuple[str, ...] | None = None
    signals: tuple[str, ...] | None = None
    """Names or patterns, of observables or of their nodes."""
    is_shared: bool = field(default=False, repr=False, compare=False, metadata=_NO_OPTION)
    """Whether they are given for several files. One that does not take an option is then reported, not refused."""
    used: set[str] = field(default_factory=set, init=False, repr=False, compare=False, metadata=_NO_OPTION)
    stated: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False, metadata=_NO_OPTION)
    """What a reader has made of them, by `use`. Each opened file has a copy of its own."""

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            try:
                object.__setattr__(self, name, _parsed(name, value))
            except (ValueError, TypeError) as error:
                raise UsageError(f"{option(name)}: {error}") from None

    @classmethod
    def parse(cls, keywords: dict[str, Any]) -> "Hints":
        """Takes the keywords that a function has left over, and refuses those that are no option."""
        keywords = {"signals" if name == "signal" else name: value for name, value in keywords.items()}
        for name in keywords.keys() - NAMES:
            near = difflib.get_close_matches(name, NAMES, 1)
            advice = f"did you mean {near[0]}?" if near else f"those that describe a file are {', '.join(NAMES)}"
            raise UsageError(f"there is no option {name!r}; {advice}")
        return cls(**keywords)

    def given(self) -> dict[str, Any]:
        """Gives them as JSON values, from which `Hints(**given)` is the same again."""
        return {name: value for name in NAMES if (value := getattr(self, name)) is not None}

    def shared(self, is_shared: bool = True) -> "Hints":
        return replace(self, is_shared=is_shared or self.is_shared)

    def need(self, what: str, *names: str) -> None:
        """Asks for those of `names` that are not given. `what` is a subject, such as "an .npy file"."""
        if missing := [name for name in names if getattr(self, name) is None]:
            asked = " and ".join(f"{option(name)} (such as {_EXAMPLES[name]})" for name in missing)
            raise DataError(f"{what} does not say its {' or '.join(missing).replace('_', ' ')}; give {asked}")

    def use(self, name: str, stated: Any = None) -> Any:
        """Gives what the file has `stated`, or else the option, or else None.

        A reader gets `axes`, `columns` and `time_unit` this way where they decide something, because the document
        does not show whether they did. An option that no reader used, or that the file contradicts, is refused.
        """
        given = getattr(self, name)
        if stated is None or agrees(given, stated):
            self.used.add(name)
        else:
            self.stated[name] = stated
        return given if stated is None else stated

    def kind_of(self, path: str) -> ObservableKind | None:
        """Gives what `--spikes` or `--signal` says of the observable at a path such as `lif1/v`."""
        is_spikes, is_signal = (any(names(one, path) for one in given or ()) for given in (self.spikes, self.signals))
        if is_spikes and is_signal:
            raise DataError(f"both --spikes and --signal name {path}")
        return "spikes" if is_spikes else "signal" if is_signal else None


NAMES = tuple(item.name for item in fields(Hints) if not item.metadata)


def option(name: str) -> str:
    """Spells a field as the command line does."""
    return "--signal" if name == "signals" else f"--{name.replace('_', '-')}"


def names(pattern: str, path: str) -> bool:
    """Tells whether a pattern, or a name as it stands, is a path or any run of its parts."""
    forms = (form.format(pattern) for form in ("{}", "*/{}", "{}/*", "*/{}/*"))
    return f"/{pattern}/" in f"/{path}/" or any(fnmatch.fnmatchcase(path, form) for form in forms)


def agrees(given: Any, stated: Any) -> bool:
    """Compares an option with what a file states. Times may differ in their last bits."""
    if isinstance(given, float):
        return math.isclose(given, seconds(stated), rel_tol=1e-13, abs_tol=1e-15)
    return bool(given == stated)


def _parsed(name: str, value: Any) -> Any:
    if name in ("axes", "columns"):
        return tuple(item.lower() if name == "axes" else item for item in _listed(value))
    if name in ("spikes", "signals"):
        return tuple(part for item in _listed(value) for part in _listed(item) if part) or None
    if name == "sensor":
        sides = re.split(r"\s*[x×*,]\s*", value.strip().lower()) if isinstance(value, str) else list(value)
        if len(sides) != 2:
            raise ValueError(f"expected a width and a height, such as {_EXAMPLES[name]}, found {value!r}")
        return tuple(map(_count, sides))
    if name == "neurons":
        return _count(value)
    time = seconds(value)
    if not math.isfinite(time) or (time <= 0 and name in ("dt", "time_unit")):
        raise ValueError(f"{value!r} is out of range")
    return time


def _listed(value: Any) -> list[str]:
    return [str(item).strip() for item in (re.split("[,;]", value) if isinstance(value, str) else value)]


def _count(value: Any) -> int:
    if not str(value).isdecimal() or int(value) < 1:
        raise ValueError(f"expected a count of at least 1, found {value!r}")
    return int(value)
