"""This module defines what a helper reports that h5py finds in a file. The receiver need not load h5py."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Listing:
    groups: dict[str, list[str]] = field(default_factory=dict)
    """This has the names in each group, in order."""
    datasets: dict[str, Any] = field(default_factory=dict)
    """This has the values of each small dataset or of text, and a `Dataset` for each other."""
    attributes: dict[tuple[str, str, str], Any] = field(default_factory=dict)
    """This has the values by path, name and form. The form is `EMPTY`, `FLAG`, or "" for an array."""
    fill_values: dict[str, Any] = field(default_factory=dict)
    """This has those that are not zero, by path."""
    chunking: dict[str, list[list[int]]] = field(default_factory=dict)
    """This has the chunk's shape and the largest shape of each of PyTables' growing datasets, by path."""
    others: list[str] = field(default_factory=list)
    """This has a phrase for each thing that is no array of numbers or text."""
    user_block: int = 0
    """This is its size in bytes."""
