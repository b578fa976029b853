"""What a Parquet file's metadata holds beside its columns: the index and `attrs` of a pandas frame, and other keys."""

import json
from dataclasses import dataclass, field
from typing import Any

from nirflow.storage.errors import DataError
from nirflow.storage.model.document import to_model_value

ATTRS, OTHER_KEYS = "attrs", "parquet"
"""Keys of `Document.extras`."""
_ACCOUNTED_FOR = (b"ARROW:schema", b"pandas", b"PANDAS_ATTRS", b"nirflow", b"nirflow.crc32")


@dataclass
class Frame:
    index: list[str] = field(default_factory=list)
    """The stored columns that are its index."""
    counted: tuple[str, range] | None = None
    """The name and the values of a RangeIndex, which is not stored. The usual one says nothing, and is left out."""
    extras: dict[str, Any] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)


def frame_of(metadata: Any) -> Frame:
    frame, keys = Frame(), metadata.metadata or {}
    try:
        described = json.loads(keys.get(b"pandas", "{}"))
        for index in described.get("index_columns", ()):
            if isinstance(index, str):
                frame.index.append(index)
                continue
            name = "" if index["name"] is None else str(index["name"])
            values = range(index["start"], index["stop"], index["step"])
            if name or values != range(len(values)):
                if len(values) == metadata.num_rows:
                    frame.counted = name, values
                else:
                    frame.left_out.append("the index in pandas' metadata, which has another number of rows")
        if attrs := json.loads(keys.get(b"PANDAS_ATTRS", "{}")) or described.get("attributes"):
            frame.extras[ATTRS] = to_model_value(attrs)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        raise DataError("its metadata under the key 'pandas' is not as pandas writes it") from None
    if others := {key.decode(errors="replace"): value for key, value in keys.items() if key not in _ACCOUNTED_FOR}:
        frame.extras[OTHER_KEYS] = others
    return frame
