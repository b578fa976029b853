"""This module defines the options that only a comparison takes. In a job they stand under `compare`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from nirflow.storage.errors import UsageError
from nirflow.storage.model.hints import Hints
from nirflow.storage.options import as_tuple, option, option_group, options_of, read_keywords

_MOST_STEPS = 10_000


class Lag(NamedTuple):
    """B is later than A by `steps`. If that is None, the lag is looked for within `reach` steps."""

    steps: int | None = 0
    reach: int = 32


def _lag(given: int | str) -> Lag:
    if not (match := re.fullmatch(r"([-+]?\d{1,9})|auto(?::(\d{1,4}))?", str(given).strip().lower())):
        raise ValueError(
            f"the lag is a number of steps, auto, or how far to look, from auto:1 to auto:9999; found {given!r}"
        )
    return Lag(int(match[1]) if match[1] else None, int(match[2] or Lag().reach))


def _tolerance(given: int | str) -> int:
    if not (str(given).isdecimal() and int(given) <= _MOST_STEPS):
        raise ValueError(f"the tolerance is a number of steps from 0 to {_MOST_STEPS:,}, found {given!r}")
    return int(given)


def _step(given: Any) -> float:
    from nirflow.storage.model.time import Steps, seconds

    return Steps(seconds(given)).dt


def _score(given: float) -> float:
    if not 0 <= given <= 1:
        raise ValueError(f"a score is between 0 and 1, so it cannot be held against {given}")
    return given


def _hints(given: Any, _folder: str) -> Hints:
    """Read hints from a mapping, or from the command line's "dt=1ms"."""
    if not isinstance(given, Mapping):
        names = {found.flag.removeprefix("--"): found.name for found in options_of(Hints)}
        pairs = {flag.replace("_", "-"): value for flag, _, value in (text.partition("=") for text in as_tuple(given))}
        if pairs.keys() - names.keys():
            raise UsageError(f"--b sets one of {', '.join(names)}, as in --b dt=100us")
        given = {names[flag]: value for flag, value in pairs.items()}
    return Hints(**read_keywords("--b", given, Hints)[0])


@option_group
@dataclass(frozen=True)
class CompareOptions:
    """docs/comparing.md explains them."""

    tolerance: int = option(0, "How far apart two spikes may be and still match.", "STEPS", type=int, parse=_tolerance)
    lag: Lag = option(Lag(), "By how much B is later; auto finds it for each observable.", "STEPS", parse=_lag)
    step: float | None = option(None, "The step to compare in.  [default: the longer dt]", "TIME", parse=_step)
    pairs: tuple[str, ...] = option(
        (), "Nodes or observables that go together.", "A=B", repeatable=True, parse=as_tuple, flag="--pair"
    )
    b_hints: Hints = option(
        Hints(),
        "For B alone, as in axes=neuron,time.",
        "OPTION=VALUE",
        type=Hints,
        repeatable=True,
        load=_hints,
        flag="--b",
        key="b",
    )
    fail_under: float | None = option(
        None, "Exit with 1 if any score is lower, as with 0.9.", "SCORE", type=float, parse=_score
    )
