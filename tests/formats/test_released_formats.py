"""Runs that earlier releases wrote. The files under ``tests/data/format-N`` are never regenerated."""

import numpy as np
from support import TESTS, cinnbisect, report

from cinnbisect.formats.run_dir import open_run

FORMAT_1 = TESTS / "data" / "format-1"


def test_a_run_of_format_1_opens_whole_and_replays(tmp_path):
    (call,) = open_run(FORMAT_1 / "base").calls
    (tanh,) = (node for node in call.program.ops.nodes if node.name == "pd_op.tanh")
    given, result = (call.tensors[values[0]].array() for values in (tanh.inputs, tanh.outputs))
    np.testing.assert_allclose(result, np.tanh(given), atol=1e-6)
    cinnbisect("diff", FORMAT_1 / "base", FORMAT_1 / "onednn", "--out", tmp_path)
    (finding,) = report(tmp_path)["findings"]
    assert (finding["kernels"], finding["confirmed"]) == (["onednn_op.fc"], True)
    assert [(source["file"], source["line"]) for source in finding["sources"]] == [("model.py", 8)]
