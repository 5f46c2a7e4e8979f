import csv
import json
import random
import sys

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SAMPLES, TESTS, cinnbisect, report, run

from cinnbisect.formats.foreign import nan_log
from cinnbisect.formats.foreign.nan_log import WorkerLog
from cinnbisect.model.errors import InputError
from cinnbisect.nan_logs import match_rows
from cinnbisect.nan_logs import table as log_table
from cinnbisect.nan_logs.show import show_log
from cinnbisect.ops import compare_accuracy


def line(op, size=1.0, tensor="", dtype="fp32", numel=64, nan=0, inf=0, zeros=0, low=-0.5):
    counts = f"num_nan={nan}, num_inf={inf}, " if nan or inf else ""
    return (
        f"[PRECISION] {'[ERROR] ' if counts else ''}in [device=cpu, op={op}, tensor={tensor}, "
        f"dtype={dtype}], "
        f"numel={numel}, {counts}num_zero={zeros}, max={size:e}, min={size * low:e}, mean={size / 8:e}\n"
    )


def write(path, lines):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(lines), "utf-8")
    return path


def compared(directory, base, other, scale=1, name="table.csv"):
    return compare_accuracy(
        write(directory / "a", base), write(directory / "b", other), directory / name, scale
    )


def found(result):
    return [
        (finding.ops[0], finding.sources[0].line, finding.note.split(":")[0]) for finding in result.findings
    ]


def rows(result):
    return result.details["nan_logs"]["workers"][0]["rows"]


@pytest.mark.parametrize(
    ("base", "other", "expected", "counts"),
    [
        ("pir_float32", "pir_float32_rerun", [], {"agrees": 4}),
        ("pir_float32", "pir_bfloat16", [], {"agrees": 4, "other only": 4}),
        ("pir_float32", "pircast_float16", [("cast", 5, "overflows")], None),
        ("eager_float32", "cast_float16", [("cast", 4, "overflows")], None),
        ("eager_float32", "level1_cast_float16", [("cast", 1, "overflows")], None),
        ("eager_mlp_float32", "eager_mlp_float32", [], {"agrees": 19}),
        ("v262_static_float32", "v262_static_float32", [], {"agrees": 4}),
    ],
)
def test_paddles_own_logs(tmp_path, base, other, expected, counts):
    result = compare_accuracy(*(SAMPLES / f"nan_inf/{name}" for name in (base, other)), tmp_path / "t.csv")
    assert (result.verdict, found(result)) == ("mismatch" if expected else "match", expected)
    assert counts is None or rows(result) == counts


def test_real_training_with_casts_and_a_loss_scale(tmp_path):
    assert run(sys.executable, TESTS / "nan_logs/log_training.py", tmp_path).returncode == 0
    assert (
        cinnbisect(
            "diff", tmp_path / "plain", tmp_path / "mixed", "--loss-scale", "1024", cwd=tmp_path
        ).returncode
        == 0
    )
    done = cinnbisect(
        "diff", tmp_path / "plain", tmp_path / "wrong", "--loss-scale", "1024", "--out", tmp_path / "out"
    )
    first = report(tmp_path / "out")["findings"][0]
    assert (done.returncode, first["ops"], first["step"]) == (1, ["full"], 0)
    assert "max 1.5 became 1.8" in first["note"]
    assert (tmp_path / "out/tensors.csv").exists()


def test_the_first_of_each_kind_is_named_per_worker(tmp_path):
    base = [line(op) for op in ("add", "matmul", "exp", "log")]
    for number in (0, 1):
        write(tmp_path / f"a/worker_gpu.{number}", base)
    write(tmp_path / "b/worker_gpu.0", base)
    write(tmp_path / "b/worker_gpu.1", [base[0], line("matmul", 2), line("exp", inf=1), line("log", nan=2)])
    result = compare_accuracy(tmp_path / "a", tmp_path / "b", tmp_path / "t.csv")
    assert found(result) == [("matmul", 2, "departs"), ("exp", 3, "overflows"), ("log", 4, "turns NaN")]
    assert {finding.rank for finding in result.findings} == {1}
    (tmp_path / "b/worker_gpu.0").unlink()
    with pytest.raises(InputError, match=r"no log to go with .*worker_gpu\.0"):
        compare_accuracy(tmp_path / "a", tmp_path / "b", tmp_path / "t.csv")


