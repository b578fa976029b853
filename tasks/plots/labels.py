"""Names from data, made fit to show."""


def printable(name: object, width: int) -> str:
    """On one line, with what cannot be printed spelled out, and shortened in the middle."""
    text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(name)[:4000])
    return text if len(text) <= width else f"{text[: width // 2 - 1]}…{text[-(width - width // 2) :]}"
