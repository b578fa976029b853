"""This module reads an HDF5 file as a tree of dicts, scalars and lazy arrays."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from nirflow.storage import limits
from nirflow.storage.arrays.base import Array, InMemory
from nirflow.storage.contiguous import Contiguous
from nirflow.storage.files.source import Source
from nirflow.storage.formats.hdf5 import sandbox
from nirflow.storage.formats.hdf5.chunked import Hdf5Array
from nirflow.storage.formats.hdf5.layout import MOST_TEXT, Dataset, Hdf5Contents
from nirflow.storage.model.nir_nodes import as_text

SIGNATURE = b"\x89HDF\r\n\x1a\n"


def read_tree(source: Source) -> Hdf5Contents | None:
    """Return the file's tree, or None if it is no HDF5 file. All formats that ask get the same tree."""
    return source.parse_once("hdf5", _parse)


def _is_hdf5(source: Source) -> bool:
    if source.stat.is_folder:
        return False
    if source.read(0, 8) == SIGNATURE:
        return True
    after_user_block = [(1 << bits, (1 << bits) + 8) for bits in range(9, source.stat.size.bit_length())]
    return SIGNATURE in map(bytes, source.ranges(after_user_block))


def _parse(source: Source) -> Hdf5Contents | None:
    if not _is_hdf5(source):
        return None
    allowance = 0 if source.keep_lazy else min(2 * source.stat.size, 4 * limits.MIB)
    with source.checking_unchanged():
        most_text = min(source.stat.size, MOST_TEXT)
        found: tuple[Hdf5Contents, int] = sandbox.call(source, "structure", allowance, source.plain, nbytes=most_text)
    tree, user_block = found
    if user_block:
        tree.user_block = Contiguous(source, 0, (user_block,), np.dtype(np.uint8))
    tree.appended = _count_appended(source, user_block)
    members = [*_find_arrays(tree.root), *_find_arrays(tree.attributes), *_find_arrays(tree.fill_values)]
    declared = sum(math.prod(item.shape) * item.dtype.itemsize for _, _, item in members)
    limits.check(declared, limits.DECLARED_BYTES, "the declared size of the file's datasets")
    refusal = None
    if declared > limits.most_bytes_in(source.stat.size):
        refusal = f"the file declares {declared:,} bytes in {source.stat.size:,}, so nearly all were never written"
    for group, name, item in members:
        group[name] = InMemory(item) if isinstance(item, np.ndarray) else lazy_array(source, item, refusal)
    return tree


def _count_appended(source: Source, start: int) -> int:
    """Count the bytes after the HDF5 data, or return 0 if all are zero.

    The superblock, at `start`, has the addresses of the data's start and end, with one other between them.
    """
    superblock = source.read(start, start + 128)
    size_at, base_at = {0: (13, 24), 1: (13, 28)}.get(superblock[8], (9, 12))
    size = superblock[size_at]
    base, end = (int.from_bytes(superblock[at : at + size], "little") for at in (base_at, base_at + 2 * size))
    end = max(end - base, 0) + start
    rest = (source.read(at, at + limits.MIB) for at in range(end, source.stat.size, limits.MIB))
    return source.stat.size - end if any(data.strip(b"\0") for data in rest) else 0


def lazy_array(source: Source, dataset: Dataset, refusal: str | None = None) -> Array:
    if dataset.direct and dataset.offset is not None:
        return Contiguous(source, dataset.offset, dataset.shape, dataset.dtype)
    return Hdf5Array(source, dataset, refusal)


def read_scalar(value: Any) -> Any:
    """Return the one value of an attribute or a dataset that has only one, and anything else as it is."""
    return value.read().reshape(())[()] if isinstance(value, Array) and value.size == 1 else value


def read_text(value: Any) -> str | None:
    """Return the text of an attribute or a dataset that is one string, however that is stored."""
    return as_text(read_scalar(value))


def _find_arrays(group: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str, Any]]:
    for name, item in group.items():
        if isinstance(item, dict):
            yield from _find_arrays(item)
        elif isinstance(item, Dataset | np.ndarray):
            yield group, name, item
