"""Find the heads of a trained k-hop model that follow hops, and ablate them to see whether the model needs them.

The paper calls one hop `find`: it goes to the position just after the previous occurrence of a letter. A head *matches*
if it puts enough weight on `find` applied some number of times, which is called the power.
"""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from attnlab import Transformer, tasks, training
from attnlab.model import Patch
from attnlab.results import Experiment, Row, Run, Scale, Stages, column, grid, heat_map, median

MATCHING_WEIGHT = 0.5
NONE, MATCHING, SAME_LAYERS, ANY_LAYER = ABLATIONS = ("none", "matching", "others, same layers", "others, any layer")
SOLVING = "chosen here, as solving the task"


@dataclasses.dataclass(frozen=True)
class Settings:
    task: dict[str, Any]  # arguments of `tasks.KHop`
    model: dict[str, Any]  # fields of `Config`
    training: dict[str, Any]  # arguments of `training.train`
    powers: list[int]  # numbers of hops to look for; the claims are about the first two
    seeds: int  # models to train
    examples: int  # strings for finding the heads, and as many others for the ablations
    draws: int  # random sets of non-matching heads to ablate


def weight_on_find(maps: np.ndarray, batch: tasks.Batch, power: int) -> np.ndarray:
    """Return each head's mean weight on find applied `power` times, at the k where it is highest: (layers, heads)."""
    sources, hops = np.asarray(tasks.khop_sources(batch.tokens[:, 1:], power)), np.asarray(batch.groups)
    example, position = np.nonzero(sources >= 0)
    # The positions are shifted by one, because the token that gives k comes first.
    weights = maps[:, example, :, position + 1, sources[example, position] + 1]
    return np.max([weights[hops[example] == k].mean(0) for k in np.unique(hops[example])], 0)


