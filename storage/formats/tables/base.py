"""This module holds what CSV and Parquet share as targets. A table is checked by making its rows again."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from nirflow.storage.arrays.base import Values, same_bits
from nirflow.storage.errors import DataError
from nirflow.storage.files.source import Source
from nirflow.storage.formats.base import CheckFits, Format
from nirflow.storage.formats.tables.arrow import PYARROW_BYTES, to_arrow
from nirflow.storage.formats.tables.layout import Columns, ObservableRows, TableLayout
from nirflow.storage.model.document import Document, show_path
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.writing import FileDraft, WriteOptions


class TableDraft(FileDraft):
    def __init__(self, document: Document, options: WriteOptions, executor: Executor) -> None:
        self.layout = TableLayout(document, options.largest_block, executor)
        self.outputs = [output for observable in self.layout.observables for output in observable.outputs]

    @property
    def cost(self) -> int:
        return max((observable.cost for observable in self.layout.observables), default=PYARROW_BYTES)

    @abstractmethod
    def difference(self, target: Source, executor: Executor) -> str | None:
        """Name the first thing in which `target` is not what would be written."""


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


class RowsDiffer(Exception):
    """This ends the comparison of a table, and says where it differs."""


class RecordBatchMaker:
    """A RecordBatchMaker turns rows into Arrow's record batches. It applies `text` to every name and label."""

    def __init__(self, layout: TableLayout, text: Callable[[str], str] = str) -> None:
        self.layout, self.text = layout, text
        self.labels = {
            text(name): to_arrow(np.array(list(map(text, values)), object) if values.dtype.kind == "O" else values)
            for name, values in layout.labels.items()
        }

    def make(self, observable: ObservableRows, rows: Columns, dtypes: dict[str, np.dtype[Any]]) -> Any:
        """Make a batch that ends in the columns of `dtypes`, which are empty where `rows` lacks them."""
        import pyarrow as pa

        samples = to_arrow(rows["sample"].astype(np.int64))
        columns = {"sample": samples} | {name: values.take(samples) for name, values in self.labels.items()}
        path = observable.path
        names = to_arrow(np.array([self.text(show_path(path[:-1])), self.text(str(path[-1]))], object))
        columns |= {name: pa.repeat(value, len(samples)) for name, value in zip(("node", "observable"), names)}
        for name, dtype in dtypes.items():
            if name in rows:
                columns[name] = to_arrow(_cast_exactly(rows[name], dtype, observable))
            else:
                columns[name] = pa.nulls(len(samples), pa.from_numpy_dtype(dtype))
        return pa.RecordBatch.from_arrays(list(columns.values()), list(columns))

    def schema(self, dtypes: dict[str, np.dtype[Any]]) -> Any:
        import pyarrow as pa

        fields = [("sample", pa.int64()), *((name, values.type) for name, values in self.labels.items())]
        fields += [("node", pa.string()), ("observable", pa.string())]
        return pa.schema(fields + [(name, pa.from_numpy_dtype(dtype)) for name, dtype in dtypes.items()])


def _cast_exactly(values: Values, dtype: np.dtype[Any], observable: ObservableRows) -> Values:
    """Cast a column to the type that it has in the table, and refuse it if that changes a value."""
    if values.dtype == dtype:
        return values
    with np.errstate(invalid="ignore"):
        result = values.astype(dtype)
        same = same_bits(result.astype(values.dtype), values) | (result != result)
    if not same.all() or (values.dtype.kind == "u" and (result < 0).any()):
        raise DataError(
            f"a column of {dtype} cannot hold all of {show_path(observable.path)} exactly; cast it, or export it alone"
        )
    return result
