"""Read the results in a folder, and group them by paper."""

import dataclasses
import re
import shlex
from collections.abc import Iterable
from pathlib import Path

from attnlab._util.errors import InputError
from attnlab.results.claims import Claim
from attnlab.results.experiment import Experiment
from attnlab.results.replicas import match_claims, read_replicas
from attnlab.results.result_file import ERROR, RESULT, Record, read_record

NO_PAPER = "This project's own"
NOT_RUN = "not run"
# The file and the command of each benchmark. A user's experiment may have a similar name.
BENCHMARKS = {
    f"bench-{name}": (f"{name}.py", "make bench")
    for name in ("attention", "decoding", "hashes", "models", "recall", "training")
}
BENCHMARKS["bench-tracr"] = ("tracr_peer.py", "make bench-tracr")
# The sentence of each is its paper's main statement, with no extension. A paper with several results needs one here.
MAIN_RESULTS = {
    "khop-construction",
    "mpc-to-anna",
    "noisy-expert",
    "parity-heads",
    "single-location",
    "universal-sparse",
}


@dataclasses.dataclass(frozen=True)
class StoredResult:
    """What a report knows about one result.

    Attributes:
        folder: The result's folder, which need not exist.
        record: Its result.json, or None if that is missing or damaged.
        experiment: Its experiment, if the report was told to expect it.
        crash: The traceback of the last run, if that crashed.
        damage: The reason why its result.json cannot be read, if there is one.
        replicas: The runs with the same settings from other seeds.
        unreadable_replicas: The number of further runs whose result.json cannot be read.
    """

    folder: Path
    record: Record | None
    experiment: Experiment | None
    crash: str
    damage: str
    replicas: tuple[Record, ...] = ()
    unreadable_replicas: int = 0

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def description(self) -> Record | Experiment | None:
        """The source of the result's `claim`, `paper` and `differs`."""
        return self.record or self.experiment

    @property
    def paper(self) -> str:
        return (self.description.paper if self.description else "") or NO_PAPER

    @property
    def claims(self) -> tuple[Claim, ...]:
        return self.record.claims if self.record else ()

    @property
    def claims_with_repeats(self) -> list[tuple[Claim, list[Claim]]]:
        """Each claim, with the same claim in each replica that states it."""
        matched = match_claims([self.claims, *(replica.claims for replica in self.replicas)])
        return [(claim, repeats) for claim, *repeats in matched[: len(self.claims)]]

    @property
    def problem(self) -> str | None:
        """Why the result has no current claims, if it has none. Only a claim has a verdict, and a result has none."""
        if self.damage:
            return "unreadable"
        if self.crash:
            return "crashed"
        return None if self.record else NOT_RUN

    @property
    def reproduced(self) -> str:
        """Whether the claims that come from the paper hold, in words.

        Extensions say nothing about the paper. But only a main result's sentence is known to leave them out, so beside
        any other sentence, one that does not hold allows no plain yes.
        """
        verdicts = {claim.verdict for claim in self.claims if claim.origin == "paper"}
        if self.problem or not verdicts:
            return self.problem or "not tested in the paper's setting"
        if any(claim.origin == "control" and claim.verdict == "fails" for claim in self.claims):
            return "unclear: a control fails"
        if "holds" in verdicts:
            if self.name not in MAIN_RESULTS:
                verdicts |= {claim.verdict for claim in self.claims if claim.origin == "extension"}
            return "yes" if verdicts == {"holds"} else "in part"
        if "fails" in verdicts:
            return "no"
        return "unclear" if "unclear" in verdicts else "not judged"

    @property
    def command(self) -> str | None:
        """The shell command that runs this result again, or None if it is unknown."""
        record = self.record
        if self.name in BENCHMARKS:
            file, command = BENCHMARKS[self.name]
            if record is None or record.file == file:
                return command
        if record is None:
            return f"attnlab reproduce {self.name}" if self.experiment else None
        words = ["attnlab", "reproduce", record.file or self.name, "--scale", record.scale, "--seed", str(record.seed)]
        if record.changes:
            words += ["--set", *(f"{name}={_command_line_text(value)}" for name, value in record.changes.items())]
        return shlex.join(words)


def read_by_paper(out: Path, expected: Iterable[Experiment] = ()) -> dict[str, list[StoredResult]]:
    """Read the results in `out`, add those that are `expected` but missing, and group them by their paper's title.

    Two references with the same arXiv number are one paper. The papers with the most results come first.
    """
    experiments = {experiment.name: experiment for experiment in expected}
    names = {path.parent.name for file in (RESULT, ERROR) for path in out.glob(f"*/{file}")}
    if not names:
        raise InputError(f"there is no result in {out}: run `attnlab reproduce` first, or give its --out")
    groups: dict[str, list[StoredResult]] = {}
    for name in sorted(names | experiments.keys()):
        result = read_result(out / name, experiments.get(name))
        groups.setdefault(arxiv_number(result.paper) or result.paper, []).append(result)
    by_title = {min((result.paper for result in group), key=len): group for group in groups.values()}
    titles = sorted(by_title, key=lambda title: (title == NO_PAPER, -len(by_title[title]), title))
    return {title: by_title[title] for title in titles}


def main_result(results: Iterable[StoredResult]) -> StoredResult:
    """Return the result that stands for a paper: its main one, or else the first with a claim of the paper's own."""
    return max(results, key=lambda each: (each.name in MAIN_RESULTS, any(c.origin == "paper" for c in each.claims)))


def arxiv_number(paper: str) -> str | None:
    """Return the first arXiv number in the reference `paper`, if it has one."""
    match = re.search(r"\b\d{4}\.\d{4,5}\b", paper)
    return match[0] if match else None


def _command_line_text(value: object) -> str:
    """Write a setting as `--set` reads it: a kernel or a task as its call, and anything else as a Python literal."""
    return value if isinstance(value, str) and re.match(r"\[*[A-Z]\w*\(", value) else repr(value)


def read_result(folder: Path, experiment: Experiment | None) -> StoredResult:
    """Read what `folder` holds. Damage is recorded in the returned value, and raises nothing."""
    record, crash, damage = None, "", ""
    try:
        if (folder / ERROR).is_file():
            crash = (folder / ERROR).read_text("utf-8", "replace")
        if (folder / RESULT).exists():
            record = read_record(folder)
    except InputError as error:
        damage = f"{RESULT} cannot be read: {error}"
    except OSError as error:
        damage = f"The folder cannot be read: {error}"
    replicas, unreadable = read_replicas(folder, record) if record else ((), 0)
    return StoredResult(folder, record, experiment, crash, damage, replicas, unreadable)
