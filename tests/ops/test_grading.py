"""The standards, on results in PaddleAPEX's format."""

import csv
import pickle

import numpy as np
import pytest
from support import SAMPLES, cinnbisect, report

from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.formats.foreign.apex_results import read_details
from cinnbisect.model.tensor import CHUNK, DTYPES, ArrayTensor
from cinnbisect.ops import standards
from cinnbisect.ops.diff import open_replay
from cinnbisect.ops.grading import grade
from cinnbisect.ops.metrics import measure

VALUES = np.random.RandomState(0).standard_normal(4096)
SINGLE = VALUES.astype("float32")


def save(path, **results):
    (path / "output").mkdir(parents=True)
    for name, array in results.items():
        (path / "output" / f"paddle.{name}*0").write_bytes(pickle.dumps([False, ("tmp", array)]))
    return path


def grades(*paths, apex=False):
    graded = grade([open_replay(path) for path in paths], apex, Tolerance())
    return {entry.call.api.removeprefix("paddle."): entry.ruling.grade for entry in graded}


def outputs(base, other, **options):
    return standards.OutputPair(ArrayTensor(base), ArrayTensor(other), **options)


def test_paddleapexs_standard_gives_its_verdicts_and_figures():
    cases = SAMPLES / "apex/verdict_cases"
    graded = grade([open_replay(cases / side) for side in ("bench", "device")], True, Tolerance())
    ours = {f"{g.call.name}.forward.output.{o.number}": o for g in graded for o in g.outputs}
    with open(next(cases.glob("*details*")), encoding="utf-8-sig", newline="") as file:
        theirs = list(csv.DictReader(file))
    columns = {"余弦相似度": "cosine", "最大绝对误差": "max_abs_error", "双万指标": "within_0_01_percent"}
    columns |= {"均方根误差": "rmse", "相对误差平均值": "mean_rel_error", "误差均衡性": "balance"}
    assert len(theirs) == 9
    for row in theirs:
        output = ours[row["API Name"]]
        assert output.ruling.grade == row["Status"], row["API Name"]
        if row["余弦相似度"].strip() not in ("", "nan"):
            for column, name in columns.items():
                assert getattr(output.metrics, name) == pytest.approx(float(row[column]), 1e-3), row[
                    "API Name"
                ]


def test_the_default_catches_what_paddleapex_passes():
    cases = SAMPLES / "apex/verdict_cases"
    found = grades(cases / "bench", cases / "device")
    assert {name: grade for name, grade in found.items() if grade != "pass"} == {
        **dict.fromkeys(("tiny_doubled", "one_bad", "err_then_warn"), "error"),
        "rel5e4": "warning",
    }


def test_small_values_doubled_among_large_ones_are_an_error():
    base = np.where(np.arange(4096) % 2, VALUES, VALUES * 1e-5)
    other = np.where(np.arange(4096) % 2, base, base * 2).astype("float32")
    assert standards.apex(outputs(base, other)).grade == "pass"
    assert standards.default(outputs(base, other), Tolerance()).grade == "error"


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_plain_rounding_passes(dtype):
    assert standards.default(outputs(VALUES, VALUES.astype(DTYPES[dtype])), Tolerance()).grade == "pass"


def test_sensitivity_excuses_rounding_and_no_more():
    base = VALUES * 1e-8
    for error, wanted in ((1e-7, "warning"), (1e-5, "error")):
        pair = outputs(base, (base + error).astype("float32"), sensitivity=1.0)
        assert standards.default(pair, Tolerance()).grade == wanted


def test_figures_span_chunks():
    base = np.ones(CHUNK * 2)
    other = np.concatenate([base[:CHUNK], base[CHUNK:] * 1.005])
    found = measure(ArrayTensor(base), ArrayTensor(other))
    assert (found.within_1_percent, found.within_0_1_percent, found.balance) == (1, 0.5, 0.5)
    assert found.rmse == pytest.approx(0.005 / 2**0.5)


