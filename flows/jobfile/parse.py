"""Reads a YAML file into a model, and says on which line each fault is."""

import difflib
import typing
from pathlib import Path
from typing import Any, TypeVar

import pydantic
import yaml

from nirflow.storage.errors import UsageError

M = TypeVar("M", bound=pydantic.BaseModel)


class _Loader(yaml.SafeLoader):
    """Leaves numbers and dates as they were typed, for the model to read. To YAML, the range 10:20 is 620."""


for _tag in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def parse(path: str, model: type[M]) -> M:
    """The libraries' own messages quote the input, which may hold a credential, so these are ours."""
    try:
        text = Path(path).read_bytes()
        content, root = yaml.load(text, _Loader), yaml.compose(text, _Loader)
    except OSError as error:
        raise UsageError(f"the job file cannot be read: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise UsageError(f"{line}not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError, ValueError):
        raise UsageError("not a YAML text file") from None
    if not isinstance(content, dict):
        raise UsageError("a job file is a mapping with at least the keys source and target")
    lines = _lines(root, ())
    try:
        return model.model_validate(content)
    except pydantic.ValidationError as error:
        problems = dict(reversed([_problem(item, lines, model) for item in error.errors()]))
        raise UsageError("; ".join(reversed(problems.values()))) from None


def _lines(node: Any, above: tuple[str, ...]) -> dict[tuple[str, ...], int]:
    """The line of each key. YAML would let the last of two equal keys win in silence."""
    lines: dict[tuple[str, ...], int] = {}
    for key, value in node.value if isinstance(node, yaml.MappingNode) and len(above) < 3 else ():
        path, line = (*above, str(key.value)), key.start_mark.line + 1
        if path in lines:
            raise UsageError(f"line {line}: {key.value} is already set on line {lines[path]}")
        lines |= {path: line} | _lines(value, path)
    return lines


def _problem(error: Any, lines: dict[tuple[str, ...], int], model: Any) -> tuple[tuple[str, ...], str]:
    path = tuple(map(str, error["loc"]))
    if error["type"] == "missing":
        return path, f"the key {'.'.join(path)} is missing"
    while len(path) > 1 and path not in lines:
        path = path[:-1]
    place, key = f"line {lines.get(path, 1)}", ".".join(path)
    if error["type"] != "extra_forbidden":
        return path, f"{place}: {key}: {error['msg'].removeprefix('Value error, ')}"
    for name in path[:-1]:
        model = typing.get_args(model.model_fields[name].annotation)[0]
    known = list(model.model_fields)
    near = difflib.get_close_matches(path[-1].lower().replace("-", "_"), known, 1)
    advice = f"did you mean {near[0]}?" if near else f"the keys are {', '.join(known)}"
    shown = key if key.replace(".", "").replace("-", "_").isidentifier() else "here"
    return path, f"{place}: unknown key {shown} ({advice})"
