"""Formats that cannot be read back, and so have to tell in another way whether a target is up to date."""

from abc import abstractmethod

from nirflow.storage.files.location import Location
from nirflow.storage.formats.base import Format
from nirflow.storage.model.document import Document


class WriteOnly(Format):
    @abstractmethod
    def holds(self, target: Location, document: Document) -> bool:
        """Whether `target` was written from this document, and has not changed since."""
