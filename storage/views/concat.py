"""This module joins pieces of recordings into one recording, if they fit together."""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

from nirflow.storage.arrays.base import Array, Converted, InMemory
from nirflow.storage.arrays.concat import Concatenated, Ones
from nirflow.storage.errors import DataError
from nirflow.storage.model.document import NEURON_COLUMNS, SAMPLE_COLUMNS, Document, Path, show_path
from nirflow.storage.model.observables import Events, Grid
from nirflow.storage.model.signature import Agreement, mismatch, signature
from nirflow.storage.model.time import seconds
from nirflow.storage.views.infer_kind import is_silent, pulses_to_counts

_REMEDIES = {
    "observables": "only equal names are joined; if all have some, choose those with --nodes and --observables",
    "form": "give them one with --stage to-events or --stage to-grid",
    "kind": "say which it is with --spikes or --signal",
    "dt": "give them one with --stage to-grid:dt=...",
    "steps": "choose a window that all cover with --time, or give --t-max for files that do not say when they end",
    "neurons": "for files that do not say how many they have, give --neurons, or a camera's --sensor",
    "time type": "widening times would change which step some are in; use --stage to-grid:dt=...",
}
_ASSUMPTIONS = 3  # that a result names


# The reprs of this class and of `Common` go into the keys of stored exports, so their names and fields must stay.
@dataclass
class _Shared:
    """This holds what one observable is like in all pieces."""

    agreement: Agreement = field(default_factory=Agreement)
    end: float = -np.inf
    ends_differ: bool = False
    clock: dict[str, Any] = field(default_factory=dict)
    """For events, this has the `dt` that all have and a `grid_dtype` that holds the grids of all, or None for each."""
    time_unit: float | None = None
    has_bare: bool = False
    has_pulses: bool = False
    """If true, some are spikes of the height 1/dt."""
    others: list[Grid | Events] = field(default_factory=list, repr=False)

    @functools.cached_property
    def needs_counts(self) -> bool:
        """Tell, once all are added, whether pulses lie beside other spikes, which have another scale."""
        return self.has_pulses and not all(map(is_silent, self.others))

    def add(self, item: Grid | Events) -> None:
        if pulses_to_counts(item) is item:
            self.others.append(item)
        else:
            self.has_pulses = True
        if isinstance(item, Events):
            if item.time.size or "time type" not in self.agreement.known:
                self.time_unit = item.time_unit
            self.has_bare |= item.value is None
            self.ends_differ |= bool(self.clock) and item.t_max != self.end
            self.end = max(self.end, item.t_max)
            self._add_clock(item.dt, item.grid_dtype)
        self.agreement.add(item)

    def _add_clock(self, dt: float | None, grid_dtype: str | None) -> None:
        before = self.clock or {"dt": dt, "grid_dtype": grid_dtype}
        if before["dt"] != dt:
            dt = grid_dtype = None
        elif not (before["grid_dtype"] and grid_dtype):
            grid_dtype = None
        elif before["grid_dtype"] != grid_dtype:
            grid_dtype = np.result_type(before["grid_dtype"], grid_dtype).name
        self.clock = {"dt": dt, "grid_dtype": grid_dtype}


