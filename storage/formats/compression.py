"""This module parses the choice of compression for an HDF5 target."""

import re
from dataclasses import dataclass

from nirflow.storage.errors import UsageError


@dataclass(frozen=True)
class Compression:
    name: str
    level: int | None = None
    """This is gzip's level. None picks, block by block, the fastest one that costs under 1% in size."""

    @classmethod
    def parse(cls, text: str | None) -> "Compression":
        match = re.fullmatch(r"(gzip)(?::(\d))?|lzf|szip|none", (text or "gzip").strip().lower())
        if not match:
            raise UsageError(f"unknown compression {text!r}; choose gzip, gzip:0 to gzip:9, lzf, szip or none")
        return cls(match[1] or match[0], int(match[2]) if match[2] else None)
