"""The samples of a table: which rows belong to which, in what order they stand, and their labels."""

import numpy as np

from nirflow.storage.arrays.base import Array, InMemory, Values
from nirflow.storage.formats.tables.table import Codes, Rows, Table


class Samples:
    """Of the `labels`, those columns that have one value throughout each sample are kept."""

    def __init__(self, table: Table, column: int | None, labels: dict[int, str]) -> None:
        self.table, self.column, self.names = table, column, labels
        self.codes = Codes({} if column is not None else {"0": 0})
        self.labels = {position: list[str]() for position in labels if column is not None}

    def of(self, rows: Rows) -> Values:
        """Each row's sample, numbered in the order of appearance."""
        if self.column is None:
            return np.zeros(len(rows), np.int64)
        codes = self.codes.of(texts := rows.texts(self.column))
        if "" in self.codes:
            raise rows.fault(texts.index(""), self.column, "expected a sample")
        found, firsts = np.unique(codes, return_index=True)
        for position, known in list(self.labels.items()):
            cells = rows.texts(position)
            known += [cells[row] for row in firsts[found >= len(known)].tolist()]
            if list(map(known.__getitem__, codes.tolist())) != list(cells):
                del self.labels[position]
        return codes

    def ids(self) -> Values:
        return np.zeros(1, np.int64) if self.column is None else self.table.typed(self.column, list(self.codes))

    def order(self) -> Values:
        """The codes in the order of the result: numbers rise, and names stay as they appear."""
        ids = self.ids()
        return np.arange(len(ids)) if ids.dtype.kind == "O" else np.argsort(ids, kind="stable")

    def columns(self) -> dict[str, Array]:
        order, ids = self.order(), self.ids()
        columns = {} if ids[order].tolist() == list(range(len(ids))) else {"sample_id": ids}
        for position, cells in list(self.labels.items()):
            if self.names[position] in columns:
                del self.labels[position]
            else:
                columns[self.names[position]] = self.table.typed(position, cells)
        return {name: InMemory(values[order]) for name, values in columns.items()}

    def left_out(self) -> list[str]:
        return [f"the column {name}" for position, name in self.names.items() if position not in self.labels]
