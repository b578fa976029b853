"""What h5py finds in a file, as a helper process reports it. The process that receives it need not load h5py."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Listing:
    groups: dict[str, list[str]] = field(default_factory=dict)
    """The names in each group, in order."""
    datasets: dict[str, Any] = field(default_factory=dict)
    """The values of each small dataset or of text, and a `Dataset` for each other."""
    attributes: dict[tuple[str, str, str], Any] = field(default_factory=dict)
    """The values, by path, name and form: `EMPTY`, `FLAG`, or "" for an array."""
    fill_values: dict[str, Any] = field(default_factory=dict)
    """Those that are not zero, by path."""
    chunking: dict[str, list[list[int]]] = field(default_factory=dict)
    """The chunk's shape and the largest shape of each of PyTables' growing datasets, by path."""
    others: list[str] = field(default_factory=list)
    """A phrase for each thing that is no array of numbers or text."""
    user_block: int = 0
    """Its size in bytes."""
