"""Drive report.html in headless Chromium. Every page must stay silent and fetch nothing."""

import re
import shutil
from pathlib import Path

import pytest
from report.made_up import fake_runs, published
from support import report

from cinnbisect.agent.common.watch import CurvePoint, Symptom, Watch
from cinnbisect.analysis.diff import diff_runs
from cinnbisect.analysis.verdict import (
    inconclusive,
)
from cinnbisect.model.result import Finding, Pair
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
    page, events, own = browser.new_page(viewport={"width": 1440, "height": 680}), [], []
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


def selected(page, number):
    """Wait until a group is shown, with its title in the window."""
    expect(page.locator("#group-title")).to_contain_text(f"Group {number} ")
    expect(page.locator("#group-title")).to_be_in_viewport()


def fact(page, label):
    return page.inner_text(f'#group-facts dd[data-label="{label}"]')


def make_match(result):
    """Group 2 has no counterpart, and group 4 is rounding noise in both runs."""
    result.groups[2].outputs = [Pair(3, None)]
    result.groups[4].checks[1].error = 2.4
    result.coverage.changed, result.other.command, result.other.ending = 5, ["train.sh"], "stopped"
    curve = [CurvePoint(step, 1e-7, 2.0 - step, 2.0 - step) for step in range(2)]
    result.watch = Watch(calls=2, watched=2, steps=[(0, 1)], curve=curve)


def make_several(result):
    """The first finding has three suspects, of which CINN generated the last. Group 0 holds no op."""
    result.findings[0].groups = [1, 2, 3]
    for group in result.groups[1:3]:
        group.status = group.checks[2].status = "wrong"
    result.groups[0].ops, result.groups[0].role = [], "joins weights"
    result.groups[3].ops, result.groups[3].members = ["pd_op.matmul", "pd_op.reshape"], ["cinn_op.reshape"]
    result.groups[3].function = name = "fn_" + "add_" * 200
    result.findings[0].functions = [name]
    Path(result.other.path, "kernels.cu").write_text(f"void {name}_kernel(float* x) {{\n  x[0] <<= 1;\n}}\n")


@pytest.fixture(scope="module")
def results(tmp_path_factory, mismatch):
    """The match and the several suspects are made up."""
    out = tmp_path_factory.mktemp("pages")
    several = fake_runs(length=8, wrong={0: 3, 1: 5}, steps=2, ranks=2)
    return {
        "mismatch": mismatch,
        "match": published(out / "match", fake_runs(wrong=-1, steps=2), edit=make_match),
        "several": published(out / "several", several, edit=make_several),
    }


@pytest.mark.parametrize(
    ("kind", "verdict", "named", "counts"),
    [
        ("mismatch", "MISMATCH", [1], [2, 1, 2, 1]),
        ("match", "MATCH", [], [6, 1]),
        ("several", "MISMATCH", [1, 2, 3, 5], [3, 4, 3, 1, 3]),
    ],
)
def test_every_kind_of_link_leads_to_what_it_names(visit, results, kind, verdict, named, counts):
    page = visit(results[kind], "#group-0")
    assert page.inner_text("#verdict") == verdict
    selected(page, 0)
    page.evaluate("getSelection().selectAllChildren(document.querySelector('h1'))")
    page.click('#table a[href="#group-2"]')
    selected(page, 2)
    page.click('#group-facts dt:text-is("reads") + dd a')
    selected(page, 1)
    page.click('#group-facts dt:text-is("read by") + dd a')
    selected(page, 2)
    page.click('#graph [data-group="3"]')
    selected(page, 3)

    links = page.locator('#answer a[href^="#group-"]')
    assert links.all_inner_texts() == list(map(str, named))
    for link, number in zip(links.all(), named):
        link.click()
        selected(page, number)
    for link, number in zip(links.all()[-1:], named[-1:]):  # the group that is selected already
        link.press("Enter")
        selected(page, number)

    filters = page.locator('#answer a[href^="#list-"]')
    assert [int(text.split()[0]) for text in filters.all_inner_texts()] == counts
    for link, count in zip(filters.all(), counts):
        link.click()
        expect(page.locator("#status")).to_be_in_viewport()
        expect(page.locator("#table tbody tr")).to_have_count(count)
    assert page.locator("#answer a").count() == len(named) + len(counts)


