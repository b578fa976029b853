"""This module keeps the list that an export leaves with its parts, by which a lost or exchanged one is noticed."""

import functools
import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress

from nirflow.storage.errors import DamageError, NirflowError, naming
from nirflow.storage.files.location import Location
from nirflow.storage.limits import KIB, MIB
from nirflow.storage.store.keys import METADATA

DONE = "_SUCCESS"
"""The list has this name, and is written last. Readers of Parquet folders skip such names."""
UNFINISHED = "_UNFINISHED"
"""This file stands in for the list while an export changes the folder."""
WHY_UNFINISHED = "an export into this folder is running, or did not finish; the same command finishes it"

Parts = dict[str, dict[str, str]]
"""This has each part's digests, by its name. A list that holds only names gives none."""

_OUR_LIST = re.compile(rb'[\[{]\n"part-\d+\.')
_PROBES, _PROBE_BYTES, _READ_BYTES = 16, 64 * KIB, 8 * MIB


def is_part(name: str) -> bool:
    return bool(re.fullmatch(r"part-\d+(\.[a-z0-9]+)+", name))


def is_export(folder: Location) -> bool:
    """Tell whether a folder holds an export's parts. One that is unfinished, or has a damaged list, is refused."""
    check_finished(folder)
    return bool(read_list(folder))


def read_list(folder: Location) -> Parts:
    """Return the parts in order, or nothing if there is no list or it is another tool's."""
    text = (folder / DONE).read_if_there() or b""
    try:
        found = json.loads(text)
        parts = {name: dict(found[name]) if isinstance(found, dict) else {} for name in found}
        if all(map(is_part, parts)):
            return parts
    except (ValueError, TypeError, RecursionError):
        pass
    if _OUR_LIST.match(text):
        raise DamageError("this list of parts is damaged; the export writes it again", folder / DONE)
    return {}


def withdraw_list(folder: Location) -> Parts:
    """Mark the folder as unfinished, before any part of it changes, and return the list that it had."""
    volume, mark, earlier = folder.volume, folder / UNFINISHED, Parts()
    with suppress(DamageError):
        earlier = read_list(folder)
    volume.make_folder(folder.path, parents=True)
    volume.create(mark.path, [f"{WHY_UNFINISHED}\n".encode()])
    volume.flush([mark.path])
    volume.delete((folder / DONE).path)
    return earlier


def reinstate_list(folder: Location, earlier: Parts) -> None:
    """Undo `withdraw_list` after an export has failed, if that has left the parts as they were."""
    with suppress(NirflowError, OSError):  # the export's own failure says more
        present = set(filter(is_part, folder.volume.children(folder.path)))
        if not present and not earlier:
            folder.volume.delete((folder / UNFINISHED).path)
            folder.volume.remove_folder(folder.path)
        elif present == set(earlier) and all(check_digests(folder / name, earlier[name], True) for name in earlier):
            write_list(folder, earlier)


def take_digests(folder: Location, names: Sequence[str]) -> Parts:
    """Take the digests of the parts as they are now."""
    return {name: _digests(folder / name, thorough=True) for name in names}


def write_list(folder: Location, parts: Parts) -> None:
    volume, place = folder.volume, folder / DONE
    volume.replace(place.path, [json.dumps(parts, indent=0).encode()], folder.path)
    volume.flush([place.path])
    volume.delete((folder / UNFINISHED).path)


def check_finished(folder: Location) -> None:
    if (folder / UNFINISHED).stat():
        raise DamageError(WHY_UNFINISHED, folder)


def check_part(location: Location, thorough: bool = True) -> bool:
    """Refuse a part that is not the one which its export has listed, and tell whether there was a digest to go by.

    Unless it is `thorough`, it reads only a mebibyte from all over a part that is a single file.
    """
    if not is_part(location.name) or location.volume.is_http:
        return False
    with naming(location):
        check_finished(folder := location.parent)
        if (stat := (folder / DONE).stat()) is None:
            return False
        parts = _listed_once(folder, stat.size, stat.version) if stat.version else read_list(folder)
        return check_digests(location, parts.get(location.name, {}), thorough)


def check_digests(part: Location, expected: dict[str, str], thorough: bool) -> bool:
    """Refuse a part with other digests, and tell whether any were compared. A missing part is left to its opener."""
    found = _digests(part, thorough) if expected else {}
    if any(digest != expected.get(name) for name, digest in found.items()):
        raise DamageError(f"this is not the part that {DONE} lists; it was changed or replaced after the export", part)
    return bool(found)


@functools.lru_cache(4)
def _listed_once(folder: Location, size: int, version: str) -> Parts:
    return read_list(folder)


def _digests(part: Location, thorough: bool) -> dict[str, str]:
    """Return a part's digests. A store's root holds the checksums of all else, and so stands for it."""
    if (stat := part.stat()) is None:
        return {}
    if stat.is_folder:
        root = (part / METADATA).read_if_there()
        return {} if root is None else {"root_sha256": hashlib.sha256(root).hexdigest()}
    size = stat.size
    starts = {max(0, size - _PROBE_BYTES) * number // (_PROBES - 1) for number in range(_PROBES)}
    digests = {"size": str(size), "probes_sha256": _sha256(part, sorted(starts), _PROBE_BYTES, size)}
    if thorough:
        digests["sha256"] = _sha256(part, range(0, size, _READ_BYTES), _READ_BYTES, size)
    return digests


def _sha256(file: Location, starts: Sequence[int], length: int, size: int) -> str:
    digest = hashlib.sha256()
    for data in file.volume.ranges([(file.path, start, min(size, start + length)) for start in starts]):
        digest.update(data)
    return digest.hexdigest()
