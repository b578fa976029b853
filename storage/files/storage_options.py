"""This module hands a call's `storage_options` to each URL that the call names, also within a stage or a job."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from nirflow.storage.errors import UsageError

_unused: ContextVar[set[str]] = ContextVar("unused")
_by_prefix: ContextVar[dict[str, Any]] = ContextVar("by_prefix")


@contextmanager
def using_storage_options(given: Mapping[str, Any] | None) -> Iterator[None]:
    """Give these options to the URLs that are located within the block, and refuse them if there is none.

    They are for all URLs, unless their keys are the beginnings of URLs, as in {"s3://": {...}, "s3://lab": {...}}.
    """
    if not given:
        yield
        return
    if not isinstance(given, Mapping):
        raise UsageError(f"storage_options is a mapping of fsspec's options, but this is a {type(given).__name__}")
    prefixes = [key for key, value in given.items() if "://" in str(key) and isinstance(value, Mapping)]
    if prefixes and len(prefixes) < len(given):
        raise UsageError("storage_options has options for all URLs or a mapping for each, but not both")
    by_prefix = _revealed(given if prefixes else {"": given})
    unused = set(by_prefix)
    tokens = _by_prefix.set(by_prefix), _unused.set(unused)
    try:
        yield
    finally:
        _by_prefix.reset(tokens[0])
        _unused.reset(tokens[1])
    if unused:
        why = f"no URL takes those for {min(unused)}" if prefixes else "this call names no URL"
        raise UsageError(f"storage_options are not used: {why}")


def storage_options_for(url: str) -> dict[str, Any]:
    """Return the options for a URL. Those of the longest prefix that covers it count."""
    by_prefix = _by_prefix.get({})
    covering = [prefix for prefix in by_prefix if _covers(prefix, url)]
    if not covering:
        return {}
    _unused.get().difference_update(covering)
    return dict(by_prefix[max(covering, key=len)])


def _covers(prefix: str, url: str) -> bool:
    """Compare whole names, so that the options of s3://lab never go to s3://lab2."""
    return not prefix or f"{url}/".startswith(prefix if prefix.endswith("/") else f"{prefix}/")


def _revealed(value: Any) -> Any:
    """Check the names, and unwrap pydantic's secrets, which is how Prefect's blocks hold them."""
    if isinstance(value, Mapping):
        if any(re.search(r"[:=\s]", str(name)) and item is None for name, item in value.items()):
            # The driver would quote it, and it may hold a secret.
            raise UsageError("in storage_options, a name and its value have run together; write `name: value`")
        return {name: _revealed(item) for name, item in value.items()}
    return _revealed(value.get_secret_value()) if hasattr(value, "get_secret_value") else value