def test_addresses_and_the_keyboard(visit, mismatch):
    page = visit(mismatch, "#group-999")
    expect(page.locator("#no-such-group")).to_be_in_viewport()
    assert page.inner_text("#no-such-group").startswith("There is no group 999. The groups are 0 to 3")
    page.press('#graph [data-group="2"]', "Enter")
    selected(page, 2)
    expect(page.locator("#no-such-group")).to_be_hidden()
    expect(page.locator('#graph [data-group="2"]')).to_be_focused()
    page.press('#group-facts dt:text-is("why") + dd a', "Enter")
    selected(page, 1)
    expect(page.locator("#group-title")).to_be_focused()
    page.press("#previous", "Enter")
    selected(page, 0)
    expect(page.locator("#group-title")).to_be_focused()


def test_a_link_on_a_count_is_a_step_in_the_history(visit, mismatch):
    page = visit(mismatch, "#group-2")
    page.click('#counts a[href="#list-inherits"]')
    expect(page.locator("#table tbody tr")).to_have_count(2)
    page.go_back()
    selected(page, 2)
    page.go_forward()
    expect(page.locator("#status")).to_be_in_viewport()


def test_a_late_step_is_shown_with_its_own_statuses_errors_and_map(visit, real):
    out, _ = real("late")
    page = visit(out)
    assert re.match(r"Symptom: output 0 of model.py:11 .* at step 7", page.inner_text("#answer"))
    assert page.text_content("#first-wrong-step") == "first wrong: step 7"
    assert page.inner_text("#group-title") == "Group 2 wrong at step 7, forward"
    assert page.inner_text(".pattern").startswith("A tail: exactly the last 4 elements")
    step, error = page.locator('#table [data-group="2"] td').all_inner_texts()[2:4]
    assert (step, float(error) > 1) == ("7", True)
    assert page.locator(".commands div").all_inner_texts()[0] == f"cd {out.parent}"
    page.click('#graph [data-group="1"]')
    expect(page.locator("#group-title")).to_have_text("Group 1 agrees at step 7, forward")
    assert "step 7: agrees, error" in fact(page, "calls")
    page.click('dd[data-label="calls"] a >> nth=0')
    expect(page.locator("#tensors h3")).to_have_text("Tensors at step 0")


def test_logs_show_the_rows_around_the_overflow_and_no_graph(visit, real):
    page = visit(real("logs")[0])
    assert re.search(r"cast\s+overflow\s+line 5: float16", page.inner_text("#first tr.own"))
    assert page.locator("#first tr").count() > 4
    assert not re.search("group|replay", page.inner_text("header") + page.inner_text("#top"))


def test_each_wrong_layer_group_has_its_reason_and_its_weights_name(visit, real):
    out, _ = real("layers")
    page = visit(out, f"#group-{[g['id'] for g in report(out)['groups'] if g['status'] == 'wrong'][1]}")
    assert "bias" in fact(page, "why")
    assert "bias" in page.inner_text("#tensors")


@pytest.mark.slow
def test_an_overwrite_in_a_large_model_links_all_three_groups(visit, real):
    page = visit(real("sine_overwrites")[0])
    assert "Also wrong" not in page.locator("#top").text_content()
    told = r"it overwrites (%\d+), the result of group 1 \(scale, model.py:7\), which group 3 still reads"
    value = re.fullmatch(told, fact(page, "damage"))[1]
    assert "Mean of the first output" not in page.locator("#top").text_content()  # which is right
    page.click('#group-facts dd[data-label="damage"] a >> nth=0')
    selected(page, 1)
    assert fact(page, "harmed") == f"group 2 overwrites its result {value}"
    page.click('#table a[href="#group-4"]')
    selected(page, 4)
    assert "no such value" not in page.inner_text("#tensors")


