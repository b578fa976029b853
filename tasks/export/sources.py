"""This module finds the files that an export takes, their order, and what their paths say about them."""

import re
from collections.abc import Sequence
from typing import Any

from nirflow.storage.errors import DataError, TargetError, naming
from nirflow.storage.files.location import Location
from nirflow.storage.formats.open import open_location
from nirflow.tasks.export.patterns import Pattern
from nirflow.tasks.export.selection import Fields, SampleSelector
from nirflow.tasks.run.options import Options
from nirflow.tasks.run.report import Result
from nirflow.tasks.run.search import Found, contains
from nirflow.tasks.run.work_item import Batch, WorkItem, pending
from nirflow.tasks.steps.discover import apply_only_and_exclude, discover


def find_sources(
    sources: Sequence[Location], target: Location, selector: SampleSelector, options: Options
) -> tuple[Batch, dict[int, Fields]]:
    """Return each file once, and by each one's number the columns that its samples get.

    They stand in the order of the sources, and within one by name, with its numbers in order.
    """
    items, columns = [], dict[int, Fields]()
    for source in sources:
        with naming(source):
            pattern = Pattern(source)
        for item in _matches(source, pattern, target):
            file = _file(item)
            columns[item.number] = pattern.fields(file.location) if file else {}
            if selector.admits(columns[item.number]):
                items.append(item)
    items = _without_repeats(apply_only_and_exclude(items, options))
    files = {item.number: file for item in pending(items) if (file := _file(item))}
    for number, name in zip(files, _distinct_names(list(files.values()))):
        columns[number] = {"source_file": name, **columns[number]}
    return items, columns


def _without_repeats(items: Batch) -> Batch:
    """Drop a file that is named twice, and skip one that has two names."""
    kept, firsts = [], dict[str, WorkItem]()
    for item in items:
        file = _file(item) if item.is_pending else None
        if file is None or (first := firsts.setdefault(file.location.identity, item)) is item:
            kept.append(item)
        elif first.result.source != item.result.source or file.location.volume.is_http:
            kept.append(item.skipped(f"the same file as {first.result.source}"))
    return kept


def _file(item: WorkItem) -> Found | None:
    """Return what was found, if that is going to be opened."""
    return item.found if item.found and not (item.found.flaw or item.found.exclusion) else None


def _distinct_names(files: Sequence[Found]) -> list[str]:
    """Return the shortest form of their names that tells the files apart."""
    for names in ([file.name for file in files], [file.location.path for file in files]):
        if len(set(names)) == len(names):
            return names
    return [file.location.address for file in files]


def _matches(source: Location, pattern: Pattern, target: Location) -> Batch:
    """List the files of one source, and after them a note of any that narrowly miss the pattern."""
    items = _outside(discover([pattern.glob], target), source, target)
    for item in items:
        if not item.found and item.result.source == str(pattern.glob):
            item.result.source = str(source)
            if pattern.names and _names(Location(source.volume, f"{pattern.glob.path}.zarr"), target):
                item.result.reason = f"{item.result.reason}; the names here end in .zarr"
    items.sort(key=lambda item: _natural(item.result.source))
    matched = {item.result.source for item in items if item.found}
    if matched and pattern.alike and (missed := _names(pattern.alike, target) - matched):
        note = f"it leaves out {len(missed):,} with other names in the same folders, such as {min(missed)}"
        items.append(WorkItem(Result(str(source))).skipped(note))
    return items or [WorkItem(Result(str(source))).skipped("it holds no source")]


def _names(pattern: Location, target: Location) -> set[str]:
    found = filter(None, map(_file, discover([pattern], target)))
    return {str(file.location) for file in found if not contains(target.address, file.location.address)}


def _outside(items: Batch, source: Location, target: Location) -> Batch:
    """Drop an earlier result at the target if a search has come upon it, and refuse a target that is a source."""
    kept, place = [], target.address
    for item in items:
        file = _file(item)
        if file is None or not (contains(address := file.location.address, place) or contains(place, address)):
            kept.append(item)
        elif not file.searched or contains(place, source.address) or _is_original(file):
            raise TargetError("the target is a source, or one holds the other; sources are never changed", target)
    return kept


def _is_original(file: Found) -> bool:
    """Tell a recording from an export, which has a column of its sources. An unreadable store may be half an export."""
    try:
        document = open_location(file.location, stat=file.stat, keep_lazy=True).document
    except DataError:
        return file.stat is not None and not file.stat.is_folder
    return document.kind == "recording" and "source_file" not in document.sample_columns


def _natural(name: str) -> list[Any]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split("([0-9]+)", name))]
