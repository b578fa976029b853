"""Gives a source the outcome that the ledger has for it, if neither it nor its result has changed."""

from contextlib import suppress
from typing import Any

from nirflow.storage.errors import BusyError, DamageError, DataError, NirflowError
from nirflow.storage.files.location import Location
from nirflow.storage.files.volume import Stat
from nirflow.storage.formats import base
from nirflow.storage.formats.zarr.folder import ZarrFolder
from nirflow.storage.store.keys import METADATA
from nirflow.tasks.run.work_item import Batch, Conversion, Run, pending
from nirflow.tasks.steps.plan import digest, recipe, versions

_KEPT = ("kind", "source_bytes", "target_bytes", "verified", "proof")


class Memory:
    """A job remembers every source. `convert` remembers only single files, which have no record of their own."""

    def __init__(self, run: Run) -> None:
        self.run, settings = run, run.settings
        self.to = run.format.name if run.format else "source"
        self.folder = run.target if run.is_folder else run.target.parent
        self.scope = "" if run.is_folder else run.target.name
        self.asked = digest(recipe(settings), settings.strict, settings.base and settings.base.hash)
        # What could not be done is tried again once anything differs that may have been the reason.
        self.means = digest(versions(), list(base.installed()), run.engine.memory)
        self.applies = bool(settings.job) or (run.is_folder and not (run.format and run.format.is_store))

    def recall(self, conversions: Batch) -> None:
        """Opens no source."""
        entries = self.run.ledger.load() if self.applies else {}
        known = [(c, entries[name]) for c in pending(conversions) if entries and (name := self._name(c)) in entries]
        self.run.target.volume.each(lambda pair: self._recall(*pair), known)
        self._find_claims(pending(conversions), entries)

    def _find_claims(self, conversions: Batch, entries: dict[str, Any]) -> None:
        """Tells each source which results are still those that other sources of its name have left."""
        named: dict[str, Batch] = {}
        for conversion in conversions:
            named.setdefault(conversion.found.name if conversion.found else "", []).append(conversion)
        for name, entry in entries.items() if named and self.run.is_folder else ():
            with suppress(LookupError, TypeError, AttributeError, OSError, NirflowError):
                for conversion in named.get(entry["source"], ()):
                    target = self.folder / entry["target"]
                    if name != self._name(conversion) and entry["version"] == _version(target, entry["is_folder"]):
                        conversion.claimed[target.path] = entry.get("place")

    def note(self, conversions: Batch) -> None:
        if self.applies and not self.run.settings.dry_run:
            self.run.target.volume.each(self._note, [item for item in conversions if item.listed])
            self.run.ledger.save(if_due=True)

    def _recall(self, conversion: Conversion, entry: Any) -> None:
        settings, result = self.run.settings, conversion.result
        with suppress(LookupError, TypeError, AttributeError, OSError, NirflowError):  # then it is looked at afresh
            if entry["key"] != self._key(conversion):
                return
            if entry["outcome"] in ("failed", "skipped"):
                if settings.job and not settings.retry and entry["means"] == self.means:
                    reason = str(entry["reason"])
                    result.adopt(entry)
                    conversion.skip(reason) if entry["outcome"] == "skipped" else result.fail(DataError(reason))
                return
            target = self.folder / entry["target"]
            trusted = (entry["verified"] or not settings.verify) and (settings.job or not entry["is_folder"])
            may_mend = settings.overwrite and not (entry["full_copy"] or entry["overwrite"])
            if trusted and not may_mend and entry["version"] == _version(target, entry["is_folder"]):
                kept = {name: entry[name] for name in _KEPT}
                result.adopt(entry)
                vars(result).update(kept, target=str(target), outcome="unchanged")
                self.run.targets[target.path] = result.source

    def _note(self, conversion: Conversion) -> None:
        result, found = conversion.result, conversion.found
        if found is None:
            return
        entry = {"source": found.name, "outcome": result.outcome, "key": conversion.listed} | result.record()
        if result.outcome in ("converted", "unchanged"):
            target, is_folder = conversion.target, isinstance(conversion.format, ZarrFolder)
            with suppress(OSError, NirflowError):
                entry["version"] = _version(target, is_folder)
            if not entry.get("version"):
                return
            entry |= {"target": target.path.removeprefix(self.folder.path).lstrip("/"), "is_folder": is_folder}
            entry |= {"place": found.location.address, "overwrite": self.run.settings.overwrite}
            entry |= {name: getattr(result, name) for name in _KEPT}
        elif result.outcome in ("failed", "skipped") and self.run.settings.job:
            own = isinstance(result.error, DataError | None) and not isinstance(result.error, BusyError | DamageError)
            lasting = own and (result.outcome == "failed" or result.target is None)
            entry |= {"reason": result.reason, "means": self.means if lasting else None}
        else:
            return
        self.run.ledger.unsaved[self._name(conversion)] = entry

    def stamp(self, conversions: Batch) -> None:
        """Before they are opened, so that a change after that is seen by the next run."""
        for conversion in conversions if self.applies else ():
            with suppress(OSError, NirflowError):
                conversion.listed = self._key(conversion)

    def _name(self, conversion: Conversion) -> str:
        found = conversion.found
        return digest(self.to, self.scope, found and (found.name, found.location.path))

    def _key(self, conversion: Conversion) -> str | None:
        found = conversion.found
        if found is None or found.stat is None:
            return None
        version = _version(found.location, True) if found.stat.is_folder else _of(found.stat)
        return version and digest(self.asked, version, found.location.volume.remote and found.location.identity)


def _version(place: Location, is_folder: bool) -> str | None:
    """A store's root changes with its content, because it lists the checksums."""
    return _of((place / METADATA if is_folder else place).stat())


def _of(stat: Stat | None) -> str | None:
    return f"{stat.size}-{stat.version}" if stat and stat.version else None
