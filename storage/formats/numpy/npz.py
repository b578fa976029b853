"""This module handles `.npz` files: a set of tensors, a recording as nirflow writes one, or other tools' activity."""

from typing import TYPE_CHECKING

from nirflow.storage.errors import DataError, UsageError
from nirflow.storage.files.source import Source
from nirflow.storage.formats.base import Format
from nirflow.storage.formats.compression import Compression
from nirflow.storage.formats.numpy import ml_dtypes
from nirflow.storage.formats.numpy.archive import is_npz, open_archive
from nirflow.storage.formats.tensors import sets
from nirflow.storage.model.document import Document
from nirflow.storage.model.numpy_notes import without_numpy_notes
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.writing import Draft, WriteOptions

if TYPE_CHECKING:
    from nirflow.storage.formats.numpy.activity import Activity


class Npz(Format):
    name = "npz"
    suffixes = (".npz",)
    kinds = ("recording", *sets.KINDS)
    needs_hints = True

    def recognises(self, source: Source) -> bool:
        return is_npz(source) and _activity(source) is None

    def read(self, source: Source) -> Document:
        from nirflow.storage.formats.numpy.layout import from_members

        archive = open_archive(source)
        _forget_parsed(source)
        document = ml_dtypes.from_raw(from_members(archive, self.name))
        are_parameters = archive.is_numbered and len(archive.arrays) > 1
        if not archive.is_ours and not are_parameters and any(array.ndim > 1 for array in archive.arrays.values()):
            document.assumed.append("the arrays are tensors; --dt and --axes would make a recording of them")
        return document

    def adapt(self, document: Document) -> Document:
        """Take only the tensors from another format of tensor sets, so that `np.load` shows nothing else."""
        is_kept = document.kind == "recording" or (document.kind == "tensors" and document.origin not in sets.FORMATS)
        return without_numpy_notes(document) if is_kept else sets.tensor_set(document, self.name)

    def draft(self, document: Document, options: WriteOptions, executor: Executor) -> Draft:
        from nirflow.storage.formats.numpy.layout import to_members
        from nirflow.storage.formats.numpy.write import NpzDraft

        level = _deflate_level(options)
        return NpzDraft(to_members(ml_dtypes.as_raw(document), executor), options.largest_block, level)


class NpzActivity(Format):
    """This format reads other tools' activity. It is written only to give back the file that a store was made from."""

    name = "npz-activity"
    suffixes = ()
    kinds = ("recording",)
    needs_hints = True

    @property
    def suffix(self) -> str:
        return Npz.suffixes[0]

    def recognises(self, source: Source) -> bool:
        return is_npz(source) and _activity(source) is not None

    def read(self, source: Source) -> Document:
        activity = _activity(source)
        assert activity is not None
        _forget_parsed(source)
        return activity.document(self.name)

    def draft(self, document: Document, options: WriteOptions, executor: Executor) -> Draft:
        from nirflow.storage.formats.numpy.restore import restore_members
        from nirflow.storage.formats.numpy.write import NpzDraft

        level = _deflate_level(options)
        if document.origin != self.name:
            raise DataError(f"only a store made from another tool's .npz file goes to {self.name}; use `--to npz`")
        return NpzDraft(restore_members(document), options.largest_block, level, is_ours=False)


def _deflate_level(options: WriteOptions) -> int | None:
    asked = Compression.parse(options.compression or "none")
    if asked.name not in ("gzip", "none"):
        raise UsageError(f"an .npz file takes the compression gzip or none, not {asked.name}")
    if asked.name == "none":
        return None
    return 4 if asked.level is None else asked.level


def _activity(source: Source) -> "Activity | None":
    from nirflow.storage.formats.numpy.activity import Activity

    def parse(source: Source) -> Activity | None:
        archive = open_archive(source)
        activity = None if archive.is_ours else Activity(archive, source)
        return activity if activity and activity.is_recording else None

    return source.parse_once("npz-activity", parse)


def _forget_parsed(source: Source) -> None:
    """Drop what was parsed. In a cycle with their source, the arrays would keep their temporary files for long."""
    for key in ("npz", "npz-activity"):
        source.parsed.pop(key, None)
