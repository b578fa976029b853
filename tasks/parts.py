"""The list that an export leaves in a folder of parts, by which a lost part is noticed."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress

from nirflow.storage.files.location import Location

DONE = "_SUCCESS"
"""Written last. Readers of Parquet folders skip such names."""


def write_list(folder: Location, names: Sequence[str]) -> None:
    folder.volume.replace((folder / DONE).path, [json.dumps(names, indent=0).encode()], folder.path)


def listed(folder: Location) -> list[str]:
    """Nothing, if the file is another tool's."""
    with suppress(ValueError, TypeError, RecursionError):
        return [name for name in json.loads((folder / DONE).read_if_there() or b"[]") if is_part(name)]
    return []


def is_part(name: str) -> bool:
    return bool(re.fullmatch(r"part-\d+(\.[a-z0-9]+)+", name))