@pytest.mark.slow
def test_a_fault_on_one_rank_links_to_the_other(visit, real):
    page = visit(real("second_rank")[0])
    assert "wrong at step 1 on rank 1" in page.inner_text("#group-title")
    assert "rank" in page.inner_text("#table thead")
    assert "may be rounding" not in page.inner_text("#top")
    page.click('dd[data-label="calls"] a:has-text("step 1 on rank 0")')
    expect(page.locator("#group-title")).to_contain_text("agrees at step 1 on rank 0")
    assert fact(page, "kernel") == "pd_op.tanh"


@pytest.mark.slow
def test_a_predictors_fault_shows_its_own_tensor_and_programs(visit, real):
    page = visit(real("predictor")[0])
    assert "pd_op." in page.inner_text("#before")
    assert "onednn_op." in page.inner_text("#after")
    assert "∞" not in fact(page, "calls")
    assert "onednn_placement_pass" in page.inner_text("#answer")


@pytest.mark.slow
def test_bisect_shows_its_pass_and_its_trials(visit, real):
    page = visit(real("bisect")[0])
    assert page.inner_text("#cause") == "The fault comes with the pass onednn_placement_pass."
    page.click(".details summary")
    assert page.locator(".details tr").count() > 2


def test_a_late_symptom_without_a_finding(visit, tmp_path):
    result = inconclusive(RunInfo("base"), RunInfo("cinn"), "no group can be named")
    result.verdict, result.symptom = "mismatch", Symptom(7, 0, "forward", "net", "key", "output:0")
    curve = [CurvePoint(0, 0.0, -1.7e308, 1.7e308), CurvePoint(6, 1e-7, 1.0, 1.0)]
    result.watch = Watch(curve=[*curve, CurvePoint(7, 1e308, 1.0, None), CurvePoint(8, 0.5)])
    publish(result, OutDir(tmp_path))
    page = visit(tmp_path)
    assert "No group can be named" in page.inner_text("#answer")
    marks = page.locator("#curve .step")
    kinds = marks.evaluate_all("marks => marks.map(mark => mark.classList[1])")
    assert kinds == ["agrees", "agrees", "wrong", "unchecked"]
    wrong = page.text_content("#curve .wrong title")
    assert wrong == "step 7: largest error ∞; mean 1 uncompiled, not finite compiled"
    heights = [mark.locator("circle.error").bounding_box()["y"] for mark in marks.all()]
    assert heights[0] > heights[1] > heights[3] > heights[2]


def test_a_match_says_what_was_and_was_not_checked(visit, results):
    page = visit(results["match"])
    coverage = page.inner_text("#outcome")
    assert "2 of 2 compiled calls compared with the uncompiled program, in steps 0-1" in coverage
    assert "was stopped after these steps" in coverage
    assert page.inner_text("#indirect").startswith("The base run has no output like that of 1 group")
    assert page.inner_text("#group-title").startswith("Group 4 agrees")
    assert "it differs from the base run, but makes no error" in page.inner_text("#group-facts")
    assert page.inner_text("#tensors h3") == "Tensors at step 1"
    assert page.locator("#curve .step.agrees").count() == 2


def test_suspects_roles_and_generated_source(visit, results):
    page = visit(results["several"])
    assert page.inner_text("#first").startswith("First wrong group: one of 1, 2, 3 (rank 0, step 1")
    assert page.inner_text("#also dd").startswith("5 (rank 1, step 1")
    assert "x[0] <<= 1;" in page.inner_text("#generated")
    assert "reshape  (as the compiler lists them" in page.inner_text("#group-facts")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert "joins weights" in page.text_content('#graph [data-group="0"] text:last-of-type')
    assert "joins weights" in page.inner_text('#table [data-group="0"]')
    page.click('#group-facts dt:text-is("with") + dd a')
    selected(page, 1)
    expect(page.locator("#generated")).to_be_hidden()


