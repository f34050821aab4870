"""The manual: its examples run as printed and give correct results, its links resolve, and it lists the whole API."""

import doctest
import inspect
import re
import sys
import zlib
from functools import cache, reduce
from pathlib import Path
from types import SimpleNamespace

import click
import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt
from matplotlib import pyplot
from oracle import blobs, normal, write_h5
from sklearn.metrics import adjusted_rand_score

import ivfq
from ivfq import cli

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("datasets/*.md")])
HOW_TO, REFERENCE = ROOT / "docs/how-to", ROOT / "docs/reference/README.md"
COMMANDS = cli.app.commands
ONLY_PARSED = re.compile(r"^ivfq (demo|bench)\b|--scheduler")  # these are slow or need a cluster, and have own tests


def get_page_name(page):
    return page.relative_to(ROOT).as_posix()


@cache
def parse_tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def find_inline_tokens(page, kind):
    return [child for token in parse_tokens(page) for child in token.children or () if child.type == kind]


def iterate_steps(page):
    """Each Python block and each ivfq command, in order."""
    for token in parse_tokens(page):
        if token.info == "python":
            yield "python", "\n" * (token.map[0] + 1) + token.content  # a traceback then gives the page's lines
        elif token.info == "sh":
            script = token.content.replace("\\\n", "")
            yield from (("sh", line.strip()) for line in re.findall(r"^ivfq [^#\n]*", script, re.MULTILINE))


def run_page(page, run, **names):
    """Run the page. Returns its variables, and as `printed` the output of its commands."""
    names["printed"] = ""
    for language, code in iterate_steps(page):
        if language == "python":
            exec(compile(code, page, "exec"), names)
        elif ONLY_PARSED.search(code):
            _, name, *arguments = code.split()
            COMMANDS[name].make_context(name, arguments)
        else:
            names["printed"] += run(code.removeprefix("ivfq "))
    pyplot.close("all")
    return SimpleNamespace(**names)


# The how-tos, on synthetic texts with known results.

TOPICS = ["music", "chess", "physics", "fonts", "mail", "maps"]
OUTLIER_TEXTS = ["zebra quartz umbrella velvet", "nine pickled herring lullabies", "gravel whisper tango comet"]


class WordsAsVectors:
    """In place of a model: texts are as similar as the words that they share."""

    def __init__(self, name):
        self.vector = cache(lambda word: normal(1, 192, zlib.crc32(word.encode()))[0])

    def encode(self, texts):
        if not isinstance(texts, str):
            return np.array([self.encode(text) for text in texts])
        total = sum(map(self.vector, re.findall(r"\w+", texts.lower())))
        return total / np.linalg.norm(total)


@pytest.fixture
def docs(run, monkeypatch):
    """1,200 texts in six topics, no two alike."""
    monkeypatch.setitem(sys.modules, "sentence_transformers", SimpleNamespace(SentenceTransformer=WordsAsVectors))
    rng, sections = np.random.default_rng(0), np.repeat(TOPICS, 200)
    words = [[topic, topic, "the", *(f"{topic}{n}" for n in rng.choice(60, 6, replace=False))] for topic in sections]
    return pd.DataFrame({"id": [f"{n:04}" for n in range(1200)], "text": map(" ".join, words), "section": sections})


def test_how_to_search(run, docs):
    docs = docs.drop(columns="section").assign(tenant=np.resize(["acme", "other"], len(docs)), year=2020)
    known_docs = [
        ("gimp", "edit photos and drawings", "acme", 2020),
        ("nano", "edit photos as text", "acme", 2021),
        ("secret", "edit photos", "other", 2024),
        ("jigsaw", "puzzles of your photos", "acme", 2024),
        ("0ad", "ancient warfare", "acme", 2025),
    ]
    pd.concat([docs, pd.DataFrame(known_docs, columns=docs.columns)]).to_parquet("docs.parquet")
    result = run_page(HOW_TO / "search.md", run)

    assert set(result.hits.index[:2]) == {"gimp", "nano"} and result.recent.index.tolist() == ["jigsaw", "0ad"]
    assert result.birds.text.iloc[0] == "identify birds by their song"
    assert result.before == "birdsong" != result.after
    expected_ids = set(result.docs.query("tenant == 'acme'").index) - {"nano", "birdsong"}
    assert set(result.search("edit photos", "acme", k=2000).index) == expected_ids
    best = pd.read_csv("hits.csv").query("rank == 1")
    assert best.id.tolist() == ["gimp", "0ad", "birdsong"] and best.text.iloc[0] == "paint with water colors"
    assert set(ivfq.Index.load("built.ivfq").ids) == set(result.docs.index) - {"birdsong"}


