import numpy as np
import pytest
from oracle import distances, normal

from ivfq.kernels import exact_knn
from ivfq.kernels.exact_knn import ExactKnn
from ivfq.kernels.topk import MAX_DISTANCE

GARBAGE_BITS = {"signaling NaN": 0x7FA18161, "quiet NaN": 0xFFFFFFFF, "zero": 0, "negative": 0xBF800000}


@pytest.mark.parametrize("garbage_bits", GARBAGE_BITS.values(), ids=GARBAGE_BITS)
@pytest.mark.parametrize("depth", [5, 20])
def test_neighbors_do_not_depend_on_uninitialized_scores(garbage_bits, depth, monkeypatch):
    allocate_result = exact_knn.allocate_result

    def allocate_garbage(query_count, k):
        result = allocate_result(query_count, k)
        result.scores.view(np.uint32)[:] = garbage_bits
        return result

    monkeypatch.setattr(exact_knn, "allocate_result", allocate_garbage)
    queries, x = normal(200, 16, seed=1), normal(2000, 16)
    knn = ExactKnn(queries, 60, is_dot=False)
    knn.depths[np.arange(200) % 4 > 0] = depth
    knn.merge(0, knn.search(x[:1000]))

    # A search that starts during a merge has bounds for only some of the queries.
    bounds = np.where(np.arange(200) < 150, knn.get_bounds(), MAX_DISTANCE)
    monkeypatch.setattr(knn, "get_bounds", bounds.copy)
    knn.merge(1000, knn.search(x[1000:]))
    np.testing.assert_array_equal(knn.rows[:, :depth], np.argsort(distances(x, queries), axis=1)[:, :depth])
