"""The rows of the index under test, and comparisons of its contents."""

import numpy as np
from oracle import normal

ROW_COUNT = 3000
X = normal(ROW_COUNT + 1500, 32)


def add_rows(index, start, stop):
    index.add(X[start:stop], [f"row {row}" for row in range(start, stop)], attributes={"row": np.arange(start, stop)})


def get_contents(index):
    ids = index.ids
    return ids.tolist(), index.reconstruct(ids).tobytes(), index.get_attributes(ids)["row"].tolist()


def assert_same_index(actual, expected):
    assert get_contents(actual) == get_contents(expected)
    np.testing.assert_equal(actual.search(X[-600::20]), expected.search(X[-600::20]))
