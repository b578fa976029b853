"""What the stores in tests/storage/store/stores hold. A released version's store is never written again.

python tests/kit/frozen.py TARGET  writes one in the current format.
"""

import sys

import ml_dtypes
import numpy as np

import nirflow


def document():
    ramp = np.arange(3 * 700 * 128).reshape(3, 700, 128)
    count = 140_000
    idx, time = np.array([[2, -1, 0], [1, -1, -1]]), np.array([[0.3, np.inf, 0.1], [0.2, np.inf, np.inf]])
    ticks = {
        "idx": np.arange(count, dtype="i2") % 5,
        "time": np.arange(count, dtype="i4") // 500,
        "offsets": [0, 7, count],
    }
    observables = {
        "v": nirflow.Grid((ramp % 64).astype("f4"), 1e-3),
        "spikes": nirflow.Grid(ramp % 50 == 0, np.float32(1e-3), 0.5),
        "padded": nirflow.PaddedEvents(idx=idx, time=time, value=idx * (idx >= 0) / 2, n_neurons=3, t_max=1.0),
        "ticks": nirflow.Events(**ticks, n_neurons=5, t_max=0.28, time_unit=1e-3, dt=1e-3, grid_neurons=(1, 5)),
    }
    scalars = [None, True, 2**70, 1.5, float("nan"), 1j, "é", "\udcff", b"\0", np.float16(2), (1,), {7: "seven"}]
    arrays = [
        np.array(["a", "b"], object),
        np.ones(3, ml_dtypes.bfloat16),
        np.arange(3, dtype=">i2"),
        np.ones(2, "i1,f4"),
    ]
    return {"enc/lif": observables, "others": {"scalars": scalars, "arrays": [*arrays, np.array(1.0), np.ones((0, 2))]}}


if __name__ == "__main__":
    nirflow.write(document(), sys.argv[1])
