"""Which neuron a row of a long table is about, and the numbering of neurons that have names or ids."""

import numpy as np

from nirflow.storage.arrays.base import Array, InMemory, Values
from nirflow.storage.formats.tables.names import natural
from nirflow.storage.formats.tables.row_counts import Tally
from nirflow.storage.formats.tables.table import Codes, Rows, Table, is_large


class Neurons:
    """Gives each row a key: the number in its column, or the code of its name.

    With `further` columns, as a synapse has for its target, the key stands for all of them.
    """

    def __init__(self, table: Table, column: int | None, further: dict[int, str] | None = None) -> None:
        self.table, self.column, self.further = table, column, further or {}
        has_names = column is not None and (bool(further) or not table.is_numeric(column))
        self.names = Codes() if has_names else None

    def are_named(self, rows: Rows) -> Values:
        """Tells which rows name a neuron at all."""
        return np.ones(len(rows), bool) if self.column is None else np.array(rows.texts(self.column), object) != ""

    def of(self, rows: Rows, wanted: Values) -> Values:
        if self.column is None:
            return np.zeros(len(rows), np.uint64)
        if self.names is not None:
            rows.refuse(wanted & ~self.are_named(rows), self.column, "a neuron")
            return self.names.of(zip(*map(rows.texts, (self.column, *self.further)))).astype(np.uint64)
        values, missing = rows.exact(self.column)
        wrong = missing | (values < 0)
        if values.dtype.kind == "f":
            rows.refuse(wanted & is_large(values), self.column, "a neuron's number, which this float has rounded")
            wrong |= values != np.rint(values)
        rows.refuse(wanted & wrong, self.column, "a neuron's number, from 0 up")
        return np.where(wanted, values, 0).astype(np.uint64)

    def numbered(self, known: Tally) -> tuple[Values, dict[int, dict[str, Array]]]:
        """Sorts the neurons of each node. The groups of `known` are pairs of a node's code and a neuron's key.

        It gives the index of each group, and by node the neuron columns that say what the indices stand for.
        """
        nodes, keys = known.keys(0), known.keys(1)
        if self.names is None or self.column is None:
            order, columns = np.lexsort((keys, nodes)), {"id": keys}
        else:
            names = list(self.names)
            cells = [names[key] for key in keys.tolist()]
            order = np.array(sorted(range(len(cells)), key=lambda at: (nodes[at], *map(natural, cells[at]))), np.int64)
            columns = {"name": np.array([row[0] for row in cells], object)}
            if self.further:
                labels = enumerate(({self.column: "id"} | self.further).items())
                columns = {name: self.table.typed(column, [row[at] for row in cells]) for at, (column, name) in labels}
        indices, by_node = np.empty(len(keys), np.int64), dict[int, dict[str, Array]]()
        for own in np.split(order, np.flatnonzero(np.diff(nodes[order])) + 1) if len(order) else ():
            indices[own] = np.arange(len(own))
            by_node[int(nodes[own[0]])] = {name: InMemory(values[own]) for name, values in columns.items()}
        return indices, by_node


def named_codes(rows: Rows, column: int | None, codes: Codes, default: str) -> Values:
    """Gives the code of each row's node or observable. Without a column, all rows have the `default` name."""
    if column is None:
        return np.full(len(rows), codes[default])
    found = codes.of(rows.texts(column))
    rows.refuse(found == codes.get("", -1), column, "a name")
    return found
