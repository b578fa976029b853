"""This module reads a model's YAML from the parser's events, so limits apply as it goes and no tag is acted on."""

import io
import math
import re
from typing import Any

import numpy as np
import yaml

from nirflow.storage import limits
from nirflow.storage.arrays.base import Array, InMemory
from nirflow.storage.errors import DataError
from nirflow.storage.files.source import Source, SourceFile
from nirflow.storage.formats.deepmd.model import arrays_in
from nirflow.storage.model.deepmd_tree import Model
from nirflow.storage.model.document import Path, mapped, show_path

_INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
DTYPES = ("bool", "float16", "bfloat16", "float32", "float64", *_INTEGERS)

_CORE = "tag:yaml.org,2002:"
_TAGS = {None, "!", *(_CORE + name for name in ("str", "int", "float", "bool", "null", "seq", "map"))}
_FLOAT = re.compile(r"-?[0-9]+\.[0-9]+(?:e[-+][0-9]+)?").fullmatch
_FIELDS = {"@class", "@is_variable", "@version", "dtype", "value", "shape"}
_LONGEST_NUMBER = 400  # characters; longer ones take quadratic time
_MERGE = object()


def read(source: Source) -> Model:
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)(io.BufferedReader(SourceFile(source), limits.MIB))
    try:
        with source.checking_unchanged():
            tree = _YamlReader(loader, source.stat.size).document()
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or getattr(error, "reason", None) or type(error).__name__
        raise DataError(f"this is not valid YAML: {cause}" + (f", in line {mark.line + 1}" if mark else "")) from None
    finally:
        loader.dispose()
    if not isinstance(tree, dict) or not isinstance(tree.get("model"), dict):
        raise DataError("this YAML file has no mapping named model, so it is no whole DeePMD-kit model")
    arrays = [array for _, array in arrays_in(tree)]
    held = sum(array.nbytes for array in arrays)
    for array in arrays:  # text has no random access, so all are held at once, and planning has to know
        array.min_read_bytes = held // 4
    return tree


class _YamlReader:
    def __init__(self, loader: Any, size: int) -> None:
        self.loader = loader
        self.anchors: dict[str, tuple[Any, int, int]] = {}
        """By name, these are the value, how many values it stands for, and how deep it is."""
        self.count = self.repeated = self.deepest = 0
        self.most_repeated = limits.OBJECTS + size // 8

    def document(self) -> Any:
        self.loader.get_event()
        if not isinstance(self.loader.get_event(), yaml.DocumentStartEvent):
            return None
        value = self.value(self.loader.get_event(), ())
        self.loader.get_event()
        if not isinstance(self.loader.get_event(), yaml.StreamEndEvent):
            raise DataError("this file has several YAML documents; a model is one")
        return value

    def value(self, event: Any, path: Path) -> Any:
        if isinstance(event, yaml.AliasEvent):
            return self.alias(event.anchor, path)
        if event.tag not in _TAGS:
            tag = event.tag.replace(_CORE, "!!")[:60]
            raise DataError(f"line {event.start_mark.line + 1} has the YAML tag {tag!r}; a model is plain data")
        limits.check(len(path), limits.DEPTH, "nesting in the YAML")
        count, deepest = self.count, self.deepest
        self.count, self.deepest = count + 1, len(path)
        if isinstance(event, yaml.ScalarEvent):
            self.count += len(event.value) // 64
            value = self.scalar(event, path)
        else:
            value = self.sequence(path) if isinstance(event, yaml.SequenceStartEvent) else self.mapping(path)
        if event.anchor:
            self.anchors[event.anchor] = value, self.count - count, self.deepest - len(path)
        self.deepest = max(deepest, self.deepest)
        return value

    def alias(self, name: Any, path: Path) -> Any:
        if name not in self.anchors:
            raise DataError(f"the YAML alias *{name[:40]} is not defined before it, or lies within what it names")
        value, count, depth = self.anchors[name]
        self.count, self.repeated = self.count + count, self.repeated + count
        self.deepest = max(self.deepest, len(path) + depth)
        limits.check(self.repeated, self.most_repeated, "values that YAML aliases repeat")
        limits.check(self.deepest, limits.DEPTH, "nesting in the YAML")
        return mapped(value, lambda _, array: array)  # a copy of the lists and mappings

    def scalar(self, event: Any, path: Path) -> Any:
        text, tag = event.value, event.tag
        if tag in (None, "!"):
            tag = self.loader.resolve(yaml.ScalarNode, text, event.implicit)
        if tag == _CORE + "merge":
            return _MERGE if path[-1:] == (_MERGE,) else text
        if tag not in _TAGS or tag == _CORE + "str":  # a date stays the text that it is
            return text
        try:
            if len(text) > _LONGEST_NUMBER or tag.endswith(("seq", "map")):
                raise ValueError
            value = self.loader.yaml_constructors[tag](self.loader, yaml.ScalarNode(tag, text))
            return value if value == value else math.nan  # PyYAML's has its sign set on some processors
        except (ValueError, LookupError, OverflowError):
            kind = tag.removeprefix(_CORE)
            raise DataError(f"line {event.start_mark.line + 1} has {text[:40]!r}, which is no valid {kind}") from None

    def sequence(self, path: Path) -> list[Any]:
        items: list[Any] = []
        take, scalar, end = self.loader.get_event, yaml.ScalarEvent, yaml.SequenceEndEvent
        while type(event := take()) is not end:
            # Nearly all of a model is such numbers.
            if type(event) is scalar and not (event.tag or event.anchor or event.style) and _FLOAT(event.value):
                items.append(float(event.value))
                self.count += 1
            else:
                items.append(self.value(event, (*path, len(items))))
        return items

    def mapping(self, path: Path) -> Any:
        own: dict[Any, Any] = {}
        while not isinstance(event := self.loader.get_event(), yaml.MappingEndEvent):
            key, line = self.value(event, (*path, _MERGE)), event.start_mark.line + 1
            if isinstance(key, dict | list | Array):
                raise DataError(f"the key in line {line} is a list or a mapping; expected text or a number")
            if key in own:
                raise DataError(f"the key in line {line} comes twice in its mapping")
            own[key] = self.value(self.loader.get_event(), (*path, key))
        if _MERGE in own:
            merged = own.pop(_MERGE)
            for other in merged if isinstance(merged, list) else [merged]:
                if not isinstance(other, dict):
                    raise DataError(f"<< in {show_path(path)} is given something else than mappings to merge")
                own = other | own
        return _parse_array(own, path) if own.get("@class") == "np.ndarray" else own


