"""This module runs a pipeline of stages on one array."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nirflow.storage.arrays.base import same_bits
from nirflow.storage.arrays.frames import Frame
from nirflow.storage.errors import DataError, UsageError
from nirflow.tasks.stages.base import ArrayStage
from nirflow.tasks.stages.specs import stage


class Pipeline:
    """A Pipeline runs stages forward in order and backward in reverse. They are given as to `convert`."""

    def __init__(self, stages: Any) -> None:
        given = [stage(spec) for spec in (stages if isinstance(stages, list | tuple) else [stages])]
        self.stages: list[ArrayStage] = []
        for position, item in enumerate(given):
            if not isinstance(item, ArrayStage):
                raise UsageError(f"{item.name} works on documents, not on one array; give it to convert or write")
            self.stages += item.parts(before_loss=any(later.lossy for later in given[position + 1 :]))
        for position, item in enumerate(self.stages):
            lossy = next((later.name for later in self.stages[position + 1 :] if later.lossy), None)
            if lossy and not item.gives_values:
                raise UsageError(f"{lossy} needs values, but {item.name} before it gives codes; change their order")

    @property
    def lossy(self) -> bool:
        return any(item.lossy for item in self.stages)

    def forward(self, data: Any) -> tuple[Any, list[Any]]:
        """Return the output, and each stage's metadata."""
        return forward(self.stages, data if isinstance(data, bytes) else np.asarray(data), Frame())

    def backward(self, data: Any, metadata: Sequence[Any]) -> Any:
        for item, noted in reversed(list(zip(self.stages, metadata, strict=True))):
            data = item.backward(data, noted)
        return data


def forward(stages: Sequence[ArrayStage], data: Any, frame: Frame) -> tuple[Any, list[Any]]:
    """Run the stages on one frame. A stage that says that it is lossless is held to that."""
    metadata = []
    for item in stages:
        here = item.at(frame)
        output, noted = here.forward(data)
        if not item.lossy and not _same(data, here.backward(output, noted)):
            raise DataError(f"{item.name} says that it is lossless, but it does not give these values back")
        data = output
        metadata.append(noted)
    return data, metadata


def _same(data: Any, restored: Any) -> bool:
    if isinstance(data, bytes | bytearray):
        return isinstance(restored, bytes | bytearray) and data == restored
    data, restored = np.asarray(data), np.asarray(restored)
    if data.size != restored.size:
        return False
    with np.errstate(all="ignore"):  # OpenFL's transformers give float32 for anything
        return bool(same_bits(data, restored.reshape(data.shape).astype(data.dtype, copy=False)).all())
