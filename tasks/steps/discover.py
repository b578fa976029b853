"""Before the five steps, this module makes a work item of each document that the sources name."""

from collections.abc import Sequence

from nirflow.storage.errors import NirflowError
from nirflow.storage.files.location import Location
from nirflow.storage.model.document import Document
from nirflow.tasks.run.options import Options
from nirflow.tasks.run.report import Result
from nirflow.tasks.run.search import apply_only, search
from nirflow.tasks.run.work_item import Batch, WorkItem


def discover(sources: Sequence[Location | Document], target: Location | None, joins_parts: bool = False) -> Batch:
    """Search the sources, but not the `target` within them, and take each file once. A failed search is an item too."""
    items, seen = [], set[tuple[Location, str]]()
    for source in sources:
        if isinstance(source, Document):
            items.append(WorkItem(Result(str(target or f"the {source.kind}")), document=source))
            continue
        try:
            files = [file for file in search(source, target, joins_parts) if (file.location, file.name) not in seen]
            seen.update((file.location, file.name) for file in files)
            items += map(WorkItem.of, files)
        except NirflowError as error:
            items.append(WorkItem(Result(str(source))).failed(error))
    return items


def are_many(sources: Sequence[Location | Document], items: Batch) -> bool:
    """Tell whether the user has asked for several documents, as a folder does even if it holds one or none."""
    return len(sources) > 1 or not items or any(item.found and item.found.searched for item in items)


def apply_only_and_exclude(items: Batch, options: Options) -> Batch:
    """Drop the items that `only` does not pick, and skip those that `exclude` names."""
    if options.only:
        picked = set(map(id, apply_only([item.found for item in items if item.found], options.only)))
        items = [item for item in items if not item.found or id(item.found) in picked]
    return [
        item.skipped("excluded") if item.found and any(map(item.found.matches, options.exclude)) else item
        for item in items
    ]
