from hypothesis import given, strategies as st

from nirflow.storage.files.ranges import fetch_all

FILES = {"a": bytes(range(256)) * 1000, "b": bytes(range(255, -1, -1)) * 1000}
EDGES = st.lists(st.integers(0, 300_000), min_size=2, max_size=2).map(sorted)


@given(st.lists(st.tuples(st.sampled_from("ab"), EDGES).map(lambda pair: (pair[0], *pair[1])), max_size=12))
def test_ranges_in_any_order_and_overlap_give_their_own_bytes(wanted):
    def fetch(span):
        return FILES[span[0]][span[1] : span[2]]

    assert list(map(bytes, fetch_all(fetch, wanted))) == list(map(fetch, wanted))
