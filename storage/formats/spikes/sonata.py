"""This module reads SONATA's /spikes/POPULATION/{timestamps,node_ids}, or the older /spikes/{timestamps,gids}."""

from typing import Any

import numpy as np

from nirflow.storage.errors import DataError
from nirflow.storage.files.source import Source
from nirflow.storage.formats.base import Format
from nirflow.storage.formats.hdf5.layout import Hdf5Contents
from nirflow.storage.formats.hdf5.omitted import list_untaken
from nirflow.storage.formats.hdf5.read import read_tree
from nirflow.storage.formats.spikes import columns
from nirflow.storage.model.document import Document

_MAGIC = 0x0A7A
_IDS = ("node_ids", "gids")


class Sonata(Format):
    name = "sonata"
    suffixes = ()

    def recognises(self, source: Source) -> bool:
        file = read_tree(source)
        if file is None or not isinstance(file.root.get("spikes"), dict) or "node" in file.root:
            return False
        root = file.attributes.get("/", {})
        is_marked = isinstance(magic := root.get("magic"), np.integer) and magic == _MAGIC
        is_whole = any("timestamps" in group and group.keys() & _IDS for group in _populations(file).values())
        return "__type__" not in root and bool(is_marked or is_whole)

    def read(self, source: Source) -> Document:
        file = read_tree(source)
        assert file is not None
        trains, taken = {}, []
        for path, group in _populations(file).items():
            usual = "gids" if path == "/spikes" else "node_ids"
            ids_name = next((name for name in _IDS if name in group), usual)
            ids, stamps = f"{path}/{ids_name}", f"{path}/timestamps"
            idx, time = columns.find_column(file, ids, "iu"), columns.find_column(file, stamps, "iuf")
            if idx.size != time.size:
                raise DataError(f"{stamps} has {time.size:,} spikes, but {ids} has {idx.size:,}")
            node = path.removeprefix("/spikes").removeprefix("/") or columns.NODE
            if node in trains:
                raise DataError(f"/spikes has both spikes of its own and a population {node!r}, whose name they need")
            trains[node] = columns.SpikeTrain(idx, time, columns.unit_of(file, stamps, 1e-3, source.hints))
            taken += [ids, stamps]
        if not trains:
            raise DataError("this SONATA file has no population with timestamps and node_ids in /spikes")
        document = columns.to_recording(trains, source.hints, self.name)
        document.left_out = list_untaken(file, taken, ("magic", "version", "sorting", "units"))
        return document


def _populations(file: Hdf5Contents) -> dict[str, dict[str, Any]]:
    """Return the groups that have any column of spikes, by path."""
    top = file.root["spikes"]
    groups = {"/spikes": top} | {f"/spikes/{name}": item for name, item in top.items() if isinstance(item, dict)}
    return {path: group for path, group in groups.items() if group.keys() & {"timestamps", *_IDS}}
