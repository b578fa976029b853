import struct

import numpy as np

import nirflow
from nirflow.storage.contiguous import Contiguous
from nirflow.storage.formats.base import Format

HEADER = struct.Struct("<4sIQd")


class Rig(Format):
    """A lab's own traces: "RIG1", the numbers of neurons and steps, dt, and then int16 values step by step."""

    name = "rig"
    suffixes = (".rig",)

    def recognises(self, source):
        return source.stat.size >= HEADER.size and not source.stat.is_folder and source.read(0, 4) == b"RIG1"

    def read(self, source):
        _, neurons, steps, dt = HEADER.unpack(source.read(0, HEADER.size))
        values = Contiguous(source, HEADER.size, (1, steps, neurons), np.dtype("<i2"))
        return nirflow.Document("recording", {"rig": {"v": nirflow.Grid(values, dt)}}, origin=self.name)