def split_heads(heads: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Split one layer's heads into the best matching ones and the non-matching ones, given all heads' weights.

    There are never more of the first than of the second, so that the control can ablate equally many.
    """
    ranked = np.array(sorted(heads, key=lambda head: -weights[head]))
    others = ranked[weights[ranked] < MATCHING_WEIGHT]
    return ranked[weights[ranked] >= MATCHING_WEIGHT][: len(others)], others


def ablate(run: Run[Settings], model: Transformer, task: tasks.KHop, seed: int) -> Row:
    """Find the matching heads on one sample, and measure the error without each set of heads on another."""
    settings, config = run.settings, model.config
    probe, test = (task.sample(key, settings.examples) for key in jax.random.split(jax.random.key(seed)))
    trace = model.trace(probe.tokens, heads=True)
    weights = np.stack([weight_on_find(np.asarray(trace.maps), probe, power).ravel() for power in settings.powers])
    mean_outputs = np.concatenate([np.mean(outputs, 0) for outputs in trace.heads], 1)
    heads = np.arange(config.layers * config.heads)

    def error_without(ablated: Collection[int]) -> float:
        # Every head has a patch that is switched on or off, so that all sets of heads share one compilation.
        patches = [
            Patch(*divmod(head, config.heads), mean_outputs[:, head], head in ablated) for head in heads.tolist()
        ]
        return float((model(test.tokens, patches=patches).argmax(-1) != test.targets)[task.counted(test)].mean())

    by_layer = [split_heads(layer, weights.max(0)) for layer in heads.reshape(config.layers, -1)]
    matching, others = (np.concatenate(group) for group in zip(*by_layer, strict=True))
    rng = run.rng(seed)
    same_layer_draws = [
        np.concatenate([rng.permutation(rest)[: len(best)] for best, rest in by_layer]) for _ in range(settings.draws)
    ]
    any_layer_draws = [rng.permutation(others)[: len(matching)] for _ in range(settings.draws)]
    _, baseline = tasks.baseline(task, test)
    return {
        "layer": heads // config.heads,
        "head": heads % config.heads,
        **{f"find^{power}": values for power, values in zip(settings.powers, weights, strict=True)},
        NONE: error_without([]),
        MATCHING: error_without(matching),
        SAME_LAYERS: np.median([error_without(draw) for draw in same_layer_draws]),
        ANY_LAYER: np.median([error_without(draw) for draw in any_layer_draws]),
        "matches": len(matching),
        "baseline": baseline,
    }


def train_and_ablate(run: Run[Settings], seed: int) -> Row:
    task = tasks.KHop(**run.settings.task)
    (model,) = training.train_seeds(task, [seed], run.settings.model, **run.settings.training)
    return ablate(run, model, task, seed)


def measure(run: Run[Settings]) -> list[Row]:
    return run.sweep(train_and_ablate, grid(seed=run.seeds(run.settings.seeds)), parallel=True)


def judge(run: Run[Settings], rows: list[Row]) -> None:
    errors = {ablation: median(column(rows, ablation)) for ablation in ABLATIONS}
    statement = "Median error when the heads that follow hops are ablated"
    run.claim(statement, errors[MATCHING], ">", 0.3, "extension", source="chosen here, as losing much of the task")
    powers = run.settings.powers[:2]
    hops = " or ".join(map(str, powers))
    statement = f"Median attention weight of each seed's best head on the position {hops} hops away, whichever is less"
    weakest = np.min([column(rows, f"find^{power}").max(1) for power in powers], 0)
    source = "chosen here, as most of a head's weight"
    run.claim(statement, median(weakest), ">=", MATCHING_WEIGHT, "extension", source=source)
    run.claim("Median error with no head ablated", errors[NONE], "<", 0.05, "control", source=SOLVING)
    statement = "Median error when equally many heads that do not follow hops are ablated"
    source = "chosen here, as twice the error that counts as solving the task"
    run.claim(f"{statement}, in the same layers", errors[SAME_LAYERS], "<", 0.1, "control", source=source)
    known = "such draws include heads of the first layer, on which the heads that follow hops depend"
    run.claim(f"{statement}, in any layer", errors[ANY_LAYER], "<", 0.1, "control", source=source, known=known)


def draw(run: Run[Settings], rows: list[Row]) -> None:
    settings = run.settings
    *panels, ablations = run.figure(len(settings.powers) + 1, 0.95)
    for axes, power in zip(panels, settings.powers, strict=True):
        table = np.reshape(rows[0][f"find^{power}"], (settings.model["layers"], -1))
        heat_map(axes, table, range(table.shape[1]), range(len(table)), "{:.2f}")
        axes.set(xlabel="head", ylabel="layer", title=f"Weight on the {power}-hop answer\n(first seed)")
    errors = np.array([column(rows, ablation) for ablation in ABLATIONS])
    labels = ["none", "hop\nheads", "others,\nsame\nlayers", "others,\nany\nlayer"]
    ablations.bar(labels, np.median(errors, 1), color="0.8")
    ablations.plot(errors, "ko")
    ablations.axhline(rows[0]["baseline"], linestyle=":", color="0.4", label="best trivial guess")
    ablations.set(xlabel="heads ablated", ylabel="error", ylim=(0, 1))
    ablations.set_title("Error after ablation\n(bars: median; dots: seeds)")
    ablations.legend()


LAPTOP = Settings(
    task={"length": 24, "min_hops": 1, "max_hops": 4},
    model={"layers": 3, "width": 48, "heads": 6, "mlp_width": 96},
    training={"steps": 6000, "learning_rate": 5e-3, "weight_decay": 0.1},
    powers=[1, 2, 4],
    seeds=6,
    examples=1024,
    draws=15,
)
SMOKE = dataclasses.replace(LAPTOP, model={"layers": 1, "width": 8, "heads": 2}, training={"steps": 2}, seeds=1)
PAPER = dataclasses.replace(
    LAPTOP,
    task={"length": 100, "max_hops": 16},
    model={"layers": 6, "width": 128, "heads": 4, "activation": "gelu_tanh"},
    training={"steps": 100_000, "learning_rate": 1e-4, "schedule": "constant", "warmup": 0},
    powers=[1, 2, 4, 8, 16],
)

EXPERIMENT = Experiment(
    name="khop-circuits",
    claim="A trained k-hop model has heads that attend one hop and two hops away, and it needs those heads.",
    paper="Sanford, Hsu and Telgarsky, Transformers, parallel computation, and logarithmic depth (2402.09268)",
    differs="The ablations are this project's. A head follows hops if its mean weight on the position that they "
    "reach is at least 0.5. Ablating a head replaces its output by its mean. In each layer the best such heads are "
    "ablated, but no more than the layer has other heads.",
    scales={
        "smoke": Scale("10 s", SMOKE, judged=False),
        "laptop": Scale("2 min", LAPTOP),
        "paper": Scale("not timed", PAPER),
    },
    run=Stages(measure, judge, draw),
)
