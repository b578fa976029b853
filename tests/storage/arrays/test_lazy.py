"""Lazy arrays, columns and grids give what NumPy's arrays give."""

import operator

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st
from hypothesis.extra import numpy as hnp

import nirflow
from nirflow.storage.arrays.base import Array
from support import bits


class Counting(Array):
    def __init__(self, values, block=None):
        super().__init__(values.shape, values.dtype, block)
        self.values, self.given = values, 0

    def read_into(self, region, out):
        self.given += out.size
        out[...] = self.values[region]


def outcome(work, array):
    try:
        result = work(array)
    except (IndexError, TypeError, ValueError) as error:
        return next(kind for kind in (IndexError, TypeError, ValueError) if isinstance(error, kind))
    return type(result), bits(result)


def keys(shape):
    sizes = st.sampled_from(shape or (1,))
    numbers = sizes.flatmap(lambda size: st.integers(-size, size))
    item = st.one_of(
        numbers,
        sizes.flatmap(st.slices),
        st.sampled_from([None, ..., True, False]),
        st.lists(numbers, min_size=1, max_size=3),
        hnp.arrays("i1", st.sampled_from([(), (2, 1)]), elements=numbers),
        hnp.arrays(bool, st.sampled_from([shape[:1], shape[:2], shape[1:], shape[-1:]])),
    )
    return item | st.lists(item, max_size=4).map(tuple) | hnp.basic_indices(shape, allow_newaxis=True)


@settings(max_examples=400)
@given(st.data(), hnp.array_shapes(min_dims=0, max_dims=4, min_side=1, max_side=9), st.integers(1, 3))
def test_indexing_gives_what_numpy_gives(data, shape, block):
    values = np.arange(np.prod(shape), dtype=complex).reshape(shape)
    pick = operator.itemgetter(data.draw(keys(shape)))
    lazy = Counting(values, (block,) * len(shape))
    expected = outcome(pick, values)
    for item in [lazy, nirflow.Grid(lazy, 1e-3)] if len(shape) > 2 else [lazy]:
        found = outcome(pick, item)
        # NumPy overlooks a position that is out of bounds if the result is empty.
        assert found == expected or (found is IndexError and not pick(values).size)


USES = [
    *(len, list, np.asarray, np.shape, np.ndim, np.size, np.mean, np.unique, np.flatnonzero, np.isnan, np.add.reduce),
    lambda x: x.size and bool(x),
    *(operator.neg, operator.invert, abs, lambda x: x.dtype.str, lambda x: 1 in x, lambda x: list(reversed(x))),
    *(lambda x: x == 1, lambda x: x != "a", lambda x: x == x, lambda x: np.ones(x.shape) <= x, lambda x: 2 - x * x),
    *(
        lambda x: x[x > 0],
        lambda x: np.arange(3)[x] if x.size else None,
        lambda x: np.stack([x, x]),
        lambda x: np.where(x, 1, 2),
    ),
]


@settings(max_examples=60)
@given(
    st.sampled_from(["?", "u1", ">i4", "f4", "U1"]), hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=3)
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_operators_and_functions_give_what_numpy_gives(dtype, shape):
    values = np.asarray(np.random.default_rng(0).integers(0, 3, shape)).astype(dtype)
    items = [Counting(values)] + ([nirflow.Grid(values, 1e-3)] if len(shape) > 2 and dtype != "U1" else [])
    for number, use in enumerate(USES):
        for item in items:
            assert outcome(use, item) == outcome(use, values), number


def test_only_what_is_picked_is_read():
    values = np.arange(200_000.0).reshape(1000, 200)
    for key in ([999, 0, 500, 0], np.arange(1000) % 400 == 0, slice(None, None, -400), (None, [1, 900, 3], ...)):
        lazy = Counting(values)
        assert bits(lazy[key]) == bits(values[key]) and lazy.given == 600


def test_a_lazy_array_cannot_be_changed_in_place():
    lazy = Counting(np.zeros(3))
    with pytest.raises(ValueError, match="read-only"):
        lazy += 1


def test_stored_columns_make_masks_and_a_data_frame(tmp_path):
    (tmp_path / "t.csv").write_text("trial,label,who,neuron,time_ms\n0,3,a,0,5\n1,4,b,0,6\n2,3,b,0,7\n")
    nirflow.convert(tmp_path / "t.csv", tmp_path / "t.zarr")
    document = nirflow.open(tmp_path / "t.zarr")
    columns = document.sample_columns
    assert pd.DataFrame(columns).to_dict("list") == {"label": [3, 4, 3], "who": ["a", "b", "b"]}
    chosen = (columns["label"] == 3) & (columns["who"] == "b")
    assert document["neurons"]["spikes"].events(chosen).time.tolist() == [0.007]
