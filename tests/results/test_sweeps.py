import csv

import numpy as np
import pytest

from attnlab.results import decay_rate, grid, sweep


def table(folder):
    return list(csv.DictReader((folder / "table.csv").read_text().splitlines()))


def test_a_stopped_sweep_goes_on_and_its_grid_can_grow(tmp_path):
    calls = []

    def measure(a, b):
        calls.append((a, b))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return {"product": a * b}

    with pytest.raises(KeyboardInterrupt):
        sweep(measure, grid(a=[1, 2], b=[3, 4]), tmp_path)
    rows = sweep(measure, grid(b=[3, 4], a=[0, 1, 2]), tmp_path)
    assert [row["product"] for row in rows] == [int(row["product"]) for row in table(tmp_path)] == [0, 3, 6, 0, 4, 8]
    assert calls.count((1, 3)) == calls.count((1, 4)) == 1


def test_a_slurm_array_measures_each_cell_once(tmp_path, monkeypatch):
    for name, value in {"MIN": 1, "MAX": 5, "COUNT": 3, "STEP": 2}.items():
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
    for own in (5, 1, 3):
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", str(own))
        sweep(lambda n, own=own: {"by": own}, grid(n=range(5)), tmp_path, job="slurm")
    assert [row["by"] for row in table(tmp_path)] == list("13513")
    monkeypatch.setenv("SLURM_ARRAY_TASK_COUNT", "2")
    with pytest.raises(ValueError, match="evenly"):
        sweep(dict, [{}], tmp_path, job="slurm")


def test_a_refused_cell_is_a_row_and_is_tried_again(tmp_path):
    rows = sweep(lambda text: {"number": int(text)}, grid(text=["x", "1"]), tmp_path)
    assert "invalid literal" in rows[0]["failure"] and rows[1]["number"] == 1
    assert [row["number"] for row in sweep(lambda text: {"number": 7}, grid(text=["x", "1"]), tmp_path)] == [7, 1]


@pytest.mark.parametrize("axes", [{"a": []}, {"a": "text"}, {"a": 3}, {"a": range(10**12)}])
def test_bad_grids(axes):
    with pytest.raises(ValueError, match=r"\ba\b"):
        grid(**axes)


def test_the_interval_of_a_rate_covers_the_truth_about_as_often_as_it_says():
    rng, sizes = np.random.default_rng(0), np.array([4, 16, 64])
    fits = np.array([decay_rate(sizes, rng.standard_normal((200, 3)) ** 2 / sizes**0.6, rng) for _ in range(100)])
    assert 0.88 <= ((fits[:, 1] < 0.3) & (fits[:, 2] > 0.3)).mean() < 1
