"""What CSV and Parquet share as targets. A table is checked by making its rows again, and comparing them with it."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from nirflow.storage.files.source import Source
from nirflow.storage.formats.base import CheckFits, Format
from nirflow.storage.formats.tables.arrow import arrow
from nirflow.storage.formats.tables.layout import Columns, Part, TableLayout, exactly
from nirflow.storage.model.document import Document, show_path
from nirflow.storage.model.findings import Finding, merge_findings
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.writing import FileDraft, WriteOptions, Writing


class TableDraft(FileDraft):
    def __init__(self, layout: TableLayout) -> None:
        self.layout, self.pieces = layout, layout.pieces

    @property
    def cost(self) -> int:
        return self.layout.cost

    @abstractmethod
    def difference(self, target: Source, executor: Executor) -> str | None:
        """The first thing in which `target` is not what would be written."""

    def send(self, part: Part, take: Callable[[Columns], None], writing: Writing) -> list[Finding]:
        return merge_findings(
            self.layout.each(part, writing.executor, take, writing.probe, lambda n: writing.advance(n, False))
        )


class TableFormat(Format):
    kinds = ("recording",)
    compares_itself = True
    has_plain_reading = False  # a table has only one reader, so parsing it again would show nothing
    lost_layout = "a table's own layout does not come back"

    @abstractmethod
    def draft(self, document: Document, options: WriteOptions, executor: Executor) -> TableDraft: ...

    def difference(
        self, document: Document, target: Source, options: WriteOptions, executor: Executor, check_fits: CheckFits
    ) -> str | None:
        if document.kind not in self.kinds:
            return f"a {document.kind} against a table"
        draft = self.draft(document, options, executor)
        check_fits(draft.cost, "comparing the table")
        return draft.difference(target, executor)


class Differs(Exception):
    """Ends a comparison, and says where."""


class RecordBatchMaker:
    """Makes Arrow's record batches of rows. `text` is applied to every name and label."""

    def __init__(self, layout: TableLayout, text: Callable[[str], str] = str) -> None:
        self.layout, self.text = layout, text
        self.labels = {
            text(name): arrow(np.array(list(map(text, values)), object) if values.dtype.kind == "O" else values)
            for name, values in layout.labels.items()
        }

    def of(self, part: Part, rows: Columns, dtypes: dict[str, np.dtype[Any]]) -> Any:
        """With the columns of `dtypes` last, which are empty where `rows` lacks them."""
        import pyarrow as pa

        samples = arrow(rows["sample"].astype(np.int64))
        columns = {"sample": samples} | {name: values.take(samples) for name, values in self.labels.items()}
        names = arrow(np.array([self.text(show_path(part.path[:-1])), self.text(str(part.path[-1]))], object))
        columns |= {name: pa.repeat(value, len(samples)) for name, value in zip(("node", "observable"), names)}
        for name, dtype in dtypes.items():
            has = name in rows
            columns[name] = (
                arrow(exactly(rows[name], dtype, part)) if has else pa.nulls(len(samples), pa.from_numpy_dtype(dtype))
            )
        return pa.RecordBatch.from_arrays(list(columns.values()), list(columns))

    def schema(self, dtypes: dict[str, np.dtype[Any]]) -> Any:
        import pyarrow as pa

        fields = [("sample", pa.int64()), *((name, values.type) for name, values in self.labels.items())]
        fields += [("node", pa.string()), ("observable", pa.string())]
        return pa.schema(fields + [(name, pa.from_numpy_dtype(dtype)) for name, dtype in dtypes.items()])
