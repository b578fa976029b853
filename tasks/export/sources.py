"""Which files an export takes, in what order, and what their paths say about them."""

import re
from collections.abc import Sequence
from typing import Any

from nirflow.storage.errors import DataError, TargetError, naming
from nirflow.storage.files.location import Location
from nirflow.tasks.conversion import Batch, Conversion
from nirflow.tasks.discover import Found, contains
from nirflow.tasks.export.patterns import Condition, Pattern
from nirflow.tasks.ingest import gather

Sources = dict[Conversion, dict[str, str | int]]
"""Each with the columns that its samples get."""


def find(sources: Sequence[Location], target: Location, where: Sequence[Condition], only: str | None) -> Sources:
    """Each file once, in the order of the sources, and within one by name with its numbers in order."""
    columns, taken = Sources(), dict[str, Conversion]()
    for source in sources:
        with naming(source):
            pattern = Pattern(source)
        for item in _matches(source, pattern, target):
            is_opened = item.found and not (item.found.flaw or item.found.exclusion)
            columns[item] = fields = pattern.fields(item.found.location) if is_opened and item.found else {}
            fits = all(condition.admits(fields[condition.column]) for condition in where if condition.column in fields)
            if not item.found:
                taken[item.result.source] = item
            elif fits and (not only or item.found.matches(only)):
                taken.setdefault(item.found.location.address, item)
    for condition in where:
        _check_known(condition, {fields[condition.column] for fields in columns.values() if condition.column in fields})
    named = [(item, item.found) for item in taken.values() if item.found]
    for (item, _), name in zip(named, _distinct_names([file for _, file in named])):
        columns[item] = {"source_file": name} | columns[item]
    return {item: columns[item] for item in taken.values()}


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
    return items


def _names(pattern: Location, target: Location) -> set[str]:
    found = (item.found for item in gather([pattern], target)[0] if item.found and not item.found.exclusion)
    return {str(file.location) for file in found if not contains(target.address, file.location.address)}


def _outside(items: Batch, source: Location, target: Location) -> Batch:
    """Without the target, where a search has come upon that."""
    kept = []
    for item in items:
        address = item.found.location.address if item.found else None
        if address is None or not (contains(address, target.address) or contains(target.address, address)):
            kept.append(item)
        elif not (item.found and item.found.searched) or contains(target.address, source.address):
            raise TargetError("the target is a source, or one holds the other; sources are never changed", target)
    return kept


def _check_known(condition: Condition, seen: set[str | int]) -> None:
    for value in sorted(condition.values) if seen and not condition.negated else ():
        if not any(map(Condition(condition.column, (value,), negated=False).admits, seen)):
            known = ", ".join(sorted(map(str, seen))[:10])
            raise DataError(f"no source has the {condition.column} {value}; there are {known}")


def _natural(name: str) -> list[Any]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split("([0-9]+)", name))]
