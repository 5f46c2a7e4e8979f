"""Dumps that PaDiff itself wrote."""

import codecs
import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from saved_files import diff
from support import SAMPLES, cinnbisect, report

from cinnbisect.layers import InputError, check_grads, check_params, check_report, check_weights

BASE, OTHER = Path("搬 家/auto_torch"), Path("搬 家/auto_paddle")
REPORT = OTHER / "auto_diff/report.json"


@pytest.fixture(autouse=True)
def _moved(own_directory):
    shutil.copytree(SAMPLES / "padiff", "搬 家", copy_function=shutil.copyfile)
    for directory in Path("搬 家").rglob("*/"):
        directory.chmod(0o755)


def test_the_fault_at_the_second_step():
    done = cinnbisect("diff", "搬 家/torch_net", "搬 家/paddle_net", "--out", "out")
    (finding,) = report(Path("out"))["findings"]
    assert (done.returncode, finding["layer"], finding["step"], finding["sources"][0]["line"]) == (
        1,
        "b",
        1,
        12,
    )
    assert "its weights differ too: bias" in done.stdout and "its inputs agree" not in done.stdout
    _, second = (group for group in report(Path("out"))["groups"] if group["status"] == "wrong")
    assert (second["note"], second["cause"]) == ("the models hold different weights: bias", finding["group"])
    assert "bias" in second["value_names"].values()


@pytest.mark.parametrize(("step", "agree"), [("step_0", True), ("step_1", False), ("step_1/rank_0", False)])
def test_the_checks(step, agree):
    paths = f"搬 家/torch_net/{step}", f"搬 家/paddle_net/{step}"
    assert [check(*paths) for check in (check_report, check_params, check_weights)] == [agree] * 3
    assert check_grads(*paths)  # the gradient of a mean does not depend on the last bias


def test_a_flipped_output_and_a_transposed_weight():
    assert diff(BASE, OTHER).verdict == diff(OTHER, BASE).verdict == "match"
    for file, change, layer in (("weights/weights_2", np.transpose, "b"), ("tensors/tensor_1", np.flip, "a")):
        path = OTHER / f"auto_diff/{file}.npy"
        np.save(path, change(np.load(path)))
        assert diff(BASE, OTHER).findings[0].layer == layer


def test_without_torchs_input_gradients_check_report_looks_at_the_weights():
    path = OTHER / "auto_diff/grads/grads_0.npy"
    np.save(path, np.load(path) * 2)
    assert (check_report(BASE, OTHER), check_report(BASE, OTHER, diff_phase="forward")) == (False, True)


def test_paths_from_windows_and_a_byte_order_mark():
    text = REPORT.read_text().replace("./", "C:/runs/").replace("/", "\\\\").replace("\n", "\r\n")
    REPORT.write_bytes(codecs.BOM_UTF8 + text.encode())
    assert diff(BASE, OTHER).verdict == "match"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:-4]), "not a whole array"),
        (lambda path: np.save(path, np.array([{}], object)), "not a whole array"),
        (
            lambda path: (path.rename("outside.npy"), path.symlink_to(Path("outside.npy").resolve())),
            "leads out",
        ),
        (
            lambda _: REPORT.write_text(REPORT.read_text().replace("tensors/tensor_1", "../tensor_1")),
            "not in it",
        ),
        (lambda _: REPORT.write_text(REPORT.read_text()[:-9]), "report.json is damaged"),
    ],
)
def test_damage_is_one_error(spoil, message):
    spoil(OTHER / "auto_diff/tensors/tensor_1.npy")
    with pytest.raises(InputError, match=message):
        diff(BASE, OTHER)


def test_a_changed_field_raises_nothing_but_an_input_error():
    original = REPORT.read_text()
    fields = st.sampled_from(["name", "route", "type", "fwd_outputs", "bwd_grads", "children", "stack"])

    @given(
        st.integers(0, 2),
        fields,
        st.none() | st.text(max_size=5) | st.sampled_from([[], [None], "api", "auto_paddle"]),
    )
    def check(position, field, value):
        content = json.loads(original)
        (root,) = content["tree"]
        [root, *root["children"]][position][field] = value
        REPORT.write_text(json.dumps(content))
        with contextlib.suppress(InputError):
            diff(BASE, OTHER)

    check()
