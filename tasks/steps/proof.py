"""This module proves a copy full, without trusting the reader that made it.

The copy is turned back into the form of its source. Then either the format's own library finds everything in the
source equal to that and nothing else in it, or the file that it makes has the source's SHA-256.
"""

import hashlib
import tempfile
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from attrs import evolve

from nirflow.storage.errors import DamageError, DataError, UsageError
from nirflow.storage.files.source import Source
from nirflow.storage.formats.open import Opened
from nirflow.storage.limits import MIB
from nirflow.storage.model.document import Document
from nirflow.storage.model.numpy_notes import without_numpy_notes
from nirflow.storage.model.provenance import Provenance, StageRecord
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.proof import contents, turn_back
from nirflow.storage.proof.contents import Contents
from nirflow.storage.writing import Draft, FileDraft, WriteOptions, Writing
from nirflow.tasks.checks.diff import first_difference, first_unequal
from nirflow.tasks.execution.engine import Engine


@dataclass(frozen=True)
class Proof:
    how: Literal["bytes", "values"]
    covers_copy: bool
    """If false, the copy also holds values that are derived from the source's, and that the proof has not seen."""


class Unproven(Exception):
    """The copy does not give its source back. The argument says why."""


def prove(original: Opened, copy: Document, stages: list[StageRecord], engine: Engine, executor: Executor) -> Proof:
    """Raise `Unproven` unless `copy`, which went through `stages`, is a full copy."""
    whole = turn_back.restore_grids(copy, stages, executor)
    copy = turn_back.without_additions(whole, stages)
    is_all = copy is whole
    if original.format.is_store:
        _require(
            first_difference(original.read_plainly(), copy, engine, executor), "zarr-python finds more or other values"
        )
        return Proof("values", covers_copy=is_all)
    both = without_numpy_notes(original.document), without_numpy_notes(copy)
    _require(first_difference(*both, engine, executor, values=False), "it is not what the file holds")
    draft = _as_source(original, copy, engine, executor)
    if (given := contents.list_draft(draft)) is not None:
        _compare(contents.list_file(original.source, given.library), given, engine, executor)
        return Proof("values", covers_copy=is_all and (given.library == "h5py" or not copy.extras))
    if not isinstance(draft, FileDraft) or not _gives_bytes(draft, original.source, executor):
        raise Unproven("the file does not come back byte for byte")
    return Proof("bytes", covers_copy=False)


def _require(difference: object, otherwise: str) -> None:
    if difference:
        raise Unproven(f"{otherwise}: {difference}")


def _as_source(original: Opened, copy: Document, engine: Engine, executor: Executor) -> Draft:
    """Plan the file that `--to source` would write."""
    provenance = replace(copy.provenance, hints=original.source.hints.given())
    document = evolve(copy, origin=original.document.origin, provenance=provenance)
    document = turn_back.undo_hints(document, original.document.declared)
    try:
        return original.format.draft(original.format.adapt(document), WriteOptions(engine.largest_block), executor)
    except DamageError:
        raise
    except (DataError, UsageError) as error:
        raise Unproven(f"the file cannot be written again: {error.cause}") from None


def _compare(found: Contents, given: Contents, engine: Engine, executor: Executor) -> None:
    there, back = (side.groups | side.arrays for side in (found, given))
    if lacking := found.others + [name for name in there if name not in back]:
        more = f", and {len(lacking) - 1:,} more" if len(lacking) > 1 else ""
        raise Unproven(f"it lacks {lacking[0]}{more}")
    if added := [name for name in back if name not in there]:
        raise Unproven(f"it would come back with {added[0]}, which the file does not have")
    for path, names in found.groups.items():
        if given.groups.get(path) != names:
            raise Unproven(f"{path} would not come back as a group with its names in their order")
    for name, array in found.arrays.items():
        other = given.arrays.get(name)
        if other is None or array.shape != other.shape or _described(array.dtype) != _described(other.dtype):
            raise Unproven(f"{name} would come back with another shape or type than {found.library} finds")
    pairs = [((name,), array, given.arrays[name]) for name, array in found.arrays.items()]
    _require(first_unequal(pairs, engine, executor), f"{found.library} finds other values")


def _described(dtype: np.dtype[Any]) -> object:
    """Add what comparing dtypes overlooks: an enumeration's names, and the encoding of text."""
    return dtype, dict(dtype.base.metadata or {}), [_described(dtype.base[name]) for name in dtype.base.names or ()]


def _gives_bytes(draft: FileDraft, source: Source, executor: Executor) -> bool:
    writing = Writing(executor, "", lambda _: None, lambda *_: None, lambda _: Provenance())
    with tempfile.NamedTemporaryFile(prefix="nirflow-") as file:
        draft.write(file.name, writing)
        with open(file.name, "rb") as written:
            back = hashlib.file_digest(written, "sha256")
    own = hashlib.sha256()
    for start in range(0, source.stat.size, 4 * MIB):
        own.update(source.read(start, start + 4 * MIB))
    return own.digest() == back.digest()