def test_the_loss_scale_applies_to_gradients_alone(tmp_path):
    base = [line("relu", 2), line("relu_grad", 3), line("add_n", 4), line("sgd_", 5)]
    scaled = [base[0], line("relu_grad", 3 * 128), line("add_n", 4 * 128), base[3]]
    assert compared(tmp_path, base, scaled, 128).verdict == "match"
    assert found(compared(tmp_path, base, scaled)) == [("relu_grad", 2, "departs")]
    assert found(compared(tmp_path, base, base, 128)) == [("relu_grad", 2, "departs")]
    assert found(compared(tmp_path, base, [line("relu", 2 * 128), *scaled[1:]], 128)) == [
        ("relu", 1, "departs")
    ]


def test_each_dtype_has_its_own_range(tmp_path):
    base = [line("multiply", 1.5e6)]
    assert compared(tmp_path, base, [line("multiply", 1.507e6, dtype="bf16")]).verdict == "match"
    assert found(compared(tmp_path, base, [line("multiply", 65504, dtype="fp16")])) == [
        ("multiply", 1, "overflows")
    ]


def test_an_infinity_that_both_have_is_no_finding(tmp_path):
    mask = line("where", inf=9)
    result = compared(tmp_path, [mask], [mask, line("cast", dtype="fp16", inf=9)])
    assert result.verdict == "match" and "the base itself has 9 Inf" in result.notices[0]


def test_a_wrong_row_is_found_among_identical_steps(tmp_path):
    step = [line("matmul", 2), line("relu", 3), line("sum", 4), line("sum_grad"), line("sgd_")]
    other = step * 4
    other[11] = line("relu", 3.3)
    result = compared(tmp_path, step * 4, other)
    assert (found(result), result.findings[0].step) == ([("relu", 12, "departs")], 2)
    _, *around = result.findings[0].table
    assert " ".join(row[0] + row[1] for row in around) == "sum sum_grad sgd_ matmul >relu sum sum_grad"
    assert around[4][3:] == ["line 12: float32, min -1.5, max 3", "line 12: float32, min -1.65, max 3.3"]


@given(st.integers(0, 10**6), st.none() | st.integers(0, 119))
def test_renamed_reordered_rows_pair_and_the_wrong_one_is_blamed(tmp_path_factory, seed, wrong):
    chance = random.Random(seed)
    ops = [chance.choice(["matmul", "add", "relu"]) for _ in range(40)]
    sizes = chance.sample([1.1**power for power in range(120)], 120)
    base = [line(ops[n % 40], sizes[n], f"0xaa_inner_var_{n % 40}") for n in range(120)]
    casts, other, target = set(chance.sample(range(40), 8)), [], None
    for n in range(120):
        number = n % 40 + sum(place < n % 40 for place in casts)
        other.append(
            line(ops[n % 40], sizes[n] * 1.002, f"0xbb_inner_var_{number}", low=-0.9 if n == wrong else -0.5)
        )
        target = other[-1] if n == wrong else target
        if n % 40 in casts:
            other.append(line("cast", sizes[n], f"0xbb_inner_var_{number + 1}", "fp16"))
    for start in range(0, len(other), 6):
        other[start : start + 6] = chance.sample(other[start : start + 6], 6)
    other.insert(0, line("cast", dtype="fp16"))
    result = compared(tmp_path_factory.mktemp("logs"), base, other)
    assert found(result) == ([] if wrong is None else [(ops[wrong % 40], other.index(target) + 1, "departs")])
    assert rows(result)["agrees"] == (120 if wrong is None else 119)