def test_how_to_clean(run, docs):
    docs = docs.rename(columns={"section": "label"}).sample(frac=1, random_state=0)
    unique, test = docs[:1000], docs[1000:]
    leaks = test[:20].assign(id="leak", text=test.text + " indeed")
    duplicates = unique[:30].assign(id="copy", text=unique.text.str.upper() + "!")
    duplicates.iloc[0, duplicates.columns.get_loc("label")] = "wrong"
    pd.concat([unique[:500], leaks, duplicates, unique[500:]]).to_parquet("train.parquet", index=False)
    test.to_parquet("test.parquet")
    result = run_page(HOW_TO / "clean.md", run)

    clean = pd.read_parquet("clean.parquet")
    pd.testing.assert_frame_equal(clean.drop(columns="embedding"), unique.reset_index(drop=True))
    np.testing.assert_array_equal(np.stack(clean.embedding), result.model.encode(clean.text))
    assert pd.read_csv("dropped.csv").query("keep == 0").duplicate_of.tolist() == list(range(30))
    assert duplicates.text.iloc[0] in Path("duplicates.html").read_text("utf-8")
    assert sorted(pd.read_parquet("train-clean.parquet").text) == sorted([*duplicates.text, *unique.text[30:]])
    assert result.conflicts[["text", "kept_label"]].to_numpy().tolist() == [[unique.text.iloc[0], "wrong"]]


def test_how_to_find_topics(run, docs):
    outliers = pd.DataFrame({"id": [f"outlier {n}" for n in range(60)], "text": OUTLIER_TEXTS * 20, "section": None})
    pd.concat([docs, outliers]).to_parquet("docs.parquet")
    result = run_page(HOW_TO / "topics.md", run)

    for labels in (result.docs.topic, pd.read_csv("topics.csv").label):
        assert adjusted_rand_score(docs.section, labels[:1200]) > 0.98
    assert sorted(words[0] for words in result.words.values()) == sorted(TOPICS)
    assert all(result.docs.section[rows[0]] == result.words[topic][0] for topic, rows in result.central.items())
    assert all(f'<bdi class="text">{topic}, ' in Path("topics.html").read_text("utf-8") for topic in TOPICS)
    assert set(result.outliers.text[:3]) == set(OUTLIER_TEXTS) and all(text in result.printed for text in OUTLIER_TEXTS)
    assert set(pd.read_csv("scores.csv").nsmallest(3, "score").id) == set(outliers.id[:3])


def test_how_to_use_the_building_blocks(run):
    result = run_page(HOW_TO / "building-blocks.md", run)
    assert result.recall > 0.9 and result.overlap > 0.9


def test_how_to_choose_an_index(run):
    write_h5("emb.h5", train=blobs(500, 16, count=8))
    run_page(HOW_TO / "choose-an-index.md", run)
    assert len(ivfq.Index.load("emb.ivfq")) == 500  # the page builds the file that it passes to `--index`


def test_how_to_switch(run):
    x = blobs(500, 16, count=8)
    names = {"ivfq": ivfq, "x": x, "d": 16, "q": x[:3], "r": 5.0, "labels": x[:, 0] > 0}
    names["names"] = list(map(str, range(500)))
    cells = re.findall(r"^\|.*\| (`.*`) \|$", (HOW_TO / "switch.md").read_text("utf-8"), re.MULTILINE)
    for code in re.findall("`(.*?)`", " ".join(cells)):
        exec(code, names)
    pyplot.close("all")
    assert names["ids"][:, 0].tolist() == [0, 1, 2] and names["KMeans"] is ivfq.KMeans


# The other pages, on eight blobs of which every row has a duplicate.

BLOBS = np.repeat(blobs(400, 20, count=8, apart=4), 2, axis=0)
TRUE_LABELS = np.repeat(np.sort(np.random.default_rng(0).integers(8, size=400)), 2)


def match_true_labels(*labelings):
    return all(adjusted_rand_score(TRUE_LABELS, labels) > 0.95 for labels in labelings)


