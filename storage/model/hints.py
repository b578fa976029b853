"""This module holds the hints: the options that say what a file does not say about itself.

A format asks for the hints that it needs, and guesses nothing. `views/apply_hints.py` sees to it that none is dropped.
The command line imports this module before it needs NumPy, so it imports `model/time.py` only on use.
"""

import fnmatch
import math
import re
from dataclasses import dataclass, field, replace
from typing import Any

from nirflow.storage.errors import DataError
from nirflow.storage.model.kinds import ObservableKind
from nirflow.storage.options import Texts, option, option_group, options_of

_EXAMPLES = {"dt": "1ms", "axes": "time,neuron", "time_unit": "ms", "columns": "time,neuron", "sensor": "346x260"}


def _seconds(value: Any) -> float:
    from nirflow.storage.model.time import seconds

    return seconds(value)


def _time(value: Any) -> float:
    if not math.isfinite(time := _seconds(value)):
        raise ValueError(f"{value!r} is out of range")
    return time


def _duration(value: Any) -> float:
    if (time := _time(value)) <= 0:
        raise ValueError(f"{value!r} is out of range")
    return time


def _count(value: Any) -> int:
    if not str(value).isdecimal() or int(value) < 1:
        raise ValueError(f"expected a count of at least 1, found {value!r}")
    return int(value)


def _names(value: Any) -> tuple[str, ...]:
    return tuple(str(item).strip() for item in (re.split("[,;]", value) if isinstance(value, str) else value))


def _axes(value: Any) -> tuple[str, ...]:
    return tuple(name.lower() for name in _names(value))


def _patterns(value: Any) -> tuple[str, ...] | None:
    return tuple(part for item in _names(value) for part in _names(item) if part) or None


def _sensor(value: Any) -> tuple[int, ...]:
    sides = re.split(r"\s*[x×*,]\s*", value.strip().lower()) if isinstance(value, str) else list(value)
    if len(sides) != 2:
        raise ValueError(f"expected a width and a height, such as {_EXAMPLES['sensor']}, found {value!r}")
    return tuple(map(_count, sides))


@option_group
@dataclass(frozen=True)
class Hints:
    """Times may be given as text, such as "1ms", and lists as text with commas. Times are kept in seconds."""

    dt: float | None = option(
        None, "For a file that does not say: the length of a step, such as 1ms.", "TIME", parse=_duration
    )
    axes: tuple[str, ...] | None = option(
        None, "For such a file: its axes, such as sample,time,neuron.", "NAMES", type=Texts, parse=_axes
    )
    time_unit: float | None = option(
        None, "For such a file: the unit of its times, such as ms.", "UNIT", parse=_duration
    )
    columns: tuple[str, ...] | None = option(
        None, "For such a table: what its columns are, such as time,neuron.", "NAMES", type=Texts, parse=_names
    )
    t0: float | None = option(None, "For such a file: when it starts.  [default: 0]", "TIME", parse=_time)
    t_max: float | None = option(None, "For such a file: when it ends.  [default: with its data]", "TIME", parse=_time)
    neurons: int | None = option(
        None, "For such a file: how many neurons there are.  [default: as in its data]", "N", type=int, parse=_count
    )
    sensor: tuple[int, int] | None = option(
        None, "For such a file: the width and height of its sensor, such as 346x260.", "WxH", parse=_sensor
    )
    spikes: tuple[str, ...] | None = option(
        None,
        "For such a file: an observable that is spikes, and so is counted.",
        "NAME",
        repeatable=True,
        parse=_patterns,
    )
    signals: tuple[str, ...] | None = option(
        None,
        "For such a file: an observable that is a signal, and so is averaged.",
        "NAME",
        repeatable=True,
        parse=_patterns,
        flag="--signal",
    )
    is_shared: bool = field(default=False, repr=False, compare=False)
    """If true, they are given for several files, and one that does not take a hint is reported and not refused."""
    used: set[str] = field(default_factory=set, init=False, repr=False, compare=False)
    stated: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)
    """`use` notes in these two what a reader has made of the hints. Each opened file has a copy of its own."""

    def __post_init__(self) -> None:
        for found in options_of(Hints):
            if (value := getattr(self, found.name)) is not None:
                object.__setattr__(self, found.name, found.read(value))

    def given(self) -> dict[str, Any]:
        """Return them as JSON values, from which `Hints(**given)` is the same again."""
        return {found.name: value for found in options_of(Hints) if (value := getattr(self, found.name)) is not None}

    def shared(self, is_shared: bool = True) -> "Hints":
        return replace(self, is_shared=is_shared or self.is_shared)

    def need(self, what: str, *names: str) -> None:
        """Ask for those of `names` that are not given. `what` is a subject, such as "an .npy file"."""
        if missing := [name for name in names if getattr(self, name) is None]:
            asked = " and ".join(f"{flag_of(name)} (such as {_EXAMPLES[name]})" for name in missing)
            raise DataError(f"{what} does not say its {' or '.join(missing).replace('_', ' ')}; give {asked}")

    def use(self, name: str, stated: Any = None) -> Any:
        """Return what the file has `stated`, or else the option, or else None.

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
        """Return what `--spikes` or `--signal` says of the observable at a path such as `lif1/v`."""
        is_spikes, is_signal = (
            any(path_matches(one, path) for one in given or ()) for given in (self.spikes, self.signals)
        )
        if is_spikes and is_signal:
            raise DataError(f"both --spikes and --signal name {path}")
        return "spikes" if is_spikes else "signal" if is_signal else None


def flag_of(name: str) -> str:
    """Return the flag of a hint, by which messages name it."""
    return next(found.flag for found in options_of(Hints) if found.name == name)


def path_matches(pattern: str, path: str) -> bool:
    """Tell whether a pattern, or a name as it stands, is a path or any run of its parts."""
    forms = (form.format(pattern) for form in ("{}", "*/{}", "{}/*", "*/{}/*"))
    return f"/{pattern}/" in f"/{path}/" or any(fnmatch.fnmatchcase(path, form) for form in forms)


def agrees(given: Any, stated: Any) -> bool:
    """Compare an option with what a file states. Times may differ in their last bits."""
    if isinstance(given, float):
        return math.isclose(given, _seconds(stated), rel_tol=1e-13, abs_tol=1e-15)
    return bool(given == stated)
