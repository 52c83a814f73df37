import csv
import importlib
import json
import os

import numpy as np
import pytest

from attnlab.results import Claim, Experiment, Run, Scale, measure, reproduce


def experiment(run, size=3):
    scales = {"laptop": Scale("1 s", {"size": size})}
    return Experiment(name="toy", claim="c", paper="p", differs="d", scales=scales, run=run)


@pytest.mark.parametrize(
    ("measured", "relation", "judged", "verdict"),
    [
        (1, "<=", True, "holds"),
        (1, "<", True, "fails"),
        (np.float32(2), ">", True, "holds"),
        (0, ">=", False, "not judged"),
        (np.nan, "<=", True, "fails"),
        (None, "==", True, "fails"),
    ],
)
def test_verdicts(measured, relation, judged, verdict):
    claim = Claim.judge("s", measured, relation, 1, "paper", judged)
    assert (claim.verdict, claim.expected) == (verdict, f"{relation} 1")


def test_the_files(tmp_path):
    def run(run):
        run.sweep(lambda run, text: {"value": np.float32(-1)}, [{"text": "=1+1"}, {"text": 'a,"b"\né'}])
        run.sweep(lambda run, text: {"value": np.arange(2)}, [{"text": "list"}])
        run.claim("not a number", np.nan, "==", 0, "control")
        run.figure()[0].plot([1, 2])

    result = reproduce(experiment(run), seed=4, out=tmp_path)
    stored = json.loads((tmp_path / "toy" / "result.json").read_text(), parse_constant=pytest.fail)
    assert result.failed
    assert (stored["name"], stored["scale"], stored["seed"], stored["settings"]) == ("toy", "laptop", 4, {"size": 3})
    assert stored["version"] == 1 and stored["versions"]["jax"] and stored["device"] and stored["seconds"] > 0
    assert stored["claims"] == [
        {"statement": "not a number", "expected": "== 0", "measured": None, "verdict": "fails", "origin": "control"}
    ]
    with (result.folder / "table.csv").open(newline="", encoding="utf-8") as file:
        assert list(csv.reader(file)) == [
            ["text", "value"],
            ["'=1+1", "-1.0"],
            ['a,"b"\né', "-1.0"],
            ["list", "0"],
            ["list", "1"],
        ]
    assert (result.folder / "figure.png").read_bytes().startswith(b"\x89PNG")
    assert (result.folder / "figure.pdf").read_bytes().startswith(b"%PDF")


def test_a_stopped_run_goes_on_and_another_run_starts_anew(tmp_path):
    calls, stops = [], [2]

    def cell(run, n):
        if n in stops:
            stops.clear()
            raise KeyboardInterrupt
        calls.append(n)
        return {"draw": run.rng(n).random()}

    def run(run):
        rows = run.sweep(cell, [{"n": n} for n in range(run.settings.size)])
        run.claim("sum", sum(row["draw"] for row in rows), ">", 0, "paper")

    with pytest.raises(KeyboardInterrupt):
        reproduce(experiment(run), out=tmp_path)
    assert not (tmp_path / "toy" / "result.json").exists()
    resumed = reproduce(experiment(run), out=tmp_path)
    assert (calls, resumed.reused_cells) == ([0, 1, 2], 2)
    straight = reproduce(experiment(run), out=tmp_path, fresh=True)
    assert (straight.claims, straight.reused_cells) == (resumed.claims, 0)
    assert reproduce(experiment(run), seed=1, out=tmp_path).claims != resumed.claims
    assert reproduce(experiment(run, size=4), out=tmp_path).reused_cells == 0
    for file in tmp_path.glob("toy/cells/*/*.json"):
        file.write_text("{")
    assert reproduce(experiment(run), out=tmp_path).claims == resumed.claims


def test_refusals(tmp_path):
    (tmp_path / "file").touch()
    for message, arguments in {
        "has the scales laptop": {"scale": "huge"},
        "seed": {"seed": -1},
        "cannot write": {"out": tmp_path / "file"},
        "stated no claim": {},
    }.items():
        with pytest.raises(ValueError, match=message):
            reproduce(experiment(lambda run: None), **{"out": tmp_path} | arguments)


def test_measure_returns_the_result():
    result, cost = measure(lambda x: 2 * x, np.ones(2), repeats=2)
    assert result.tolist() == [2, 2]
    assert min(cost.seconds, cost.compile_seconds, cost.peak_gib) > 0


def test_a_parallel_sweep_gives_the_rows_of_a_plain_one(tmp_path, monkeypatch, x64):
    (tmp_path / "cells_of_mine.py").write_text(
        "import jax, os\n"
        "def cell(run, n):\n"
        "    return {'draw': run.rng(n).random(), 'dtype': jax.numpy.ones(1).dtype.name, 'pid': os.getpid()}\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    core = min(os.sched_getaffinity(0))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: [core, core])
    cell, found = importlib.import_module("cells_of_mine").cell, {}
    for parallel in (False, True):
        run = Run({}, 3, tmp_path / str(parallel), None)
        found[parallel] = run.sweep(cell, [{"n": n} for n in range(3)], parallel=parallel)
        assert all((row.pop("pid") != os.getpid()) == parallel for row in found[parallel])
    assert found[True] == found[False]