def test_what_cannot_be_compared_never_passes(tmp_path):
    kept = SINGLE * (VALUES > 0)
    base = save(
        tmp_path / "a",
        shape=SINGLE,
        kind=SINGLE,
        ints=np.arange(4),
        lost=SINGLE,
        dropout=kept,
        a_dropout=kept,
    )
    changed = {"shape": SINGLE[None], "kind": SINGLE > 0, "ints": np.arange(4) % 3}
    other = save(tmp_path / "b", **changed, dropout=kept[::-1].copy(), a_dropout=SINGLE)
    errors = dict.fromkeys([*changed, "a_dropout"], "error")
    assert grades(base, other) == errors | {"lost": "unchecked", "dropout": "unchecked"}
    assert grades(base, other, apex=True)["dropout"] == "pass"


def test_three_ways(tmp_path):
    noise = np.random.RandomState(1).standard_normal(4096)
    near, far = ((VALUES + noise * size).astype("float32") for size in (1e-6, 5e-6))
    exact = SINGLE.astype("float64")
    reference = save(tmp_path / "r", same=VALUES, worse=VALUES, better=VALUES, ulp=exact)
    base = save(tmp_path / "a", same=near, worse=near, better=far, ulp=SINGLE)
    ulp = np.where(noise > 2, np.nextafter(SINGLE, np.float32(9)), SINGLE)
    other = save(tmp_path / "b", same=near, worse=far, better=near, ulp=ulp)
    expected = {"same": "pass", "worse": "error", "better": "pass"}
    assert grades(base, other, reference) == expected | {"ulp": "pass"}
    assert grades(base, other, reference, apex=True) == expected | {"ulp": "error"}


def test_paddleapexs_tables_give_its_three_way_ratios():
    tables = SAMPLES / "apex/csv"
    base, other = (read_details(next(tables.glob(f"direct_candidate{n}/*details*"))) for n in (1, 2))
    with open(next(tables.glob("multi/*details*")), encoding="utf-8-sig", newline="") as file:
        theirs = list(csv.DictReader(file))
    for key, row in zip(base, theirs, strict=True):
        figures = base[key].figures, other[key].figures
        assert standards.ratios(*figures)["rmse"] == pytest.approx(float(row["均方根误差比值"]))
        assert standards.apex_three_way(other[key].dtype, *figures).grade == row["比对结果"] == "error"


def test_time_and_memory_come_from_paddleapexs_logs(tmp_path):
    for side, time, memory in (("a", 10, 400), ("b", 25, 100)):
        path = save(tmp_path / side, add=SINGLE)
        fields = "dtype\tFP32\tinput shape\t[[4096]]\toutput shape\t[4096]"
        lines = f"paddle.add*0.forward\t{fields}\tforward\t{time}\r\n"
        lines += f"paddle.add*0.backward\t{fields}\tbackward\t-1\r\n"
        (path / "profile_analyze.log").write_text(lines, "utf-8-sig")
        (path / "memory_analyze.log").write_text(f"paddle.add*0:\t{memory}\n")
    assert cinnbisect("diff", tmp_path / "a", tmp_path / "b", "--out", tmp_path / "out").returncode == 0
    details = report(tmp_path / "out")["details"]["ops"]
    assert (details["median_time_ratio"], details["median_memory_ratio"]) == (2.5, 0.25)
    refused = cinnbisect("diff", tmp_path / "a", tmp_path / "b", "--loss-scale", "2", cwd=tmp_path)
    assert refused.returncode == 2 and "is for NaN/Inf logs" in refused.stderr


@pytest.mark.parametrize(("shared", "code", "verdict"), [(99, 125, "inconclusive"), (100, 0, "match")])
def test_a_match_needs_every_call(tmp_path, shared, code, verdict):
    base = save(tmp_path / "a", **{f"api{number}": SINGLE for number in range(100)})
    other = save(tmp_path / "b", **{f"api{number}": SINGLE for number in range(shared)})
    done = cinnbisect("diff", base, other, "--out", tmp_path / "out")
    found = report(tmp_path / "out")
    assert (done.returncode, found["verdict"]) == (code, verdict)
    assert (found["coverage"]["checked"], found["coverage"]["groups"]) == (shared, 100)
