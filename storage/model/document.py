"""This module defines what every format reads into and writes from: a tree with arrays as its leaves."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, Literal

import numpy as np
from attrs import define, evolve, field

from nirflow.storage import limits
from nirflow.storage.arrays.base import Array, as_array
from nirflow.storage.errors import DataError
from nirflow.storage.model.findings import Finding
from nirflow.storage.model.observables import Events, Grid, Observable, PaddedEvents
from nirflow.storage.model.provenance import Provenance

Kind = Literal["graph", "recording", "model", "tensors"]
Path = tuple[Any, ...]
"""A Path is the keys and list positions that lead to a value."""

SCALARS = (bool, int, float, complex, str, bytes)
_CONTAINERS, _LEAVES = (dict, list, tuple), (Array, Grid, Events, PaddedEvents)
EXTRAS = "_extras"
"""This stands first in the path of what is in `Document.extras`."""
SAMPLE_COLUMNS, NEURON_COLUMNS = "sample_columns", "neuron_columns"
"""These are keys of `Document.extras`. They are absent, not empty, if there are no such columns."""
ORDER = "order"
"""This key of `Document.extras` holds how a file was laid out, which is no part of its content."""


class Subrecording(dict[Any, Any]):
    """This is a recording within a recording. Only an empty one needs the type, to tell it from an empty node."""


class _Columns(dict[str, Any]):
    """This is a copy of a document's columns. A change to it would be lost, so that is refused."""

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise TypeError("assign the columns as a whole, as in doc.sample_columns |= {'label': labels}")

    __setitem__ = __delitem__ = pop = update = setdefault = clear = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


# This is no dataclass, because Prefect would walk all through one whenever a task takes it.
@define(eq=False, repr=False, slots=False)
class Document(MutableMapping[Any, Any]):
    """A Document is an ordered tree of mappings, lists, tuples, scalars, None, `Array`s and observables.

    A graph's tree is its root node, as in `doc["nodes"]["lif"]["tau"]`. A recording's maps nodes to
    their observables, as in `doc["lif"]["spikes"]`.
    """

    kind: Kind
    tree: dict[Any, Any]
    extras: dict[str, Any] = field(factory=dict)
    """This keeps what the original file held besides the tree, so that it can be written again."""
    origin: str | None = None
    """This names the original file's format."""
    provenance: Provenance = field(factory=Provenance)
    """If it was read from a store, this is what the store says of how it was made."""
    left_out: list[str] = field(factory=list)
    """These paths or phrases name what its file holds and it does not. With any, it is no full copy of that file."""
    assumed: list[str] = field(factory=list)
    """These say what was taken from the data, as neither file nor user said it: "--t-max is 0.3 s, the last spike"."""
    unused: dict[str, str] = field(factory=dict)
    """This maps each option that was given for its file and not taken to a sentence that says why."""
    declared: dict[str, dict[str, Any]] = field(factory=dict)
    """This has, by path, the fields of an observable that an option has set, with what its file gave for them."""
    trail: Any = None
    """The tasks of `nirflow.flows.tasks` note here where it came from, for the tasks that follow."""

    @property
    def sample_columns(self) -> dict[str, Array]:
        """Return a recording's labels and the like, which are arrays with one row for each sample."""
        return _Columns(self.extras.get(SAMPLE_COLUMNS, {}))

    @sample_columns.setter
    def sample_columns(self, columns: Mapping[str, Any]) -> None:
        self._set_columns(SAMPLE_COLUMNS, columns)

    @property
    def neuron_columns(self) -> dict[str, dict[str, Array]]:
        """Return, by node, the arrays with one row for each of its neurons, such as their ids."""
        return _Columns(self.extras.get(NEURON_COLUMNS, {}))

    @neuron_columns.setter
    def neuron_columns(self, columns: Mapping[str, Any]) -> None:
        self._set_columns(NEURON_COLUMNS, columns)

    def _set_columns(self, key: str, columns: Mapping[str, Any]) -> None:
        def as_arrays(value: Any) -> Any:
            return (
                {name: as_arrays(item) for name, item in value.items()}
                if isinstance(value, Mapping)
                else as_array(value, key)
            )

        self.extras = self.extras | {key: as_arrays(columns)}
        if not columns:
            del self.extras[key]

    @property
    def findings(self) -> list[Finding]:
        """Return what validation found when the store was written."""
        return list(self.provenance.findings)

    def __getitem__(self, key: Any) -> Any:
        if key not in self.tree:
            raise KeyError(f"{key!r} is not in this {self.kind}; it has {list(self.tree)[:20]}")
        return self.tree[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.tree[key] = value

    def __delitem__(self, key: Any) -> None:
        del self.tree[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tree)

    def __len__(self) -> int:
        return len(self.tree)

    def __repr__(self) -> str:
        return f"<Document {self.kind} {list(self.tree)[:20]}>"

    def leaves(self) -> Iterator[tuple[Path, Array | Observable]]:
        """Yield every array and observable, those in `extras` too."""
        yield from leaves(self.tree)
        yield from leaves(self.extras, (EXTRAS,))

    def arrays(self) -> Iterator[Array]:
        for _, leaf in self.leaves():
            yield from [leaf] if isinstance(leaf, Array) else leaf.columns.values()

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays())

    def mapped(self, change: Callable[[Path, Any], Any]) -> "Document":
        """Return a copy in which each array and observable of the tree is what `change` makes of it."""
        return evolve(self, tree=mapped(self.tree, change))

    def copy(self) -> "Document":
        """Return a document with mappings and lists of its own. Arrays and observables are read-only, and shared."""
        tree, extras = (mapped(part, lambda _, leaf: leaf) for part in (self.tree, self.extras))
        return evolve(self, tree=tree, extras=extras, left_out=list(self.left_out))

    def to_nir(self, type_check: bool = False) -> Any:
        """Load it all as a `nir` node or `nir.NIRGraphData`, with NIR's defaults for what is absent.

        `type_check` runs NIR's own inference, which adds missing inputs and outputs and rejects many old files.
        """
        from nirflow.storage.interop.nir import to_nir

        return to_nir(self, type_check)