@dataclass
class Common:
    """This holds the types and shapes that suit all the pieces that were added, so that all parts are alike."""

    observables: dict[Path, _Shared] = field(default_factory=dict)
    dtypes: dict[tuple[Path, str], np.dtype[Any]] = field(default_factory=dict)
    facts: dict[tuple[Path, str], Any] = field(default_factory=dict, repr=False)
    said_by: dict[tuple[Path, str], str] = field(default_factory=dict, repr=False)
    """This names the first piece from which each fact is known."""
    _widths: dict[tuple[Path, str], set[np.dtype[Any]]] = field(default_factory=dict, repr=False)

    def add(self, name: str, document: Document) -> None:
        """Add a piece, or refuse it if it does not fit those before it."""
        facts, observables = _facts(document), observables_of(document)
        for (path, what), expected in self.facts.items():
            if (found := facts.get((path, what))) != expected:
                raise self._mismatch_error(path, what, found, expected)
        for path, shared in self.observables.items():
            own = signature(observables[path])
            if wrong := mismatch(_ignoring_values(own), _ignoring_values(shared.agreement.known)):
                raise self._mismatch_error(path, *wrong)
            if wrong := shared.agreement.other_gaps(observables[path]):
                cause = f"{show_path(path)} has the values {wrong.found}, but others have those {wrong.expected}"
                raise DataError(f"{cause}; give them one form with --stage to-grid:dt=...")
        self.facts = facts
        said = list(facts)
        for path, item in observables.items():
            shared = self.observables.setdefault(path, _Shared())
            has_times = "time type" in shared.agreement.known
            shared.add(item)
            said += [(path, what) for what in shared.agreement.known]
            if not has_times:  # without events, the type of the times says nothing
                self._widths.pop((path, "time"), None)
            for role, column in item.columns.items():
                if role != "time" or column.size or not has_times:
                    self._widen(path, role, column.dtype)
        for label, column in document.sample_columns.items():
            self._widen((label,), "rows", column.dtype)
        self.said_by = dict.fromkeys(said, name) | self.said_by

    def join(self, named: Sequence[tuple[str, Document]]) -> Document:
        """Put pieces that were added end to end."""
        documents = [document for _, document in named]
        first, all_observables = documents[0], list(map(observables_of, documents))
        columns = {
            name: _end_to_end([document.sample_columns[name] for document in documents], self.dtypes[(name,), "rows"])
            for name in first.sample_columns
        }

        def join(path: Path, leaf: Grid | Events) -> Grid | Events:
            items, shared = [observables[path] for observables in all_observables], self.observables[path]
            if shared.needs_counts:
                items = [cast("Grid | Events", pulses_to_counts(item)) for item in items]
            if isinstance(leaf, Grid):
                data = _end_to_end([item.columns["data"] for item in items], self.dtypes[path, "data"])
                return replace(leaf, data=data, kind=shared.agreement.kind)
            events = cast(list[Events], items)
            if shared.ends_differ:
                ends = np.repeat([seconds(item.t_max) for item in events], [item.n_samples for item in events])
                columns.setdefault("t_max", InMemory(ends))
            return self._join_events(events, path)

        tree = first.mapped(join).tree
        left_out = list(dict.fromkeys(what for document in documents for what in document.left_out))
        assumed = [f"in {name} {what}" for name, document in named for what in document.assumed]
        if len(assumed) > _ASSUMPTIONS:
            assumed[_ASSUMPTIONS:] = [f"and {len(assumed) - _ASSUMPTIONS:,} more"]
        return Document("recording", tree, first.extras | {SAMPLE_COLUMNS: columns}, left_out=left_out, assumed=assumed)

    def has_duration(self) -> bool:
        """Tell whether any observable lasts at all."""
        return any(not -np.inf < shared.end <= shared.agreement.known["start"] for shared in self.observables.values())

    def _join_events(self, items: Sequence[Events], path: Path) -> Events:
        """Join events. Beside events with values, a bare one gets the value 1, which is what it adds to a grid."""
        shared, changed = self.observables[path], dict[str, Any]()
        for name in ("idx", "time", "value"):
            if (dtype := self.dtypes.get((path, name))) is not None:
                if name == "value" and shared.has_bare and shared.clock["grid_dtype"] and dtype.itemsize < 8:
                    dtype = np.result_type(dtype, shared.clock["grid_dtype"])  # it must hold their counts too
                parts = [item.per_event.get(name, Ones(item.idx.size, dtype)) for item in items]
                changed[name] = _end_to_end(parts, dtype)
        widths = [item.width for item in items if item.width is not None]
        offsets = np.append(0, np.concatenate([np.diff(item.starts) for item in items]).cumsum())
        changed |= shared.clock | {"width": max(widths, default=None), "fills": None, "bounds": None}
        changed |= {"t_max": shared.end, "time_unit": shared.time_unit, "kind": shared.agreement.kind}
        return replace(items[0], offsets=InMemory(offsets), **changed)

    def _widen(self, path: Path, name: str, dtype: np.dtype[Any]) -> None:
        if dtype not in (found := self._widths.setdefault((path, name), set())):
            self.dtypes[path, name] = _common_dtype(found | {dtype}, path)
            found.add(dtype)

    def _mismatch_error(self, path: Path, what: str, found: Any, expected: Any) -> DataError:
        other = self.said_by[path, what]
        if what == "values":
            return DataError(f"its neurons differ from those of {other} in the column {show_path(path)}")
        remedy = f"; {_REMEDIES[what]}" if what in _REMEDIES else ""
        subject = show_path(path) if path else "it"
        return DataError(f"{subject} has the {what} {found}, but {expected} in {other}{remedy}")


