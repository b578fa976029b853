"""A table with a row for each step as grids: its columns are the neurons of one, or a signal each."""

import re
from collections.abc import Iterator

import numpy as np

from nirflow.storage.array import InMemory, Values
from nirflow.storage.document import NEURON_COLUMNS, SAMPLE_COLUMNS, Document
from nirflow.storage.errors import DataError
from nirflow.storage.hints import Hints
from nirflow.storage.observables import Grid
from nirflow.storage.tables.roles import Roles, unclear
from nirflow.storage.tables.samples import Samples, natural
from nirflow.storage.tables.spill import Spill, Tape, tape
from nirflow.storage.tables.table import NODE, Table
from nirflow.storage.timing.units import in_seconds

_OWN = ("time", "step", "sample")


def read_wide(table: Table, roles: Roles, hints: Hints, spill: Spill) -> Document:
    names = _names(table, roles, hints)
    if texts := {column: name for column, name in names.items() if not table.is_numeric(column)}:
        names = {column: name for column, name in names.items() if column not in texts}
    if not names or "node" in roles.at or "observable" in roles.at:
        raise unclear("this table has no column of neurons, and is no table of traces")
    if "time" not in roles.at and hints.dt is None:
        if not hints.columns:
            raise unclear("no column is named as the time, so traces need --dt (such as 1ms)")
        hints.need("this table", "dt")
    unit = roles.time_unit(hints) if "time" in roles.at else hints.dt or 1.0
    clock = roles.at.get("time", roles.at.get("step"))
    groups = _groups(names, together=roles.rest == "neuron")
    samples = Samples(table, roles.at.get("sample"), texts)
    with tape() as parts, tape() as clocks:
        dtypes, counts = dict.fromkeys(groups, np.dtype(np.float64)), np.zeros(0, np.int64)
        for rows in table.rows():
            codes = samples.of(rows)
            rows.refuse(np.diff(codes, prepend=len(counts) - 1) < 0, samples.column or 0, "each sample's rows together")
            counts = np.pad(counts, (0, len(samples.codes) - len(counts))) + np.bincount(
                codes, minlength=len(samples.codes)
            )
            values = {name: np.stack([rows.numbers(column) for column in group], 1) for name, group in groups.items()}
            dtypes = {name: part.dtype for name, part in values.items()}
            parts.add(**{str(position): part for position, part in enumerate(values.values())})
            if clock is not None:
                rows.refuse(~np.isfinite(times := rows.numbers(clock)), clock, "a time")
                clocks.add(time=in_seconds(times.astype(str).astype(float) if times.dtype == "f4" else times, unit))
        if not counts.size:
            raise DataError("this table has no rows of numbers")
        if counts.min() != counts.max():
            raise DataError(f"its samples have from {counts.min()} to {counts.max()} rows; traces need one length")
        steps, order = int(counts[0]), samples.order()
        document = Document("recording", {}, assumed=list(table.assumed))
        if clock is not None:
            t0, dt = _timing(clocks, steps, hints, None if "time" in roles.at else unit)
        else:
            t0, dt = hints.t0 or 0.0, unit
            document.assumed += ["--t0 is 0 s"] * (hints.t0 is None)
        arrays = {name: spill.allot((len(order), steps, len(group)), dtypes[name]) for name, group in groups.items()}
        rank, done = np.argsort(order), 0
        for part in parts:
            size = len(part["0"])
            for code in range(done // steps, -(-(done + size) // steps)):
                start, stop = max(done, code * steps), min(done + size, (code + 1) * steps)
                for array, held in zip(arrays.values(), part.values()):
                    row = int(rank[code]) * steps + start % steps
                    spill.put(array, row * array.shape[2], held[start - done : stop - done])
            done += size
    document.tree[NODE] = {name: Grid(array, dt, t0) for name, array in arrays.items()}
    if labels := samples.columns():
        document.extras[SAMPLE_COLUMNS] = labels
    if table.header and len(groups) == 1 < len(names):
        document.extras[NEURON_COLUMNS] = {
            NODE: {"name": InMemory(np.array([names[column] for column in groups["values"]], object))}
        }
    steps_too = ["the column of steps"] * ({"time", "step"} <= roles.at.keys())
    document.left_out = table.left_out + roles.skipped + steps_too + samples.left_out()
    return document


def _names(table: Table, roles: Roles, hints: Hints) -> dict[int, str]:
    """Of the columns that hold values."""
    names = roles.others | {
        column: "values" if role == "value" else role for role, column in roles.at.items() if role not in _OWN
    }
    if roles.rest:
        rest = range(len(hints.columns or ()) - 1, table.width)
        if names:
            raise unclear(f"{next(iter(names.values()))!r} cannot stand before neuron...")
        return {column: table.header[column] if table.header else str(column) for column in rest}
    return dict(sorted(names.items()))


def _groups(names: dict[int, str], together: bool) -> dict[str, list[int]]:
    """The columns of each observable. Names that differ only by a number, as n0 and n1 do, are neurons."""
    stems = {re.sub(r"\d+", "0", name.lower()) for name in names.values()}
    if together or (len(stems) == 1 and "0" in stems.pop()):
        return {"values": list(names) if together else sorted(names, key=lambda column: natural(names[column].lower()))}
    if len(set(names.values())) < len(names):
        raise unclear("two of its columns have one name")
    return {name: [column] for column, name in names.items()}


def _timing(clocks: Tape, steps: int, hints: Hints, dt: float | None) -> tuple[float, float]:
    """The start and the step that the column of times shows. Rounded times may be off by a sixteenth of a step."""
    ends: list[float] = []
    for at, times in _placed(clocks, steps):
        ends += times[(at == 0) | (at == steps - 1)].tolist()[: 2 - len(ends)]
    t0, span = ends[0], ends[-1] - ends[0]
    if steps == 1:
        hints.need("this table of one row", "dt")
    exact = span / max(1, steps - 1)
    # The simplest step that gives the last time as closely as floats can tell.
    rounded = (float(f"{exact:.{digits}g}") for digits in range(1, 18))
    slack = 4 * float(np.spacing(max(map(abs, ends))))
    own = next((step for step in rounded if abs(step * (steps - 1) - span) <= slack), exact)
    agrees = hints.dt and abs(hints.dt * (steps - 1) - span) <= hints.dt / 16
    dt = dt or (hints.dt if hints.dt and agrees else own)
    for at, times in _placed(clocks, steps):
        if (wrong := ~(np.abs(times - (t0 + at * dt)) < dt / 16)).any():
            found = f"row {at[wrong][0] + 1} of a sample is at {times[wrong][0]} s"
            raise unclear(f"its times do not rise in even steps, as those of traces do ({found})")
    return t0, dt


def _placed(clocks: Tape, steps: int) -> Iterator[tuple[Values, Values]]:
    """The times, each with its step."""
    done = 0
    for part in clocks:
        yield np.arange(done, done := done + len(part["time"])) % steps, part["time"]
