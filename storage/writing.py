"""This module holds what a format is given to write a document, and the draft that it gives back."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from nirflow.storage.arrays import buffers
from nirflow.storage.arrays.base import SLAB, Array, Values
from nirflow.storage.arrays.regions import Region, extent
from nirflow.storage.arrays.tiling import Tiling, choose_tiling
from nirflow.storage.files.atomic_file import write_single
from nirflow.storage.files.location import Location
from nirflow.storage.limits import MIB
from nirflow.storage.model.document import Path
from nirflow.storage.model.findings import Finding
from nirflow.storage.model.observables import Observable
from nirflow.storage.model.provenance import Provenance
from nirflow.storage.parallel.executor import Executor

Probe = Callable[[Region, Values], list[Finding]]
"""A probe checks the values of one block while they are in memory anyway."""

Commit = Generator[Sequence[str], None, bool]
"""This is a write in progress. It yields the paths that must be flushed before it goes on, so that many small
writes can share one flush. It returns False if it found the target taken and left it alone."""


@dataclass(frozen=True)
class WriteOptions:
    largest_block: int = 64 * MIB
    compression: str | None = None
    """HDF5 targets take gzip, gzip:LEVEL, lzf, szip or none."""


@dataclass(frozen=True, eq=False)
class OutputArray:
    """This is one array of the output. `column` says which of its `observable`'s arrays it is, if it has one."""

    path: Path
    array: Array
    tiling: Tiling
    observable: Observable | None = None
    column: str = ""

    @classmethod
    def of(
        cls, path: Path, array: Array, largest: int, observable: Observable | None = None, column: str = ""
    ) -> "OutputArray":
        leading = "" if observable is None or column == "offsets" else "event" if array.ndim == 1 else "sample"
        return cls(path, array, choose_tiling(array, largest, leading), observable, column)

    @property
    def cost(self) -> int:
        """Doing one block holds so many bytes: its values, their encoding, and what reading takes."""
        block = math.prod(self.tiling.block) * self.array.dtype.itemsize
        return 2 * block + 2 * self.array.min_read_bytes + 2 * min(SLAB, block)


@dataclass(frozen=True, eq=False)
class Block:
    """This is the unit of work: block `number` of the draft's array at `position`."""

    position: int
    output: OutputArray
    number: int
    probe: Probe | None

    @property
    def nbytes(self) -> int:
        return math.prod(extent(self.output.tiling.region(self.number))) * self.output.array.dtype.itemsize

    @contextmanager
    def loaded(self) -> Iterator[tuple[Values, list[Finding]]]:
        """Lend its values, together with what the probe finds in them."""
        region = self.output.tiling.region(self.number)
        with buffers.borrowed(extent(region), self.output.array.dtype) as values:
            self.output.array.read_into(region, values)
            yield values, self.probe(region, values) if self.probe else []


@dataclass(frozen=True)
class Writing:
    """This links one write to the steps around it."""

    executor: Executor
    fingerprint: str
    """This is equal for writes that give the same bytes."""
    probe: Callable[[OutputArray], Probe | None]
    advance: Callable[[int, bool], None]
    """This is told the bytes of each finished block, and whether an earlier run had finished it."""
    approve: Callable[[list[Finding]], Provenance]
    """This gets the probes' findings after the last block. It raises to stop the commit, or returns the provenance."""

    def blocks(self, outputs: Sequence[OutputArray]) -> Iterator[Block]:
        for position, output in enumerate(outputs):
            probe = self.probe(output)
            yield from (Block(position, output, number, probe) for number in range(len(output.tiling)))


def bundle_blocks(blocks: Iterable[Block]) -> Iterator[list[Block]]:
    """Group small blocks, so that each task is worth scheduling."""
    bundle: list[Block] = []
    held = 0
    for block in blocks:
        nbytes = block.nbytes
        if bundle and (held + nbytes > MIB or len(bundle) == 64):
            yield bundle
            bundle, held = [], 0
        bundle.append(block)
        held += nbytes
    if bundle:
        yield bundle


class Draft(ABC):
    """A draft is a planned output. Making one writes nothing."""

    outputs: list[OutputArray]
    objects = 1
    """The target will consist of so many files or objects."""

    @property
    def cost(self) -> int:
        """One task holds at most so many bytes."""
        nbytes = sum(output.array.nbytes for output in self.outputs)
        return max([min(3 * nbytes, 4 * MIB), *(output.cost for output in self.outputs)])

    @abstractmethod
    def commit(self, target: Location, overwrite: bool, writing: Writing) -> Commit: ...

    def size(self, target: Location) -> int:
        """Return the bytes at `target` after the commit."""
        stat = target.stat()
        return stat.size if stat else 0


class FileDraft(Draft):
    """This drafts an output that is a single file."""

    @abstractmethod
    def write(self, path: str, writing: Writing) -> None:
        """Fill the empty local file at `path`, and call `writing.approve`."""

    def commit(self, target: Location, overwrite: bool, writing: Writing) -> Commit:
        return write_single(target.resolved(), lambda path: self.write(path, writing), overwrite)