def observables_of(document: Document) -> dict[Path, Grid | Events]:
    """Return the observables of a recording that has no padded events, by path."""
    return {path: leaf for path, leaf in document.leaves() if isinstance(leaf, Grid | Events)}


def unjoinable_extras(document: Document) -> list[str]:
    """Name what a recording's `extras` hold besides its columns, which has no place in a joined recording."""
    extras = document.extras
    named = [*extras.get("members", {}), *(f"the attributes of {path}" for path in extras.get("attributes", {}))]
    known = (SAMPLE_COLUMNS, NEURON_COLUMNS, "members", "attributes", "order")  # an order of names is no content
    return named + [f"the source's {key} metadata" for key in extras if key not in known]


def _ignoring_values(said: dict[str, Any]) -> dict[str, Any]:
    return said | {"form": said["form"].removeprefix("valued ")}


def _facts(document: Document) -> dict[tuple[Path, str], Any]:
    """Return what has to be equal besides the observables' signatures."""
    observables = observables_of(document)
    by_neuron = {(node, name): c for node, columns in document.neuron_columns.items() for name, c in columns.items()}
    facts: dict[tuple[Path, str], Any] = {
        ((), "observables"): sorted(map(show_path, observables)),
        ((), "exact names"): sorted(map(repr, observables)),
        ((), "sample columns"): sorted(document.sample_columns),
        ((), "neuron columns"): sorted(map(show_path, by_neuron)),
    }
    for path, item in observables.items():
        facts[path, "padding mark"] = int(item.no_event) if isinstance(item, Events) and item.are_rows else -1
    for name, column in document.sample_columns.items():
        facts[(name,), "rows"] = f"{'text' if column.dtype.kind in 'OSU' else 'numbers'} of shape {column.shape[1:]}"
    for path, column in by_neuron.items():
        facts[path, "values"] = hashlib.sha256(repr(column.read().tolist()).encode()).digest()
    return facts


def _common_dtype(dtypes: set[np.dtype[Any]], path: Path) -> np.dtype[Any]:
    if any(dtype.kind in "OSU" for dtype in dtypes):
        return np.dtype(object)
    common = np.result_type(*dtypes) if len(dtypes) > 1 else next(iter(dtypes))
    if common.kind in "fc" and any(dtype.kind in "iu" and dtype.itemsize == 8 for dtype in dtypes):
        names = ", ".join(sorted(map(str, dtypes)))
        raise DataError(f"no type holds all of {names} in {show_path(path)}; use `--stage cast`")
    return common


def _end_to_end(arrays: Sequence[Array], common: np.dtype[Any]) -> Array:
    if common.hasobject:
        values = np.concatenate([array.read().astype(object) for array in arrays])
        texts = [item.decode(errors="backslashreplace") if isinstance(item, bytes) else item for item in values.flat]
        return InMemory(np.array(texts, object).reshape(values.shape))
    return Concatenated([array if array.dtype == common else Converted(array, common) for array in arrays])