def test_logs_longer_than_the_window_lose_no_row(tmp_path, monkeypatch):
    monkeypatch.setattr(match_rows, "WINDOW", 50)
    base = [line("extra" if n % 7 == 0 else "add", 1.02**n) for n in range(700)]
    result = compared(tmp_path, base, [text for text in base[:630] if "extra" not in text])
    assert rows(result) == {"agrees": 540, "base only": 160}


def test_every_row_needs_a_counterpart(tmp_path):
    cut = TESTS / "data/faults/cut_nan_log"
    for sides in (("base.log", "other.log"), ("other.log", "base.log")):
        result = compare_accuracy(*(cut / name for name in sides), tmp_path / "t.csv")
        assert (result.exit_code, result.coverage.checked, result.coverage.groups) == (125, 55, 100)
        assert "other.log ends after 55 of 100 rows" in result.reason
    sides = SAMPLES / "nan_inf/eager_float32", SAMPLES / "nan_inf/eager_bfloat16"
    result = compare_accuracy(*sides, tmp_path / "t.csv")
    assert result.reason.startswith("2 rows are only in the base; the first is add at line 1")
    assert (result.exit_code, result.coverage.checked, result.coverage.groups) == (125, 4, 6)


def test_only_a_declared_loss_scale_excuses_its_ops(tmp_path):
    base = [line("mean", numel=1), line("relu")]
    other = [base[0], line("multiply", 8, numel=1), base[1]]
    assert [compared(tmp_path, base, other, scale).verdict for scale in (8, 1)] == ["match", "inconclusive"]
    assert compared(tmp_path, base, [base[0], line("multiply", 8), base[1]], 8).verdict == "inconclusive"


def test_rows_that_are_all_nan_in_both_logs_show_nothing(tmp_path):
    lines = [line("add"), line("log", nan=64)]
    assert "all NaN in both logs" in compared(tmp_path, lines, lines).reason


def test_unrelated_or_damaged_logs_are_no_match(tmp_path):
    base = [line("add"), line("exp", 3.9e3)]
    assert compared(tmp_path, base, [line("tanh")]).verdict == "inconclusive"
    cut = compared(tmp_path, base, [base[0], base[1][:-7]])
    assert cut.verdict == "inconclusive" and "1 unreadable row, the first at line 2" in cut.reason


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gb18030"])
def test_other_text_is_skipped(tmp_path, encoding):
    text = f"训练 step 1\n[rank 0] {line('add', 2)}"
    text += f"\x1b[32m{line('exp').strip()}{line('log', nan=1)}see [PRECISION] above"
    (tmp_path / "log").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    log = WorkerLog(tmp_path / "log")
    assert [(r.header.op, r.line, r.max, r.nan) for r in log] == [
        ("add", 2, 2, 0),
        ("exp", 3, 1, 0),
        ("log", 3, 1, 1),
    ]
    assert not log.damaged


@given(st.integers(0, 130), st.integers(0, 6), st.text(max_size=5))
def test_a_garbled_line_never_crashes_the_comparison(tmp_path_factory, start, length, text):
    good = line("add")
    directory = tmp_path_factory.mktemp("logs")
    result = compared(
        directory, [good, good], [good, good[:start] + text + good[start + length :]], name="t.xlsx"
    )
    assert rows(result)["agrees"] >= 1
    assert openpyxl.load_workbook(directory / "t.xlsx").active["B2"].value == "agrees"


def test_both_tables_hold_the_same_and_text_stays_text(tmp_path, monkeypatch):
    monkeypatch.setattr(log_table, "SHEET_ROWS", 2)
    base = [line("add", 2, '=1+"<a>"'), line("exp"), line("log")]
    other = [line("add", 3, '=1+"<a>"'), line("exp", float("inf"), inf=1)]
    for name in ("t.csv", "t.xlsx"):
        compared(tmp_path, base, other, name=name)
    with open(tmp_path / "t.csv", encoding="utf-8-sig", newline="") as file:
        header, *texts = csv.reader(file)
    book = openpyxl.load_workbook(tmp_path / "t.xlsx")
    cells = [dict(zip(header, row, strict=True)) for sheet in book for row in sheet.iter_rows(min_row=2)]
    assert book.sheetnames == ["b", "b (2)"] and [cell.value for cell in book["b"][1]] == header
    assert (
        [row["status"].value for row in cells]
        == [row[1] for row in texts]
        == ["departs", "overflow", "base only"]
    )
    first, text = cells[0], dict(zip(header, texts[0], strict=True))
    assert (first["base_tensor"].value, first["base_tensor"].data_type) == ('=1+"<a>"', "s")
    assert (first["other_max"].value, first["max_ratio"].value, cells[1]["other_min"].value) == (
        3,
        1.5,
        "-inf",
    )
    assert (text["base_tensor"], text["max_ratio"]) == ('\'=1+"<a>"', "1.5")


