import dataclasses
import json

import pytest

from attnlab import constructions
from attnlab.cli import experiments, main


def test_list_names_every_result(capsys):
    assert main(["list"]) == 0
    assert {"khop-construction", "khop-long", "anna-guarantee"} <= set(capsys.readouterr().out.split())


def test_reproduce_judges_the_real_model(tmp_path, capsys, monkeypatch):
    arguments = ["reproduce", "khop-construction", "--scale", "smoke", "--out", str(tmp_path / "[red]")]
    assert main(arguments) == 0
    assert "[red]" in capsys.readouterr().out
    claims = json.loads((tmp_path / "[red]/khop-construction/result.json").read_text())["claims"]
    assert {claim["verdict"] for claim in claims} == {"holds"}

    khop = constructions.khop
    monkeypatch.setattr(constructions, "khop", lambda letters, length, hops: khop(letters, length, 1))
    assert main([*arguments, "--fresh"]) == 1
    assert "fails" in capsys.readouterr().out


def test_without_a_name_all_run_and_a_failure_stops_none(tmp_path, monkeypatch):
    def toy(name, value):
        real = next(iter(experiments.catalogue().values()))
        return dataclasses.replace(real, name=name, run=lambda run: run.claim("zero", value, "==", 0, "paper"))

    toys = {"a": toy("a", 1), "b": toy("b", 0)}
    monkeypatch.setattr(experiments, "catalogue", lambda: toys)
    assert main(["reproduce", "--out", str(tmp_path)]) == 1
    assert len(list(tmp_path.glob("*/result.json"))) == 2


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("did you mean 'khop-long'", "reproduce khop_long"),
        ("huge", "reproduce --scale huge"),
        ("--seed", "reproduce --sede 1"),
        ("seed", "reproduce --seed -1"),
        ("reproduce", "repro"),
        ("at least 8192", "demo --length 5"),
    ],
)
def test_bad_input_is_one_line_and_status_2(message, arguments, capsys):
    assert main(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
