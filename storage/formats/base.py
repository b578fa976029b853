"""This module says what a format is. docs/stages.md shows how to write one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import ClassVar

from nirflow.storage.errors import DataError, TargetError
from nirflow.storage.files.atomic_file import clear_drafts
from nirflow.storage.files.location import Location
from nirflow.storage.files.source import Source
from nirflow.storage.model.document import Document, Kind
from nirflow.storage.parallel.executor import Executor
from nirflow.storage.store.reader import Store
from nirflow.storage.writing import Draft, WriteOptions

CheckFits = Callable[[int, str], None]
"""It takes the bytes that one task holds and a phrase for the work, and raises if the memory limit has no room."""


class Format(ABC):
    """A format reads its files into documents, and may write them. Only `recognises` and `read` are required."""

    name: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]]
    """New files get the first. No two formats share one, so a format that is only read may have none."""
    kinds: ClassVar[tuple[Kind, ...]] = ()
    """It can write documents of these kinds."""
    is_last_resort: ClassVar[bool] = False
    """If true, it is tried after all others, because it would also recognise their files."""
    is_folder: ClassVar[bool] = False
    """If true, one document is a folder, which a search does not look into."""
    is_store: ClassVar[bool] = False
    """If true, it keeps a manifest of its content, and so has a `store`."""
    is_write_only: ClassVar[bool] = False
    """If true, it cannot read what it writes."""
    compares_itself: ClassVar[bool] = False
    """If true, a target is checked by `difference`, and not by reading it back."""
    needs_hints: ClassVar[bool] = False
    """If true, a file that a store went back to has to be read with the hints of its original."""
    has_plain_reading: ClassVar[bool] = True
    """If true, `Source.plain` gives a second reading that is independent of the first."""
    lost_layout: ClassVar[str | None] = None
    """This says why a source cannot be given back in its own layout, if it cannot."""

    @property
    def suffix(self) -> str:
        """This ends the name of a new file. A format that borrows another's suffix overrides it."""
        return self.suffixes[0]

    @property
    def why_never_full(self) -> str | None:
        """This says why no copy of a source in this format can be proven full, if none can."""
        return self.lost_layout or (None if self.kinds else f"a file of the format {self.name} cannot be written again")

    @abstractmethod
    def recognises(self, source: Source) -> bool:
        """Tell by its content, and not by its name, whether `source` is in this format."""

    @abstractmethod
    def read(self, source: Source) -> Document:
        """Read the structure, and leave large values where they are."""

    def matches_listing(self, names: Collection[str]) -> bool:
        """Tell whether a folder that holds these names is one document of this format."""
        return False

    def matches_folder(self, folder: Location) -> bool:
        """Tell whether `folder` is one document of this format, whole or not."""
        if not self.is_folder or folder.volume.is_http:
            return False
        return self.matches_listing(folder.volume.children(folder.path))

    def adapt(self, document: Document) -> Document:
        """Return the document as reading the target will give it, with whatever is dropped added to `left_out`.

        The result is what gets written and verified. A dry run calls this too, so refusals belong here.
        """
        return document

    def dropped(self, document: Document) -> list[str]:
        """List what a file written from the adapted `document` still does not give back."""
        return []

    def draft(self, document: Document, options: WriteOptions, executor: Executor) -> Draft:
        """Plan the output, and refuse what the format cannot hold."""
        raise DataError(f"the format {self.name} is only read")

    def difference(
        self, document: Document, target: Source, options: WriteOptions, executor: Executor, check_fits: CheckFits
    ) -> str | None:
        """Name the first thing in which `target` is not what `document` gives. See `compares_itself`."""
        raise NotImplementedError

    def occupies(self, target: Location) -> bool:
        """Tell whether something is at `target` that a write would replace."""
        return target.stat() is not None

    def check_replaceable(self, target: Location) -> None:
        """Refuse a target that not even `overwrite` may replace."""
        if (stat := target.stat()) and stat.is_folder:
            raise TargetError("this is a folder, and nirflow does not replace one with a file", target)

    def recover_interrupted(self, target: Location, overwrite: bool) -> bool:
        """Finish or clear away what interrupted runs left at `target`. Return False if it is known to be vacant."""
        clear_drafts(target.resolved())
        return True

    def store(self, source: Source) -> Store:
        """Open the manifest and the objects of a store."""
        raise DataError("this is no store, so it has no record to check; compare it with its source by --against")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self)

    def __hash__(self) -> int:
        return hash(self.name)
