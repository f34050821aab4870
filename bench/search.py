"""Search at equal recall on one thread, against the fastest index of any kind; and the cost of the build.

SymphonyQG and one FAISS index are built if the cache lacks them. The other peers take part once the `build_peers`
table has cached them; a row lists those that it has not. Times are CPU times.
"""

import json
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from bench.build_peers import DATASETS, HARD_DATASET, list_optional_peers, list_required_peers, open_cache
from bench.common import Options, Row, make_ratio_row, make_row
from bench.peer_cache import RECALLS, K, PeerCache, Screening
from ivfq.benchmark.adapter import IndexAdapter, IvfqAdapter, SearchParameters, format_arguments, use_threads
from ivfq.benchmark.plots import plot_speed
from ivfq.benchmark.sweep import (
    Configuration,
    find_recall_parameters,
    list_configurations,
    measure_recall,
    time_in_turns,
)
from ivfq.benchmark.task import Task


class Workload(NamedTuple):
    recall: float
    is_batch: bool
    target: float
    hard_target: float  # on data with little cluster structure


WORKLOADS = (
    Workload(0.95, is_batch=True, target=2.5, hard_target=2),
    Workload(0.99, is_batch=True, target=2, hard_target=2),
    Workload(0.95, is_batch=False, target=2, hard_target=1.5),
    Workload(0.99, is_batch=False, target=2, hard_target=1.5),
)
PLOT_ONLY_RECALLS = [recall for recall in RECALLS if all(recall != workload.recall for workload in WORKLOADS)]
IVFQ_BUILDS: tuple[dict[str, Any], ...] = ({}, {"recall": 0.99}, {"recall": 0.99, "rerank": "exact"})
FINALIST_COUNT = 3  # of ivfq's configurations, and of the peers'
CONTENDER_RATIO = 0.7  # of the best speed, below which only a family's fastest is timed again
FINAL_SECONDS = 4  # for the repeats of one workload
MAX_REPEATS = 9


class CachedPeers:
    """The cached peers of one data set. Only those that lead their family at some recall are loaded."""

    def __init__(self, peer_cache: PeerCache) -> None:
        self.required = list_required_peers(peer_cache.task)
        optional = list_optional_peers(peer_cache.task)
        self.missing = [peer for peer in optional if not peer_cache.has_screenings(peer)]
        peers = [peer for peer in self.required + optional if peer not in self.missing]
        self.screenings = {peer: peer_cache.load_screenings(peer) for peer in peers}
        self.load_adapter = cache(peer_cache.load_adapter)

    def list_configurations(self, recall: float, is_batch: bool) -> list[Configuration]:
        """Return the fastest cached configuration of each family, and the contenders for the fastest of all."""

        def get_speed(screening: Screening) -> float:
            return screening.batch_speed if is_batch else screening.single_speed

        candidates = [
            (peer, screening)
            for peer, screenings in self.screenings.items()
            for screening in screenings
            if screening.target_recall == recall
        ]
        candidates.sort(key=lambda candidate: -get_speed(candidate[1]))
        families, selected = set(), []
        for peer, screening in candidates:
            if peer.family not in families or get_speed(screening) >= CONTENDER_RATIO * get_speed(candidates[0][1]):
                selected.append(Configuration(self.load_adapter(peer), screening.parameters))
            families.add(peer.family)
        return selected


def get_speed(configuration: Configuration) -> float:
    return configuration.queries_per_cpu_second


def format_configuration(configuration: Configuration) -> str:
    adapter, parameters = configuration.adapter, configuration.parameters
    if adapter.is_graph:
        settings = {"ef": parameters.n_probe}
    else:
        settings = {"n_probe": parameters.n_probe, "recall": parameters.recall}
    settings["n_candidates"] = parameters.n_candidates if adapter.reranks else None
    arguments = format_arguments(**{name: value for name, value in settings.items() if value is not None})
    library = "" if adapter.library == "ivfq" else f"{adapter.library} "
    index = f"{library}`{adapter.name}`" + (f" ({arguments})" if arguments else "")
    return f"{get_speed(configuration) / 1000:.1f}k/s, {adapter.bytes_per_vector:,.0f} B: {index}"


def time_sides(sides: Sequence[list[Configuration]], task: Task, batch_size: int) -> None:
    """Time every configuration once, then the fastest of each side and family in alternation. Sort each side."""

    def time_and_sort(configurations: list[Configuration], repeats: int) -> None:
        time_in_turns(configurations, task, K, batch_size, repeats)
        for side in sides:
            side.sort(key=get_speed, reverse=True)

    time_and_sort([each for side in sides for each in side], 1)
    finalists = [
        each
        for side in sides
        for rank, each in enumerate(side)
        if (rank < FINALIST_COUNT and get_speed(each) >= CONTENDER_RATIO * get_speed(side[0]))
        or all(faster.adapter.family != each.adapter.family for faster in side[:rank])
    ]
    round_seconds = sum(len(task.queries) / get_speed(each) for each in finalists)
    time_and_sort(finalists, max(3, min(MAX_REPEATS, int(FINAL_SECONDS / round_seconds))))


