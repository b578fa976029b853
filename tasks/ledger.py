"""A folder job's record of its single-file results, which have no place for one of their own.

It only saves time: without it, a rerun compares the values.
"""

import json
import os
from contextlib import suppress
from typing import Any

from nirflow.storage.errors import StorageError
from nirflow.storage.files.location import Location
from nirflow.tasks.discover import LEDGER


class Ledger:
    def __init__(self, folder: Location) -> None:
        self.folder, self.place = folder, folder / LEDGER / "results.json"
        self.entries: dict[str, Any] = {}
        self.changed = False
        with suppress(ValueError, TypeError):
            self.entries = dict(json.loads(self.place.read_if_there() or b"{}"))

    def look_up(self, target: Location, key: str | None) -> dict[str, Any] | None:
        """What was noted of the conversion `key`, if `target` is still as that left it."""
        entry = self.entries.get(self._name(target))
        same = isinstance(entry, dict) and key and entry.get("key") == key and entry.get("target") == _version(target)
        return entry if same else None

    def note(self, target: Location, key: str | None, record: dict[str, Any]) -> None:
        if key and (version := _version(target)):
            self.entries[self._name(target)] = {"key": key, "target": version} | record
            self.changed = True

    def save(self) -> None:
        if self.changed:
            volume, folder = self.place.volume, os.path.dirname(self.place.path)
            with suppress(OSError, StorageError):
                volume.make_folder(folder, parents=True)
                volume.replace(self.place.path, [json.dumps(self.entries).encode()], folder)
                self.changed = False

    def _name(self, target: Location) -> str:
        return target.path.removeprefix(f"{self.folder.path}/")


def _version(target: Location) -> str | None:
    stat = target.stat()
    return f"{stat.size}-{stat.version}" if stat and stat.version else None
