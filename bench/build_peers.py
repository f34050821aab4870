"""Build and sweep every peer of the `search` table into the cache: several CPU hours. A stopped run resumes."""

from collections.abc import Iterator
from dataclasses import replace

from bench.common import REAL_DATASETS, Options, Row
from bench.peer_cache import PeerCache
from bench.peers import DegAdapter, list_scann_adapters
from ivfq.benchmark.adapter import IndexAdapter
from ivfq.benchmark.faiss_adapter import FaissAdapter, list_factories, list_hnsw_adapters
from ivfq.benchmark.symphonyqg_adapter import SymphonyQgAdapter
from ivfq.benchmark.task import Task

HARD_DATASET = "tokens-768"
DATASETS = (*REAL_DATASETS, "terms-768", HARD_DATASET)
QUERY_COUNT = 1000


def open_cache(options: Options, name: str) -> PeerCache:
    task = options.open_task(name)
    task = replace(task, queries=task.queries[:QUERY_COUNT], neighbors=task.neighbors[:QUERY_COUNT, :20])
    return PeerCache(options.cache_directory, name, task)


def list_required_peers(task: Task) -> list[IndexAdapter]:
    """Return the two indexes that the build and size targets name: SymphonyQG, and FAISS's usual choice."""
    return [SymphonyQgAdapter(), FaissAdapter(list_factories(task, thorough=False)[0], "FAISS IVF")]


def list_optional_peers(task: Task) -> list[IndexAdapter]:
    return [
        SymphonyQgAdapter(n_bits=8),
        SymphonyQgAdapter(degree=64),
        SymphonyQgAdapter(degree=64, n_bits=8),
        SymphonyQgAdapter(degree=128),  # data with little cluster structure needs a high degree
        *(FaissAdapter(factory, "FAISS IVF") for factory in list_factories(task, thorough=True)[1:]),
        *list_hnsw_adapters(),
        DegAdapter(),
        *list_scann_adapters(task),
    ]


def measure(options: Options) -> Iterator[Row]:
    for list_peers in (list_required_peers, list_optional_peers):
        for name in options.select_datasets(DATASETS):
            cache = open_cache(options, name)
            for peer in list_peers(cache.task):
                speeds = [each.batch_speed for each in cache.load_screenings(peer) if each.target_recall == 0.95]
                result = f"{max(speeds) / 1000:.1f}k/s" if speeds else "not reached"
                yield Row("sweep, recall@10 0.95", name, "", f"{peer.library} `{peer.name}`", result, "", "")