def test_a_missing_or_empty_side_is_an_error(tmp_path):
    good, empty = write(tmp_path / "a/worker_cpu", [line("add")]), write(tmp_path / "b/worker_cpu", ["hello"])
    (tmp_path / "c").mkdir()
    for other, table, message in (
        (tmp_path / "none", "t.csv", "does not exist"),
        (empty.parent, "t.csv", r"has no \[PRECISION\] line"),
        (tmp_path / "c", "t.csv", "holds no worker_"),
        (good, "t.xls", "End its name with"),
    ):
        with pytest.raises(InputError, match=message):
            compare_accuracy(good.parent, other, tmp_path / table)
        assert not (tmp_path / table).exists()


def test_the_command_refuses_what_does_not_apply(tmp_path):
    log, table = write(tmp_path / "train.log", [line("add")]), write(tmp_path / "mine.csv", ["mine"])
    for words, message in ((["--standard", "apex"], "is for replays"), (["--table", table], "Add --force")):
        done = cinnbisect("diff", log, log, *words, cwd=tmp_path)
        assert done.returncode == 2 and message in done.stderr
    assert table.read_text() == "mine"


MERGED = TESTS / "data/reports/merged_rank_logs"


def test_the_reported_merged_log_names_its_bad_rank(tmp_path):
    done = cinnbisect("diff", MERGED / "mpi2_good.log", MERGED / "mpi2_bad.log", "--out", tmp_path / "out")
    findings = report(tmp_path / "out")["findings"]
    assert done.returncode == 1 and "(rank 1, step 2, forward" in done.stdout
    assert [(f["rank"], f["ops"], f["sources"][0]["line"]) for f in findings] == [
        (1, ["multiply"], 68),
        (1, ["divide"], 74),
        (1, ["divide_grad"], 76),
    ]


def test_show_names_the_first_nan_of_the_reported_logs(capsys):
    truth = json.loads((MERGED / "truth.json").read_text())
    done = cinnbisect("show", MERGED / "bad.log")
    assert done.returncode == 0 and f"First NaN: {truth['ops'][0]} (step 2, forward)" in done.stdout
    assert f"bad.log:{truth['lines'][0]}" in done.stdout and "line 36: sum, min 0, max 0" in done.stdout
    show_log(MERGED / "mpi2_bad.log")
    assert (
        "First NaN: divide (rank 1, step 2, forward)\n  source   mpi2_bad.log:74" in capsys.readouterr().out
    )
    show_log(MERGED / "mpi2_good.log")
    assert "No row has a NaN or an Inf." in capsys.readouterr().out


def rank_rows(rank, bad=False):
    return [line("add", rank + 1), line("log", 2 * rank + 1, nan=int(bad)), line("exp", 3 * rank + 1)]


def merged(prefix, bad=None, order=(0, 1, 2), gpus=None):
    """Each rank's rows come in one piece, as from a buffer."""
    return [
        prefix.format(rank=rank, second=7 * n + rank)
        + text.replace("cpu", "cpu" if gpus is None else f"gpu:{gpus + rank}")
        for rank in order
        for n, text in enumerate(rank_rows(rank, rank == bad))
    ]


