"""What a conversion will write, in what memory, and the names by which a rerun knows it. Writes nothing."""

import functools
import hashlib
import os
from dataclasses import dataclass
from importlib.metadata import version

from nirflow.storage.document import show
from nirflow.storage.limits import KIB
from nirflow.storage.runner import Runner
from nirflow.storage.writing import Draft, WriteOptions
from nirflow.tasks.conversion import Conversion, Run
from nirflow.tasks.report import Estimate

_PER_ARRAY = 6 * KIB  # its place in the document, the draft and the record


@dataclass(frozen=True)
class Plan:
    draft: Draft
    fingerprint: str
    """Equal for plans that write the same bytes."""
    estimate: Estimate


def content_key(conversion: Conversion, run: Run) -> str | None:
    """Equal for conversions that give the same document in the same format."""
    if conversion.identity is None:
        return None
    settings = run.settings
    stages = [stage.to_json() for stage in settings.stages]
    return _digest(conversion.identity, conversion.format.name, settings.compression, stages, settings.graph)


def make_plan(conversion: Conversion, run: Run, runner: Runner) -> Plan:
    engine = run.engine
    for path, leaf in conversion.document.leaves():  # before the draft, which may have to read
        atoms = [column.atom for column in getattr(leaf, "columns", {"": leaf}).values()]
        engine.check_fits(4 * max(atoms), f"one source chunk of {show(path)}")
    options = WriteOptions(engine.largest_block, run.settings.compression)
    draft = conversion.format.draft(conversion.document, options, runner)
    cost = draft.cost + _PER_ARRAY * len(draft.pieces)
    if draft.pieces:
        engine.check_fits(cost, f"the work on {show(max(draft.pieces, key=lambda piece: piece.cost).path)}")
    blocks = sum(len(piece.tiling) for piece in draft.pieces)
    nbytes = sum(piece.array.nbytes for piece in draft.pieces)
    peak = engine.peak(draft.cost, 1 + nbytes // 2**20) + cost - draft.cost
    tilings = [(piece.tiling.block, piece.tiling.chunk) for piece in draft.pieces]
    fingerprint = _digest(content_key(conversion, run) or os.urandom(16), tilings, versions())
    return Plan(draft, fingerprint, Estimate(nbytes, draft.objects, blocks, min(peak, engine.memory)))


@functools.cache
def versions() -> dict[str, str]:
    """Of what decides the bytes."""
    return {name: version(name) for name in ("nirflow", "numcodecs")}


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode("utf-8", "backslashreplace")).hexdigest()[:32]
