"""Compares a source with a store that an earlier generation of the readers made of it.

Today's readers keep more beside the values, and say more about them. A store that lacks this is no full copy, but it
is not wrong either, so it neither fails a job nor has to be replaced.
"""

from dataclasses import replace
from typing import Any

from nirflow.storage.document import Document, Path, show
from nirflow.storage.npy.record import without_notes
from nirflow.storage.observables import Events, Observable
from nirflow.tasks.report import Result


def comparable(source: Document, copy: Document, result: Result) -> tuple[Document, Document]:
    """Gives both with only what such a store can have, and notes in `result` what it lacks."""
    if not copy.is_from_earlier_readers:
        return source, copy
    stored = dict(copy.leaves())
    if source.origin == "npy" and not any(isinstance(leaf, Events) for _, leaf in source.leaves()):
        source = without_notes(source)  # a lone grid goes back by the axes in the store's provenance

    def as_stored(path: Path, leaf: Any) -> Any:
        other = stored.get(path)
        if isinstance(leaf, Events) and isinstance(other, Events) and other.dt is None:
            leaf = replace(leaf, dt=None)
        is_declared = "kind" in source.declared.get(show(path), {})
        if isinstance(leaf, Observable) and isinstance(other, Observable) and not is_declared:
            leaf = replace(leaf, kind=other.kind)
        return leaf

    lacking: list[Path] = []
    ours, theirs = _shared(source.extras, copy.extras, (), lacking), _shared(copy.extras, source.extras, (), [])
    if lacking:
        result.falls_short(f"the release that made it did not keep {show(lacking[0])}; convert it with --overwrite")
    return replace(source.mapped(as_stored), extras=ours), replace(copy, extras=theirs)


def _shared(own: Any, other: Any, path: Path, dropped: list[Path]) -> Any:
    """Gives the part of `own` that `other` has too, and adds the paths of the rest to `dropped`."""
    if not (isinstance(own, dict) and isinstance(other, dict)):
        return own
    dropped += [(*path, key) for key in own if key not in other]
    return {key: _shared(item, other[key], (*path, key), dropped) for key, item in own.items() if key in other}
