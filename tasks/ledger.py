"""A folder job's record of its single-file results, which have no place for one of their own.

It only saves time: without it, a rerun compares the values.
"""

import json
import os
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from nirflow.storage.errors import StorageError
from nirflow.storage.files.location import Location
from nirflow.storage.findings import Finding
from nirflow.tasks.discover import LEDGER


class Ledger:
    def __init__(self, folder: Location) -> None:
        self.folder, self.place = folder, folder / LEDGER / "results.json"
        self.entries: dict[str, Any] = {}
        self.changed = False
        with suppress(ValueError, TypeError):
            self.entries = dict(json.loads(self.place.read_if_there() or b"{}"))

    def findings(self, target: Location, key: str | None) -> list[Finding] | None:
        """Those of the conversion `key`, if `target` is still as that left it."""
        with suppress(LookupError, TypeError):
            entry = self.entries[self._name(target)]
            if key and entry["key"] == key and entry["target"] == _version(target):
                return [Finding(**finding) for finding in entry["findings"]]
        return None

    def note(self, target: Location, key: str | None, findings: list[Finding]) -> None:
        if key and (version := _version(target)):
            self.entries[self._name(target)] = {"key": key, "target": version, "findings": list(map(asdict, findings))}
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