def show_path(path: Path) -> str:
    return "/".join(map(str, path))


def is_subrecording(node: Mapping[Any, Any]) -> bool:
    return isinstance(node, Subrecording) or any(isinstance(value, Mapping) for value in node.values())


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[Path, Array | Observable]]:
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, _CONTAINERS):
            yield from leaves(item, (*path, key))
        elif type(item) not in SCALARS and isinstance(item, _LEAVES):
            yield (*path, key), item


def mapped(value: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    if isinstance(value, dict):
        return type(value)({key: mapped(item, change, (*path, key)) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return type(value)(mapped(item, change, (*path, i)) for i, item in enumerate(value))
    return change(path, value) if isinstance(value, Array | Observable) else value


def to_model_value(value: Any, path: Path = ()) -> Any:
    """Return a caller's value in the model's own types. Arrays are not copied."""
    limits.check(len(path), limits.DEPTH, f"nesting below {show_path(path[:3])}")
    if value is None or type(value) in SCALARS or isinstance(value, Array | Observable):
        return value
    if isinstance(value, np.generic) and not value.dtype.hasobject:
        return value
    if isinstance(value, Mapping):
        kind = Subrecording if isinstance(value, Subrecording) else dict
        return kind({_key(key, path): to_model_value(item, (*path, key)) for key, item in value.items()})
    if isinstance(value, list | tuple):
        items = [to_model_value(item, (*path, i)) for i, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    if hasattr(value, "__array__"):
        return as_array(value, show_path(path))
    raise DataError(f"{show_path(path)} is a {type(value).__name__}; expected an array, a scalar, a list or a mapping")


def _key(key: Any, path: Path) -> Any:
    if isinstance(key, tuple):
        return tuple(_key(part, path) for part in key)
    if key is None or type(key) in SCALARS or isinstance(key, np.generic):
        return key
    raise DataError(f"{show_path(path)} has a key of type {type(key).__name__}; expected text or a number")
