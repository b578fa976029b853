"""This module has EDEN as OpenFL lays it out: its levels, its random signs, and one run of bit planes for all slices.

The metadata maps 0 to the seed and 1 to the size, and then has a scale and a length for each slice.
"""

import functools
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nirflow.storage.arrays import eden
from nirflow.storage.arrays.base import Array, Values
from nirflow.storage.arrays.flat import FlatArray, copy_overlap
from nirflow.storage.arrays.regions import Shape
from nirflow.storage.errors import DataError
from nirflow.storage.formats.tensors import sets

SMALLEST = 100
"""OpenFL takes a tensor of fewer values to be raw."""

# Constants of the format: the positive levels for 1 bit, then for 2, and so on. They cannot be computed again,
# because they lie a little short of where Lloyd's method converges.
_LEVELS = """
0.7978846 0.45278004 1.5104176 0.24509417 0.7560052 1.3439093 2.1519456 0.12839502 0.38804823 0.656759 0.94234025
1.256231 1.618046 2.0690167 2.7325888 0.06588962 0.19805169 0.33137804 0.46669918 0.60493314 0.7471351 0.8945644
1.0487823 1.2118032 1.386339 1.5762264 1.7872312 2.028726 2.3177364 2.6911156 3.2607262 0.033409458 0.100278124
0.1672966 0.23456657 0.3021923 0.37028193 0.4389488 0.50831276 0.5785018 0.64965427 0.7219205 0.79546607 0.8704749
0.9471531 1.0257343 1.106486 1.1897175 1.2757916 1.3651379 1.4582729 1.5558275 1.6585847 1.7675371 1.8839719 2.009605
2.1468031 2.2989728 2.4712946 2.6722617 2.9173915 3.2404165 3.744069 0.016828144 0.050490756 0.08417242 0.11788597
0.15164426 0.18546025 0.21934709 0.25331807 0.2873868 0.32156712 0.35587308 0.39031926 0.42492056 0.45969224 0.4946502
0.52981085 0.5651912 0.600809 0.6366827 0.6728316 0.70927596 0.7460371 0.78313756 0.8206008 0.85845196 0.8967176
0.93542606 0.97460747 1.014294 1.0545204 1.0953238 1.1367443 1.1788253 1.2216139 1.2651614 1.3095237 1.3547621
1.4009441 1.4481442 1.4964452 1.5459387 1.5967277 1.6489283 1.7026712 1.7581052 1.815401 1.8747554 1.9363967 2.0005932
2.0676622 2.1379833 2.2120163 2.2903268 2.3736203 2.462796 2.5590234 2.663867 2.779492 2.9090216 3.0572162 3.2318962
3.447381 3.734857 4.189522 0.008445974 0.025338726 0.04223389 0.059133075 0.07603789 0.09294994 0.10987089 0.12680234
0.14374593 0.16070326 0.177676 0.19466583 0.21167442 0.22870344 0.24575458 0.26282957 0.27993014 0.29705808 0.31421506
0.33140296 0.34862354 0.36587867 0.3831702 0.4005 0.41786996 0.43528208 0.45273829 0.4702406 0.48779106 0.5053917
0.52304476 0.54075223 0.5585165 0.57633966 0.5942241 0.6121721 0.63018614 0.6482686 0.6664219 0.6846488 0.7029518
0.7213336 0.7397971 0.758345 0.7769803 0.7957059 0.814525 0.8334407 0.85245645 0.8715755 0.8908013 0.9101375 0.9295878
0.949156 0.96884614 0.9886623 1.0086087 1.0286897 1.0489101 1.0692744 1.0897876 1.1104548 1.1312813 1.1522726
1.1734346 1.1947732 1.2162948 1.2380058 1.2599131 1.2820238 1.3043454 1.3268858 1.3496531 1.3726561 1.3959038
1.4194057 1.443172 1.467213 1.4915401 1.516165 1.5411003 1.5663592 1.5919557 1.6179047 1.6442219 1.6709244 1.6980301
1.725558 1.7535288 1.7819645 1.810889 1.8403273 1.870307 1.9008578 1.9320118 1.9638039 1.9962716 2.0294561 2.0634027
2.098161 2.133786 2.1703367 2.2078803 2.2464907 2.286251 2.327254 2.369605 2.4134219 2.45884 2.5060143 2.5551243
2.6063788 2.660023 2.716348 2.775701 2.8385046 2.9052777 2.9766707 3.0535116 3.1368802 3.2282236 3.3295407 3.443714
3.5751595 3.7311416 3.9249651 4.1856303 4.601871
"""


@functools.cache
def _quantiser(bits: int) -> eden.Quantiser:
    positive = np.array(_LEVELS.split()[2 ** (bits - 1) - 1 : 2**bits - 1], np.float32)
    return eden.Quantiser(np.concatenate([-positive[::-1], positive]).astype(np.float64))