def _parse_array(entry: dict[Any, Any], path: Path) -> Array:
    where, name = show_path(path), entry.get("dtype")
    if unknown := [key for key in entry if key not in _FIELDS]:
        raise DataError(f"the array {where} has the unknown field {str(unknown[0])[:40]!r}")
    if name not in DTYPES:
        raise DataError(f"the array {where} has the dtype {str(name)[:40]!r}; expected one of {', '.join(DTYPES)}")
    if "value" not in entry:
        raise DataError(f"the array {where} has no value")
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401  (it gives NumPy the name)
    shape, items = _flatten(entry["value"], where)
    allowed = {bool} if name == "bool" else {int, float} if "float" in name else {int}
    if not set(map(type, items)) <= allowed:
        odd = next(item for item in items if type(item) not in allowed)
        if isinstance(odd, list):
            raise DataError(f"the array {where} has rows of different depths, so it has no shape")
        raise DataError(f"the array {where} holds {repr(odd)[:40]}, which is no {name}")
    declared = entry.get("shape", shape)
    is_shape = isinstance(declared, list) and all(type(size) is int and 0 <= size < 2**31 for size in declared)
    # Nested lists show nothing after an empty axis.
    if not is_shape or shape != (declared[: declared.index(0) + 1] if 0 in declared else declared):
        raise DataError(f"the array {where} declares the shape {str(declared)[:60]}, but its values have {shape}")
    limits.check(len(declared), 32, f"axes of {where}")
    limits.check(math.prod(filter(None, declared)), limits.DECLARED_BYTES, f"the declared size of {where}")
    try:
        with np.errstate(over="raise"):
            return InMemory(np.array(items, name).reshape(declared))
    except (OverflowError, FloatingPointError, TypeError):
        raise DataError(f"the array {where} holds a number that is out of the range of {name}") from None


def _flatten(value: Any, where: str) -> tuple[list[int], list[Any]]:
    shape, items = [], [value]
    while items and isinstance(items[0], list):
        shape.append(len(items[0]))
        if any(not isinstance(row, list) or len(row) != shape[-1] for row in items):
            raise DataError(f"the array {where} has rows of different lengths, so it has no shape")
        items = [item for row in items for item in row]
    return shape, items
