"""What a conversion will write, in what memory, and the names by which a rerun knows it. Writes nothing."""

import functools
import hashlib
import os
from dataclasses import dataclass
from importlib.metadata import version

from nirflow.storage.limits import KIB
from nirflow.storage.model.document import READERS, show
from nirflow.storage.parallel.executor import Runner
from nirflow.storage.writing import Draft, WriteOptions
from nirflow.tasks.run.options import Settings
from nirflow.tasks.run.report import Estimate
from nirflow.tasks.run.work_item import Conversion, Run

_PER_ARRAY = 14 * KIB  # its place in the document, the draft and the record, and in the helper that parsed it
_PER_BLOCK = KIB  # its receipt, its key and its line in the record


@dataclass(frozen=True)
class Plan:
    draft: Draft
    fingerprint: str
    """Equal for plans that write the same bytes."""
    estimate: Estimate
    books: int
    """The bytes held beside the tasks, to keep account of them."""


def content_key(conversion: Conversion, run: Run) -> str | None:
    """Equal for conversions that give the same document in the same format."""
    if conversion.identity is None:
        return None
    return digest(conversion.identity, conversion.format.name, *recipe(run.settings))


def recipe(settings: Settings) -> tuple[object, ...]:
    """The settings that decide what a result holds."""
    stages = [stage.to_json() for stage in settings.stages]
    return READERS, settings.compression, stages, settings.graph, settings.hints


def make_plan(conversion: Conversion, run: Run, runner: Runner) -> Plan:
    engine = run.engine
    for path, leaf in conversion.document.leaves():  # before the draft, which may have to read
        atoms = [column.atom for column in getattr(leaf, "columns", {"": leaf}).values()]
        engine.check_fits(4 * max(atoms), f"one source chunk of {show(path)}")
    options = WriteOptions(engine.largest_block, run.settings.compression)
    draft = conversion.format.draft(conversion.document, options, runner)
    blocks = sum(len(piece.tiling) for piece in draft.pieces)
    cost = draft.cost + _PER_ARRAY * len(draft.pieces) + _PER_BLOCK * blocks
    if cost > 2 * draft.cost and len(draft.pieces) > 1:
        engine.check_fits(cost, f"the account of its {len(draft.pieces):,} arrays")
    elif draft.pieces:
        engine.check_fits(cost, f"the work on {show(max(draft.pieces, key=lambda piece: piece.cost).path)}")
    nbytes = sum(piece.array.nbytes for piece in draft.pieces)
    peak = engine.peak(draft.cost, 1 + nbytes // 2**20) + cost - draft.cost
    tilings = [(piece.tiling.block, piece.tiling.chunk) for piece in draft.pieces]
    fingerprint = digest(content_key(conversion, run) or os.urandom(16), tilings, versions())
    return Plan(
        draft, fingerprint, Estimate(nbytes, draft.objects, blocks, min(peak, engine.memory)), cost - draft.cost
    )


@functools.cache
def versions() -> dict[str, str]:
    """Of what decides the bytes."""
    return {name: version(name) for name in ("nirflow", "numcodecs")}


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode("utf-8", "backslashreplace")).hexdigest()[:32]
