"""This module converts between NumPy and Arrow by their buffers.

Arrow's own conversions load pandas, for which --memory has no room.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from nirflow.storage.arrays.base import Values
from nirflow.storage.errors import DataError
from nirflow.storage.files.source import Source, SourceFile
from nirflow.storage.limits import KIB, MIB

PYARROW_BYTES = 64 * MIB
"""pyarrow holds this many bytes, for itself and for the rows that it is working on."""
MIN_READ_BYTES = PYARROW_BYTES // 4
"""Arrays that are read through pyarrow declare this. A plan leaves room for four times as much."""


def to_arrow(values: Values, missing: Values | None = None) -> Any:
    """Convert text, or flat numbers in this machine's byte order, which become null where `missing`."""
    import pyarrow as pa

    if values.dtype.kind == "O":
        texts = [text.encode() for text in values]
        offsets = np.cumsum([0, *map(len, texts)]).astype(np.int32)
        return pa.StringArray.from_buffers(len(values), pa.py_buffer(offsets), pa.py_buffer(b"".join(texts)))
    data = np.packbits(values, bitorder="little") if values.dtype.kind == "b" else np.ascontiguousarray(values)
    valid = None if missing is None else pa.py_buffer(np.packbits(~missing, bitorder="little"))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [valid, pa.py_buffer(data)])


def to_numpy(column: Any) -> Values:
    """Convert Arrow's integers or floats. Nulls become NaN, which makes floats of integers."""
    values, missing = values_and_nulls(column)
    return np.where(missing, np.nan, values) if column.null_count else values


def values_and_nulls(column: Any) -> tuple[Values, Values]:
    """Return Arrow's integers or floats in their own type, and which are null. Those are NaN, or 0."""
    import pyarrow as pa

    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    kind = "f" if pa.types.is_floating(column.type) else "i" if pa.types.is_signed_integer(column.type) else "u"
    valid, data = column.buffers()
    span = slice(column.offset, column.offset + len(column))
    values = np.frombuffer(data or b"", f"{kind}{column.type.bit_width // 8}", span.stop)[span]
    if not column.null_count:
        return values, np.zeros(len(values), bool)
    missing = np.unpackbits(np.frombuffer(valid, np.uint8), bitorder="little")[span] == 0
    return np.where(missing, np.nan if kind == "f" else 0, values), missing


@contextmanager
def open_parquet(source: Source, metadata: Any = None) -> Iterator[Any]:
    """Open a `ParquetFile` that holds one page at a time, and checks each."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    buffer = 1024 * KIB if source.location.volume.remote else 64 * KIB
    try:
        with source.checking_unchanged():
            yield pq.ParquetFile(
                SourceFile(source),
                metadata=metadata,
                buffer_size=buffer,
                pre_buffer=False,
                page_checksum_verification=True,
            )
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        cause = " ".join(str(error).split())[:200]
        raise DataError(f"this Parquet file is damaged or cannot be read: {cause}") from None
