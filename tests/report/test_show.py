import csv
import json
import shutil

import networkx as nx
import numpy as np
import pytest
from report.made_up import fake_runs, published, save

from cinnbisect.model.tensor import DTYPES
from cinnbisect.report.tables import write_csv


def table(text):
    return [line.split() for line in text.splitlines() if line[:1].isdigit()]


def test_listing(show, mismatch):
    text = show(mismatch)
    assert text.startswith("MISMATCH  onednn vs base")
    assert [row[1] for row in table(text)] == ["agrees", "wrong", "inherits", "inherits"]
    assert [row[0] for row in table(show(mismatch, "--status", "wrong", "--status", "agrees"))] == ["0", "1"]
    assert show(mismatch / "report.json") == text


def test_one_group_in_full(show, mismatch):
    text = show(mismatch, 1, "--step", 1)
    for expected in (
        "Group 1  wrong",
        "matmul → add → scale → scale",
        "h = self.second(h) * 0.25 * 1.5",
        "Tensors at step 1 on rank 0",
        "Where output_0 differs",
        "= pd_op.scale(",
        "= onednn_op.fc(",
    ):
        assert expected in text


def test_a_single_run_is_not_presented_as_checked(show, mismatch):
    text = show(mismatch / "onednn")
    assert "4 groups, not checked" in text
    assert "matmul" not in text  # the run alone cannot tell what its kernels fuse
    assert not {"agrees", "identical", "error"} & set((text + show(mismatch / "onednn", 1)).split())
    assert "pd_op.matmul" in show(mismatch / "base")


def test_npz_holds_both_runs(show, mismatch, tmp_path):
    show(mismatch, 1, "--npz", tmp_path / "g.npz")
    with np.load(tmp_path / "g.npz") as found:
        unscaled = found["input_0"] @ found["input_1"] + found["input_2"]
        np.testing.assert_allclose(found["base_output_0"], unscaled * 0.375, atol=1e-5)
        np.testing.assert_allclose(found["output_0"], unscaled * 1.5, atol=1e-5)
        assert sum(name.startswith("base_value_") for name in found) == 3


def test_npz_widens_bfloat16(show, tmp_path):
    out = published(tmp_path / "out", fake_runs(dtype=DTYPES["bfloat16"]))
    show(out, 3, "--npz", tmp_path / "g.npz")
    with np.load(tmp_path / "g.npz") as found:
        assert (found["output_0"].dtype, found["output_0"][3].tolist()) == ("float32", [4] * 3 + [104] * 5)


def test_graph_and_table_exports_keep_text(show, tmp_path):
    out = published(tmp_path / "out", fake_runs(text='=1+"\\N<&中\x1b'))
    show(out, "--csv", tmp_path / "t.csv", "--dot", tmp_path / "g.dot", "--graphml", tmp_path / "g.graphml")
    graph = nx.read_graphml(tmp_path / "g.graphml", node_type=int)
    assert list(graph.edges) == [(n, n + 1) for n in range(5)]
    assert (graph.nodes[3]["status"], graph.nodes[3]["layer"]) == ("wrong", '=1+"\\N<&中\\x1b')
    dot = (tmp_path / "g.dot").read_text("utf-8")
    assert '3 [label="3: wrong\\npd_op.add3=1+\\"\\\\N<&amp;中' in dot
    assert "  2 -> 3;" in dot
    with open(tmp_path / "t.csv", encoding="utf-8-sig", newline="") as file:
        row = list(csv.DictReader(file))[3]
    assert (row["status"], float(row["error"]), row["layer"][:3]) == ("wrong", 12.5, "'=1")


def test_csv_cells(tmp_path):
    write_csv(tmp_path / "t.csv", ["=a", "b"], iter([[-1.5, "-2e-3"], [" @x", "-1+2"], [None, "a,\n中"]]))
    expected = "\ufeff'=a,b\r\n-1.5,-2e-3\r\n' @x,'-1+2\r\n,\"a,\n中\"\r\n"
    assert (tmp_path / "t.csv").read_bytes() == expected.encode()


def test_an_export_replaces_a_file_only_on_request(show, mismatch, tmp_path):
    (tmp_path / "mine.csv").write_text("mine")
    both = "--dot", tmp_path / "g.dot", "--csv", tmp_path / "mine.csv"
    assert "--force" in show(mismatch, *both, status=2)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    show(mismatch, *both, "--force")
    assert "group,status" in (tmp_path / "mine.csv").read_text("utf-8")
    assert "not a plain file" in show(mismatch, "--csv", tmp_path, "--force", status=2)
    assert "cannot write" in show(mismatch, "--csv", tmp_path / "no" / "t.csv", status=2)


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        ((4,), "has no group 4. Its groups are 0-3"),
        ((-1,), "has no group -1"),
        ((1, "--step", 7), "only at steps 0-1 on rank 0"),
        ((1, "--step", 1, "--call", 1), "has 1 call there"),
        (("--npz", "x.npz"), "--npz needs a GROUP"),
    ],
)
def test_bad_choices(show, mismatch, args, complaint):
    assert complaint in show(mismatch, *args, status=2)


def test_bad_paths(show, mismatch, tmp_path):
    assert "does not exist" in show(tmp_path / "absent", status=2)
    assert f"Give one of these: {mismatch}" in show(mismatch.parent, status=2)
    content = json.loads((mismatch / "report.json").read_text("utf-8"))
    del content["groups"][1]
    for text in (json.dumps(content), "{", ""):
        (tmp_path / "report.json").write_text(text)
        assert "report.json is damaged" in show(tmp_path, status=2)


def test_a_moved_result_keeps_its_tensors_and_a_bare_one_says_so(show, mismatch, tmp_path):
    moved = shutil.copytree(mismatch, tmp_path / "moved")
    assert "Where output_0 differs" in show(moved, 1)
    shutil.rmtree(moved / "base")
    assert "no run directory at" in show(moved, 1)
    assert "no run directory at" in show(moved, 1, "--npz", tmp_path / "g.npz", status=2)


def test_a_run_recorded_again_is_not_taken_for_the_compared_one(show, tmp_path):
    out, (_, again) = published(tmp_path / "out", fake_runs()), fake_runs(wrong=1)
    shutil.rmtree(out / "other")
    again.info.seconds = 2.5
    save(again, out / "other")
    assert "was recorded again" in show(out, 3)


def test_tensors_beyond_the_disk_budget(show, tmp_path):
    out = published(tmp_path / "out", fake_runs(shape=(300, 300)), budget=200_000)
    assert "judged from summaries" in show(out, 3)
    assert "--budget" in show(out, 3, "--npz", tmp_path / "g.npz", status=2)


def test_a_flipped_sign_is_named_and_still_wrong(show, tmp_path):
    text = show(published(tmp_path / "out", fake_runs(fault=np.negative)), 3)
    assert "32 of 32 off; agrees once negated" in text
    assert "every element is off" in text
