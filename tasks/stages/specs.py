"""This module makes stages from text such as "to-grid:dt=100us,on=*/spikes", an object, or a store's record."""

import dataclasses
import difflib
import inspect
import json
import typing
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from nirflow.storage import secrets
from nirflow.storage.errors import UsageError
from nirflow.storage.model import stage_registry
from nirflow.tasks.stages.base import Stage
from nirflow.tasks.stages.openfl_adapter import OpenFLAdapter

_TRUTH = dict.fromkeys(("true", "yes", "1"), True) | dict.fromkeys(("false", "no", "0"), False)


def stage(spec: Any, folder: str = "", **options: Any) -> Stage:
    """Make a stage from text, a stage, an OpenFL transformer or a function. Files are relative to `folder`."""
    if isinstance(spec, str):
        name, _, rest = (part.strip() for part in spec.partition(":"))
        return _make(name.lower(), _parse_options(name, rest) | options, folder)
    if isinstance(spec, Stage):
        return dataclasses.replace(spec, **options) if options else spec
    if hasattr(spec, "forward") and hasattr(spec, "backward") and not isinstance(spec, type):
        return OpenFLAdapter.around(spec, **options)
    if callable(spec) and not isinstance(spec, type):
        return _make("function", {"call": spec} | options, folder)
    raise UsageError(f"a stage is text, a Stage, a transformer or a function; found {type(spec).__name__}")


def from_record(record: Mapping[str, Any]) -> Stage:
    kind, options = stage_registry.load(record["name"]), dict(record["options"])
    return kind.from_record(options) if issubclass(kind, Stage) else _make(record["name"], options, "")


def describe_stages() -> list[dict[str, Any]]:
    """Describe every stage that is installed or registered, with its options and their defaults."""
    listed = []
    for name in stage_registry.names():
        kind = stage_registry.load(name)
        summary = (inspect.getdoc(kind) or "").partition("\n")[0]
        sort = "encoding" if getattr(kind, "stored", True) else "edit"
        lossy = lossy if isinstance(lossy := getattr(kind, "lossy", None), bool) else None
        defaults = _option_defaults(kind).items()
        options = {option: None if default is inspect.Parameter.empty else default for option, default in defaults}
        listed.append({"name": name, "sort": sort, "lossy": lossy, "summary": summary, "options": options})
    return listed


def _parse_options(name: str, text: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for pair in filter(str.strip, text.split(",")):
        key, equals, value = (part.strip() for part in pair.partition("="))
        secrets.split(value)
        if not equals or key.lower() in options:
            raise UsageError(f"the options of {name} are each key=value, once; lists take + and decimals take a point")
        options[key.lower()] = value
    return options


def _option_defaults(kind: type) -> dict[str, Any]:
    hidden = {item.name for item in dataclasses.fields(kind) if item.metadata} if issubclass(kind, Stage) else set()
    defaults: dict[str, Any] = {"on": None}
    for name, parameter in inspect.signature(kind).parameters.items():
        if name not in hidden and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            defaults[name] = parameter.default
    return defaults


def _make(name: str, options: Mapping[str, Any], folder: str) -> Stage:
    kind = stage_registry.load(name)
    known = _option_defaults(kind)
    options = {key if key in known else key.replace("-", "_"): value for key, value in options.items()}
    for option in options.keys() - known.keys():
        near = "".join(f"did you mean {match}? " for match in difflib.get_close_matches(option, known, 1))
        raise UsageError(f"the stage {name} has no option {option!r}; {near}its options are {', '.join(known)}")
    for option in known.keys() - options.keys():
        if known[option] is inspect.Parameter.empty:
            raise UsageError(f"the stage {name} needs the option {option}")
    if not issubclass(kind, Stage):
        given = {key: _guess_value(value) for key, value in options.items() if key != "on"}
        return OpenFLAdapter(transformer=kind(**given), registered=name, arguments=given, on=options.get("on"))
    hints = typing.get_type_hints(kind)
    typed = {key: _convert_option(f"{name}'s {key}", value, hints[key]) for key, value in options.items()}
    made: Stage = kind(**typed | ({"folder": folder} if "folder" in hints else {}))
    return made


def _convert_option(option: str, value: Any, hint: Any) -> Any:
    kinds = typing.get_args(hint) or (hint,)
    if not isinstance(value, str) or str in kinds or Any in kinds:
        return value
    try:
        if bool in kinds:
            return _TRUTH[value.lower()]
        return int(value) if int in kinds else float(value)
    except (KeyError, ValueError):
        wanted = "true or false" if bool in kinds else "a whole number" if int in kinds else "a number"
        raise UsageError(f"{option} is {wanted}, found {value!r}") from None


def _guess_value(value: Any) -> Any:
    with suppress(TypeError, ValueError):
        return json.loads(value)
    return value
