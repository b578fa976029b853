"""This module keeps a live recording in a folder beside its target until the recording ends.

The folder holds a start file, whose creation claims the target, and numbered segments, each a zipped store that
appears whole or not at all. A segment's name starts with the recording's id, so that two recordings never mix.
"""

import json
import os
from dataclasses import dataclass

from nirflow.storage.errors import DamageError, TargetError
from nirflow.storage.files import process_id
from nirflow.storage.files.location import Location

_START = "start.json"
_HOW = "nirflow.recover(url), or `nirflow recover`,"


def explain_unfinished(target: Location) -> str | None:
    """Say why there is no result at `target`, if a recording is the reason."""
    if target.volume.is_http or not (_folder(target) / _START).stat():
        return None
    return f"it is being recorded, or that was interrupted; {_HOW} then makes it from what was flushed"


@dataclass(frozen=True)
class Journal:
    target: Location
    id: str
    owner: str

    @classmethod
    def at(cls, target: Location) -> "Journal | None":
        start = _folder(target) / _START
        if (data := start.read_if_there()) is None:
            return None
        try:
            fields = json.loads(data)
            return cls(target, f"{int(fields['id'], 16):016x}", str(fields["owner"]))
        except (LookupError, TypeError, ValueError):
            raise DamageError("the journal of this recording is damaged", start) from None

    @classmethod
    def begin(cls, target: Location, overwrite: bool) -> "Journal":
        if earlier := cls.at(target):
            if earlier.is_running():
                raise TargetError("another recording to this target is running", target)
            if not overwrite:
                raise TargetError(f"a recording here is unfinished; {_HOW} saves it, and overwrite drops it", target)
            earlier.remove()
        journal = cls(target, os.urandom(8).hex(), process_id.me())
        start, data = journal.folder / _START, json.dumps({"id": journal.id, "owner": journal.owner}).encode()
        target.volume.make_folder(journal.folder.path, parents=True)
        target.volume.create(start.path, [data], scratch=journal.folder.path)
        journal.check_ours()
        target.volume.flush([start.path])
        return journal

    @property
    def folder(self) -> Location:
        return _folder(self.target)

    def check_ours(self) -> None:
        if Journal.at(self.target) != self:
            raise TargetError("another process has recovered or replaced this recording", self.target)

    def is_running(self) -> bool | None:
        """Tell whether it is being recorded. Return None if its process is on another machine, where we cannot look."""
        return False if self._stopped.stat() else process_id.is_alive(self.owner)

    def stop(self) -> None:
        """Say that no more is coming, though the process may live on."""
        self.target.volume.create(self._stopped.path, [b"stopped\n"])

    def segment(self, number: int) -> Location:
        return self.folder / f"{self.id}.{number:09}.zarr.zip"

    def segments(self) -> list[Location]:
        names = {name for name in self.folder.volume.children(self.folder.path) if name.startswith(self.id)}
        found = [self.segment(number) for number in range(sum(name.endswith(".zip") for name in names))]
        if missing := [segment for segment in found if segment.name not in names]:
            raise DamageError("this part of the recording is missing", missing[0])
        return found

    def remove(self) -> None:
        """Delete the journal, and its start first, so that a part of it is never taken for all of it."""
        volume, folder = self.folder.volume, self.folder
        others = [(folder / name).path for name in volume.files(folder.path) if name != _START]
        volume.delete((folder / _START).path)
        volume.each(volume.delete, others)
        volume.prune(folder.path)

    @property
    def _stopped(self) -> Location:
        return self.folder / f"{self.id}.stopped"


def _folder(target: Location) -> Location:
    """Return the journal's folder. It is hidden, so that a search for sources passes over it."""
    return target.parent / f".{target.name}.nirflow-live"
