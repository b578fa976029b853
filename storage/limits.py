"""This module limits what one document may ask of us. docs/formats.md states these limits."""

from nirflow.storage.errors import DataError

KIB, MIB, GIB, TIB = 2**10, 2**20, 2**30, 2**40

DEPTH = 100
OBJECTS = 500_000
DECLARED_BYTES = 256 * TIB
TEXT_BYTES = 64 * MIB
SOURCE_CHUNKS = 50_000_000
RECORD_BYTES = 256 * MIB
STORE_CHUNK_BYTES = 256 * MIB


def most_bytes_in(file_size: int) -> int:
    """Return the most data that a file of this size can hold, given that deflate packs at most 1032 to 1."""
    return 16 * GIB + 2000 * file_size


def check(found: int, limit: int, what: str) -> None:
    if found > limit:
        raise DataError(f"{what}: {found:,} is over the limit of {limit:,}")
