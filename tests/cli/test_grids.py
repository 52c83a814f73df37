import csv

import pytest

from attnlab.cli import main, options
from attnlab.cli.train import Train

TOML = """\
layers = 0
width = 4
steps = 2
eval_every = 0
learning_rate = [0.1, 0.2]
task = {type = "Parity", length = [2]}
"""


def test_lists_make_a_grid_that_jobs_share_and_that_ends_in_one_table(tmp_path, capsys):
    (tmp_path / "grid.toml").write_text(TOML)
    command = ["train", str(tmp_path / "grid.toml"), "--out", str(tmp_path)]
    assert main([*command, "--job", "1/2"]) == 0
    assert "1 of 2 runs are left" in capsys.readouterr().out
    (first,) = tmp_path.glob("run-*/metrics.jsonl")
    written = first.stat().st_mtime_ns
    assert main(command) == 0
    rows = list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))
    assert [(row["learning_rate"], row["task.length"]) for row in rows] == [("0.1", "2"), ("0.2", "2")]
    assert rows[0]["final_loss"] != rows[1]["final_loss"] and first.stat().st_mtime_ns == written


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ('task = {type = "Symmetric", values = [0, 1]}', "Symmetric(values=[0, 1])"),
        ('task = {type = "Symmetric", values = [[0, 1]]}', ["Symmetric(values=[0, 1])"]),
        ('attention = ["Linear", {type = "Anna", tables = [1, 2]}]', ["Linear", "Anna(tables=1)", "Anna(tables=2)"]),
    ],
)
def test_a_list_is_an_axis_only_where_one_value_is_expected(line, values, tmp_path):
    (tmp_path / "grid.toml").write_text(line)
    found = options.read(tmp_path / "grid.toml", Train)[line.split()[0]]
    assert (list(found) if isinstance(found, options.Axis) else found) == values


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("layers = []", "empty"),
        ('layers = [1, "2"]', "whole number"),
        ('attention = ["Linear", "Ana"]', "did you mean 'Anna'"),
        ('out = ["a", "b"]', "cannot be a list"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_trains(line, message, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "grid.toml").write_text(line)
    assert main(["train", "grid.toml"]) == 2
    assert message in capsys.readouterr().err and len(list(tmp_path.iterdir())) == 1
