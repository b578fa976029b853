"""This module reads a job's YAML into a model, and says on which line each fault is.

The libraries' own messages quote the input, which may hold a credential, so the messages here are ours.
"""

import difflib
import re
import typing
from pathlib import Path
from typing import Any

import pydantic
import yaml

from nirflow.storage.errors import UsageError

Lines = dict[tuple[str, ...], int]


class _Loader(yaml.SafeLoader):
    """This loader leaves numbers and dates as they were typed, because to YAML the range 10:20 is 620."""


for _tag in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def read_yaml(path: str) -> tuple[dict[str, Any], Lines]:
    """Return a job file's content, and the line of each key."""
    try:
        text = Path(path).read_bytes()
        content, root = yaml.load(text, _Loader), yaml.compose(text, _Loader)
    except OSError as error:
        raise UsageError(f"the job file cannot be read: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        problem = re.sub(r"(alias|tag|handle) '.*'", r"\1", str(error.problem))
        raise UsageError(f"{line}not valid YAML: {problem}") from None
    except (yaml.YAMLError, RecursionError, ValueError):
        raise UsageError("not a YAML text file") from None
    if not isinstance(content, dict):
        raise UsageError("a job file is a mapping with at least the keys source and target")
    if "storage_options" in content:  # no model reads these, so their numbers must be numbers
        content["storage_options"] = yaml.safe_load(text)["storage_options"]
    return content, _lines(root, ())


def validate_keys(content: dict[str, Any], lines: Lines | None, model: Any, folder: str) -> Any:
    """Read the content into the model, and name every fault. `lines` is None for a mapping that was given in Python."""
    try:
        return model.model_validate(content, context=(folder, lines is not None))
    except pydantic.ValidationError as error:
        problems = dict(reversed([_problem(item, lines or _paths(content), model) for item in error.errors()]))
        raise UsageError("; ".join(reversed(problems.values()))) from None


def _lines(node: Any, above: tuple[str, ...]) -> Lines:
    """Return the line of each key, and refuse two equal keys, of which YAML would let the last win in silence."""
    lines: Lines = {}
    for key, value in node.value if isinstance(node, yaml.MappingNode) and len(above) < 3 else ():
        path, line = (*above, str(key.value)), key.start_mark.line + 1
        if path in lines:
            raise UsageError(f"line {line}: {key.value} is already set on line {lines[path]}")
        lines |= {path: line} | _lines(value, path)
    return lines


def _paths(content: Any, above: tuple[str, ...] = ()) -> Lines:
    """Return the paths of a mapping's keys, which stand on no line."""
    paths: Lines = {}
    for key, value in content.items() if isinstance(content, dict) and len(above) < 3 else ():
        paths |= {(*above, str(key)): 0} | _paths(value, (*above, str(key)))
    return paths


def _problem(error: Any, lines: Lines, model: Any) -> tuple[tuple[str, ...], str]:
    path = tuple(map(str, error["loc"]))
    if error["type"] == "missing":
        return path, f"the key {'.'.join(path)} is missing"
    while len(path) > 1 and path not in lines:
        path = path[:-1]
    place, key = f"line {lines[path]}: " if lines.get(path) else "", ".".join(path)
    if error["type"] != "extra_forbidden":
        return path, f"{place}{key}: {error['msg'].removeprefix('Value error, ')}"
    for name in path[:-1]:
        model = typing.get_args(model.model_fields[name].annotation)[0]
    known = [*model.model_fields, *(["storage_options"] if len(path) == 1 else [])]
    near = difflib.get_close_matches(path[-1].lower().replace("-", "_"), known, 1)
    advice = f"did you mean {near[0]}?" if near else f"the keys are {', '.join(known)}"
    shown = key if key.replace(".", "").replace("-", "_").isidentifier() else "here"
    return path, f"{place}unknown key {shown} ({advice})"
