"""``--force`` replaces what cinnbisect wrote, and never what the user added or edited."""

import errno
import shutil
from unittest import mock

import filelock
import pytest
from support import TESTS

from cinnbisect.model.errors import InputError
from cinnbisect.pipeline.out_dir import OutDir, claim

RUN = TESTS / "data" / "format-1" / "base"


def write(path, text="text"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.fixture
def out(tmp_path):
    with claim(tmp_path / "out") as directory:
        shutil.copytree(RUN, directory.own("base"))
        write(directory.own("model") / "inputs.npz")
        for name in ("repro.py", "report.md", "inputs-0.npz", "compiler/mine.py"):
            write(directory.own("repro") / name)
        directory.note_checksums("repro")
        write(directory.path / "base/written/job/best.pdparams")
        write(directory.path / "base/written/.list", '"/job/best.pdparams"\n')
        with claim(directory.own("cases") / "1") as inner:
            shutil.copytree(RUN, inner.own("base"))
    return directory.path


def replace(out):
    with claim(out, force=True):
        pass


def test_an_untouched_result_is_replaced_even_after_its_reproducer_ran(out):
    write(out / "repro/compiler/__pycache__/mine.cpython-311.pyc")
    replace(out)
    assert list(out.iterdir()) == []


def test_a_copy_of_a_result_is_replaced(out, tmp_path):
    copy = shutil.copytree(out, tmp_path / "copy", copy_function=shutil.copyfile)
    replace(copy)
    assert list(copy.iterdir()) == []


@pytest.mark.parametrize(
    "name",
    [
        "notes.txt",
        "repro/notes.txt",
        "repro/repro.py",
        "repro/compiler/mine.py",
        "repro/compiler/deep/helper.py",
        "model/better.npz",
        "base/notes.txt",
        "base/written/job/notes.txt",
        "originals",
        "cases/notes.txt",
        "cases/1/notes.txt",
        "cases/1/base/notes.txt",
        "base/tensors/notes.txt",
        "base/processes/rank-0.0/notes.json",
    ],
)
def test_a_file_that_was_added_or_edited_stops_it(out, name):
    write(out / name, "mine")
    before = sorted(out.rglob("*"))
    with pytest.raises(InputError, match=name):
        replace(out)
    assert sorted(out.rglob("*")) == before


def test_a_reproducer_without_checksums_may_have_been_edited(out):
    (out / ".cinnbisect.sums").unlink()
    with pytest.raises(InputError, match="repro/"):
        replace(out)


def test_a_link_is_the_users(out):
    (out / "base/log.txt").unlink()
    (out / "base/log.txt").symlink_to(RUN / "log.txt")
    with pytest.raises(InputError, match=r"base/log\.txt"):
        replace(out)


def test_one_entry_is_renewed_by_the_same_rule(out):
    edited = write(out / "repro/repro.py", "mine")
    with pytest.raises(InputError, match=r"repro/repro\.py"):
        OutDir(out).renew("repro")
    edited.rename(out.parent / "mine.py")
    assert not OutDir(out).renew("repro").exists()


def test_a_run_that_is_the_directory_itself(tmp_path):
    out = shutil.copytree(RUN, tmp_path / "out")
    OutDir(out).own(*(path.name for path in RUN.iterdir()))
    mine = write(out / "tensors/notes.txt")
    with pytest.raises(InputError, match=r"tensors/notes\.txt"):
        replace(out)
    mine.unlink()
    replace(out)
    assert list(out.iterdir()) == []


@pytest.mark.parametrize("error", [OSError(errno.ENOLCK, "No locks available"), NotImplementedError()])
def test_a_file_system_without_locks_is_used_all_the_same(tmp_path, monkeypatch, capsys, error):
    monkeypatch.setattr(filelock.FileLock, "acquire", mock.Mock(side_effect=error))
    with claim(tmp_path / "out") as out:
        write(out.own("report.json"))
    assert ((tmp_path / "out" / "report.json").exists(), "without locks" in capsys.readouterr().err) == (
        True,
        True,
    )
