"""This module knows the installed and registered stages. A file can name no other, so it never causes an import."""

import functools
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from nirflow.storage.errors import UsageError

_registered: dict[str, Any] = {}


@functools.cache
def _installed() -> dict[str, EntryPoint]:
    found: dict[str, EntryPoint] = {}
    for entry in entry_points(group="nirflow.stages"):
        if found.setdefault(entry.name, entry) is not entry:
            raise UsageError(f"two installed packages register the stage {entry.name!r}")
    return found


def names() -> list[str]:
    return sorted(_installed().keys() | _registered.keys())


def any_registered() -> bool:
    """Tell whether this process knows stages that another would not."""
    return bool(_registered)


def register(name: str, kind: type) -> None:
    """Make a class of stage, or of OpenFL transformer, known in this process. Readers must do the same."""
    if name in names() and load(name) is not kind:
        raise UsageError(f"there is already a stage named {name!r}")
    _registered[name] = kind


def load(name: str) -> Any:
    if name not in names():
        raise UsageError(f"unknown stage {name!r}; the stages are {', '.join(names())}")
    return _registered[name] if name in _registered else _installed()[name].load()


def name_of(kind: type) -> str | None:
    """Return the name under which readers will find this class."""
    package = kind.__module__.partition(".")[0]
    likely = [*_registered, *(name for name, entry in _installed().items() if entry.module.startswith(package))]
    return next((name for name in likely if load(name) is kind), None)