def describe_fastest(configurations: list[Configuration], task: Task, recall: float | None) -> list[dict[str, Any]]:
    """Return the JSON row of each family's fastest configuration."""
    fastest = {each.adapter.family: each for each in sorted(configurations, key=get_speed)}
    return [
        {"target_recall": recall} | each.describe(task, K) | {"queries_per_second": round(get_speed(each))}
        for each in reversed(fastest.values())
    ]


def list_own_configurations(ours: list[IvfqAdapter], task: Task, recall: float) -> list[Configuration]:
    """Sweep `search(recall=)` on each build. The costly sweep of `n_probe` stops at the first that reaches `recall`."""
    configurations: list[Configuration] = []
    for adapter in ours:
        if adapter.index.info()["asked_recall"] < recall:
            continue
        if configurations:
            configurations += [
                Configuration(adapter, each) for each in find_recall_parameters(adapter, task, K, recall)
            ]
        else:
            configurations += list_configurations(adapter, task, recall, K)
    return configurations


def compare_searches(
    name: str, task: Task, ours: list[IvfqAdapter], peers: CachedPeers, results: dict[str, list]
) -> Iterator[Row]:
    """Yield the rows of `WORKLOADS`, and add each family's fastest configuration to `results`."""
    for workload in WORKLOADS:
        recall, mode = workload.recall, "batch" if workload.is_batch else "one query a call"
        own = list_own_configurations(ours, task, recall)
        default = [Configuration(ours[0], SearchParameters())] if recall == 0.95 else []
        theirs = peers.list_configurations(recall, workload.is_batch)
        time_sides([own, theirs, default], task, len(task.queries) if workload.is_batch else 1)
        results[mode] += describe_fastest(own, task, recall) + describe_fastest(theirs, task, recall)
        results[mode] += describe_fastest(default, task, None)

        work, target = f"{mode}, recall@10 {recall}", workload.hard_target if name == HARD_DATASET else workload.target
        if not own or not theirs:
            cells = (format_configuration(side[0]) if side else "recall not reached" for side in (own, theirs))
            yield make_row(work, name, *cells, "", f"{target:g}×", bool(own))
            continue
        peer, peer_speed = format_configuration(theirs[0]), get_speed(theirs[0])
        yield make_ratio_row(work, name, format_configuration(own[0]), peer, get_speed(own[0]) / peer_speed, target)
        for each in default:  # not at equal recall, so it has no target
            cell = f"{format_configuration(each)}, recall {measure_recall(each.adapter, task, K, each.parameters):.3f}"
            row = make_ratio_row(f"{mode}, default settings", name, cell, peer, get_speed(each) / peer_speed, target)
            yield row._replace(target="", met="")


def measure_plot_points(task: Task, default: IvfqAdapter, peers: CachedPeers) -> Iterator[dict[str, Any]]:
    for recall in PLOT_ONLY_RECALLS:
        configurations = list_configurations(default, task, recall, K)
        configurations += peers.list_configurations(recall, is_batch=True)
        time_in_turns(configurations, task, K, len(task.queries), repeats=2)
        yield from describe_fastest(configurations, task, recall)


def compare_builds(name: str, default: IvfqAdapter, graph: IndexAdapter, ivf: IndexAdapter) -> Iterator[Row]:
    seconds, size = default.build_cpu_seconds, default.bytes_per_vector
    for peer, target in ((graph, 8), (ivf, 3)):
        cell = f"{peer.build_cpu_seconds:.1f} s: {peer.library} `{peer.name}`"
        work = f"default build, against {peer.library}"
        yield make_ratio_row(work, name, f"{seconds:.1f} s", cell, peer.build_cpu_seconds / seconds, target)
    cell = f"{graph.bytes_per_vector:,.0f} B: {graph.library} `{graph.name}`"
    yield make_ratio_row("size, against SymphonyQG", name, f"{size:,.0f} B", cell, graph.bytes_per_vector / size, 3)


def measure_dataset(name: str, options: Options) -> Iterator[Row]:
    peer_cache = open_cache(options, name)
    task, peers = peer_cache.task, CachedPeers(peer_cache)
    ours = [IvfqAdapter(**arguments) for arguments in IVFQ_BUILDS]
    for adapter in ours[1:]:
        adapter.build(task)
    results: dict[str, list] = {"batch": [], "one query a call": []}
    with use_threads(1):
        ours[0].build(task)  # last, so that its time includes no loading of kernels
        yield from compare_searches(name, task, ours, peers, results)
        results["batch"] = [*measure_plot_points(task, ours[0], peers), *results["batch"]]
    yield from compare_builds(name, ours[0], *map(peers.load_adapter, peers.required))
    if peers.missing:
        missing = "; ".join(f"{peer.library} `{peer.name}`" for peer in peers.missing)
        yield Row("peers that are not in the cache", name, "", missing, "", "", "")
    (options.output_directory / f"search-{name}.json").write_text(json.dumps(results, indent=1))


def measure(options: Options) -> Iterator[Row]:
    curves = {}
    for name in options.select_datasets(DATASETS):
        yield from measure_dataset(name, options)
        curves[name] = json.loads((options.output_directory / f"search-{name}.json").read_text())["batch"]
    if curves:
        plot_speed(curves, K).savefig(options.output_directory / "search.png")
