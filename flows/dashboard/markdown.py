"""This module makes text from data safe to put into Markdown."""

import re

from nirflow.tasks.plots.labels import printable


def code(text: str) -> str:
    """A code span, in which nothing becomes a link, a picture or a tag."""
    text = printable(text, 400)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}"
