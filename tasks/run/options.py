"""The options of a conversion, the same for Python, the command line and job files."""

from dataclasses import dataclass, field

from nirflow.storage.errors import UsageError
from nirflow.storage.formats import base as formats
from nirflow.storage.formats.compression import Compression
from nirflow.storage.model.encoded import Base
from nirflow.storage.model.hints import Hints
from nirflow.tasks.checks.graph import Outline
from nirflow.tasks.stages.base import Stage

SOURCE = "source"
"""As `to`: the format that each store was made from."""


@dataclass(frozen=True)
class Settings:
    to: str | None = None
    stages: tuple[Stage, ...] = ()
    compression: str | None = None
    strict: bool = False
    overwrite: bool = False
    verify: bool = False
    dry_run: bool = False
    base: Base | None = None
    """What sources that are stored as differences were taken against."""
    graph: Outline | None = None
    """Of the graph that recordings should fit."""
    hints: Hints = field(default_factory=Hints)
    job: str | None = None
    """The name of the job that this is a run of. A job is incremental, and never overlaps itself."""
    settle: float = 0.0
    """In a job: the seconds for which a file must have been left alone."""
    only: str | None = None
    """A pattern for the names of the sources to take."""
    exclude: tuple[str, ...] = ()
    """Patterns for the names of the files to leave out."""
    retry: bool = False
    """In a job: whether to open again the sources that the ledger has as bad."""

    def __post_init__(self) -> None:
        if self.to is not None:
            to = SOURCE if self.to.lower() == SOURCE else formats.named(self.to).name
            object.__setattr__(self, "to", to)
        Compression.parse(self.compression)

    @property
    def bases(self) -> list[Base]:
        """Those that a target may need to be read back."""
        named = [self.base, *(getattr(stage, "base", None) for stage in self.stages)]
        return [base for base in named if isinstance(base, Base)]

    def check_fits(self, format: formats.Format) -> None:
        if self.compression and format.is_store:
            raise UsageError("compression is a choice for HDF5 targets; a store picks its codecs by the kind of data")
