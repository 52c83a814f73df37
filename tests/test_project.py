"""The project as a whole: its import, its docs, its pins and its make targets."""

import importlib
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from attnlab.cli.experiments import catalogue

ROOT = Path(__file__).parents[1]
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()]


def test_import_is_light_and_changes_no_setting():
    code = (
        "import sys, jax, flax.nnx; before = dict(jax.config.values); import attnlab\n"
        "assert before == jax.config.values\n"
        "assert not {'matplotlib', 'scipy', 'orbax'} & sys.modules.keys()"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_print_what_they_say(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
    exec(compile(code, page.name, "exec"), {"__name__": __name__})
    assert capsys.readouterr().out.splitlines() == re.findall(r"^ *print\(.*\)  # (.*)$", code, re.M)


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
    for package in set(packages) - {"attnlab.cli"}:
        assert [name for name in importlib.import_module(package).__all__ if f"`{name}`" not in page] == []


def test_links_between_pages_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            headings = re.findall(r"^#+ (.*)$", target.read_text(), re.M) if anchor else []
            assert target.exists()
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
