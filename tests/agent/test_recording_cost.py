"""What keeps a recording cheap. The times themselves are in ``benchmarks/``."""

import json
import sys

import pytest
from support import TESTS, cinnbisect, run


def test_tensors_are_read_without_a_copy_and_outlive_their_variable():
    done = run(sys.executable, TESTS / "scripts" / "read_tensors.py")
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout.splitlines()[-1])
    assert [name for name, facts in found.items() if not facts["right"]] == []
    assert all(found[name]["shared"] for name in ("float32", "float16", "int64", "scalar", "strided"))
    assert found["bfloat16"]["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("", "glibc.malloc.hugetlb=1"),
        ("glibc.malloc.hugetlb=0", "glibc.malloc.hugetlb=1:glibc.malloc.hugetlb=0"),
    ],
)
def test_the_base_gets_huge_pages_and_the_users_setting_comes_last(tmp_path, given, expected):
    script, out = tmp_path / "show.sh", tmp_path / "out"
    script.write_text('echo "$GLIBC_TUNABLES"\n')
    cinnbisect(
        "record", script, "--profile", "onednn", "--as-base", "--out", out, env={"GLIBC_TUNABLES": given}
    )
    assert (out / "log.txt").read_text().split() == [expected]
