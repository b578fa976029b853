"""What one source gives to an export, and how the pieces are dealt into parts."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nirflow.storage.array import Array, InMemory
from nirflow.storage.document import NEURON_COLUMNS, SAMPLE_COLUMNS, Document, Path, show
from nirflow.storage.errors import DataError
from nirflow.storage.observables import Events, Grid, PaddedEvents
from nirflow.storage.padding import all_unpadded
from nirflow.tasks.checks.recording import check_columns
from nirflow.tasks.export.patterns import Condition, repeated
from nirflow.tasks.stages.base import Applied, Context, Stage
from nirflow.tasks.stages.select import Select
from nirflow.tasks.transform import applied, keeps_all


@dataclass(frozen=True)
class Piece:
    """Samples of one source. Its document holds only observables, none of them padded, and columns."""

    name: str
    identity: object
    """Changes whenever its content does; None if nothing says when that is."""
    document: Document
    stored: float
    """Its share of the source's bytes."""
    is_whole: bool

    @property
    def observables(self) -> dict[Path, Grid | Events]:
        return {path: leaf for path, leaf in self.document.leaves() if isinstance(leaf, Grid | Events)}

    @property
    def n_samples(self) -> int:
        return self.document.sample_columns["source_index"].shape[0]

    def sizes(self) -> NDArray[np.int64]:
        """The bytes of values in each sample."""
        sizes = np.zeros(self.n_samples, np.int64)
        for item in self.observables.values():
            if isinstance(item, Grid):
                sizes += item.data.nbytes // max(1, item.n_samples)
            else:
                sizes += np.diff(item.starts) * sum(column.dtype.itemsize for column in item.per_event.values())
        return sizes

    def cut(self, samples: range, context: Context) -> "Piece":
        if len(samples) == self.n_samples:
            return self
        document = Select(samples=samples).run(self.document, context, {})
        stored = self.stored * len(samples) / self.n_samples
        return replace(self, identity=self.identity and (self.identity, samples), document=document, stored=stored)


def picked(
    document: Document,
    columns: dict[str, str | int],
    select: Select,
    where: Sequence[Condition],
    edits: Sequence[Stage],
    context: Context,
) -> tuple[Document, bool]:
    """The chosen part of a source, with `columns` for all its samples, and whether that is all of it."""
    document = Select(nodes=select.nodes, observables=select.observables).run(document, context, dropped := Applied())
    document = _labelled(_observables_only(document), columns)
    document, records = applied(document, [replace(select, nodes=None, observables=None)], context)
    if where:
        keep = np.logical_and.reduce([condition.holds(_column(document, condition.column)) for condition in where])
        if not keep.all():
            document, more = applied(document, [Select(samples=np.flatnonzero(keep).tolist() or "0:0")], context)
            records += more
    document, more = applied(document, edits, context)
    document = all_unpadded(document, context.engine)
    return document, not (dropped or document.left_out) and all(keeps_all(record, True) for record in records + more)


def _observables_only(document: Document) -> Document:
    left_out = [*document.left_out, *document.extras.get("members", {})]
    left_out += [f"the attributes of {path}" for path in document.extras.get("attributes", {})]

    def pruned(tree: dict[Any, Any], path: Path) -> dict[Any, Any]:
        kept = type(tree)()
        for name, item in tree.items():
            if isinstance(item, dict | Grid | Events | PaddedEvents):
                kept[name] = pruned(item, (*path, name)) if isinstance(item, dict) else item
            else:
                left_out.append(show((*path, name)))
        return kept

    extras = {key: document.extras[key] for key in (SAMPLE_COLUMNS, NEURON_COLUMNS) if key in document.extras}
    return replace(document, tree=pruned(document.tree, ()), extras=extras, left_out=left_out)


def _labelled(document: Document, columns: dict[str, str | int]) -> Document:
    """A source that is itself an export keeps the origins that it has."""
    counts = {show(path): leaf.n_samples for path, leaf in document.leaves() if not isinstance(leaf, Array)}
    if len(set(counts.values())) != 1:
        found = ", ".join(f"{path} has {count}" for path, count in list(counts.items())[:10]) or "it has none"
        raise DataError(f"its observables must have one number of samples, but {found}")
    for wrong in check_columns(document):
        raise DataError(f"{wrong.path}: {wrong.message}")
    count, own = max(counts.values()), document.sample_columns
    if taken := own.keys() & columns.keys() - {"source_file"}:
        raise DataError(f"it already has a column {min(taken)}; give the pattern's field another name")
    added = {name: InMemory(repeated(field, count)) for name, field in columns.items()}
    added["source_index"] = InMemory(np.arange(count))
    return replace(document, extras=document.extras | {SAMPLE_COLUMNS: added | own})


def _column(document: Document, name: str) -> NDArray[Any]:
    if name not in document.sample_columns:
        raise DataError(f"it has no column {name} to filter on; there are {', '.join(document.sample_columns)}")
    return document.sample_columns[name].read()


def dealt(pieces: Sequence[Piece], nbytes: int | None, samples: int | None, context: Context) -> Iterator[list[Piece]]:
    """Parts of at most so many bytes of values and so many samples, but of at least one sample."""
    firsts = [0, *itertools.accumulate(piece.n_samples for piece in pieces)]
    ends = np.append(0, np.concatenate([piece.sizes() for piece in pieces]).cumsum())
    start = 0
    while start < firsts[-1]:
        fitting = int(np.searchsorted(ends, ends[start] + nbytes, "right")) - 1 if nbytes else firsts[-1]
        stop = max(start + 1, min(fitting, start + (samples or firsts[-1])))
        low, high = np.searchsorted(firsts, [start, stop - 1], "right") - 1
        yield [
            pieces[i].cut(range(max(start, firsts[i]) - firsts[i], min(stop, firsts[i + 1]) - firsts[i]), context)
            for i in range(low, high + 1)
        ]
        start = stop
