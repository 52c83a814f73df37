"""The project as a whole: its import, its docs, its pins and its make targets."""

import importlib
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from attnlab.cli import entry, main
from attnlab.cli.results.experiments import catalogue

ROOT = Path(__file__).parents[1]
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


def test_import_is_light_and_changes_no_setting():
    code = (
        "import sys, jax, flax.nnx; before = dict(jax.config.values); import attnlab\n"
        "assert before == jax.config.values\n"
        "assert not {'matplotlib', 'scipy', 'orbax'} & sys.modules.keys()"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_print_what_they_say(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
    exec(compile(code, page.name, "exec"), {"__name__": __name__})
    assert capsys.readouterr().out.splitlines() == re.findall(r"^ *print\(.*\)  # (.*)$", code, re.M)


@pytest.mark.slow
def test_the_tutorials_commands_work_in_a_folder_of_ones_own(tmp_path, monkeypatch):
    page = (ROOT / "docs/tutorial.md").read_text()
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)))
    assert [main(shlex.split(line)) for line in re.findall(r"^attnlab (.*)$", page, re.M)] == [0, 0, 0]
    assert "3 hold, 0 fail" in (tmp_path / "results/index.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags", "written"),
    [
        ("training.md", [], ["khop.jsonl", *(f"runs/{run}/curve.png" for run in ("khop", "rotary", "train"))]),
        ("evaluation.md", [], ["runs/copy/curve.png"]),
        ("cli.md", [], ["runs/files/curve.png"]),
        ("sweeps.md", ["--job", "0/7"], ["runs/grid/table.csv", "runs/grid/comparison.png"]),
        ("universal.md", [], ["program/config.json", "runs/inputs/curve.png"]),
    ],
)
def test_the_training_commands_run_for_two_steps(name, flags, written, tmp_path, monkeypatch):
    page = (ROOT / "docs" / name).read_text()
    monkeypatch.chdir(tmp_path)
    for content, file in re.findall(r"```toml\n(# attnlab train (\S+).*?)```", page, re.S):
        Path(file).write_text(content)
    for words in map(shlex.split, re.findall(r"^(?:# )?attnlab (.*)$", page, re.M)):
        assert main([*words, "--steps", "2", *flags] if words[0] == "train" else words) == 0, words
    assert [file for file in written if not Path(file).exists()] == []


def test_the_other_commands_and_files_in_the_docs_are_understood(tmp_path):
    text = "\n".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    blocks = "".join(re.findall(r"```sh\n(.*?)```", text, re.S))
    commands = [shlex.split(line, comments=True) for line in re.findall(r"^attnlab (.*)$", blocks, re.M)]
    for number, content in enumerate(re.findall(r"```toml\n(.*?)```", text, re.S)):
        (tmp_path / str(number)).write_text(content)
        commands.append(["train", str(tmp_path / str(number))])
    parsed = [entry._parse(words) for words in commands if not {"run.toml", "mine.py"} & set(words)]
    trainings = [getattr(each, "base", each) for each in parsed if hasattr(each, "base") or hasattr(each, "parsed")]
    assert len(trainings) > 4 and all("task" in each.parsed([]) for each in trainings)


def test_every_result_is_stored():
    assert {path.name for path in (ROOT / "docs/stored").iterdir()} == {*catalogue(), "replicas", "paper"}


def test_the_pins_satisfy_pyproject():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = dict(re.findall(r"^([\w-]+)==(\S+)", (ROOT / "requirements.txt").read_text(), re.M))
    for needed in map(Requirement, project["dependencies"] + project["optional-dependencies"]["dev"]):
        assert pins[needed.name] in needed.specifier, "run `make lock`"


def test_every_result_has_a_make_target_and_all_scales():
    listed = subprocess.run(["make", "-s", "help"], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    for name, experiment in catalogue().items():
        assert f"make {name}\n" in listed
        assert list(experiment.scales) == ["smoke", "laptop", "paper"]


def test_the_api_page_lists_every_public_name():
    page = (ROOT / "docs/api.md").read_text()
    packages = [f"attnlab.{path.parent.name}" for path in ROOT.glob("src/attnlab/*/__init__.py")]
    for package in set(packages) - {"attnlab.cli", "attnlab._util"}:
        assert [name for name in importlib.import_module(package).__all__ if f"`{name}`" not in page] == []


def test_links_between_pages_lead_somewhere():
    for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/**/*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            headings = re.findall(r"^#+ (.*)$", target.read_text(), re.M) if anchor else []
            assert target.exists()
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.slow
def test_the_example_notebook_runs_and_shows_tables_and_figures(tmp_path):
    import nbclient
    import nbformat

    notebook = nbformat.read(ROOT / "docs/tour.ipynb", as_version=4)
    nbclient.execute(notebook, cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    pages = [output.data["text/html"] for output in outputs if "text/html" in output.get("data", {})]
    assert [("<table>" in page, "<img" in page) for page in pages] == [(True, False), (True, True), (True, True)]
