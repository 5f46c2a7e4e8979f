"""Drive report.html in headless Chromium. Every page must stay silent and fetch nothing."""

import shutil

import pytest
from report.made_up import fake_runs, published
from support import report

from cinnbisect.analysis.diff import diff_runs
from cinnbisect.analysis.verdict import (
    inconclusive,
)
from cinnbisect.model.result import Finding
from cinnbisect.model.run import RunInfo
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.pipeline.publish import publish
from cinnbisect.report import group_details

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

MARKUP = "<img src=x onerror=alert(1)><!--<script>&amp;{{ 7*7 }}\"'中文"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=30_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser):
    page, events, own = browser.new_page(), [], []
    page.on("console", lambda message: events.append(message.text))
    page.on("pageerror", lambda error: events.append(error.message))
    page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: events.append(request.url))

    def go(out, fragment=""):
        own.append((out / "report.html").as_uri())
        page.goto(own[-1] + fragment)
        expect(page.locator("#loading")).to_be_hidden()
        return page

    yield go
    page.close()
    assert events == own


def listed(page):
    return page.locator("#table tbody tr").evaluate_all("rows => rows.map(row => Number(row.dataset.group))")


def test_a_real_mismatch_opens_at_its_finding(visit, mismatch):
    page = visit(mismatch)
    assert page.inner_text("#verdict") == "MISMATCH"
    assert "First wrong group: 1 (step 0, forward)" in page.inner_text("#answer")
    assert page.inner_text("#group-title").startswith("Group 1 wrong")
    assert "* 0.25 * 1.5  # <b>the fault</b>" in page.inner_text("#source .own")
    assert page.locator("#maps tr td:last-child").all_inner_texts() == ["4"] * 8
    assert "pd_op.matmul" in page.locator("#before .own").first.inner_text()
    assert "onednn_op.fc" in page.inner_text("#after .own")
    drawn = page.locator("#graph a").evaluate_all("boxes => boxes.map(box => box.getAttribute('class'))")
    assert drawn == ["agrees", "wrong", "inherits", "inherits"]
    assert page.locator("#graph .edge").count() == 3
    assert "3.3.1" in page.inner_text("#runs")


def test_selecting_a_group_in_the_graph_the_table_and_the_plot(visit, mismatch):
    page = visit(mismatch)
    title = page.locator("#group-title")
    page.click('#graph [data-group="2"]')
    expect(title).to_contain_text("Group 2 inherits")
    assert "pd_op.sin" in page.inner_text("#group-facts")
    assert page.inner_text("#maps") == ""
    page.click('#table [data-group="0"] td:last-child')
    expect(title).to_contain_text("Group 0 agrees")
    assert "identical" in page.inner_text("#tensors")
    page.click("#plot", position={"x": page.locator("#plot").bounding_box()["width"] - 30, "y": 50})
    expect(title).to_contain_text("Group 3")
    page.go_back()
    expect(title).to_contain_text("Group 0")


def test_search_filter_and_sort(visit, mismatch):
    page = visit(mismatch)
    page.fill("#search", "MATMUL pd_op.scale")
    assert (listed(page), page.inner_text("#count")) == ([1], "1 of 4")
    page.fill("#search", "no such op")
    assert listed(page) == []
    page.fill("#search", "")
    page.select_option("#status", "inherits")
    assert listed(page) == [2, 3]
    page.select_option("#status", "")
    page.click("#table th >> text=status")
    assert listed(page) == [1, 2, 3, 0]
    page.click("#table th >> text=error")
    errors = {group["id"]: max(c["error"] for c in group["checks"]) for group in report(mismatch)["groups"]}
    assert listed(page) == sorted(errors, key=errors.get, reverse=True)


def test_names_and_source_stay_text(visit, tmp_path):
    runs = fake_runs(text=MARKUP)
    result = diff_runs(*runs)
    result.notices, result.details = [f"</script>{MARKUP}\x1b\udc80"], {MARKUP: {MARKUP: [{MARKUP: MARKUP}]}}
    result.groups[3].members = ["</script>"]
    publish(result, OutDir(tmp_path), runs)
    page = visit(tmp_path)
    for part in ("h1", "#answer", ".details td", "#group-facts", "#source", "#before", "#table", "#runs"):
        assert MARKUP in page.inner_text(part), part
    assert "\\x1b\\udc80" in page.inner_text("#answer")
    assert page.locator("img").count() == 0


