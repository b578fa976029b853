"""This module makes names from data, and numbers, fit to show."""


def printable(name: object, width: int) -> str:
    """Return a name on one line, with what cannot be printed spelled out, and shortened in the middle."""
    text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(name)[:4000])
    return text if len(text) <= width else f"{text[: width // 2 - 1]}…{text[-(width - width // 2) :]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