def test_the_graph_shows_each_status_in_the_selected_groups_call(visit, results):
    page = visit(results["several"], "#group-5")
    assert page.inner_text("#graph-call") == "at step 1 on rank 1"
    assert page.get_attribute('#graph [data-group="4"]', "class") == "agrees"  # it inherits on rank 0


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
    page.select_option("#plot-step", "1")
    page.click("#plot", position={"x": page.locator("#plot").bounding_box()["width"] - 30, "y": 50})
    expect(title).to_contain_text("Group 3 inherits at step 1")
    assert page.inner_text("#tensors h3") == "Tensors at step 1"
    page.go_back()
    expect(title).to_contain_text("Group 0")


def test_search_filter_and_sort(visit, mismatch):
    page = visit(mismatch)
    page.fill("#search", "MATMUL pd_op.scale")
    assert (listed(page), page.inner_text("#count")) == ([1], "1 of 4")
    for words in ("matmul→add → scale->scale", "linear_1.w_0"):
        page.fill("#search", words)
        assert listed(page) == [1], words
    for words, found in (("scaled_model.py:14", [0]), ("scaled_model.py:1", []), ("model.py:14", [])):
        page.fill("#search", words)
        assert listed(page) == found, words
    page.fill("#search", "tanh->sin")
    assert (listed(page), page.is_visible("#search-note")) == ([0, 2], True)
    page.fill("#search", "no such op")
    assert listed(page) == []
    page.fill("#search", "")
    page.select_option("#status", "inherits")
    assert listed(page) == [2, 3]
    page.select_option("#status", "")
    page.click("#table th >> text=status")
    assert listed(page) == [1, 2, 3, 0]
    page.click("#table th >> text=error")
    errors = {group["id"]: group["checks"][0]["error"] for group in report(mismatch)["groups"]}
    assert listed(page) == sorted(errors, key=errors.get, reverse=True)


def test_names_and_source_stay_text(visit, tmp_path):
    runs = fake_runs(text=MARKUP)
    result = diff_runs(*runs)
    result.notices, result.details = [f"</script>{MARKUP}\x1b\udc80"], {MARKUP: {MARKUP: [{MARKUP: MARKUP}]}}
    result.groups[3].members = ["</script>"]
    result.symptom = Symptom(0, 0, "forward", MARKUP, "key", "output:0")
    publish(result, OutDir(tmp_path), runs, [(MARKUP, MARKUP)])
    page = visit(tmp_path)
    page.click(".details summary")
    for part in (
        "h1",
        "#symptom",
        "#job",
        ".details td",
        "#group-facts",
        "#source",
        "#before",
        "#table",
        "#runs",
    ):
        assert MARKUP in page.inner_text(part), part
    assert "\\x1b\\udc80" in page.inner_text("#answer")
    assert page.locator("img").count() == 0


def test_steps_ranks_flags_and_the_map(visit, tmp_path):
    page = visit(published(tmp_path / "out", fake_runs(steps=2, ranks=2)))
    keys = page.locator("#plot-key span")
    looks = "keys => keys.map(key => [key.textContent, key.style.color])"
    every = keys.evaluate_all(looks)
    assert len({(text[0], colour) for text, colour in every}) == 4
    page.select_option("#plot-rank", "1")
    assert [key[2:] for key in keys.all_inner_texts()] == ["step 0, rank 1", "step 1, rank 1"]
    page.select_option("#plot-step", "1")
    assert keys.evaluate_all(looks) == every[3:]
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


def test_a_crash_has_a_short_headline_and_a_log_without_our_frames(visit, real):
    page = visit(real("crash_location")[0])
    assert page.inner_text("#outcome h2") == "Only the onednn run fails, in bilinear_interp at model.py:8"
    assert "NotImplementedError" in page.inner_text("#log")
    assert "/agent/" not in page.inner_text("#log")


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
