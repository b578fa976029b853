"""JSON as DeePMD-kit and Orbax write it, read within limits."""

import collections
import json
from typing import Any

from nirflow.storage import limits
from nirflow.storage.errors import DataError
from nirflow.storage.formats.deepmd.model import check_size


def parse(text: str | bytes, what: str) -> dict[str, Any]:
    """`what` names the text in errors."""
    limits.check(len(text), limits.TEXT_BYTES, f"the length of {what}")
    try:
        value = json.loads(text, object_pairs_hook=_distinct)
    except RecursionError:
        raise DataError(f"nesting in {what} is over the limit of {limits.DEPTH}") from None
    except ValueError as error:
        raise DataError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise DataError(f"{what} holds a {type(value).__name__}; expected a mapping")
    check_size(value, what)
    return value


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key[:40]!r} comes twice in one mapping")
    return mapping
