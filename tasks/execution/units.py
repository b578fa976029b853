"""This module reads and shows sizes and durations as people write them."""

import re

from nirflow.storage.errors import UsageError


def parse_size(size: str | int) -> int:
    """Read a number of bytes from 4096, "512MB" or "1.5 GiB". A bare letter, as in "2G", is binary."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(ib|i|b|)|b|)", str(size).strip().lower())
    if not match:
        raise UsageError(f"{size!r} is not a size; write one such as 512MiB or 2GB")
    base = 1000 if match[3] == "b" else 1024
    return int(float(match[1]) * base ** (" kmgt".index(match[2] or " ")))


def parse_duration(duration: str | float) -> float:
    """Read a number of seconds from 90, "90s", "15 min" or "1h30m"."""
    part = r"(\d+(?:\.\d+)?)\s*(?:(s)(?:ec(?:ond)?s?)?|(m)(?:in(?:ute)?s?)?|(h)(?:ours?)?|(d)(?:ays?)?|$)\s*"
    text = str(duration).strip().lower()
    if len(text) > 40 or not re.fullmatch(f"(?:{part})+", text):
        raise UsageError("this is not a duration; write one such as 90s, 15m, 6h or 1d")
    lengths = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
    return sum(float(number) * lengths["".join(unit)] for number, *unit in re.findall(part, text))


def show_size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if nbytes < 1024 or unit == "TiB":
            break
        nbytes /= 1024
    return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