RESULTS = {
    "README": lambda result: result.ids[:6:2, 0].tolist() == [0, 2, 4] and not result.keep[1::2].any(),
    "building-blocks": lambda result: result.rows[:, 0].tolist() == [0, 2, 4] and len(result.index) == len(BLOBS),
    "changing": lambda result: sorted(result.merged.ids) == list(range(len(BLOBS))),
    "clustering": lambda result: match_true_labels(result.labels, result.kmeans.labels_),
    "dedup": lambda result: result.kept_rows[0] == 0 and not (result.kept_rows % 2).any(),
    "density": lambda result: result.novelty.max() < -result.scores.min() and match_true_labels(result.model.labels_),
    "graph": lambda result: result.rows[0] == 1 and len(result.graph) == len(BLOBS),
    "evaluation": lambda result: result.choice.k == 8 and match_true_labels(result.labels),
    "linkage-and-spectral": lambda result: match_true_labels(
        result.labels, result.tree.labels_, result.spectral.labels_
    ),
    "mixtures": lambda result: match_true_labels(result.labels),
    "searching": lambda result: (
        sorted(result.ids) == ["doc-7", "doc-8"] and pd.read_csv("hits.csv").text[0] == "text 0"
    ),
}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.parent != HOW_TO and any(iterate_steps(page))], ids=get_page_name
)
def test_the_examples_run(page, run):
    words = {name: [f"{name} {n}".encode() for n in range(len(BLOBS))] for name in ("ids", "text")}
    write_h5("emb.h5", train=BLOBS, **words, **{"image/clip": BLOBS})
    for path in ("train.h5", "test.h5", "queries.h5", "new.h5"):
        write_h5(path, train=BLOBS[:50])
    Path("shards").mkdir()
    np.save("shards/0.npy", BLOBS)
    np.save("emb.npy", (BLOBS.view(np.uint32) >> 16).astype(np.uint16))
    result = run_page(page, run, ivfq=ivfq, x=BLOBS, queries=BLOBS[:6:2])
    assert page.stem not in RESULTS or RESULTS[page.stem](result)


def list_anchors(page):
    """As GitHub makes them."""
    tokens = parse_tokens(page)
    headings = [tokens[n + 1].content for n, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def iterate_links(page):
    """The files that a page links to, each with any anchor."""
    for token in find_inline_tokens(page, "link_open") + find_inline_tokens(page, "image"):
        if "://" not in (link := token.attrs.get("href") or token.attrs["src"]):
            path, _, anchor = link.partition("#")
            yield (page.parent / (path or page.name)).resolve(), anchor


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_links_resolve(page):
    for target, anchor in iterate_links(page):
        assert target.exists() and (not anchor or anchor in list_anchors(target)), (target, anchor)


def test_every_page_is_linked_to():
    linked = {target for page in PAGES for target, _ in iterate_links(page) if target != page}
    assert {page for page in PAGES if page.parent != ROOT} <= linked


def select_public(names, prefix=""):
    return {prefix + name for name in names if not name.startswith("_")}


def test_the_reference_has_every_name_and_its_parameters_exist():
    first_cells = re.findall(r"^\| (\[?`(?!ivfq ).*?) \|", REFERENCE.read_text("utf-8"), re.MULTILINE)
    listed = dict(re.findall(r"`([\w.]+)(?:\((.*?)\))?`", " ".join(first_cells)))
    expected = (
        select_public(ivfq.__all__)
        | select_public(dir(ivfq.Index), "Index.")
        | select_public(ivfq.metrics.__all__, "metrics.")
    )
    assert set(listed) == expected - {"Index", "metrics"}
    for name, parameters in listed.items():
        member = reduce(getattr, name.split("."), ivfq)
        assert member.__doc__ or not callable(member), f"{name} has no docstring"
        assert not parameters or set(parameters.split(", ")) <= set(inspect.signature(member).parameters), name


@pytest.mark.parametrize("name", [name for name in ivfq.__all__ if isinstance(getattr(ivfq, name), type)])
def test_the_examples_of_public_classes(name):
    """pytest does not find these in their own modules, since their `__module__` is `ivfq`."""
    cls = getattr(ivfq, name)
    examples = doctest.DocTestParser().get_doctest(cls.__doc__, {"np": np, name: cls}, name, None, None)
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples).failed == 0


def test_the_reference_has_every_command_and_its_options_exist():
    listed = dict(re.findall(r"^\| \[?`ivfq (\w+).*\| (.*) \|$", REFERENCE.read_text("utf-8"), re.MULTILINE))
    assert list(listed) == list(COMMANDS)
    for name, command in COMMANDS.items():
        assert set(re.findall("`(.*?)`", listed[name])) <= {flag for each in command.params for flag in each.opts}
        assert all(each.help for each in command.params if isinstance(each, click.Option)), name
