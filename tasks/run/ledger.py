"""The ledger keeps what earlier runs made of each source, beside their results, so that a rerun need not open it.

It saves time, and knows whose copy each result is. Without it, a rerun opens the sources and finds their results by
record or by value.
"""

import json
import time
from contextlib import suppress
from typing import Any

from nirflow.storage.errors import StorageError
from nirflow.storage.files.location import Location

LEDGER = ".nirflow-job"
"""This folder beside the results holds the ledger and the jobs' locks."""
_SAVE_EVERY = 5.0  # seconds, at the least


def state_folder(target: Location, is_folder: bool) -> Location:
    """Return where the ledger of a target lies, which is a folder of results or one document."""
    return (target if is_folder else target.parent) / LEDGER


class Ledger:
    """The ledger is `results.json` in `folder`. It has an entry for each source, under a name that its user picks."""

    def __init__(self, folder: Location) -> None:
        self.folder, self.place = folder, folder / "results.json"
        self.unsaved: dict[str, Any] = {}
        self.due = 0.0

    def load(self) -> dict[str, Any]:
        with suppress(ValueError, TypeError, RecursionError):
            return dict(json.loads(self.place.read_if_there() or b"{}"))
        return {}

    def save(self, if_due: bool = False) -> None:
        """Save the new entries on top of those of other runs. A long ledger is saved less often, to stay cheap."""
        started = time.monotonic()
        if not self.unsaved or (if_due and started < self.due):
            return
        with suppress(OSError, StorageError):
            self.folder.volume.make_folder(self.folder.path, parents=True)
            data = json.dumps(self.load() | self.unsaved).encode()
            self.folder.volume.replace(self.place.path, [data], self.folder.path)
            self.unsaved = {}
        self.due = started + max(_SAVE_EVERY, 50 * (time.monotonic() - started))
