"""This module keeps the parsing of HDF5 out of this process.

A damaged file can make the HDF5 library crash, loop or allocate without end. Here that costs one helper
process. Each helper also has its own copy of h5py's global lock.
"""

import signal
from typing import Any

from nirflow.storage.errors import DataError
from nirflow.storage.files.source import Source
from nirflow.storage.parallel import processes


def call(
    source: Source, operation: str, *arguments: Any, nbytes: int = 0, known: dict[int, bytes] | None = None
) -> Any:
    """Run a function of `scan`, or one given as "module:function", with the open file, a `Tick` and the arguments.

    It may handle `nbytes` of values, and be given `known` bytes of a remote file by their offset.
    """
    file = (source.token, source.stat.size) if source.read_location.volume.remote else source.read_location.path

    def fetch(spans: list[tuple[int, int]]) -> list[bytes]:
        return [bytes(data) for data in source.ranges(spans)]

    try:
        function = "nirflow.storage.formats.hdf5.sandbox_child:run"
        return processes.call(function, operation, file, arguments, nbytes, known or {}, answer=fetch)
    except processes.Died as death:
        how = "hang" if death.args[0] == -signal.SIGPROF else "crash"
        raise DataError(f"the HDF5 file is damaged: it made the HDF5 library {how}") from None
