"""This module reads Heidelberg's SHD and SSC, in which a sample has a row of times, a row of units and a label."""

from typing import Any

import numpy as np

from nirflow.storage.arrays.base import Array, Values
from nirflow.storage.errors import DataError
from nirflow.storage.files.source import Source
from nirflow.storage.formats.base import Format
from nirflow.storage.formats.hdf5 import archived, ragged
from nirflow.storage.formats.hdf5.layout import Hdf5Contents
from nirflow.storage.formats.hdf5.omitted import list_untaken
from nirflow.storage.formats.hdf5.read import read_tree
from nirflow.storage.formats.spikes import columns
from nirflow.storage.model.document import SAMPLE_COLUMNS, Document

_TIMES, _UNITS = "/spikes/times", "/spikes/units"
_PYTABLES = ("CLASS", "VERSION", "TITLE", "FLAVOR", "EXTDIM", "FILTERS", "PYTABLES_FORMAT_VERSION")


class Heidelberg(Format):
    name = "heidelberg"
    suffixes = (".h5.gz", ".h5.zip")

    def recognises(self, source: Source) -> bool:
        file = read_tree(source)
        return archived.holds_hdf5(source) if file is None else _has_rows(file)

    def read(self, source: Source) -> Document:
        if read_tree(source) is not None:
            return self._read(source)
        unpacked = archived.Unpacked(source)
        try:
            return self._read(unpacked)
        except BaseException:
            unpacked.discard()
            raise

    def _read(self, source: Source) -> Document:
        file = read_tree(source)
        source.parsed.clear()
        if file is None or not _has_rows(file):
            raise DataError("of packed HDF5 files only Heidelberg's are read, and this has no /spikes/times; unpack it")
        for path, kinds, what in ((_TIMES, "f", "seconds as floats"), (_UNITS, "iu", "integers")):
            if path not in file.rows or file.rows[path].dtype.kind not in kinds:
                raise DataError(f"this Heidelberg file has no {path} with a row of {what} for each sample")
        times, units = ragged.open_ragged(source, [file.rows[_TIMES], file.rows[_UNITS]])
        _check_paired(np.diff(times.starts), np.diff(units.starts))
        unit = columns.unit_of(file, _TIMES, 1.0, source.hints)
        train = columns.SpikeTrain(units, times, unit, times.starts)
        document = columns.to_recording({columns.NODE: train}, source.hints, self.name)
        _add_extras(document, file, len(times.starts) - 1)
        return document


def _has_rows(file: Hdf5Contents) -> bool:
    return _TIMES in file.rows or _UNITS in file.rows


def _check_paired(times: Values, units: Values) -> None:
    if len(times) != len(units):
        raise DataError(f"{_TIMES} has {len(times):,} samples, but {_UNITS} has {len(units):,}")
    if (unequal := times != units).any():
        at = int(unequal.argmax())
        raise DataError(f"sample {at} has {times[at]:,} times in {_TIMES}, but {units[at]:,} units in {_UNITS}")


def _add_extras(document: Document, file: Hdf5Contents, samples: int) -> None:
    """Make columns of the labels, and of what /extra has for each sample. Carry the rest of /extra as it is."""
    sample_columns, taken = {}, [_TIMES, _UNITS]
    if isinstance(labels := file.root.get("labels"), Array) and labels.ndim:
        sample_columns["labels"] = labels
        taken.append("/labels")
    if isinstance(extra := file.root.get("extra"), dict):
        taken.append("/extra")
        rest: dict[str, Any] = {}
        for name, item in extra.items():
            # The keys are the names of the classes, even if there are as many of those as samples.
            if isinstance(item, Array) and item.shape[:1] == (samples,) and name not in ("keys", "labels"):
                sample_columns[name] = item
            else:
                rest[name] = item
        if rest:
            document.extras["members"] = {"/extra": rest}
    if sample_columns:
        document.extras[SAMPLE_COLUMNS] = sample_columns
    document.left_out = list_untaken(file, taken, _PYTABLES)
