"""Users' copies of the released experiment files still run. The files in stored/ are such copies, unchanged."""

import importlib
from pathlib import Path

import pytest

from attnlab import results
from attnlab.cli import main
from attnlab.cli.experiments import find_experiment

# Every name that a released experiment takes from a helper module.
OLD_NAMES = {
    "_embeddings": "PAPER SPARSE RANDOM FULL NONE PLAIN NORMS NO_RESIDUAL learn picked common_claims by_width by_seed",
    "_hashed": "PAPER scores grid",
    "_pretrained": "read tokenizer heads",
    "_table": "needed",
    "_training": "models spread",
}


@pytest.mark.parametrize("module", OLD_NAMES)
def test_the_old_helper_names_can_be_imported(module):
    helper = importlib.import_module(f"attnlab.experiments.{module}")
    assert set(OLD_NAMES[module].split()) <= vars(helper).keys()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "gained", "now_checks"), [("anna-match2", 1, []), ("universal-dyck", 0, [3])])
def test_a_released_copy_measures_the_same_as_the_current_experiment(name, gained, now_checks, tmp_path, monkeypatch):
    # In one process, the second run reuses the compiled programs of the first.
    sweep = results.Run.sweep
    monkeypatch.setattr(results.Run, "sweep", lambda run, measure, cells, parallel: sweep(run, measure, cells))
    copy = find_experiment(str(Path(__file__).parent / "stored" / f"released_{name.replace('-', '_')}.py"))
    old = results.reproduce(copy, "smoke", out=tmp_path / "old")
    new = results.reproduce(find_experiment(name), "smoke", out=tmp_path / "new")
    assert (old.folder / "table.csv").read_text() == (new.folder / "table.csv").read_text()
    # Claims that an experiment has gained since come last.
    old_claims, new_claims = ([(c.expected, c.measured) for c in result.claims] for result in (old, new))
    kept = [claim for index, claim in enumerate(old_claims) if index not in now_checks]
    assert kept == new_claims[: len(new_claims) - gained]
    assert all(old.claims[index].verdict == "holds" for index in now_checks)
    assert (old.folder / "figure.png").exists()


@pytest.mark.slow
def test_the_released_tutorial_still_works(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_bytes((Path(__file__).parent / "stored/released_tutorial.py").read_bytes())
    assert main(["reproduce", "mine.py"]) == main(["report"]) == 0
    assert "3 hold, 0 fail" in Path("results/index.html").read_text()
    flags = ["--task", "First(length=6)", "--attention", "Window(6)", "--layers", "1", "--steps", "2"]
    assert main(["train", "--plugin", "mine.py", *flags]) == 0
