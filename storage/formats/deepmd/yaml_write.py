"""This module writes a model's YAML as a stream of events, a block of values at a time."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import yaml
from attrs import evolve

from nirflow.storage.arrays.base import Array, Values
from nirflow.storage.arrays.regions import Region
from nirflow.storage.errors import DataError
from nirflow.storage.formats.deepmd.model import arrays_in, keep_extras, row_major_tiling
from nirflow.storage.formats.deepmd.yaml_read import DTYPES
from nirflow.storage.limits import KIB
from nirflow.storage.model.deepmd_tree import walk
from nirflow.storage.model.document import Document, Path, show_path
from nirflow.storage.model.findings import Finding
from nirflow.storage.writing import Block, FileDraft, OutputArray, Writing

_BLOCK = 256 * KIB
_BARE = (True, False)


def adapt(document: Document) -> Document:
    for path, value in walk(document.tree):
        if isinstance(value, Array) and value.dtype.name not in DTYPES:
            raise DataError(f"DeePMD's YAML cannot hold {show_path(path)}, of dtype {value.dtype}; a Zarr target can")
        for text in (value, *path[-1:]):
            if isinstance(text, str) and text.encode(errors="replace").decode() != text:
                raise DataError(
                    f"YAML cannot hold {show_path(path)!a}, with text that is not Unicode; a Zarr target can"
                )
    return evolve(keep_extras(document), tree=document.mapped(lambda _, array: _AsWrittenInYaml(array)).tree)


class _AsWrittenInYaml(Array):
    """This has the values as text keeps them: without a byte order, and with one kind of NaN."""

    def __init__(self, inner: Array) -> None:
        super().__init__(inner.shape, inner.dtype.name, inner.block, inner.min_read_bytes)
        self.inner = inner

    def read_into(self, region: Region, out: Values) -> None:
        out[...] = self.inner.read(region)
        if "float" in self.dtype.name:
            out[np.isnan(out)] = math.nan


class YamlDraft(FileDraft):
    def __init__(self, document: Document) -> None:
        self.tree = document.tree
        arrays = arrays_in(self.tree)
        self.outputs = [OutputArray(at, array, row_major_tiling(array, _BLOCK)) for at, array in arrays if array.size]

    def write(self, path: str, writing: Writing) -> None:
        writer = _YamlWriter(writing, writing.blocks(self.outputs))
        opening = (yaml.StreamStartEvent(), yaml.DocumentStartEvent())
        closing = (yaml.DocumentEndEvent(), yaml.StreamEndEvent())
        with open(path, "w", encoding="utf-8") as file:
            events = itertools.chain(opening, writer.events(self.tree, ()), closing)
            yaml.emit(events, file, getattr(yaml, "CSafeDumper", yaml.SafeDumper), width=120)
        writing.approve(writer.findings)


class _YamlWriter:
    def __init__(self, writing: Writing, blocks: Iterator[Block]) -> None:
        self.writing, self.blocks = writing, blocks
        self.findings: list[Finding] = []
        self.representer, self.resolver = yaml.representer.SafeRepresenter(), yaml.resolver.Resolver()

    def events(self, value: Any, path: Path) -> Iterator[yaml.Event]:
        if isinstance(value, Array):
            yield from self.array(value, path)
        elif isinstance(value, dict):
            yield yaml.MappingStartEvent(None, None, True)
            yield from self.pairs(value, path)
            yield yaml.MappingEndEvent()
        elif isinstance(value, list):
            flat = not any(isinstance(item, dict | list | Array) for item in value)
            yield yaml.SequenceStartEvent(None, None, True, flow_style=flat)
            for position, item in enumerate(value):
                yield from self.events(item, (*path, position))
            yield yaml.SequenceEndEvent()
        else:
            node: Any = self.representer.represent_data(value)
            bare = self.resolver.resolve(yaml.ScalarNode, node.value, _BARE) == node.tag
            yield yaml.ScalarEvent(None, None, (bare, isinstance(value, str)), node.value)

    def pairs(self, mapping: dict[Any, Any], path: Path) -> Iterator[yaml.Event]:
        for key, item in mapping.items():
            yield from self.events(key, path)
            yield from self.events(item, (*path, key))

    def array(self, array: Array, path: Path) -> Iterator[yaml.Event]:
        fields = {"@class": "np.ndarray", "@is_variable": True, "@version": 1, "dtype": array.dtype.name}
        # Nested lists show nothing after an empty axis. DeePMD passes over this field.
        hidden = {"shape": list(array.shape)} if 0 in array.shape[:-1] else {}
        yield yaml.MappingStartEvent(None, None, True)
        yield from self.pairs(fields | hidden, path)
        yield from self.events("value", path)
        yield from _nested(array.shape, self.numbers())
        yield yaml.MappingEndEvent()

    def numbers(self) -> Iterator[yaml.Event]:
        """Yield the numbers from the next block on. Each array takes exactly as many as its blocks have."""
        for block in self.blocks:
            with block.loaded() as (values, findings):
                items = values.reshape(-1).tolist()
            self.findings += findings
            self.writing.advance(block.nbytes, False)
            for item in items:
                text = repr(item)
                if "." not in text:  # which YAML's floats must have
                    text = self.representer.represent_data(item).value
                yield yaml.ScalarEvent(None, None, _BARE, text)


def _nested(shape: tuple[int, ...], numbers: Iterator[yaml.Event]) -> Iterator[yaml.Event]:
    if not shape:
        yield next(numbers)
        return
    yield yaml.SequenceStartEvent(None, None, True, flow_style=len(shape) == 1)
    if len(shape) == 1:
        yield from itertools.islice(numbers, shape[0])
    else:
        for _ in range(shape[0]):
            yield from _nested(shape[1:], numbers)
    yield yaml.SequenceEndEvent()
