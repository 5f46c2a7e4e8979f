"""The terminal's answer for each kind of result, from real runs."""

import io

import pytest
from report.made_up import fake_runs
from support import report

from cinnbisect.analysis.diff import diff_runs
from cinnbisect.cli import output
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.report import html
from cinnbisect.report.terminal import print_result

slow = pytest.mark.slow


def test_a_crash_names_its_op_and_line_and_none_of_our_frames(real):
    out, text = real("crash_location")
    assert "\nOnly the onednn run fails, in bilinear_interp at model.py:8\n" in text
    assert "ConvertPirAttribute2RuntimeAttribute" in text
    assert ".cc:" not in text
    assert "relu" not in text
    other = report(out)["other"]
    assert (other["failed_kernel"], other["failed_group"]) == (
        "onednn_op.bilinear_interp",
        ["pd_op.bilinear_interp"],
    )
    assert "model.py" in other["log_tail"]
    assert "/agent/" not in other["log_tail"]


@slow
def test_a_crash_while_decomposing_names_that_stage(real):
    out, text = real("decomposition_raises")
    assert "fails, while decomposing stack at model.py:7\n" in text
    assert (report(out)["verdict"], report(out)["stage"]) == ("crash", "prim")


@slow
def test_a_segfault_in_a_backward_kernel_names_it_and_not_its_twin(real):
    out, text = real("kernel_dies")
    assert "fails, in tanh_grad at model.py:10\n" in text
    assert "SIGSEGV" in report(out)["reason"]


@slow
def test_a_cuda_error_is_the_compiled_runs_crash(real):
    result = report(real("cuda_error")[0])
    assert result["verdict"] == "crash"
    assert "CUDA error(700)" in result["reason"]
    assert "step 4" in result["reason"]


@slow
def test_a_base_that_gives_nan_is_named_as_the_wrong_side(real):
    _, text = real("prod_base_nan")
    assert "The base is wrong: in group" in text
    assert "the unfused ops give 3 NaN, and the kernel none" in text
    assert "the prim run is right" in text
    assert "First wrong" not in text


@slow
def test_a_kernel_that_is_only_less_accurate_has_no_count_of_wrong_elements(real):
    finding = real("softmax_precision")[1].partition("First wrong group")[2]
    assert "op       softmax" in finding
    assert "far less accurate than its ops" in finding
    assert not [words for words in ("elements off", "would pass", "cannot say") if words in finding]


def test_a_script_without_paddle_is_told_what_to_do(real):
    assert "the script never imported Paddle. Give the script that runs the model" in real("no_paddle")[1]


def test_the_verdict_is_printed_even_if_the_page_cannot_be_written(tmp_path, monkeypatch, capsys):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(html, "render", full_disk)
    assert output.finish(diff_runs(*fake_runs()), OutDir(tmp_path)) == 1
    printed = capsys.readouterr()
    assert "First wrong group: 3" in printed.out
    assert "report.html: No space left on device" in printed.err


def test_each_fault_shows_its_own_passes_and_repeats():
    result, stream = diff_runs(*fake_runs(wrong={0: 1, 1: 4}, ranks=2)), io.StringIO()
    first, second = result.findings
    first.passes, first.occurrences, first.repeats, second.passes = ["a_pass"], 3, [2, 3], ["b_pass"]
    result.base.paddle, result.other.paddle = "3.2.2", "3.3.1"
    print_result(result, stream)
    head, also = stream.getvalue().split("Also wrong:")
    assert "Paddle 3.3.1 vs 3.2.2" in head
    assert "  passes   a_pass\n  repeats  3 times in the call; also in groups 2, 3\n" in head
    assert "passes: b_pass" in also


@slow
def test_a_kernel_that_spins_is_named(real):
    _, text = real("kernel_dies", "--timeout", "20", FAULT="spin")
    assert "run hangs, in tanh_grad at model.py:10\n" in text
