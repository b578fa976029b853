"""An export's part once more, from what its sources' own libraries read, for verifying to compare it with."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nirflow.storage.arrays.base import Allowance
from nirflow.storage.errors import BusyError, DamageError, naming
from nirflow.storage.model.document import Document
from nirflow.storage.parallel.executor import Runner
from nirflow.storage.views.concat import Common
from nirflow.tasks.export.partition import Piece
from nirflow.tasks.export.selection import Taker
from nirflow.tasks.export.sources import Sources
from nirflow.tasks.run.dispatch import share_files
from nirflow.tasks.run.work_item import Batch, Conversion, Run
from nirflow.tasks.stages.base import Context
from nirflow.tasks.steps.ingest import open_source

_BATCH = 1000


@dataclass
class Reference:
    """It holds only the sources of one part at a time."""

    run: Run
    taker: Taker
    common: Common
    sources: Sources
    last: Piece | None = None
    """All that was chosen of the source that the latest part ended in, with which the next may begin."""

    def __post_init__(self) -> None:
        self.identities = {item: item.identity for item in self.sources}

    def of(self, part: Sequence[Piece]) -> Document:
        context = Context(self.run.engine, Allowance(self.run.engine.largest_block // 2))
        taker = Taker(self.taker.select, self.taker.where, self.taker.edits, self.taker.hints, context)
        common, pieces = copy.deepcopy(self.common), []
        for start in range(0, len(part), _BATCH):
            batch = part[start : start + _BATCH]
            is_open = self.last is not None and self.last.source is batch[0].source
            opened = [Conversion(piece.source.found if piece.source else None, piece.name) for piece in batch]
            share_files(opened[is_open:], self.run, _open_plainly)
            for piece, item in zip(batch, opened):
                with naming(piece.name):
                    if self.last is None or self.last.source is not piece.source:
                        self.last = self._taken(piece, item, taker)
                    pieces.append(self.last.cut(piece.samples, context))
                    common.add(pieces[-1])  # so that no type or shape is taken on trust
                item.release()
        return common.join(pieces)

    def _taken(self, piece: Piece, item: Conversion, taker: Taker) -> Piece:
        assert piece.source is not None
        if item.result.error:
            raise item.result.error
        if item.identity != self.identities[piece.source]:
            raise BusyError("the file changed while it was being exported; try again once it is finished")
        document = taker.take(piece.name, item.document, self.sources[piece.source])
        if document is None or (whole := replace(piece, document=document, first=0)).n_samples != piece.of_samples:
            raise DamageError("the export has taken other samples than a second reading of this source gives")
        return whole


def _open_plainly(group: Batch, run: Run, _: Runner) -> None:
    for item in group:
        with item.attempt():
            open_source(item, run.settings.base, run.settings.hints, frugal=True, plain=True)
