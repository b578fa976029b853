"""This module has h5py make a file's groups, attributes and datasets, but for the values written block by block."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

import h5py
import numpy as np

from nirflow.storage.arrays import regions
from nirflow.storage.arrays.base import Array, Values
from nirflow.storage.formats.compression import Compression
from nirflow.storage.formats.hdf5.layout import EMPTY, FLAG, Hdf5Contents, child, encode_text
from nirflow.storage.formats.hdf5.values import text_as_bytes


@dataclass(frozen=True)
class Skeleton:
    tree: Hdf5Contents
    chunks: dict[str, regions.Shape]
    """This has, by path, the chunk's shape of each dataset that is left empty."""
    compression: Compression

    @contextmanager
    def create(self, disk: IO[bytes]) -> Iterator[Any]:
        """Yield the `h5py.File`, with room for the user block."""
        user_block_size = 0 if self.tree.user_block is None else self.tree.user_block.size
        with h5py.File(disk, "w", track_order=True, rdcc_nbytes=0, userblock_size=user_block_size) as file:
            self._add_members(file, self.tree.root, "/")
            yield file

    def _add_members(self, group: Any, members: dict[str, Any], path: str) -> None:
        self._add_attributes(group, path)
        for name, item in members.items():
            where, key = child(path, name), name if name.isprintable() else encode_text(name)
            if isinstance(item, dict):
                self._add_members(group.create_group(key, track_order=True), item, where)
                continue
            # Only a dataset that tracks the order of its attributes keeps that, and can have one of over 64 KiB.
            settings: dict[str, Any] = {"track_order": where in self.tree.attributes}
            if where in self.tree.fill_values:
                settings["fillvalue"] = self.tree.fill_values[where].read()[0]
            if where in self.tree.chunking:
                chunk, largest = self.tree.chunking[where]
                settings |= {"chunks": tuple(chunk), "maxshape": tuple(None if most < 0 else most for most in largest)}
            if where in self.chunks:
                settings |= _filter_settings(self.compression, settings.get("chunks", self.chunks[where]), item.dtype)
                settings |= {"shape": item.shape, "dtype": h5py_dtype(item.dtype)}
            else:
                settings["data"] = _as_written(item)
            self._add_attributes(group.create_dataset(key, **settings), where)

    def _add_attributes(self, item: Any, path: str) -> None:
        for name, value in self.tree.attributes.get(path, {}).items():
            key = name if name.isprintable() else encode_text(name)
            if not isinstance(value, dict):
                item.attrs.create(key, _as_written(value))
            elif EMPTY in value:
                item.attrs.create(key, h5py.Empty(_as_written(value[EMPTY]).dtype))
            else:
                bits, scalar = h5py.h5t.STD_B8LE, h5py.h5s.create(h5py.h5s.SCALAR)
                h5py.h5a.create(item.id, encode_text(name), bits, scalar).write(np.array(value[FLAG], np.uint8), bits)


def _as_written(array: Array) -> Values:
    return text_as_bytes(array) if array.is_text else np.asarray(array.read().view(h5py_dtype(array.dtype)))


def h5py_dtype(dtype: np.dtype[Any]) -> Any:
    """Return the dtype with dates and durations, which HDF5 lacks, as opaque values that are tagged with theirs."""
    if dtype.names and dtype.fields:
        formats = [h5py_dtype(dtype[name]) for name in dtype.names]
        offsets = [dtype.fields[name][1] for name in dtype.names]
        return np.dtype({"names": dtype.names, "formats": formats, "offsets": offsets, "itemsize": dtype.itemsize})
    if dtype.subdtype:
        return np.dtype((h5py_dtype(dtype.base), dtype.shape))
    return h5py.opaque_dtype(dtype) if dtype.kind in "Mm" else dtype


def _filter_settings(compression: Compression, chunk: regions.Shape, dtype: np.dtype[Any]) -> dict[str, Any]:
    # szip works on blocks of 8 numbers of up to 64 bits.
    unfit = compression.name == "szip" and (math.prod(chunk) < 8 or dtype.kind not in "biuf" or dtype.itemsize > 8)
    if compression.name == "none" or not chunk or unfit:
        return {}
    return {"chunks": chunk, "compression": compression.name, "compression_opts": compression.level}
