"""This module writes and reads the metadata of our Parquet files, which holds all but the observables' values."""

import base64
import json
import zlib
from dataclasses import replace
from typing import Any

import numpy as np

from nirflow.storage import limits
from nirflow.storage.arrays import dtypes
from nirflow.storage.arrays.base import Array, Converted, InMemory
from nirflow.storage.errors import DataError
from nirflow.storage.files.source import Source
from nirflow.storage.formats.tables.layout import TableLayout, event_column
from nirflow.storage.formats.tables.parquet_read import ParquetColumn, ParquetGrid, RowGroups
from nirflow.storage.model.document import EXTRAS, Document
from nirflow.storage.model.numpy_notes import KEY as NUMPY, without_numpy_notes
from nirflow.storage.store.tree_json import Describer, restore

KEY = "nirflow"
_CHECKSUM = "nirflow.crc32"
_VERSION = 1


def describe(layout: TableLayout) -> dict[str, Any]:
    """Describe the recording. An array is either given in full, or is a column of the n-th observable's rows."""

    def plain(_: object, item: Any) -> Any:  # a table holds values, and never a stage's codes
        if isinstance(item, Array):
            return InMemory(item.read())
        return replace(item, **{name: Converted(c, c.dtype) for name, c in item.columns.items() if name != "offsets"})

    describer, document = Describer(), layout.document
    tree = describer.describe(document.mapped(plain).tree, (), "")
    kept = {key: part for key, part in without_numpy_notes(document).extras.items() if key != NUMPY}
    extras = describer.describe(kept, (EXTRAS,), "")
    numbers, arrays, held = {rows.path: number for number, rows in enumerate(layout.observables)}, [], 0
    for placed in describer.placed:
        entry = {"shape": list(placed.array.shape), "dtype": dtypes.to_json(placed.array.dtype)}
        if placed.observable is not None and placed.column != "offsets":
            arrays.append(entry | {"part": numbers[placed.path], "column": placed.column})
        else:
            held += placed.array.nbytes
            limits.check(held, limits.TEXT_BYTES // 2, "the bytes of labels in a Parquet file")
            arrays.append(entry | {"bytes": base64.b64encode(placed.array.read().tobytes()).decode()})
    return {"version": _VERSION, "tree": tree, "extras": extras, "arrays": arrays}


def serialise(described: dict[str, Any], parts: list[RowGroups], rows: int) -> dict[str, str]:
    text = json.dumps(described | {"rows": rows, "parts": [vars(part) for part in parts]}, separators=(",", ":"))
    limits.check(len(text), limits.TEXT_BYTES, "the bytes of labels in a Parquet file")
    return {KEY: text, _CHECKSUM: str(zlib.crc32(text.encode()))}


def parse(metadata: Any) -> dict[str, Any] | None:
    """Return our metadata. Return None also if another program has changed the rows, which then lie elsewhere."""
    if (text := (metadata.metadata or {}).get(KEY.encode())) is None:
        return None
    if metadata.metadata.get(_CHECKSUM.encode()) != b"%d" % zlib.crc32(text):
        raise _damaged()
    try:
        notes: dict[str, Any] = json.loads(text)
        if notes["version"] != _VERSION:
            raise DataError(
                f"its metadata has version {notes['version']}, but this nirflow reads {_VERSION}; upgrade it"
            )
        return notes if notes["rows"] == metadata.num_rows else None
    except (ValueError, LookupError, TypeError, RecursionError):
        raise _damaged() from None


def restore_document(source: Source, notes: dict[str, Any]) -> Document:
    def array(entry: dict[str, Any]) -> Array:
        shape, dtype = tuple(map(int, entry["shape"])), dtypes.from_json(entry["dtype"])
        if dtype.hasobject or min(shape, default=0) < 0:
            raise ValueError
        if "bytes" in entry:
            return InMemory(np.frombuffer(base64.b64decode(entry["bytes"]), dtype).reshape(shape))
        part = notes["parts"][entry["part"]]
        groups = RowGroups(int(part["first"]), list(map(int, part["starts"])))
        if entry["column"] == "data":
            return ParquetGrid(source, groups, shape, dtype)
        return ParquetColumn(source, groups, shape, dtype, event_column(entry["column"], dtype))

    try:
        arrays = list(map(array, notes["arrays"]))
        limits.check(sum(item.nbytes for item in arrays), limits.DECLARED_BYTES, "the bytes that it declares")
        tree, extras = restore(notes["tree"], arrays), restore(notes["extras"], arrays)
        return Document("recording", dict(tree), dict(extras), "parquet")
    except (ValueError, LookupError, TypeError, AttributeError):
        raise _damaged() from None


def _damaged() -> DataError:
    return DataError(f"its metadata under the key {KEY!r} is damaged")
