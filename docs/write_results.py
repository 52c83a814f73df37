"""Write results.md and the pages in results/ from the results in stored/. `make docs` runs this file."""

import collections
import importlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from attnlab.experiments.khop_depth import PAPER_ERRORS
from attnlab.results import Claim, column, read_table, replicas
from attnlab.results.reports import pages, replication
from attnlab.results.reports.stored import (
    MAIN_RESULTS,
    NO_PAPER,
    StoredResult,
    arxiv_number,
    read_by_paper,
    read_result,
)

DOCS = Path(__file__).parent
GENERATED = "<!-- Generated from docs/stored by `make docs`. -->"
# The title of each folder of experiments/, in the order of the overview.
TOPICS = {
    "khop": "k-hop induction",
    "anna": "ANNA attention",
    "mpc": "Parallel computation",
    "universal": "Universal transformers",
    "heads": "Heads and degree",
    "programs": "RASP programs",
    "approximation": "Approximating attention",
    "learning": "What training finds",
    "beyond_transformers": "Beyond transformers",
}

Papers = dict[str, list[StoredResult]]


def topic_of(result: StoredResult) -> str:
    module = importlib.import_module(f"attnlab.experiments.{result.name.replace('-', '_')}")
    return Path(str(module.__file__)).parent.name


def page_of(topic: str) -> str:
    return f"{topic.replace('_', '-')}.md"


