"""This module plans what a conversion will write and in what memory, and makes the keys by which a rerun knows it."""

import functools
import hashlib
import os
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from nirflow.storage.limits import KIB
from nirflow.storage.model.document import show_path
from nirflow.storage.model.provenance import READERS
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.writing import Draft, WriteOptions
from nirflow.tasks.run.options import Options
from nirflow.tasks.run.report import Estimate
from nirflow.tasks.run.run import Run
from nirflow.tasks.run.work_item import WorkItem

_PER_ARRAY = 14 * KIB  # its place in the document, the draft and the record, and in the helper that parsed it
_PER_BLOCK = KIB  # its receipt, its key and its line in the record


@dataclass(frozen=True)
class Plan:
    """This is a draft of the output that is known to fit in memory."""

    draft: Draft
    fingerprint: str
    """This is equal for plans that write the same bytes."""
    estimate: Estimate
    overhead_bytes: int
    """So many bytes are held beside the tasks, to keep account of them."""


def content_key(item: WorkItem, run: Run) -> str | None:
    """Return a key that is equal for conversions that give the same document in the same format."""
    if item.identity is None:
        return None
    return digest(item.identity, item.target.format.name, *recipe(run.options))


def recipe(options: Options) -> tuple[object, ...]:
    """Return the options that decide what a result holds. Their `repr` goes into stored keys."""
    stages = [stage.to_json() for stage in options.stages]
    return READERS, options.compression, stages, options.graph and options.graph.outline, options.hints


def stored_hints(item: WorkItem, run: Run) -> dict[str, Any]:
    """Return the hints that a store keeps: those of this run, on top of those of a store that it is made from."""
    return item.document.provenance.hints | run.options.hints.given()


def make_plan(item: WorkItem, run: Run, executor: Executor) -> Plan:
    """Have the target's format draft the output, and refuse it if one block does not fit in memory."""
    engine = run.engine
    for path, leaf in item.document.leaves():  # before the draft, which may have to read
        atoms = [column.min_read_bytes for column in getattr(leaf, "columns", {"": leaf}).values()]
        engine.budget.check_fits(4 * max(atoms), f"one source chunk of {show_path(path)}")
    options = WriteOptions(engine.largest_block, run.options.compression)
    draft = item.target.format.draft(item.document, options, executor)
    blocks = sum(len(output.tiling) for output in draft.outputs)
    cost = draft.cost + _PER_ARRAY * len(draft.outputs) + _PER_BLOCK * blocks
    if cost > 2 * draft.cost and len(draft.outputs) > 1:
        engine.budget.check_fits(cost, f"the bookkeeping for its {len(draft.outputs):,} arrays")
    elif draft.outputs:
        engine.budget.check_fits(
            cost, f"the work on {show_path(max(draft.outputs, key=lambda output: output.cost).path)}"
        )
    nbytes = sum(output.array.nbytes for output in draft.outputs)
    peak = engine.budget.peak(draft.cost, 1 + nbytes // 2**20) + cost - draft.cost
    tilings = [(output.tiling.block, output.tiling.chunk) for output in draft.outputs]
    fingerprint = digest(content_key(item, run) or os.urandom(16), tilings, versions())
    return Plan(
        draft, fingerprint, Estimate(nbytes, draft.objects, blocks, min(peak, engine.budget.limit)), cost - draft.cost
    )


@functools.cache
def versions() -> dict[str, str]:
    """Return the versions of the packages that decide the bytes."""
    return {name: version(name) for name in ("nirflow", "numcodecs")}


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode("utf-8", "backslashreplace")).hexdigest()[:32]
