"""What a report says about replicas: how often each verdict repeated at fresh seeds, and which ones changed."""

from collections.abc import Iterable, Sequence

from attnlab.results.claims import Claim
from attnlab.results.replicas import describe_tally, tally
from attnlab.results.reports.stored import StoredResult

COLUMNS = ("result", "claim", "expected", "stored run", "fresh seeds")


def summary(results: Iterable[StoredResult]) -> str:
    """Count the verdicts that repeated. The text is empty if no result has a replica."""
    replicated = [result for result in results if result.replicas]
    if not replicated:
        return ""
    pairs = [
        {claim.verdict, repeat.verdict}
        for result in replicated
        for claim, repeats in result.claims_with_repeats
        for repeat in repeats
    ]
    return (
        f"These results were run again from fresh seeds: {', '.join(sorted(result.name for result in replicated))}. "
        f"Of the {len(pairs)} new verdicts, {sum(len(pair) == 1 for pair in pairs)} repeat that of the stored run, "
        f"and {pairs.count({'holds', 'fails'})} changed from holds to fails or back."
    )


def changed_verdicts(results: Iterable[StoredResult]) -> list[tuple[str, ...]]:
    """Return a row under `COLUMNS` for each claim that has another verdict in some replica."""

    def outcome(claim: Claim) -> str:
        return f"{claim.verdict}: {claim.shown}"

    return [
        (result.name, claim.statement, claim.expected, outcome(claim), "; ".join(map(outcome, repeats)))
        for result in results
        for claim, repeats in result.claims_with_repeats
        if any(repeat.verdict != claim.verdict for repeat in repeats)
    ]


def notes(claim: Claim, repeats: Sequence[Claim]) -> str:
    """Return the claim's own notes, followed by its verdicts in the replicas."""
    return f"{claim.notes} Fresh seeds: {describe_tally(tally(repeats))}.".strip() if repeats else claim.notes


def describe(result: StoredResult) -> str:
    """Name the seed and the device of each of a result's replicas. The text is empty if it has none."""
    runs = [f"seed {replica.seed} on {replica.device}" for replica in result.replicas]
    if result.unreadable_replicas:
        runs.append(f"{result.unreadable_replicas} that cannot be read")
    return "; ".join(runs)
