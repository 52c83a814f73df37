import codecs
import dataclasses
import html
import json
import shutil
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from attnlab.results import Experiment, Scale, report, reproduce
from attnlab.results.reports import pages
from attnlab.results.result_file import read_record

STORED = Path(__file__).parent / "stored/v1"
RECORD = json.loads((STORED / "toy/result.json").read_text())
CLAIM = RECORD["claims"][0]


@pytest.fixture
def out(tmp_path):
    return shutil.copytree(STORED, tmp_path / "out")


def add_result(out, name, content):
    (out / name).mkdir()
    (out / name / "result.json").write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())


def test_a_result_of_the_first_release_is_reported_whole(out):
    page = report(out).read_text()
    for text in (
        "Results: 1. Claims: 1 hold, 1 fail",
        "Draws lie below one.",
        "https://arxiv.org/abs/2509.09001",
        "0.9081",
        "It is a toy.",
        "attnlab reproduce toy.py --scale laptop --seed 4 --set size=5",
        "size = 5",
        "data:image/png;base64,iVBOR",
    ):
        assert text in page
    assert "| The largest draw | paper | < 1 | 0.9081 | holds |" in pages.markdown(out)


def test_a_result_of_version_2_opens_whole(tmp_path):
    out = shutil.copytree(STORED.with_name("v2"), tmp_path / "out")
    content = json.loads((out / "toy/result.json").read_text())
    read = json.loads(json.dumps(dataclasses.asdict(read_record(out / "toy"))))
    assert {"format": "attnlab-result", "version": 2, **read} == content
    page = report(out).read_text()
    for text in ("1 hold, 1 fail, 1 not judged", "0.8668 (0.628 to 0.9782)", "the bound is too low", "figure-draws"):
        assert text in page


def test_a_new_run_removes_the_figure_of_a_result_of_the_first_release(out):
    def run(run):
        run.claim("zero", 0, "==", 0, "paper")

    reproduce(
        Experiment(name="toy", claim="", paper="", differs="", scales={"laptop": Scale("", {})}, run=run), out=out
    )
    assert not list(out.glob("toy/figure.*"))


def test_a_file_saved_with_a_byte_order_mark_and_crlf_reads_the_same(out):
    page, path = pages.markdown(out), out / "toy/result.json"
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    assert pages.markdown(out) == page


def test_no_damaged_result_takes_the_report_down(out):
    required = ("format", "version", "scale", "seed", "settings", "versions", "device", "seconds", "claims")
    damaged = [{key: value for key, value in RECORD.items() if key != missing} for missing in required]
    damaged += [RECORD | {key: [[]]} for key in RECORD]
    damaged += [RECORD | {"claims": [CLAIM | {key: []}]} for key in CLAIM]
    damaged += [RECORD | {"claims": [CLAIM | change]} for change in ({"verdict": "great"}, {"measured": 10**400})]
    damaged += [RECORD | {"version": 99}, RECORD | {"files": ["../toy/figure.png"]}, [], b"", b"\xff", b"[" * 10**5]
    for number, content in enumerate(damaged):
        add_result(out, f"damaged-{number}", content)
    for page in (html.unescape(report(out).read_text()), pages.markdown(out)):
        assert f"{len(damaged)} unreadable. Claims: 1 hold, 1 fail" in page
        assert page.count("result.json cannot be read") == len(damaged)
        assert "the field 'scale' is missing" in page and "upgrade attnlab" in page


@pytest.mark.parametrize(
    ("name", "file", "command"),
    [
        ("bench-mine", "mine.py", "attnlab reproduce mine.py"),
        ("bench-recall", "mine.py", "attnlab reproduce mine.py"),
        ("bench-recall", "recall.py", "make bench"),
    ],
)
def test_only_the_projects_benchmarks_are_rerun_with_make_bench(name, file, command, tmp_path):
    add_result(tmp_path, name, RECORD | {"name": name, "file": file})
    assert f"<pre>{command}" in report(tmp_path).read_text()


@pytest.mark.parametrize(
    "text", ["<b>x</b> &amp; a|b *c* `d` [e](f) ~~g~~ \\ $5", "# title #", "1. item", "- item", "> quote", "---"]
)
def test_users_text_stays_text(text, tmp_path):
    fields = {"claim": text, "paper": text, "differs": text, "claims": [CLAIM | {"statement": text}]}
    add_result(tmp_path, "toy", RECORD | fields)
    from_markdown = MarkdownIt("js-default", {"html": True}).render(pages.markdown(tmp_path))
    for page in (report(tmp_path).read_text(), from_markdown):
        assert all(f"<{tag}>{html.escape(text)}</{tag}>" in page for tag in ("p", "h2", "td"))


@pytest.mark.parametrize(
    ("claims", "reproduced"),
    [
        ([("paper", "holds"), ("extension", "fails")], "yes"),
        ([("paper", "fails"), ("control", "holds")], "no"),
        ([("paper", "holds"), ("paper", "fails")], "in part"),
        ([("paper", "unclear")], "unclear"),
        ([("paper", "not judged")], "not judged"),
        ([("paper", "holds"), ("control", "fails")], "unclear: a control fails"),
        ([("extension", "holds")], "not tested in the paper's setting"),
    ],
)
def test_the_report_opens_with_each_papers_statement_its_own_verdict_and_the_scale(tmp_path, claims, reproduced):
    stated = [CLAIM | {"origin": origin, "verdict": verdict} for origin, verdict in claims]
    add_result(tmp_path, "a-side-result", RECORD | {"claim": "A side claim."})
    add_result(tmp_path, "khop-construction", RECORD | {"claims": stated})
    opening = html.unescape(report(tmp_path).read_text()).partition("</table>")[0]
    assert opening.count("<tr>") == 2 and "A side claim." not in opening
    assert all(text in opening for text in ("Draws lie below one.", f"<b>{reproduced}</b>", ">laptop<"))


@pytest.mark.parametrize("verdict", ["fails", "unclear", "not judged"])
def test_a_sentence_that_may_cover_an_extension_which_does_not_hold_gets_no_plain_yes(tmp_path, verdict):
    claims = [CLAIM | {"origin": "paper", "verdict": "holds"}, CLAIM | {"origin": "extension", "verdict": verdict}]
    add_result(tmp_path, "parity-learned", RECORD | {"claims": claims})
    assert "<b>in part</b>" in report(tmp_path).read_text()
