"""Grouping, baselines and reports, on made-up cases."""

import shutil
from xml.etree import ElementTree

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cinnbisect.model.errors import InputError
from cinnbisect.model.graph import Source
from cinnbisect.model.result import Coverage, Finding, Proof, Result
from cinnbisect.model.run import RunInfo
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.sweep.causes import CaseFault, SweepFile, SweptCase, compare_with_baseline, group, read_sweep
from cinnbisect.sweep.faults import faults_of
from cinnbisect.sweep.reports import junit, write_reports

MARKUP = "<img src=x onerror=alert(1)>&amp;\"'中文\x07"
SCALES = CaseFault("compiler", "is wrong", ["matmul", "scale", "scale"], ["scale_pass"], result="cases/1")
SOFTPLUS = CaseFault("compiler", "is wrong", ["softplus"], ["placement_pass"])
RESIZE = CaseFault(
    "compiler", "raises", ["resize"], ["placement_pass"], error="Error: size 3 in [3, 4] (at a.cc:1)"
)


def case(path, *faults, verdict=None, **fields):
    verdict = verdict or ("mismatch" if faults else "match")
    return SweptCase(path, verdict, faults=list(faults), profile="onednn", **fields)


def swept(*cases):
    return SweepFile(format=1, finished=True, cases=list(cases), causes=group(list(cases)))


def test_an_id_depends_on_the_fault_alone():
    changed = msgspec.structs.replace
    assert SOFTPLUS.cause == "916463bb"  # stored baselines hold these ids
    assert (
        changed(RESIZE, error="Error: size 80 in [80] (at /b/a.cc:9)", where="x.py:3").cause == RESIZE.cause
    )
    others = [changed(RESIZE, error="Error: no kernel"), changed(RESIZE, effect="hangs"), SOFTPLUS]
    others += [changed(RESIZE, passes=["other_pass"]), changed(RESIZE, stage="prim"), RESIZE]
    assert len({fault.cause for fault in others}) == len(others)


def test_a_wrong_base_is_not_blamed_on_the_compiler():
    finding = Finding(
        0, True, 0, 0, "backward", [], ["pd_op.prod_grad"], [], proof=Proof(None, 0, "compiled")
    )
    runs = {"base": RunInfo("static"), "other": RunInfo("prim")}
    result = Result(verdict="mismatch", profile="prim", coverage=Coverage(), findings=[finding], **runs)
    (fault,) = faults_of(result, "cases/1", "prim", "")
    assert fault.title == "prod_grad is right only under decomposition"


def test_two_faults_of_to_static_in_variables_of_one_name_stay_apart():
    lines = ["h.clip_(0, 1)", "out.clip_(-1, 2)", "h = paddle.bernoulli(p)", "h[0] = 1"]
    findings = [
        Finding(0, False, 0, 0, "forward", [], ["value of h"], [Source("a.py", 1, text)]) for text in lines
    ]
    runs = {"base": RunInfo("eager"), "other": RunInfo("static")}
    result = Result(verdict="mismatch", profile="static", coverage=Coverage(), findings=findings, **runs)
    faults = faults_of(result, "cases/1", "static", "digest")
    assert [fault.ops or fault.only_in for fault in faults] == [["clip_"], ["clip_"], ["bernoulli"], "digest"]


def test_causes_come_by_their_number_of_cases_and_list_the_smallest_first():
    sweep = swept(case("a", SOFTPLUS, SCALES, SCALES, size=9), case("b", SCALES, size=2), case("c"))
    assert [(c.id, c.cases) for c in sweep.causes] == [(SCALES.cause, ["b", "a"]), (SOFTPLUS.cause, ["a"])]
    assert sweep.cases[0].causes == [SOFTPLUS.cause, SCALES.cause]


@pytest.mark.parametrize(
    ("today", "standing"),
    [
        (case("a"), "fixed"),
        (case("moved/a", digest="1"), "fixed"),
        (case("a", SCALES), "fixed"),
        (case("other"), "untested"),
        (case("a", verdict="inconclusive"), "untested"),
        (case("a", SCALES, unexplored="it took too long"), "untested"),
        (case("a", RESIZE, left_out=["placement_pass"]), "untested"),
        (case("a", CaseFault("compiler", "is wrong", ["add", "softplus"])), "untested"),
        (SweptCase("a", "match", profile="prim"), "untested"),
    ],
)
def test_a_cause_is_fixed_only_if_its_cases_could_have_shown_it(today, standing):
    sweep = swept(today)
    compare_with_baseline(sweep, swept(case("a", SOFTPLUS, digest="1")))
    assert [(cause.id, cause.standing) for cause in sweep.gone] == [(SOFTPLUS.cause, standing)]


@pytest.mark.parametrize(
    ("today", "status", "outcome"),
    [
        (case("new", SCALES), 0, "skipped"),
        (case("a", SCALES, RESIZE), 1, "failure"),
        (case("b", verdict="broken"), 0, "skipped"),
        (case("a", verdict="broken"), 125, "error"),
    ],
)
def test_with_a_baseline_only_what_is_new_fails(today, status, outcome):
    sweep = swept(today, case("healthy"))
    assert sweep.exit_code == (125 if today.verdict == "broken" else 1)
    compare_with_baseline(sweep, swept(case("a", SCALES), case("b", verdict="broken")))
    assert sweep.exit_code == status
    tests = ElementTree.fromstring(junit(sweep)).iter("testcase")
    assert [[child.tag for child in test] for test in tests] == [[outcome], []]


@given(st.binary(max_size=20), st.integers(0, 400))
def test_a_damaged_baseline_is_read_or_refused(tmp_path, junk, place):
    text = msgspec.json.encode(swept(case("a", SCALES)))
    (tmp_path / "sweep.json").write_bytes(text[:place] + junk + text[place + 3 :])
    try:
        assert read_sweep(tmp_path).format == 1
    except InputError as error:
        assert "sweep.json" in str(error)


def test_the_page_lists_the_causes_and_leads_to_each_case(tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    broken = case("c", verdict="broken", reason=MARKUP)
    sweep = swept(case("a", SOFTPLUS, SCALES, size=1), case(MARKUP, SCALES, result="cases/1"), broken)
    (tmp_path / "cases/1").mkdir(parents=True)
    (tmp_path / "cases/1/report.html").write_text("<title>its own page</title>")
    write_reports(sweep, OutDir(tmp_path))
    shown = MARKUP.replace("\x07", "\\x07")
    assert ElementTree.parse(tmp_path / "junit.xml").find(".//error").get("message") == shown
    with playwright.sync_playwright() as driver:
        page, events = driver.chromium.launch(executable_path=chromium, args=["--disable-gpu"]).new_page(), []
        page.on("console", lambda message: events.append(message.text))
        page.on("request", lambda request: events.append(request.url))
        page.goto((tmp_path / "report.html").as_uri())
        assert events == [page.url]
        assert page.locator(".cause h2").all_inner_texts() == [
            "2 cases: matmul → scale → scale is wrong under scale_pass",
            "1 case: softplus is wrong under placement_pass",
        ]
        assert page.locator("#cases-broken dd").inner_text().strip() == shown
        page.locator(".cause").get_by_role("link", name=shown).click()
        assert page.title() == "its own page"
