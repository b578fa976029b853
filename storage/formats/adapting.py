"""Formats that hold a document only in another shape, as a tensor set holds a graph's arrays."""

from abc import abstractmethod

from nirflow.storage.formats.base import Format
from nirflow.storage.model.document import Document


class Adapting(Format):
    @abstractmethod
    def adapt(self, document: Document) -> Document:
        """What reading the target will give, which is what gets written and what verification compares with.

        Whatever is dropped is added to `left_out`. It is also called in a dry run, so refusals belong here.
        """


def adapted(document: Document, format: Format) -> Document:
    return format.adapt(document) if isinstance(format, Adapting) else document
