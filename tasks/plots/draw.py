"""This module draws a document, as the bytes of an image file."""

import io
import os
import warnings
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from nirflow.storage.errors import DataError, TargetError, UsageError, naming
from nirflow.storage.files.location import Location
from nirflow.storage.model.document import Document
from nirflow.tasks.plots.graph import draw_graph
from nirflow.tasks.plots.labels import printable
from nirflow.tasks.plots.recording import draw_recording

_FORMATS = ("png", "svg", "pdf")
_MARK = "drawn by nirflow"
# Names come from files, so nothing in them may be taken for a formula.
STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


def picture(document: Document, name: str, format: str = "png", sample: int = 0) -> bytes:
    """Draw a document. Only a bounded part of it is read, however large it is."""
    with matplotlib.rc_context(STYLE):
        figure = Figure(layout="constrained", dpi=100)
        if document.kind == "graph":
            remark = draw_graph(figure, document.tree)
        elif document.kind == "recording":
            remark = draw_recording(figure, document, sample)
        else:
            raise DataError(f"only graphs and recordings have a picture; this is of kind {document.kind}")
        figure.suptitle(f"{printable(name, 60)}: {remark}")
        return image_bytes(figure, format)


def image_bytes(figure: Figure, format: str) -> bytes:
    with warnings.catch_warnings(), io.BytesIO() as file:
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(file, format=format, metadata={"Software" if format == "png" else "Creator": _MARK})
        return file.getvalue()


def save_picture(document: Document, source: Location, target: Location, sample: int) -> None:
    """Save a document's picture. It replaces only a picture that nirflow has drawn."""
    if (format := os.path.splitext(target.name)[1][1:].lower()) not in _FORMATS:
        raise UsageError(f"a picture's suffix is one of {', '.join(f'.{known}' for known in _FORMATS)}", target)
    if target.address == source.address:
        raise TargetError("this is the source; sources are never changed", target)
    with naming(target):
        if (present := target.read_if_there()) and _MARK.encode() not in present:
            raise TargetError("this is no picture of nirflow's; remove it, or choose another name", target)
    with naming(source):
        data = picture(document, source.name, format, sample)
    with naming(target):
        target.volume.make_folder(target.parent.path, parents=True)
        target.volume.replace(target.path, [data], target.parent.path)
