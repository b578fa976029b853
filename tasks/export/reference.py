"""This module joins an export's part once more, from what its sources' own libraries read, for `verify`."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nirflow.storage.errors import BusyError, DamageError, naming
from nirflow.storage.model.document import Document
from nirflow.storage.views.concat import Common
from nirflow.tasks.export.partition import ExportSource
from nirflow.tasks.export.selection import Fields, SampleSelector
from nirflow.tasks.run.dispatch import map_files
from nirflow.tasks.run.run import Run
from nirflow.tasks.run.work_item import WorkItem
from nirflow.tasks.steps.ingest import open_source

_BATCH = 1000


@dataclass
class ReferenceReader:
    """It holds only the sources of one part at a time."""

    run: Run
    selector: SampleSelector
    common: Common
    columns: dict[int, Fields]
    last: ExportSource | None = None
    """This is all that was chosen of the source that the latest part ended in, with which the next may begin."""

    def read(self, part: Sequence[ExportSource]) -> Document:
        """Return the part as a second, independent reading gives it."""
        first, context = self.selector, self.run.stage_context(share=2)
        selector = SampleSelector(first.select, first.where, first.edits, first.hints, context)
        common, named = copy.deepcopy(self.common), []
        for start in range(0, len(part), _BATCH):
            batch = part[start : start + _BATCH]
            unread = [piece.source for piece in batch if not (self.last and self.last.source is piece.source)]
            reopened = map_files(functools.partial(open_source, keep_lazy=True, plain=True), unread, self.run)
            by_number = {item.number: item for item in reopened}
            del reopened  # so that each is freed once it is taken
            for piece in batch:
                with naming(piece.name):
                    if self.last is None or self.last.source is not piece.source:
                        self.last = self._take(piece, by_number.pop(piece.source.number), selector)
                    named.append((piece.name, self.last.cut(piece.samples, context).document))
                    common.add(*named[-1])  # so that no type or shape is taken on trust
        return common.join(named)

    def _take(self, piece: ExportSource, item: WorkItem, selector: SampleSelector) -> ExportSource:
        if item.result.error:
            raise item.result.error
        if item.identity != piece.source.identity:
            raise BusyError("the file changed while it was being exported; try again once it is finished")
        document = selector.take(piece.name, item.document, self.columns[item.number])
        if document is None or (whole := replace(piece, document=document, first=0)).n_samples != piece.of_samples:
            raise DamageError("the export has taken other samples than a second reading of this source gives")
        return whole
