"""Replicas are runs of a result from fresh seeds. This module finds them, and matches their claims with each other."""

import collections
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import get_args

from attnlab._util.errors import InputError
from attnlab.results.claims import Claim, Verdict
from attnlab.results.result_file import RESULT, Record, read_record

FOLDER = "replicas"


def seed_folder(out: Path, seed: int) -> Path:
    """Return the folder that holds the replicas from one seed."""
    return out / FOLDER / f"seed-{seed}"


def read_replicas(folder: Path, record: Record) -> tuple[tuple[Record, ...], int]:
    """Return the replicas of the result in `folder`, and the number of those that cannot be read.

    A run counts only if it has the result's scale and settings, and another seed.
    """
    replicas, unreadable = [], 0
    for seed in (folder.parent / FOLDER).glob("seed-*"):
        try:
            if (seed / folder.name / RESULT).exists():
                replicas.append(read_record(seed / folder.name))
        except (InputError, OSError):
            unreadable += 1
    same = [run for run in replicas if (run.scale, run.settings) == (record.scale, record.settings)]
    return tuple(sorted((run for run in same if run.seed != record.seed), key=lambda run: run.seed)), unreadable


def match_claims(runs: Iterable[Sequence[Claim]]) -> list[list[Claim]]:
    """Group the claims of several runs, in the order in which they first appear.

    A statement may quote a measured number, so claims are matched by their other words, and then by their order.
    """
    matched: dict[tuple[str, int], list[Claim]] = {}
    for claims in runs:
        seen: collections.Counter[str] = collections.Counter()
        for claim in claims:
            words = re.sub(r"-?\d[\d.,]*", "", claim.statement)
            matched.setdefault((words, seen[words]), []).append(claim)
            seen[words] += 1
    return list(matched.values())


def tally(claims: Iterable[Claim]) -> dict[str, int]:
    """Count the claims that have each verdict."""
    verdicts = [claim.verdict for claim in claims]
    return {verdict: verdicts.count(verdict) for verdict in get_args(Verdict)}


def describe_tally(counts: Mapping[str, object]) -> str:
    """Write the counts of verdicts as text, such as "2 holds, 1 fails"."""
    return ", ".join(f"{counts[verdict]} {verdict}" for verdict in get_args(Verdict) if counts[verdict])
