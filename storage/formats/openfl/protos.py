"""This module parses and writes OpenFL's messages through protobuf.

It does the framing around large fields itself, because protobuf could neither skip nor stream them.
"""

import functools
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nirflow.storage.errors import DataError

TENSORS, METADATA, DATA = 1, 6, 7
"""These are field numbers: one of ModelProto, and two of NamedTensor."""

_SCHEMA = """
name: "nirflow_openfl.proto" syntax: "proto3"
message_type {
  name: "MetadataProto"
  field { name: "int_to_float" number: 1 label: LABEL_REPEATED type: TYPE_MESSAGE type_name: "IntToFloatEntry" }
  field { name: "int_list" number: 2 label: LABEL_REPEATED type: TYPE_INT32 }
  field { name: "bool_list" number: 3 label: LABEL_REPEATED type: TYPE_BOOL }
  nested_type {
    name: "IntToFloatEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_INT32 }
    field { name: "value" number: 2 type: TYPE_FLOAT }
  }
}
message_type {
  name: "NamedTensor"
  field { name: "name" number: 1 type: TYPE_STRING }
  field { name: "round_number" number: 2 type: TYPE_INT32 }
  field { name: "lossless" number: 3 type: TYPE_BOOL }
  field { name: "report" number: 4 type: TYPE_BOOL }
  field { name: "tags" number: 5 label: LABEL_REPEATED type: TYPE_STRING }
}
"""


@functools.cache
def _message(name: str) -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


def parse(message: str, data: bytes) -> Any:
    from google.protobuf.message import DecodeError

    try:
        return _message(message).FromString(data)
    except DecodeError:
        raise DataError(f"the file is damaged: it holds a {message} that protobuf cannot parse") from None


def serialise(message: str, **fields: Any) -> bytes:
    """Serialise a message. Two of these, joined, are one message with the fields of both."""
    return bytes(_message(message)(**fields).SerializeToString(deterministic=True))


def field_prefix(number: int, length: int) -> bytes:
    """Return what comes before the `length` bytes of a field."""
    groups = [length >> shift & 0x7F for shift in range(0, max(1, length.bit_length()), 7)]
    return bytes([number << 3 | 2, *(group | 0x80 for group in groups[:-1]), groups[-1]])


@dataclass(frozen=True)
class ProtoField:
    number: int
    start: int
    body: int
    """Its bytes start here. For a number, this is where it ends."""
    stop: int


def scan_fields(file: io.BufferedIOBase, start: int, stop: int) -> Iterator[ProtoField]:
    """Yield the fields of the message that lies between two positions."""
    while start < stop:
        file.seek(start)
        number, wire = divmod(_varint(file), 8)
        if not number or wire not in (0, 1, 2, 5):
            raise DataError(f"the file is damaged: no protobuf field starts at byte {start:,}")
        value = _varint(file) if wire in (0, 2) else 0
        end = file.tell() + {0: 0, 1: 8, 2: value, 5: 4}[wire]
        if end > stop:
            raise DataError(f"the file is truncated or damaged: the field at byte {start:,} runs past byte {stop:,}")
        yield ProtoField(number, start, file.tell() if wire == 2 else end, end)
        start = end


def _varint(file: io.BufferedIOBase) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DataError(f"the file is truncated or damaged: a number does not end by byte {file.tell():,}")
