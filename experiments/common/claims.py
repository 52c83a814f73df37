"""Claims that several experiments state."""

from typing import TypeVar

import numpy as np

from attnlab.experiments.common.anna_sizes import SizeGrid
from attnlab.experiments.common.embeddings import Invariants
from attnlab.results import Run, median

SettingsT = TypeVar("SettingsT")


def claim_keys_saved(run: Run[SettingsT], sizes: SizeGrid, max_error: float, judged: bool) -> None:
    """State that ANNA can replace softmax at a size that skips most keys. A seed with no such size counts as 100%."""
    fewest_keys = np.where(sizes.errors <= max_error, sizes.keys_attended, 1).min((1, 2))
    run.claim(
        f"Median share of the keys attended, at each seed's sparsest size with an error of at most {max_error:g}",
        median(fewest_keys),
        "<",
        0.5,
        "extension",
        judged=judged,
        source="chosen here, as skipping most keys",
        known="a model trained with softmax keeps its accuracy only under hashes that let most keys through",
    )


def claim_invariants(run: Run[SettingsT], invariants: Invariants) -> None:
    """Check that training left the machines' layers alone, and state that encoding a model keeps its accuracy."""
    run.check("training changes no weight in the frozen layers", invariants.layer_weights_moved == 0)
    statement = "Largest change in accuracy when a fully trained model is encoded on the sparse universal transformer"
    run.claim(statement, invariants.change_when_encoded, "==", 0, "paper", source="the paper's theorem")
