"""This module hashes what a function does, so that editing it invalidates its results."""

import functools
import hashlib
import inspect
import os
import sys
import sysconfig
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

_LIBRARIES = tuple({os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "purelib", "platlib")})


def is_keras(value: Any) -> bool:
    return "keras" in sys.modules and isinstance(value, sys.modules["keras"].Layer)


def fingerprint(call: Any) -> str:
    """Hash a callable's code, defaults, closure and the globals that it uses, and so on through the user's own code.

    What cannot be pinned down hashes differently each time, which only costs a comparison of the values.
    """
    digest = hashlib.sha256()
    for part in _parts(call, {}):
        digest.update(part if isinstance(part, bytes) else repr(part).encode("utf-8", "replace"))
    return digest.hexdigest()[:32]


@functools.cache
def of_plug_in(kind: type) -> str | None:
    """Hash the methods of a class that is not ours, even if it is installed as a library."""
    own = [base for base in kind.__mro__ if base.__module__.partition(".")[0] not in ("nirflow", "abc", "builtins")]
    members = (member for base in own for name, member in vars(base).items() if not name.startswith("__"))
    return fingerprint([(member, member.__code__) for member in members if inspect.isfunction(member)]) if own else None


def _parts(value: Any, seen: dict[int, Any]) -> Iterator[Any]:
    if isinstance(value, bool | int | float | complex | str | bytes | None):
        yield (value,)
        return
    if id(value) in seen:
        yield list(seen).index(id(value))
        return
    seen[id(value)] = value
    yield type(value).__qualname__
    for member in _members(value):
        yield from _parts(member, seen)


def _members(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | dict):
        return list(value.items() if isinstance(value, dict) else value)
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).digest()]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if is_keras(value):
        # A layer that is not built yet will draw its weights at random.
        weights = value.get_weights() if value.built else os.urandom(16)
        return [type(value), {key: item for key, item in value.get_config().items() if key != "name"}, weights]
    if isinstance(value, types.FunctionType) and not value.__code__.co_filename.startswith(_LIBRARIES):
        used = [value.__globals__[name] for name in _names(value.__code__) if name in value.__globals__]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, _closure(value), used]
    if isinstance(value, types.ModuleType | type | types.FunctionType):
        return _by_origin(value)
    from dask.base import tokenize

    if not _is_library(type(value)) and hasattr(value, "__dict__"):
        return [type(value), vars(value)]
    return [tokenize(value)]


def _by_origin(value: Any) -> list[Any]:
    """Describe a library's code by its name and version, and a user's class or module by its content."""
    name = getattr(value, "__module__", None) or value.__name__
    if _is_library(value):
        version = getattr(sys.modules.get(name.partition(".")[0]), "__version__", None)
        return [name, getattr(value, "__qualname__", ""), str(version), _closure(value)]
    members = {key: item for key, item in vars(value).items() if not key.startswith("__") or inspect.isfunction(item)}
    members.pop("_abc_impl", None)  # a cache
    return [members, getattr(value, "__bases__", ())]


def _is_library(value: Any) -> bool:
    module = value if isinstance(value, types.ModuleType) else sys.modules.get(value.__module__)
    if module is None or module.__name__ == "__main__":
        return False
    is_ours = module.__name__.partition(".")[0] == "nirflow"
    return is_ours or (getattr(module, "__file__", None) or _LIBRARIES[0]).startswith(_LIBRARIES)


def _closure(function: Any) -> list[Any]:
    if not isinstance(function, types.FunctionType):
        return []
    contents = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):
            contents.append(cell.cell_contents)
    return contents


def _names(code: types.CodeType) -> list[str]:
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            names += _names(constant)
    return names