def _signs(seed: int, size: int) -> list[Values]:
    """Return the signs of two rounds. A hash of each position in an eighth of the slice gives one for every eighth."""
    rounds = []
    for own in (seed, seed + 1):
        key = ((own * 1664525 + 1013904223) * 8121 + 28411) % 2**32
        words = np.arange(-(-size // 8), dtype=np.uint32) + key
        for factor, offset in ((1103515245, 12345), (1140671485, 12820163)):
            words = words * factor + (offset + key) % 2**32
        wide = words.astype(np.uint64) + 0x9E3779B9  # its carry reaches the first shift
        words = (wide ^ wide >> 16).astype(np.uint32) * 0x85EBCA6B
        words = (words ^ words >> 13) * 0xC2B2AE35
        words ^= words >> 16
        bits = np.concatenate([(words >> place & 1).astype(np.int8) for place in range(3, 32, 4)])
        rounds.append(2 * bits[:size] - 1)
    return rounds


class EdenTensor(FlatArray):
    """An EdenTensor decodes a tensor's values from its planes and its metadata."""

    def __init__(self, name: str, shape: Shape, planes: Array, noted: dict[int, float]) -> None:
        size, numbers = math.prod(shape), [noted.get(key, math.nan) for key in range(len(noted))]
        if len(numbers) < 4 or len(numbers) % 2 or not all(map(math.isfinite, numbers)):
            raise DataError(f"{name} lacks EDEN's seed, size, scales or lengths")
        self.seed, self.scales, self.lengths = int(numbers[0]), numbers[2::2], [int(n) for n in numbers[3::2]]
        total = sum(self.lengths)
        if any(length < 1 or length & length - 1 for length in self.lengths):
            raise DataError(f"{name} has an EDEN slice whose length is no power of two")
        # The size is a float32 on the wire, so only the shape is exact.
        if abs(numbers[1] - size) > size / 2**23 or not total - self.lengths[-1] < size <= total:
            raise DataError(f"{name} is declared as {shape}, but its EDEN slices hold {numbers[1]:,.0f} of {total:,}")
        self.bits, spare = divmod(planes.size, -(-total // 8))
        if spare or not 1 <= self.bits <= 8:
            raise DataError(f"{name} has {planes.size:,} bytes, which is not 1 to 8 bits for {total:,} values")
        super().__init__(shape, np.float32, shape, planes.min_read_bytes + planes.size + 8 * max(self.lengths))
        self.planes = planes

    def fill(self, start: int, out: Values) -> None:
        planes, at = self.planes.read().reshape(self.bits, -1), 0
        signs = functools.lru_cache(1)(functools.partial(_signs, self.seed))
        for scale, length in zip(self.scales, self.lengths):
            if start < at + length and at < start + out.size:
                codes = eden.from_planes(planes[:, at // 8 : -(-(at + length) // 8)], "little")[at % 8 :][:length]
                unit = _quantiser(self.bits).decode(codes, signs(length))
                with np.errstate(over="ignore"):
                    copy_overlap(out, start, unit / np.float32(length) * np.float32(scale), at)
            at += length


@dataclass(frozen=True)
class EdenEncoder:
    """An EdenEncoder turns an array into planes and metadata."""

    name: str
    array: Array
    bits: int
    seed: int

    @property
    def padded_size(self) -> int:
        """This is the size in whole bytes, unless it is no float32: OpenFL would then cut the padding wrongly."""
        size = self.array.size
        return size + -size % 8 if int(np.float32(size)) == size else size

    @property
    def nbytes(self) -> int:
        return -(-self.padded_size // 8) * self.bits

    def metadata(self) -> dict[int, float]:
        size = np.float32(self.array.size)
        size = size if int(size) >= self.array.size else np.nextafter(size, np.float32(np.inf))
        numbers = [self._seed, float(size)]
        for codes, scale in self._slices():
            if scale > float(np.finfo(np.float32).max):
                raise DataError(f"{self.name} is too close to the largest float32 for OpenFL's EDEN")
            numbers += [float(np.float32(scale)), codes.size]
        return dict(enumerate(numbers))

    def planes(self) -> Iterator[bytes]:
        codes = np.concatenate([codes for codes, _ in self._slices()])
        yield eden.to_planes(codes, self.bits, "little").tobytes()

    @property
    def _seed(self) -> int:
        return zlib.crc32(f"{self.seed} {self.name}".encode()) % 2**16

    def _slices(self) -> Iterator[tuple[Values, float]]:
        frames, held = sets.flat_frames(self.array), np.empty(0, np.float32)
        signs = functools.lru_cache(1)(functools.partial(_signs, self._seed))
        for span in eden.power_of_two_slices(self.padded_size):
            length = span.stop - span.start
            while held.size < length:
                held = np.concatenate([held, next(frames, np.zeros(8, np.float32))])
            codes, peak, scale = _quantiser(self.bits).encode(held[:length], signs(length))
            held = held[length:]
            yield codes, peak * scale * length