@pytest.mark.parametrize(
    ("prefix", "gpus"),
    [
        ("Tue Mar  3 09:00:{second:02} 2026[1,{rank}]<stdout>:", None),
        ("[prterun-node-77@1,{rank}]<stderr>: ", None),
        ("[{rank}]<stdout>:", None),
        ("[{rank}] ", None),
        (" {rank}: ", None),
        ("[default{rank}]:", None),
        ("node7: [rank{rank}]: ", None),
        ("09:00:{second:02} INFO local_rank=0 rank={rank} ", None),
        ("log/workerlog.{rank}:", None),
        ("node{rank}: ", None),
        ("\x1b[36mworker-{rank}  | \x1b[0m", None),
        ("[pod/job-worker-{rank}/paddle] ", None),
        ("", 0),
        ("INFO: 09:00:{second:02} ", 0),
    ],
)
def test_each_launchers_prefix_gives_the_rank(tmp_path, prefix, gpus):
    base = merged(prefix, gpus=gpus)
    assert compared(tmp_path, base, merged(prefix, order=(2, 0, 1), gpus=gpus)).verdict == "match"
    result = compared(tmp_path, base, merged(prefix, 1, (1, 2, 0), gpus))
    assert (found(result), result.findings[0].rank, result.ranks) == ([("log", 2, "turns NaN")], 1, [0, 1, 2])


def test_a_merged_log_against_other_layouts(tmp_path):
    for rank in range(3):
        write(tmp_path / f"base/worker_gpu.{rank}", rank_rows(rank))
    other = write(tmp_path / "other.log", merged("{rank}: ", 2))
    assert [f.rank for f in compare_accuracy(tmp_path / "base", other, tmp_path / "t.csv").findings] == [2]
    (finding,) = compared(tmp_path, merged("", gpus=0), merged("", 1, gpus=4)).findings
    assert finding.note.endswith("rank 5 stands for gpu:5")
    assert [
        f.rank for f in compared(tmp_path, merged("{rank}: "), ["2: " + line("log", nan=1)]).findings
    ] == [2]
    lacking = compared(tmp_path, merged("{rank}: "), merged("{rank}: ", order=(0, 1)))
    assert (lacking.verdict, lacking.reason) == (
        "inconclusive",
        "only the base has rows of rank 2. Give both",
    )


def test_one_process_on_the_cpu_and_a_gpu_is_one_rank(tmp_path):
    base = [f"[{1700000000 + n}] {line('add', n + 1)}" for n in range(3)]
    result = compared(tmp_path, base, [base[0], *(text.replace("cpu", "gpu:1") for text in base[1:])])
    assert (result.verdict, result.ranks) == ("match", [0])


def test_show_puts_the_rank_first_whose_nan_spread(tmp_path, capsys):
    spread = [line("exp"), line("log"), line("all_reduce", nan=64)]
    source = [line("exp", inf=1), line("log", nan=1), line("all_reduce", nan=64)]
    texts = [f"{rank}: {text}" for rank, part in enumerate((spread, source)) for text in part]
    show_log(write(tmp_path / "out.log", texts))
    shown = capsys.readouterr().out
    assert (
        "First NaN: log (rank 1" in shown and "also on  rank 0" in shown and "First Inf: exp (rank 1" in shown
    )


@given(*[st.text(max_size=12).filter(lambda text: nan_log.MARK not in text)] * 2)
def test_no_prefix_loses_a_row(tmp_path_factory, first, second):
    lines = [f"{prefix}{text}" for text in rank_rows(0) for prefix in (first, second, "1: ", "2: ")]
    result = compared(tmp_path_factory.mktemp("logs"), lines, lines)
    assert (result.verdict, result.coverage.checked) == ("match", 12)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_only_the_ends_of_a_huge_file_are_searched(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(nan_log, "SEARCHED_BYTES", 1 << 20)
    filler, path = "step 1 loss 0.5\n" * 100_000, tmp_path / "train.log"
    for text in (line("add") + filler * 2, filler * 2 + line("add")):
        path.write_text(text, encoding)
        assert nan_log.workers(path) == [path]
    path.write_text(filler + line("add") + filler, encoding)
    with pytest.raises(InputError, match="in its first or last 1 MB"):
        nan_log.workers(path)
