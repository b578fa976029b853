"""Pieces of recordings as one recording, if they fit together."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from nirflow.storage.array import Array, Converted, InMemory
from nirflow.storage.document import SAMPLE_COLUMNS, Document, Path, show
from nirflow.storage.errors import DataError
from nirflow.storage.joined import Joined
from nirflow.storage.observables import Events, Grid
from nirflow.storage.timing.steps import seconds
from nirflow.tasks.export.pieces import Piece

_REMEDIES = {
    "observables": "only equal names are joined; if all have some, choose those with --nodes and --observables",
    "form": "give them one with --stage to-events or --stage to-grid",
    "dt": "give them one with --stage to-grid:dt=...",
    "steps": "choose a window that all cover with --time, or give --t-max for files that do not say when they end",
    "neurons": "for files that do not say how many they have, give --neurons",
    "time type": "widening times would change which step some are in; use --stage to-grid:dt=...",
}


@dataclass(frozen=True)
class Widest:
    """What suits all sources, so that all parts are alike."""

    dtypes: dict[tuple[Path, str], np.dtype[Any]]
    ends: dict[Path, tuple[float, bool]]
    """For events: the latest `t_max`, and whether any source has another."""


def misfit(piece: Piece, first: Piece) -> str | None:
    """Why `piece` cannot be joined to `first`."""
    ours, theirs = _facts(piece), _facts(first)
    for path, what in theirs:
        if (found := ours.get((path, what))) != (expected := theirs[path, what]):
            remedy = f"; {_REMEDIES[what]}" if what in _REMEDIES else ""
            subject = f"{show(path)} has" if path else "it has"
            if isinstance(expected, bytes):
                return f"its neurons differ from those of {first.name} in the column {show(path)}"
            return f"{subject} the {what} {found}, but {expected} in {first.name}{remedy}"
    return None


def _facts(piece: Piece) -> dict[tuple[Path, str], Any]:
    """What has to be equal. Other differences, as in the width of an integer, are bridged without loss."""
    document, observables = piece.document, piece.observables
    by_neuron = {(node, name): c for node, columns in document.neuron_columns.items() for name, c in columns.items()}
    facts: dict[tuple[Path, str], Any] = {
        ((), "observables"): sorted(map(show, observables)),
        ((), "sample columns"): sorted(document.sample_columns),
        ((), "neuron columns"): sorted(map(show, by_neuron)),
    }
    for path, item in observables.items():
        own: dict[str, Any]
        if isinstance(item, Grid):
            own = {"form": "grid", "dt": seconds(item.dt), "steps": item.n_steps, "neurons": item.neuron_shape}
        else:
            own = {"form": "events" if item.value is None else "valued events", "neurons": int(item.n_neurons)}
            own |= {
                "time type": f"{item.time.dtype.name}" + (f" ticks of {item.time_unit} s" if item.time_unit else "")
            }
            own |= {"padding mark": int(item.no_event) if item.width is not None else -1}
        facts |= {(path, what): value for what, value in (own | {"start": seconds(item.t0)}).items()}
    for name, column in document.sample_columns.items():
        facts[(name,), "rows"] = f"{'text' if column.dtype.kind in 'OSU' else 'numbers'} of shape {column.shape[1:]}"
    return facts | {(path, "values"): repr(column.read().tolist()).encode() for path, column in by_neuron.items()}


def widest(pieces: Sequence[Piece]) -> Widest:
    found: dict[tuple[Path, str], set[Any]] = collections.defaultdict(set)
    for piece in pieces:
        for name, column in piece.document.sample_columns.items():
            found[(name,), "rows"].add(column.dtype)
        for path, item in piece.observables.items():
            for name, column in item.columns.items():
                found[path, name].add(column.dtype)
            found[path, "t_max"].update([item.t_max] if isinstance(item, Events) else [])
    ends = {path: (max(own), len(own) > 1) for (path, name), own in found.items() if name == "t_max" and own}
    return Widest({key: _holding(own, key[0]) for key, own in found.items() if key[1] != "t_max"}, ends)


def _holding(dtypes: set[np.dtype[Any]], path: Path) -> np.dtype[Any]:
    if any(dtype.kind in "OSU" for dtype in dtypes):
        return np.dtype(object)
    common = np.result_type(*dtypes) if len(dtypes) > 1 else next(iter(dtypes))
    if common.kind in "fc" and any(dtype.kind in "iu" and dtype.itemsize == 8 for dtype in dtypes):
        raise DataError(f"no type holds all of {', '.join(sorted(map(str, dtypes)))} in {show(path)}; use --stage cast")
    return common


def joined(pieces: Sequence[Piece], common: Widest) -> Document:
    """They fit together."""
    first, all_observables = pieces[0].document, [piece.observables for piece in pieces]
    columns = {
        name: _end_to_end([piece.document.sample_columns[name] for piece in pieces], common.dtypes[(name,), "rows"])
        for name in first.sample_columns
    }

    def join(path: Path, leaf: Grid | Events) -> Grid | Events:
        items = [observables[path] for observables in all_observables]
        if isinstance(leaf, Grid):
            return replace(
                leaf, data=_end_to_end([item.columns["data"] for item in items], common.dtypes[path, "data"])
            )
        events = cast(list[Events], items)
        if common.ends[path][1]:
            ends = np.repeat([seconds(item.t_max) for item in events], [item.n_samples for item in events])
            columns.setdefault("t_max", InMemory(ends))
        return _events(events, path, common)

    tree = first.mapped(lambda path, leaf: join(path, leaf)).tree
    left_out = list(dict.fromkeys(what for piece in pieces for what in piece.document.left_out))
    assumed = [f"in {piece.name} {what}" for piece in pieces for what in piece.document.assumed][:3]
    return Document("recording", tree, first.extras | {SAMPLE_COLUMNS: columns}, left_out=left_out, assumed=assumed)


def _events(items: Sequence[Events], path: Path, common: Widest) -> Events:
    first = items[0]
    changed: dict[str, Any] = {
        c: _end_to_end([item.per_event[c] for item in items], common.dtypes[path, c]) for c in first.per_event
    }
    if len({(item.dt, item.grid_dtype, item.neuron_shape) for item in items}) > 1:
        changed |= {"dt": None, "grid_dtype": None, "neuron_shape": ()}
    widths = [item.width for item in items if item.width is not None]
    offsets = np.append(0, np.concatenate([np.diff(item.starts) for item in items]).cumsum())
    changed |= {"width": max(widths, default=None), "fills": None, "bounds": None}
    return replace(first, offsets=InMemory(offsets), t_max=common.ends[path][0], **changed)


def _end_to_end(arrays: Sequence[Array], common: np.dtype[Any]) -> Array:
    if common.hasobject:
        values = np.concatenate([array.read().astype(object) for array in arrays])
        texts = [item.decode(errors="backslashreplace") if isinstance(item, bytes) else item for item in values.flat]
        return InMemory(np.array(texts, object).reshape(values.shape))
    return Joined([array if array.dtype == common else Converted(array, common) for array in arrays])
