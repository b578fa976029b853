"""This module gives the names that a store uses, inside its folder and beside it."""

import functools
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from nirflow.storage.files.location import Location
from nirflow.storage.store.journal import explain_unfinished

METADATA = "zarr.json"
WORK = ".nirflow"
"""This folder holds claims and receipts while the store is being written."""
FIRST_TICKET = "claim.first"
NEW, OLD = ".nirflow-new", ".nirflow-old"
"""These are added to a store's name for its replacement, and for itself while that moves in."""

_CHUNK = re.compile(r"c(\.\d+)*")
_LITTER = re.compile(r"\.DS_Store|Thumbs\.db|desktop\.ini|\._.*|\.draft-\w+")
_RESERVED = re.compile(r"zarr\.json|(con|prn|aux|nul|com\d|lpt\d)(\..*)?", re.IGNORECASE)


def beside(store: Location, suffix: str) -> Location:
    return Location(store.volume, store.path + suffix)


def explain_missing(store: Location) -> str | None:
    """Say why a store lacks its root, if an interrupted overwrite or a live recording is the reason."""
    staged = beside(store, NEW)
    if not store.volume.is_http and (staged / METADATA).stat():
        return f"it is being replaced, or that was interrupted; the complete copy is {staged}, and a rerun finishes"
    return explain_unfinished(store)


def is_metadata(key: str) -> bool:
    return key.rpartition("/")[2] == METADATA


def is_object(key: str) -> bool:
    """Tell whether a file is named as a store's own are."""
    return is_metadata(key) or bool(_CHUNK.fullmatch(key.rpartition("/")[2]))


def is_temporary(key: str) -> bool:
    """Tell whether a file is work in progress, or what file managers leave in any folder. Neither is content."""
    return key.partition("/")[0] == WORK or bool(_LITTER.fullmatch(key.rpartition("/")[2]))


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def folder_names(keys: Iterable[Any]) -> list[str]:
    """Return a distinct folder name for each key of one mapping, as like the key as is safe on any file system."""
    wanted = [(_safe(text := str(key)), text) for key in keys]
    names = [""] * len(wanted)
    uses: dict[str, int] = {}
    for position in sorted(range(len(wanted)), key=lambda i: wanted[i][0] != wanted[i][1]):
        name = wanted[position][0]
        folded = unicodedata.normalize("NFKC", name).casefold()
        uses[folded] = uses.get(folded, 0) + 1
        names[position] = name if uses[folded] == 1 else f"{name}~{uses[folded]}"
    return names


@functools.lru_cache(4096)
def _safe(text: str) -> str:
    name = re.sub(r"[^\w.\-]", "_", unicodedata.normalize("NFC", text[:60]))
    name = re.sub(r"^\.|\.$", "_", name)
    name = re.sub(r"^__+", "_", name)  # Zarr reserves two leading underscores
    return f"_{name}" if not name or _RESERVED.fullmatch(name) else name
