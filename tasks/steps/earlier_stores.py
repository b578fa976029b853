"""This module compares a source with a store that an earlier generation of the readers made of it.

Today's readers keep more beside the values, and say more about them. A store that lacks this is no full copy, but it
is not wrong either, so it neither fails a job nor has to be replaced.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from attrs import evolve

from nirflow.storage.arrays.base import SLAB, Array, Values
from nirflow.storage.arrays.regions import Region
from nirflow.storage.model.document import Document, Path, show_path
from nirflow.storage.model.numpy_notes import without_numpy_notes
from nirflow.storage.model.observables import Events, Observable
from nirflow.tasks.run.report import Result

LACKS = "an earlier release made it, which kept less of the file; convert it again with --overwrite"


def comparable(source: Document, copy: Document, result: Result) -> tuple[Document, Document]:
    """Return both with only what such a store can have, and note in `result` what it lacks."""
    if not copy.provenance.is_from_earlier_readers:
        return source, copy
    stored = dict(copy.leaves())
    is_listed = any(isinstance(leaf, Events) and not leaf.grid_dtype for _, leaf in source.leaves())
    if source.origin == "npy" and not is_listed:
        source = without_numpy_notes(source)  # a lone grid goes back by the axes in the store's provenance

    def as_stored(path: Path, leaf: Any) -> Any:
        other = stored.get(path)
        if isinstance(leaf, Events) and isinstance(other, Events):
            leaf = replace(leaf, dt=leaf.dt if other.dt else None)
            if source.origin != "h5" and leaf.time.dtype == other.time.dtype == np.float64:
                leaf = _as_rounded(leaf, other)
        is_declared = "kind" in source.declared.get(show_path(path), {})
        if isinstance(leaf, Observable) and isinstance(other, Observable) and not is_declared:
            leaf = replace(leaf, kind=other.kind)
        return leaf

    lacking: list[Path] = []
    ours, theirs = _shared(source.extras, copy.extras, (), lacking), _shared(copy.extras, source.extras, (), [])
    if lacking:
        result.mark_partial(LACKS)
    return evolve(source.mapped(as_stored), extras=ours), evolve(copy, extras=theirs)


def _as_rounded(events: Events, stored: Events) -> Events:
    """Accept the stored times where they differ in their last bits, as earlier readers rounded other units."""
    if events.time.shape != stored.time.shape:
        return events
    t_max = stored.t_max if math.isclose(events.t_max, stored.t_max, rel_tol=1e-12) else events.t_max
    return replace(events, time=_Near(events.time, stored.time), t_max=t_max)


class _Near(Array):
    """This array has the `stored` times where they lie within a few ulps of `own`, and else those."""

    def __init__(self, own: Array, stored: Array) -> None:
        super().__init__(own.shape, own.dtype, own.block, own.min_read_bytes + stored.min_read_bytes + 4 * SLAB)
        self.own, self.stored = own, stored

    def read_into(self, region: Region, out: Values) -> None:
        for box, within in self.slabs(region):
            own, stored = self.own.read(box), self.stored.read(box)
            out[within] = np.where(np.isclose(own, stored, rtol=2**-50, atol=0), stored, own)


def _shared(own: Any, other: Any, path: Path, dropped: list[Path]) -> Any:
    """Return the part of `own` that `other` has too, and add the paths of the rest to `dropped`."""
    if not (isinstance(own, dict) and isinstance(other, dict)):
        return own
    dropped += [(*path, key) for key in own if key not in other]
    return {key: _shared(item, other[key], (*path, key), dropped) for key, item in own.items() if key in other}