def test_steps_ranks_flags_and_the_map(visit, tmp_path):
    page = visit(published(tmp_path / "out", fake_runs(steps=2, ranks=2)))
    assert page.locator("#plot-key span").count() == 4
    page.select_option("#plot-rank", "1")
    assert [key[2:] for key in page.locator("#plot-key span").all_inner_texts()] == [
        "step 0, rank 1",
        "step 1, rank 1",
    ]
    assert page.inner_text("#tensors h3") == "Tensors at step 1 on rank 1"
    assert page.inner_text(".pattern").startswith("A tail: exactly the last 5 elements")
    assert "FLAGS_own" in page.inner_text("#runs")
    assert "FLAGS_same" not in page.inner_text("#runs")


def test_a_long_table_grows_as_it_scrolls_and_search_covers_all_of_it(visit, tmp_path):
    runs = fake_runs(length=500, wrong=-1)
    publish(diff_runs(*runs), OutDir(tmp_path), runs)
    page = visit(tmp_path, "#group-499")
    assert page.inner_text("#verdict") == "MATCH"
    assert page.inner_text("#group-title").startswith("Group 499 agrees")
    assert len(listed(page)) == 100
    page.locator("#table tbody tr").last.scroll_into_view_if_needed()
    expect(page.locator("#table tbody tr")).to_have_count(200)
    page.fill("#search", "add498")
    assert listed(page) == [498]


def test_a_crash_shows_its_log_and_cause(visit, tmp_path):
    other = RunInfo("onednn", ending="failed", log_tail="Traceback <module>\nSegmentation fault")
    result = inconclusive(RunInfo("base"), other, "killed by SIGSEGV")
    result.verdict, result.stage, result.passes = "crash", "compiler", ["a_pass", "b_pass"]
    result.details = {"bisect": {"trials": [{"passes": ["a_pass"], "error": 0.123456789}], "kept": None}}
    publish(result, OutDir(tmp_path))
    page = visit(tmp_path)
    assert "Only the onednn run fails: killed by SIGSEGV" in page.inner_text("#answer")
    assert page.inner_text("#log") == other.log_tail
    assert page.locator("#answer dd").all_inner_texts() == ["compiler", "a_pass, b_pass"]
    assert page.locator(".details td").all_inner_texts() == ["a_pass", "0.123457"]
    assert "No flag differs" not in page.inner_text("#runs")  # none was recorded


def test_findings_without_groups(visit, tmp_path):
    result = inconclusive(RunInfo("fp32"), RunInfo("fp16"), "")
    result.verdict, result.findings = (
        "mismatch",
        [Finding(n, False, 0, 0, "forward", ["exp"], [], []) for n in (7, 9)],
    )
    publish(result, OutDir(tmp_path))
    assert "First wrong group: 7" in visit(tmp_path).inner_text("#answer")


def test_groups_without_runs_say_what_is_missing(visit, tmp_path):
    publish(diff_runs(*fake_runs()), OutDir(tmp_path))
    page = visit(tmp_path)
    assert "shows no tensors or programs" in page.inner_text("#answer")
    assert page.inner_text("#group-title").startswith("Group 3 wrong")
    expect(page.locator("#tensors")).to_be_hidden()


def test_past_its_limit_the_page_reads_no_tensors_and_says_so(visit, tmp_path, monkeypatch):
    monkeypatch.setattr(group_details, "PAGE_ELEMENTS", 4 * (group_details.TENSOR_OVERHEAD + 32))
    runs = fake_runs()
    publish(diff_runs(*runs), OutDir(tmp_path), runs)
    page = visit(tmp_path)
    assert "5 of 32 off" in page.inner_text("#tensors")
    page.click("#next")
    expect(page.locator("#tensors")).to_contain_text(group_details.OVER_LIMIT)
