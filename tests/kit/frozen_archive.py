"""The sources of tests/storage/store/stores/first-readers.zip, an archive that the first generation of readers made.

python tests/kit/frozen_archive.py FOLDER  writes them to FOLDER/rig, and converts them to FOLDER/archive.
"""

import sys
from pathlib import Path

import h5py
import nir
import numpy as np

import nirflow

VOLTAGES = (np.arange(4 * 600 * 32).reshape(4, 600, 32) // 1600).astype("f4")
COUNTS = (np.arange(60).reshape(20, 3) % 7 // 3).astype("u1")
OPTIONS = {"dt": "1ms", "axes": "time,neuron"}


def save(rig):
    rig.mkdir(parents=True)
    events = nir.EventData(np.array([[2, 0, -1]] * 4), np.array([[0.1003, 0.25, np.inf]] * 4), 3, 0.6)
    layer = nir.NIRNodeData({"v": nir.TimeGriddedData(VOLTAGES, 1e-3), "spikes": events})
    nir.write_data(rig / "sound.h5", nir.NIRGraphData({"lif": layer}))
    with h5py.File(rig / "growing.h5", "w", libver="latest") as file:
        growing = file.create_dataset(
            "v", VOLTAGES.shape, "f4", maxshape=(4, None, 32), chunks=(1, 75, 32), compression=9
        )
        growing[:, :75] = VOLTAGES[:, :75]
    with h5py.File(rig / "matlab.mat", "w", userblock_size=512) as file:
        file["v"] = np.arange(6.0)
    with open(rig / "matlab.mat", "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    with h5py.File(rig / "sonata.h5", "w") as file:
        file["spikes/net/node_ids"], file["spikes/net/timestamps"] = np.zeros(50, "u8"), 300 + np.arange(50) / 10 + 0.6
    np.save(rig / "counts.npy", COUNTS)
    np.savez(rig / "current.npz", current_pA=COUNTS.clip(0, 1) * 1000.0)
    np.savez(rig / "probes.npz", t=np.arange(1, 21) * 1e-3, v=COUNTS / 3)
    (rig / "spikes.csv").write_text("time_ms,neuron\n1.5,0\n2.5,3\n")
    (rig / "gap.csv").write_text("n0,n1\n0.5,1.5\n,\n2.5,3.5\n")


if __name__ == "__main__":
    save(Path(sys.argv[1], "rig"))
    print(nirflow.convert(Path(sys.argv[1], "rig"), Path(sys.argv[1], "archive"), verify=True, **OPTIONS))
