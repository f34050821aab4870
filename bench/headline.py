"""The README's second table: one row of each kind of work, from the other tables."""

from collections.abc import Iterator

from bench import density, duplicates, graph, mixtures, training
from bench.common import Options, Row, read_rows

DATASET = "glosses-384"
DUPLICATES_DATASET = "packages-384"


def measure(options: Options) -> Iterator[Row]:
    task = options.open_task(DATASET)
    x = read_rows(task)
    yield training.measure_build(DATASET, options)
    yield training.compare_faiss_kmeans(DATASET, x)
    yield training.compare_faiss_superkmeans(DATASET, x)
    yield training.measure_product_quantizer(DATASET, options)
    yield graph.measure_graph(DATASET, task)
    yield density.compare_unclustered_dbscan(DATASET, x)
    yield density.compare_exact_hdbscan(f"10,000 of {DATASET}", x[:10_000], target_speedup=50)
    yield mixtures.measure_silhouette(DATASET, x[:30_000])
    yield from duplicates.measure_dedup(DUPLICATES_DATASET, read_rows(options.open_task(DUPLICATES_DATASET)))
