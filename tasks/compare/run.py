"""This module compares every pair of observables of two recordings."""

from dataclasses import replace

from nirflow.storage.arrays.base import Array
from nirflow.storage.errors import DataError, naming
from nirflow.storage.model.document import Document
from nirflow.storage.model.observables import Grid, Observable
from nirflow.storage.model.signature import mismatch, signature
from nirflow.storage.model.time import Steps, seconds
from nirflow.storage.options import spell
from nirflow.storage.views.read_grid import timing_warnings
from nirflow.tasks.compare import pairs, signals, spikes
from nirflow.tasks.compare.options import CompareOptions
from nirflow.tasks.compare.results import Compared, Comparison
from nirflow.tasks.compare.spike_source import SpikeSource, end_of
from nirflow.tasks.execution.engine import Engine
from nirflow.tasks.run.progress import Progress

_MAY_DIFFER = ("form", "dt", "steps", "time type", "start", "kind")
"""These may differ between the two. `pairs.common_kind` sees to the kind."""

NamedDocument = tuple[str, Document]


def compare(
    a: NamedDocument,
    b: NamedDocument,
    options: CompareOptions,
    graph: Document | None,
    usual_dt: float | None,
    engine: Engine,
    progress: Progress,
) -> Comparison:
    """Compare two recordings. `usual_dt` is the step for two lists of events, which have none of their own."""
    in_a, in_b = (pairs.observables(document, name) for name, document in (a, b))
    partner = pairs.paired(list(in_a), list(in_b), options.pairs)
    notes = [f"only in A: {path}" for path in in_a if path not in partner]
    notes += [f"only in B: {path}" for path in in_b.keys() - partner.values()]
    notes += [f"in {side}, {what}" for side, (_, document) in zip("AB", (a, b)) for what in document.assumed[:3]]
    with naming(f"{a[0]} and {b[0]}"):
        _check_same_ids("samples", a[1].sample_columns, b[1].sample_columns)
    planned = []
    for path in pairs.in_graph_order(list(partner), graph) if graph else partner:
        with naming(f"{a[0]} and {b[0]}, at {path}"):
            items = in_a[path], in_b[partner[path]]
            columns_a = a[1].neuron_columns.get(path.rpartition("/")[0], {})
            columns_b = b[1].neuron_columns.get(partner[path].rpartition("/")[0], {})
            _check_same_ids("neurons", columns_a, columns_b)
            steps, is_spikes = _common_steps(items, options.step, usual_dt), pairs.common_kind(*items) == "spikes"
            notes += [f"{path}: {note}" for note in _check_comparable(items, is_spikes)]
            for side, item in zip("AB", items):
                notes += [f"{path}: in {side}, {caution}" for caution in timing_warnings(item, steps).values()]
            planned.append((path, items, is_spikes, steps))
    if options.fail_under is not None and not any(is_spikes for _, _, is_spikes, _ in planned):
        raise DataError("no spikes are in both recordings, so there is no score to hold against --fail-under")
    sizes = [sum(column.nbytes for item in items for column in item.columns.values()) for _, items, _, _ in planned]
    progress.expect(0, sum(sizes))
    results = []
    for (path, items, is_spikes, steps), size in zip(planned, sizes):

        def done(samples: float, share: float = size / max(1, items[0].n_samples)) -> None:
            progress.advance(samples * share)

        with naming(f"{a[0]} and {b[0]}, at {path}"):
            result = Compared(path, partner[path], steps.dt, steps.t0)
            if is_spikes:
                first = SpikeSource(items[0], steps, f"{a[0]}, at {path}")
                second = SpikeSource(items[1], steps, f"{b[0]}, at {partner[path]}")
                if not (first.are_counts and second.are_counts):
                    notes.append(f"{path}: each value is one spike, and the values are not compared")
                agreement = spikes.match((first, second), options.tolerance, *options.lag, engine, done)
                results.append(replace(result, spikes=agreement))
            elif fitted := signals.fit(items, steps, *options.lag, engine, done):
                results.append(replace(result, signal=fitted))
            else:
                notes.append(f"{path}: not compared, since they share no step in which both have a finite value")
    notes = sorted(map(spell, notes))
    return Comparison(a[0], b[0], options.tolerance, results, graph is not None, options.fail_under, notes)


def _check_same_ids(what: str, a: dict[str, Array], b: dict[str, Array]) -> None:
    """Refuse samples or neurons that the two files identify differently, since they are paired by position."""
    for name in a.keys() & b.keys() & {"id", "name", "sample_id", "trial"}:
        for position, (x, y) in enumerate(zip(a[name].read().tolist(), b[name].read().tolist())):
            if x != y:
                raise DataError(f"they have other {what}: number {position} has the {name} {x!r} in A and {y!r} in B")


def _common_steps(items: tuple[Observable, Observable], asked: float | None, usual: float | None) -> Steps:
    """Return the longer of their steps, since the other recording cannot say more than that."""
    own = max((seconds(dt) for item in items if (dt := getattr(item, "dt", None))), default=None)
    if asked and own and asked < own:
        raise DataError(f"one of them has steps of {own} s, so they cannot be compared in shorter ones")
    if (dt := asked or own or usual) is None:
        raise DataError("both are events, which have no steps; give --step (such as 1ms)")
    return Steps(dt, min(seconds(item.t0) for item in items))


def _check_comparable(items: tuple[Observable, Observable], is_spikes: bool) -> list[str]:
    """Refuse what would make the figures meaningless, and return what a reader of them should know."""
    a, b = items
    if a.n_samples != b.n_samples:
        raise DataError(f"A has {a.n_samples} samples and B has {b.n_samples}; choose alike with `nirflow export`")
    notes = []
    if a.n_neurons != b.n_neurons:  # a table of spikes does not show its last neurons if they are silent
        notes.append(f"A has {a.n_neurons} neurons and B has {b.n_neurons}")
        if not is_spikes or isinstance(min(items, key=lambda item: item.n_neurons), Grid):
            raise DataError(notes[0])
    spans = [f"{seconds(item.t0):.6g} to {end_of(item):.6g} s" for item in items]
    if spans[0] != spans[1]:
        effect = "all spikes count" if is_spikes else "only the time that both cover is compared"
        notes.append(f"A lasts from {spans[0]} and B from {spans[1]}; {effect}")
    is_flat = min(len(a.neuron_shape), len(b.neuron_shape)) == 1
    if found := mismatch(signature(b), signature(a), (*_MAY_DIFFER, "neurons") if is_flat else _MAY_DIFFER):
        raise DataError(f"they do not fit in their {found.what}: A has {found.expected} and B has {found.found}")
    if any(column.dtype.kind == "c" for item in items for column in item.columns.values()):
        raise DataError("complex values cannot be compared")
    return notes
