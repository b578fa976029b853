"""This module has Bittensor's tensor as a pydantic model."""

import json
import sys
from typing import Any, Literal, Self

import numpy as np
import pybase64
from pydantic import BaseModel, ConfigDict, Field, StrictInt, field_validator, model_validator

from nirflow.storage.arrays.base import Values
from nirflow.storage.errors import DataError, UsageError
from nirflow.storage.formats.bittensor.envelope import DTYPES, TORCH, Envelope, decode_span, parse_envelope

Spelling = Literal["numpy", "torch"]

_NAME = "the tensor"
_STEP = 3 * 2**16  # bytes decoded at a time, which stay in the processor's cache


class BittensorTensor(BaseModel):
    """This holds a buffer, a dtype and a shape that are known to agree. Its JSON is that of `bittensor.Tensor`.

    As the field of another model it also takes whatever `of` does.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    buffer: str = Field(repr=False)
    dtype: str
    shape: list[StrictInt]
    """This is the shape on the wire, where [0] also stands for no axes."""

    @classmethod
    def of(cls, values: Any, spelling: Spelling | None = None) -> Self:
        """Pack a NumPy array or scalar, a torch tensor or nested lists. By default dtypes keep their spelling."""
        is_torch = "torch" in sys.modules and isinstance(values, sys.modules["torch"].Tensor)
        array = _from_torch(values) if is_torch else _from_numbers(values)
        array = array.astype(array.dtype.newbyteorder("<"), order="C", copy=False)
        envelope = Envelope(array.dtype, array.shape, _is_torch(spelling, is_torch), isinstance(values, np.generic))
        packed = np.concatenate([np.frombuffer(envelope.head(array.nbytes), np.uint8), array.reshape(-1).view("u1")])
        return cls.model_construct(buffer=pybase64.b64encode_as_string(packed.data), **envelope.fields())

    def spelled(self, spelling: Spelling) -> Self:
        """Return it with its dtype as `float32` or as `torch.float32`. A receiver takes only one of the two."""
        return self.model_copy(update={"dtype": TORCH * _is_torch(spelling, False) + self.dtype.removeprefix(TORCH)})

    def numpy(self) -> Values:
        """Decode the values into a new array."""
        envelope, start = self._envelope()
        array = np.empty(envelope.shape, envelope.dtype)
        target = array.reshape(-1).view(np.uint8).data
        for at in range(0, len(target), _STEP):
            target[at : at + _STEP] = self._bytes(start + at, start + min(at + _STEP, len(target)))
        return array

    def torch(self) -> Any:
        try:
            import torch  # type: ignore[import-not-found,unused-ignore]
        except ImportError:
            raise UsageError("this needs PyTorch: pip install torch") from None
        return torch.from_numpy(self.numpy())

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def to_json(self) -> str:
        """Return the same as `model_dump_json()`, but faster, as base64 needs no escapes."""
        before, after = self._envelope()[0].json_around_buffer()
        return "".join([before, self.buffer, after])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Values:
        return np.asarray(self.numpy(), dtype)

    def _envelope(self) -> tuple[Envelope, int]:
        return parse_envelope(_NAME, self._text, len(self.buffer), self.dtype, self.shape)

    def _text(self, start: int, stop: int) -> str:
        return self.buffer[start:stop]

    def _bytes(self, start: int, stop: int) -> memoryview:
        return decode_span(self._text, start, stop, _NAME)

    @field_validator("shape", mode="before")
    @classmethod
    def _shape_from_text(cls, shape: Any) -> Any:
        """Parse a shape that is text, as in Bittensor's headers: "[2, 3]"."""
        return json.loads(shape[:1000]) if isinstance(shape, str) else shape

    @model_validator(mode="wrap")
    @classmethod
    def _checked(cls, given: Any, validate: Any) -> Any:
        try:
            if isinstance(given, cls):
                return given
            if not isinstance(given, BaseModel) and (isinstance(given, list | tuple) or hasattr(given, "__array__")):
                return cls.of(given)
            tensor = validate(dict(given) if isinstance(given, BaseModel) else given)
            envelope, start = tensor._envelope()
            end = start + int(np.prod(envelope.shape)) * envelope.dtype.itemsize
            for at in range(0, end, _STEP):
                tensor._bytes(at, min(at + _STEP, end))
        except DataError as error:
            raise ValueError(error.cause) from None
        return tensor


def _is_torch(spelling: str | None, default: bool) -> bool:
    if spelling not in (None, "numpy", "torch"):
        raise UsageError(f"a dtype is spelled as in numpy or as in torch, found {spelling!r}")
    return default if spelling is None else spelling == "torch"


def _from_torch(tensor: Any) -> Values:
    _check_dtype(str(tensor.dtype).removeprefix(TORCH))
    return np.asarray(tensor.numpy(force=True))


def _from_numbers(values: Any) -> Values:
    if isinstance(values, np.ma.MaskedArray):
        raise DataError("a Bittensor tensor cannot hold a mask; send the data and the mask as two")
    try:
        array = np.asarray(values)
    except ValueError:
        raise DataError("the rows of these lists differ in length") from None
    _check_dtype(array.dtype.name)
    return array


def _check_dtype(name: str) -> None:
    if name not in DTYPES:
        raise DataError(f"a Bittensor tensor cannot hold {name}; convert it to one of {', '.join(DTYPES)}")
