"""Which files an export takes, in what order, and what their paths say about them."""

import re
from collections.abc import Sequence
from typing import Any

from nirflow.storage.errors import DataError, TargetError, naming
from nirflow.storage.files.location import Location
from nirflow.storage.formats import base
from nirflow.tasks.export.patterns import Pattern
from nirflow.tasks.export.selection import Taker
from nirflow.tasks.run.discover import Found, contains, picked
from nirflow.tasks.run.options import Settings
from nirflow.tasks.run.work_item import Batch, Conversion
from nirflow.tasks.steps.ingest import gather

Sources = dict[Conversion, dict[str, str | int]]
"""Each with the columns that its samples get."""


def find(sources: Sequence[Location], target: Location, taker: Taker, settings: Settings) -> Sources:
    """Each file once, in the order of the sources, and within one by name with its numbers in order."""
    columns = Sources()
    for source in sources:
        with naming(source):
            pattern = Pattern(source)
        for item in _matches(source, pattern, target):
            file = _file(item)
            fields = pattern.fields(file.location) if file else {}
            if taker.admits(fields):
                columns[item] = fields
    chosen = set(picked([item.found for item in columns if item.found], settings.only))
    taken: dict[str, tuple[Conversion, Found]] = {}
    for item in list(columns):
        if item.found and item.found not in chosen:
            del columns[item]
        elif item.found and any(map(item.found.matches, settings.exclude)):
            item.skip("excluded")
        elif file := _file(item):
            first, _ = taken.setdefault(file.location.identity, (item, file))
            if first is not item and first.result.source == item.result.source and not file.location.volume.is_http:
                del columns[item]
            elif first is not item:
                item.skip(f"the same file as {first.result.source}")
    for (item, _), name in zip(taken.values(), _distinct_names([file for _, file in taken.values()])):
        columns[item] = {"source_file": name} | columns[item]
    return columns


def _file(item: Conversion) -> Found | None:
    """Gives what was found, if that is going to be opened."""
    return item.found if item.found and not (item.found.flaw or item.found.exclusion) else None


def _distinct_names(files: Sequence[Found]) -> list[str]:
    """Gives the shortest form of their names that tells the files apart."""
    for names in ([file.name for file in files], [file.location.path for file in files]):
        if len(set(names)) == len(names):
            return names
    return [file.location.address for file in files]


def _matches(source: Location, pattern: Pattern, target: Location) -> Batch:
    """The files, and after them a note of any that narrowly miss the pattern."""
    items = _outside(gather([pattern.glob], target)[0], source, target)
    for item in items:
        if not item.found and item.result.source == str(pattern.glob):
            item.result.source = str(source)
            if pattern.names and _names(Location(source.volume, f"{pattern.glob.path}.zarr"), target):
                item.result.reason = f"{item.result.reason}; the names here end in .zarr"
    items.sort(key=lambda item: _natural(item.result.source))
    matched = {item.result.source for item in items if item.found}
    if matched and pattern.alike and (missed := _names(pattern.alike, target) - matched):
        items.append(Conversion(None, str(source)))
        items[-1].skip(f"it leaves out {len(missed):,} with other names in the same folders, such as {min(missed)}")
    if not items:
        items.append(Conversion(None, str(source)))
        items[-1].skip("it holds no source")
    return items


def _names(pattern: Location, target: Location) -> set[str]:
    found = filter(None, map(_file, gather([pattern], target)[0]))
    return {str(file.location) for file in found if not contains(target.address, file.location.address)}


def _outside(items: Batch, source: Location, target: Location) -> Batch:
    """Without an earlier result at the target, where a search has come upon that."""
    kept, place = [], target.address
    for item in items:
        file = _file(item)
        if file is None or not (contains(address := file.location.address, place) or contains(place, address)):
            kept.append(item)
        elif not file.searched or contains(place, source.address) or _is_original(file):
            raise TargetError("the target is a source, or one holds the other; sources are never changed", target)
    return kept


def _is_original(file: Found) -> bool:
    """Every export has a column of its sources. A store that cannot be read may be one that was interrupted."""
    try:
        document = base.read(*base.find(file.location, file.stat, frugal=True))
    except DataError:
        return file.stat is not None and not file.stat.is_folder
    return document.kind == "recording" and "source_file" not in document.sample_columns


def _natural(name: str) -> list[Any]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split("([0-9]+)", name))]