def link(result: StoredResult, folder: str = "") -> str:
    return f"[{result.name}]({folder}{page_of(topic_of(result))}#{result.name})"


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a table whose cells are Markdown already."""
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (columns, ["---"] * len(columns), *rows))


def verdict(claims: Sequence[Claim]) -> str:
    """Return the verdict that all claims share, or else the number of claims with each verdict."""
    counts = {name: count for name, count in replicas.tally(claims).items() if count}
    parts = [f"{count} {name.removesuffix('s') if count > 1 else name}" for name, count in counts.items()]
    return claims[0].verdict if len(counts) == 1 else f"mixed: {', '.join(parts)}"


def overview_row(result: StoredResult) -> list[str]:
    assert result.record is not None
    number = arxiv_number(result.paper)
    title = pages.escape(result.paper.partition(f" ({number})")[0])
    paper = f"[{title}](https://arxiv.org/abs/{number})" if number else title
    extensions = [claim for claim in result.claims if claim.origin == "extension"]
    verdicts = [result.reproduced, verdict(extensions) if extensions else ""]
    return [paper, pages.escape(result.record.claim), *verdicts, link(result, "results/")]


def overview(papers: Papers, by_topic: Papers) -> list[str]:
    main = []
    for paper, group in papers.items():
        if paper != NO_PAPER:
            chosen = [result for result in group if len(group) == 1 or result.name in MAIN_RESULTS]
            if len(chosen) != 1:
                raise ValueError(f"MAIN_RESULTS must name one result of the paper {paper}")
            main += chosen
    blocks = [
        "# Results",
        f"{pages.summary(papers)} [Verdicts](results/verdicts.md) lists those that fail or are unclear, and why.",
        "Each line below is the main statement of one paper, as attnlab tests it. All ran at laptop scale, and "
        "*reproduced* is about the paper's own claims, and the sentence beside it. "
        "*Extensions* are this project's own claims, and include those "
        "whose setting is not the paper's. [Papers](papers.md) says how well each paper is known. "
        "Each heading leads to all results of a topic, with their measured values and their controls. "
        "k-hop has also run [at the paper's scale](results/paper-scale.md).",
    ]
    for topic, results in by_topic.items():
        blocks.append(f"## [{TOPICS[topic]}](results/{page_of(topic)})")
        if rows := [overview_row(result) for result in results if result in main]:
            blocks.append(table(("paper", "statement", "reproduced", "extensions", "result"), rows))
        if others := [link(result, "results/") for result in results if result not in main]:
            blocks.append(f"{'Further results' if rows else 'Results'}: {', '.join(others)}.")
    return blocks


def topic_page(topic: str, results: list[StoredResult]) -> list[str]:
    runs = sorted({pages.describe_run(result.record) for result in results if result.record})
    blocks = [
        f"# Results: {TOPICS[topic]}",
        f"These were measured at {pages.escape('; '.join(runs))}. `attnlab reproduce NAME` runs one again, and draws "
        "its figure. [Verdicts](verdicts.md) explains the columns, and the [overview](../results.md) has the other "
        "topics.",
    ]
    by_paper = collections.defaultdict(list)
    for result in results:
        by_paper[result.paper].append(result)
    for paper, group in by_paper.items():
        blocks.append(f"## {pages.escape(paper)}")
        blocks += [block for result in group for block in pages.markdown_section(result)]
    return blocks


def claims_with_verdict(results: list[StoredResult], wanted: str) -> list[str]:
    """List the claims with this verdict, under their result and their known reason."""
    blocks = []
    for result in results:
        by_reason = collections.defaultdict(list)
        for claim in result.claims:
            if claim.verdict == wanted:
                line = f"{claim.statement} ({claim.origin}): {claim.shown}, expected {claim.expected}."
                by_reason[claim.known].append(f"- {pages.escape(line)}")
        for known, lines in by_reason.items():
            reason = f" Known reason: {pages.escape(known.removesuffix('.'))}." if known else ""
            blocks += [f"**{link(result)}.**{reason}", "\n".join(lines)]
    return blocks or ["There are none."]


def verdicts_page(papers: Papers, by_topic: Papers) -> list[str]:
    results = [result for group in by_topic.values() for result in group]
    claims = [claim for result in results for claim in result.claims]
    counts = {
        origin: replicas.tally(claim for claim in claims if origin in (claim.origin, "all"))
        for origin in ("paper", "extension", "control", "all")
    }
    return [
        "# Verdicts",
        f"{pages.summary(papers)} The [overview](../results.md) leads to all of them.",
        table(("origin", *counts["all"]), ([origin, *row.values()] for origin, row in counts.items())),
        pages.LEGEND,
        "## Claims that fail",
        *claims_with_verdict(results, "fails"),
        "## Unclear claims",
        "The interval of each of these contains values on both sides of the bound.",
        *claims_with_verdict(results, "unclear"),
        "## Replication",
        pages.escape(replication.summary(results)),
        "[`attnlab replicate`](../experiments.md#replication) makes such runs. These are the verdicts that changed:",
        pages.markdown_table(replication.COLUMNS, replication.changed_verdicts(results)),
    ]


def paper_scale_page() -> list[str]:
    result = read_result(DOCS / "stored/paper/khop-depth", None)
    assert result.record is not None
    rows = read_table(result.folder)

    def entries(depth: int) -> list[str]:
        ours = {hops: np.median(column(rows, "error", depth=depth, hops=hops)) for hops in PAPER_ERRORS[depth]}
        return [f"{ours[hops]:.3f} ({theirs:.3f})" for hops, theirs in PAPER_ERRORS[depth].items()]

    depths = sorted(set(column(rows, "depth").tolist()))
    return [
        "# Results at the paper's scale",
        f"This was measured at {pages.describe_run(result.record)}, in {result.record.seconds / 60:.0f} minutes, with "
        f"`{result.command}`. [Verdicts](verdicts.md) explains the columns.",
        f"## {pages.escape(result.paper)}",
        "The strings have 100 tokens and up to 16 hops, and the models train for 100,000 steps. Each entry is the "
        "median error of six seeds, with the paper's in brackets. The paper evaluates with dropout on, which raises "
        "its errors. Three depths are too few to tell logarithmic growth from a low power.",
        table(("layers", *(f"k = {hops}" for hops in PAPER_ERRORS[2])), ([each, *entries(each)] for each in depths)),
        *pages.markdown_section(result),
    ]


def all_pages() -> dict[Path, str]:
    """Return the text of each page, by its path."""
    papers = read_by_paper(DOCS / "stored")
    by_topic: Papers = {topic: [] for topic in TOPICS}
    for group in papers.values():
        for result in group:
            by_topic[topic_of(result)].append(result)
    blocks = {"results.md": overview(papers, by_topic), "results/verdicts.md": verdicts_page(papers, by_topic)}
    blocks["results/paper-scale.md"] = paper_scale_page()
    blocks |= {f"results/{page_of(topic)}": topic_page(topic, results) for topic, results in by_topic.items()}
    return {DOCS / name: "\n\n".join([title, GENERATED, *rest]) + "\n" for name, (title, *rest) in blocks.items()}


if __name__ == "__main__":
    for path, text in all_pages().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
