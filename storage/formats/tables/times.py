"""This module reads a table's times, with their unit and with no digit lost."""

import numpy as np

from nirflow.storage.arrays.base import Values
from nirflow.storage.errors import DataError
from nirflow.storage.formats.tables.roles import Roles, normalise_name, role_of
from nirflow.storage.formats.tables.table import Table, TableRows, is_large
from nirflow.storage.model.hints import Hints
from nirflow.storage.model.time_units import in_seconds

_MILLISECOND = 1e-3
_COARSE = 2.0**23
"""From so many seconds on, a float64 skips nanoseconds."""


class TimeReader:
    """A TimeReader reads the times a batch at a time. Only after the last is it known whether they are ticks."""

    def __init__(self, table: Table, roles: Roles, hints: Hints) -> None:
        self.in_steps = "time" not in roles.at
        self.column = roles.at["step" if self.in_steps else "time"]
        self.offset = roles.at.get("offset")
        """This is NEST's column of the milliseconds by which a time lies before its step."""
        if self.in_steps:
            hints.need("this table of steps", "dt")
        self.unit = float(hints.use("dt")) if self.in_steps else _find_unit(table, roles, hints)
        self.kinds: set[str] = set()
        self.has_large = False
        self.fraction: DataError | None = None
        """This error says where the first time is that cannot be a tick."""

    def read(self, rows: TableRows, column: int | None = None) -> tuple[Values, Values]:
        """Return the times as they are written, and which are missing."""
        column = self.column if column is None else column
        values, missing = rows.exact(column)
        if values.dtype.kind == "f":
            rows.refuse(np.isinf(values), column, "a time")
            no_ticks = ~missing & ((values != np.rint(values)) | is_large(values))
            if self.in_steps:
                rows.refuse(no_ticks, column, "a step")
                values = np.where(missing, 0, values).astype(np.int64)
            elif self.fraction is None and no_ticks.any():
                self.fraction = rows.error_at(int(no_ticks.argmax()), column, "other times are too long for a float64")
            rows.check_digits(column, values, np.abs(values) >= _COARSE / self.unit)
        else:
            rows.refuse(values > np.iinfo(np.int64).max, column, "a time below 2**63")
            self.has_large |= bool(is_large(values).any())
        if self.offset is not None:
            offsets = rows.numbers(self.offset)
            rows.refuse(~missing & ~np.isfinite(offsets), self.offset, "an offset in milliseconds")
            values = in_seconds(values, self.unit) - in_seconds(offsets, _MILLISECOND)
        self.kinds.add(values.dtype.kind)
        if self.has_large and self.fraction:
            raise self.fraction
        return values, missing

    def read_all(self, rows: TableRows) -> Values:
        """Return the times as they are written, and refuse a row that has none."""
        values, missing = self.read(rows)
        rows.refuse(missing, self.column, "a time")
        return values

    @property
    def tick(self) -> float | None:
        """This is the seconds in a tick, if the times are integers by their type, or too long to be anything else."""
        are_integers = "f" not in self.kinds if self.kinds else self.in_steps
        return self.unit if self.offset is None and (are_integers or self.has_large) else None

    def stored(self, values: Values) -> Values:
        """Convert what `read` gave to ticks, or to seconds."""
        if self.tick:
            return np.nan_to_num(values).astype(np.int64) if values.dtype.kind == "f" else values
        return values if self.offset is not None else in_seconds(values, self.unit)

    def seconds(self, stored: Values) -> Values:
        return in_seconds(stored, self.tick) if self.tick else stored


def _find_unit(table: Table, roles: Roles, hints: Hints) -> float:
    """Return the seconds in the unit. A name may state it. SONATA's header only suggests one, so --time-unit wins."""
    header, column = table.header or [], roles.at["time"]
    names = [*header[column : column + 1], roles.names[column]]
    if roles.rest == "time" and hints.columns:
        names.append(hints.columns[-1])
    unit = hints.use("time_unit", next(filter(None, (role_of(name)[1] for name in names)), None))
    if unit is None and {"timestamps", "node_ids"} <= set(map(normalise_name, header)):
        table.assumed.append("--time-unit is ms, as in SONATA's tables")
        return _MILLISECOND
    if unit is None:
        hints.need("this table", "time_unit")
    return float(unit)
