"""Faults planted in the very kernels that real CINN made of three models, which the fake builds again."""

import json

import pytest
from fake_build import fake_cinn, planted, unpack_recorded
from support import cinnbisect, line_of, report

KINDS = ("scale", "shift", "tail", "unwritten")  # a NaN would hide every later fault of the same run
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Record a model's step under the fake, and compare it with its base run, which is made once."""
    home = tmp_path_factory.mktemp("fusions")

    def compare(model, out, *faults):
        script, real = unpack_recorded(model, home / model)
        env = fake_cinn(*faults, FAKE_CINN_RECORDED=real, FAKE_CINN_LOG=out / "log")
        base, options = home / model / "base", (script, "--profile", "cinn", "--steps", 0)
        if not base.exists():
            cinnbisect("record", *options, "--as-base", "--out", base, env=env)
        cinnbisect("record", *options, "--out", out / "cinn", env=env)
        cinnbisect("diff", base, out / "cinn", "--out", out / "diff")
        return report(out / "diff"), script, real

    return compare


def kernels(run):
    nodes = json.loads((run / "processes" / "rank-0.0" / "program-0.json").read_text())["data"]["kernels"][
        "nodes"
    ]
    return [node.get("members", node["name"]) for node in nodes]


@pytest.mark.parametrize(
    ("model", "seed"),
    [("llama", 0), *(pytest.param(model, 10, marks=slow) for model in ("bert", "convnet"))],
)
def test_each_fault_at_a_random_kernel_is_named_exactly(recorded, tmp_path, model, seed):
    faults = [
        {"kind": kind, "phase": phase, "seed": seed + number}
        for number, (kind, phase) in enumerate(zip(KINDS, ["forward", "backward"] * 2))
    ]
    result, _, real = recorded(model, tmp_path, *faults)
    assert kernels(tmp_path / "cinn") == kernels(real)
    named = sorted((finding["kernels"], finding["phase"], finding["kind"]) for finding in result["findings"])
    assert named == sorted(([name], phase, "value") for name, phase in planted(tmp_path / "log").items())
    assert len(named) == len(faults)
    held = [op for group in result["groups"] if group["members"] for op in group["ops"]]
    assert not [op for op in held if "matmul" in op or "conv2d" in op]


@slow
@pytest.mark.parametrize("model", ["llama", "bert", "convnet"])
def test_the_healthy_kernels_match(recorded, tmp_path, model):
    result, *_ = recorded(model, tmp_path)
    assert (result["verdict"], result["coverage"]["unchecked"]) == ("match", [])


def test_swapped_slices_behind_a_merged_matmul_are_the_fault_of_a_rewrite(recorded, tmp_path):
    result, script, _ = recorded("llama", tmp_path, {"kind": "swap"})
    (finding,) = result["findings"]
    assert (finding["kind"], finding["phase"], "pd_op.matmul" in finding["ops"]) == (
        "rewrite",
        "forward",
        True,
    )
    assert line_of(script, "query = rotate(") in [source["line"] for source in finding["sources"]]
