from dataclasses import dataclass

import numpy as np

import nirflow


@dataclass(frozen=True, kw_only=True)
class Sign(nirflow.ArrayStage):
    """Keeps one bit a value: whether it is negative."""

    name = "sign"
    lossy = True
    size: float = 1.0

    def forward(self, data):
        if not np.isfinite(data).all():
            raise nirflow.DataError("NaN and infinity have no place in one bit")
        return np.packbits(np.ravel(data < 0)), {"shape": list(data.shape), "count": data.size}

    def backward(self, data, metadata):
        negative = np.unpackbits(data, count=metadata["count"]).reshape(metadata["shape"])
        return np.where(negative, -self.size, self.size)
