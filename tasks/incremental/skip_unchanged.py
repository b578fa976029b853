"""This module gives a source the outcome that the ledger has for it, if neither it nor its result has changed."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any, Self

from nirflow.storage.errors import BusyError, DamageError, DataError, NirflowError
from nirflow.storage.files.location import Location
from nirflow.storage.files.volume import Stat
from nirflow.storage.formats import registry
from nirflow.storage.model.findings import Finding
from nirflow.storage.model.provenance import Provenance
from nirflow.storage.store.keys import METADATA
from nirflow.tasks.run.destination import Destination
from nirflow.tasks.run.ledger import Ledger, state_folder
from nirflow.tasks.run.run import Run
from nirflow.tasks.run.search import Found
from nirflow.tasks.run.work_item import Batch, WorkItem, pending, updated
from nirflow.tasks.steps.plan import digest, recipe, versions

_KEPT = ("kind", "source_bytes", "target_bytes", "verified", "proof")
_UNUSABLE = (LookupError, TypeError, AttributeError, OSError, NirflowError)
"""After these an entry is passed over, and its source is looked at afresh."""


class UnchangedSources:
    """A job remembers every source. `convert` remembers only results without a manifest, in a folder."""

    def __init__(self, run: Run, destination: Destination) -> None:
        options, target, format = run.options, destination.location, destination.format
        self.options, self.destination = options, destination
        self.ledger = Ledger(state_folder(target, destination.is_folder))
        self.folder = self.ledger.folder.parent
        self.scope = format.name if format else "source", "" if destination.is_folder else target.name
        self.options_key = digest(recipe(options), options.strict, options.base and options.base.hash)
        # What could not be done is tried again once anything differs that may have been the reason.
        self.environment_key = digest(versions(), list(registry.installed()), run.engine.budget.limit)
        self.applies = bool(options.job) or (destination.is_folder and not (format and format.is_store))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.ledger.save()

    def recall(self, items: Batch) -> Batch:
        """Return the items with what the ledger knows of them. This opens no source."""
        entries = self.ledger.load() if self.applies else {}
        if not entries:
            return items
        known = [(item, entries[name]) for item in pending(items) if (name := self._name(item.found)) in entries]
        items = updated(items, self.folder.volume.each(lambda pair: self._recall(*pair), known))
        return updated(items, self._with_claims(pending(items), entries)) if self.destination.is_folder else items

    def stamp(self, items: Batch) -> Batch:
        """Note the sources' versions before they are opened, so that the next run sees any later change."""
        stamped = []
        for item in items if self.applies else ():
            with suppress(OSError, NirflowError):
                stamped.append(replace(item, ledger_key=self._key(item.found)))
        return updated(items, stamped)

    def remember(self, items: Batch) -> None:
        """Put the outcomes of finished items into the ledger."""
        if self.applies and not self.options.dry_run:
            self.folder.volume.each(self._remember, [item for item in items if item.ledger_key])
            self.ledger.save(if_due=True)

    def _recall(self, item: WorkItem, entry: Any) -> WorkItem:
        options = self.options
        with suppress(*_UNUSABLE):
            is_same_source = entry["key"] == self._key(item.found)
            if entry["outcome"] in ("failed", "skipped"):
                if not (
                    is_same_source
                    and options.job
                    and not options.retry_failed
                    and entry["means"] == self.environment_key
                ):
                    return replace(item, ledger_change=entry.get("change") if is_same_source else None)
                reason, recalled = str(entry["reason"]), _with_record(item, entry)
                return recalled.skipped(reason) if entry["outcome"] == "skipped" else recalled.failed(DataError(reason))
            target = self.folder / entry["target"]
            if entry["version"] != _version(target, entry["is_folder"]):
                return replace(item, ledger_change="this has been changed since nirflow wrote it")
            if not is_same_source:
                if entry["asked"] != self.options_key:
                    return replace(item, ledger_change="this was made with other options")
                return replace(item, ledger_change="the source has changed since this was made")
            is_trusted = (entry["verified"] or not options.verify) and (options.job or not entry["is_folder"])
            may_mend = options.overwrite and not (entry["full_copy"] or entry["overwrite"])
            if is_trusted and not may_mend:
                kept = {name: entry[name] for name in _KEPT} | {"target": str(target), "outcome": "unchanged"}
                recalled = _with_record(item, entry, **kept)
                self.destination.taken[target.path] = item.result.source
                return recalled
        return item

    def _with_claims(self, items: Batch, entries: dict[str, Any]) -> Batch:
        """Tell each item which results are still those that other sources of its name have left."""
        by_name: dict[str, Batch] = defaultdict(list)
        for item in items:
            by_name[item.found.name if item.found else ""].append(item)
        claims: dict[WorkItem, dict[str, str | None]] = defaultdict(dict)
        for name, entry in entries.items() if items else ():
            with suppress(*_UNUSABLE):
                for item in by_name.get(entry["source"], ()):
                    target = self.folder / entry["target"]
                    if name != self._name(item.found) and entry["version"] == _version(target, entry["is_folder"]):
                        claims[item][target.path] = entry.get("place")
        return [replace(item, claimed=claimed) for item, claimed in claims.items()]

    def _remember(self, item: WorkItem) -> None:
        result, found = item.result, item.found
        assert found is not None
        entry: dict[str, Any] = {"source": found.name, "outcome": result.outcome, "key": item.ledger_key}
        entry |= {"findings": list(map(asdict, result.findings)), "stages": result.stages}
        entry |= {"full_copy": result.full_copy} | ({"shortfall": result.shortfall} if result.shortfall else {})
        if result.outcome in ("converted", "unchanged"):
            target, format = item.target.location, item.target.format
            is_folder = format.is_store and format.is_folder
            with suppress(OSError, NirflowError):
                entry["version"] = _version(target, is_folder)
            if not entry.get("version"):
                return
            entry |= {"target": target.path.removeprefix(self.folder.path).lstrip("/"), "is_folder": is_folder}
            entry |= {"place": found.location.address, "overwrite": self.options.overwrite, "asked": self.options_key}
            entry |= {name: getattr(result, name) for name in _KEPT}
        elif result.outcome in ("failed", "skipped") and self.options.job:
            is_own = isinstance(result.error, DataError | None) and not isinstance(
                result.error, BusyError | DamageError
            )
            is_lasting = is_own and (result.outcome == "failed" or result.target is None)
            entry |= {"reason": result.reason, "means": self.environment_key if is_lasting else None}
            entry |= {"change": item.ledger_change} if item.ledger_change else {}
        else:
            return
        self.ledger.unsaved[self._name(found)] = entry

    def _name(self, found: Found | None) -> str:
        return digest(*self.scope, found and (found.name, found.location.path))

    def _key(self, found: Found | None) -> str | None:
        if found is None or found.stat is None:
            return None
        version = _version(found.location, True) if found.stat.is_folder else _version_in(found.stat)
        return version and digest(self.options_key, version, found.location.volume.remote and found.location.identity)


def _with_record(item: WorkItem, entry: Any, **changes: Any) -> WorkItem:
    result, findings = replace(item.result, **changes), [Finding(**finding) for finding in entry.get("findings", [])]
    record = {name: entry[name] for name in ("stages", "full_copy", "shortfall") if name in entry}
    result.adopt(Provenance(findings=findings, **record))
    return replace(item, result=result)


def _version(place: Location, is_folder: bool) -> str | None:
    """Return the version of a file, or of a store's root, which changes with its content."""
    return _version_in((place / METADATA if is_folder else place).stat())


def _version_in(stat: Stat | None) -> str | None:
    return f"{stat.size}-{stat.version}" if stat and stat.version else None
