"""This module gives each row the keys of its sample, node and neuron, and numbers and counts rows by such keys."""

import re

import numpy as np

from nirflow.storage.arrays.base import Array, InMemory, Values
from nirflow.storage.formats.tables.table import Numbering, Table, TableRows, is_large
from nirflow.storage.model.document import SAMPLE_COLUMNS, Document


class GroupCounter:
    """Rows that agree in all their keys are a group. This numbers the groups as they appear, and counts their rows.

    A batch takes time that does not grow with the number of groups.
    """

    def __init__(self) -> None:
        self.groups = Numbering()
        """This is the number of each group, by the tuple of its keys."""
        self._counts = np.zeros(16, np.int64)

    def __len__(self) -> int:
        return len(self.groups)

    def add(self, *keys: Values) -> tuple[Values, Values]:
        """Return each row's group, and how many rows of that group came before it."""
        if not (size := len(keys[0])):
            return np.zeros(0, np.int64), np.zeros(0, np.int64)
        order = np.lexsort(keys)
        changes = np.logical_or.reduce([np.diff(key[order]) != 0 for key in keys])
        starts = np.flatnonzero(np.append(True, changes))
        lengths, appearing = np.diff(starts, append=size), np.argsort(order[starts])
        found = np.empty(len(starts), np.int64)
        found[appearing] = self.groups.of(zip(*(key[order[starts[appearing]]].tolist() for key in keys)))
        if len(self) > len(self._counts):
            self._counts = np.pad(self._counts, (0, len(self)))
        groups, before = np.empty((2, size), np.int64)
        groups[order] = found.repeat(lengths)
        before[order] = np.arange(size) + (self._counts[found] - starts).repeat(lengths)
        self._counts[found] += lengths
        return groups, before

    @property
    def counts(self) -> Values:
        """These count the rows in each group."""
        return self._counts[: len(self)]

    def keys(self, position: int) -> Values:
        """Return one of the keys of each group. No key is negative."""
        values = np.array([key[position] for key in self.groups], np.uint64)
        return values.astype(np.int64) if values.max(initial=0) < 2**63 else values

    def restart(self) -> None:
        """Keep the groups' numbers, and count from 0 again."""
        self._counts = np.zeros_like(self._counts)


class NeuronKeys:
    """This gives each row a key: the number in its column of neurons, or the code of its name.

    With `further` columns, as a synapse has for its target, the key stands for all of them.
    """

    def __init__(self, table: Table, column: int | None, further: dict[int, str] | None = None) -> None:
        self.table, self.column, self.further = table, column, further or {}
        has_names = column is not None and (bool(further) or not table.is_numeric(column))
        self.names = Numbering() if has_names else None

    def are_named(self, rows: TableRows) -> Values:
        """Tell which rows name a neuron at all."""
        return np.ones(len(rows), bool) if self.column is None else rows.are_filled(self.column)

    def of(self, rows: TableRows, wanted: Values) -> Values:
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

    def numbered(self, known: GroupCounter) -> tuple[Values, dict[int, dict[str, Array]]]:
        """Sort the neurons of each node. The groups of `known` are pairs of a node's code and a neuron's key.

        Return the index of each group, and by node the neuron columns that say what the indices stand for.
        """
        nodes, keys = known.keys(0), known.keys(1)
        if self.names is None or self.column is None:
            order, columns = np.lexsort((keys, nodes)), {"id": keys}
        else:
            names = list(self.names)
            cells = [names[key] for key in keys.tolist()]
            sort_keys = [(node, *map(natural_key, row)) for node, row in zip(nodes, cells)]
            order = np.array(sorted(range(len(cells)), key=sort_keys.__getitem__), np.int64)
            columns = {"name": np.array([row[0] for row in cells], object)}
            if self.further:
                columns = {}
                for at, (column, name) in enumerate(({self.column: "id"} | self.further).items()):
                    columns[name] = self.table.typed(column, [row[at] for row in cells])
        indices, by_node = np.empty(len(keys), np.int64), dict[int, dict[str, Array]]()
        if not len(order):
            return indices, by_node
        for members in np.split(order, np.flatnonzero(np.diff(nodes[order])) + 1):
            indices[members] = np.arange(len(members))
            by_node[int(nodes[members[0]])] = {name: InMemory(values[members]) for name, values in columns.items()}
        return indices, by_node


def named_codes(rows: TableRows, column: int | None, codes: Numbering, default: str) -> Values:
    """Return the code of each row's node or observable. Without a column, all rows have the `default` name."""
    if column is None:
        return np.full(len(rows), codes[default])
    found = codes.of(rows.texts(column))
    rows.refuse(found == codes.get("", -1), column, "a name")
    return found


def natural_key(text: str) -> list[tuple[int, str]]:
    """Return a key that sorts n2 before n10."""
    parts = re.split(r"(\d+)", text)
    return [(len(part.lstrip("0")), part.lstrip("0")) if part.isdecimal() else (0, part) for part in parts]


class SampleKeys:
    """This finds each row's sample, and keeps those of the `labels` that have one value throughout each sample."""

    def __init__(self, table: Table, column: int | None, labels: dict[int, str]) -> None:
        self.table, self.column, self.names = table, column, labels
        self.codes = Numbering({} if column is not None else {"0": 0})
        self.labels = {position: list[str]() for position in labels if column is not None}

    def of(self, rows: TableRows) -> Values:
        """Return each row's sample, numbered in the order of appearance."""
        if self.column is None:
            return np.zeros(len(rows), np.int64)
        texts = rows.texts(self.column)
        codes = self.codes.of(texts)
        if "" in self.codes:
            raise rows.error_at(texts.index(""), self.column, "expected a sample")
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
        """Return the codes in the order of the result: numbers rise, and names stay as they appear."""
        ids = self.ids()
        return np.arange(len(ids)) if ids.dtype.kind == "O" else np.argsort(ids, kind="stable")

    def add_to(self, document: Document) -> None:
        """Add the sample columns to `document`, and note the labels that are left out."""
        order, ids = self.order(), self.ids()
        columns = {} if ids[order].tolist() == list(range(len(ids))) else {"sample_id": ids}
        for position, name in self.names.items():
            if position in self.labels and name not in columns:
                columns[name] = self.table.typed(position, self.labels[position])
            else:
                document.left_out.append(f"the column {name}")
        if columns:
            document.extras[SAMPLE_COLUMNS] = {name: InMemory(values[order]) for name, values in columns.items()}
