"""Every launch starts from the user's files as they were, and leaves them so."""

import os
import random
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import BIN, ENV, TESTS, cinnbisect, report, run

from cinnbisect.agent.files.outside_python import simple_commands
from cinnbisect.model.errors import InputError
from cinnbisect.pipeline.out_dir import claim
from cinnbisect.runner import script_files
from cinnbisect.runner.injection import inject
from cinnbisect.runner.processes import ProcessTree, is_alive

SCRIPTS, FAULTS = TESTS / "runner" / "scripts", TESTS / "data" / "faults"
PYTHON = os.environ.get("CINNBISECT_TEST_PYTHON", sys.executable)  # the hooks must suit every version
IMPORTS = "import io, os, pathlib, shutil, subprocess, sys, tempfile, time\n"
# The script makes `ready` beside the job, and goes on once the test has made `go` there.
PAUSE = "\nopen('../ready', 'w').close()\nwhile not os.path.exists('../go'): time.sleep(0.01)\n"


def snapshot(top):
    """Return all that a user could see of a directory."""
    found = {}
    for path in [top, *top.rglob("*")]:
        status = path.lstat()
        content = path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
        found[str(path.relative_to(top))] = content, status.st_mode, status.st_mtime_ns, status.st_uid
    return found


def fill(job):
    for name in ("a.txt", "b.txt", "log.txt", "ckpt/1/w.bin", "ckpt/2/w.bin", "权重 1.bin", "linked.txt"):
        (job / name).parent.mkdir(parents=True, exist_ok=True)
        (job / name).write_text(f"{name} as it was\n")
    (job / "empty").mkdir(0o750)
    (job / "latest").symlink_to("ckpt/2")
    (job / "dangling").symlink_to("nothing.txt")
    os.link(job / "linked.txt", job / "twin.txt")
    for path in [job, *job.rglob("*")]:
        os.utime(path, (1e9, 1e9), follow_symlinks=False)
    return job


@pytest.fixture(autouse=True)
def own_registry(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setitem(ENV, "XDG_STATE_HOME", str(tmp_path / "state"))


@pytest.fixture
def job(tmp_path):
    return fill(tmp_path / "job")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def far_out():
    """An OUT on another file system, from which no file can be linked or renamed."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        yield Path(directory, "out")


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def launch(code, job, out, meanwhile=None, budget=1e9, env=None):
    """Run some code as a launch does, and return what it printed, with the notices."""
    command = [PYTHON, "-c", IMPORTS + textwrap.dedent(code)]
    (out / "base").mkdir(parents=True, exist_ok=True)
    with script_files.protect(out, out / "base", budget, out / "base") as files:
        env = inject(ENV | files.variables | (env or {}), command, out)
        with ProcessTree(command, env, cwd=job, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as tree:
            if meanwhile:
                wait_until(lambda: (job.parent / "ready").exists() or tree.root.poll() is not None)
                meanwhile(files)
                (job.parent / "go").touch()
            printed = tree.root.communicate()[0].decode()
    assert tree.root.returncode == 0, printed
    assert not list(out.glob(".script-files-*"))
    return printed, files.notices


CHANGES = {
    "open": """
        names = "a.txt log.txt b.txt latest/w.bin ckpt/1/w.bin new".split()
        for mode, name in zip(["w", "a", "r+", "wb+", "ab+", "x"], names):
            with open(name, mode) as file:
                file.write(b"new" if "b" in mode else "new")
        open("权重 1.bin", "wb", buffering=0).write(b"never closed")
        open("dangling", "w").write("through a link")
        with open("log.txt", "a+") as file:
            file.truncate(0)
        """,
    "descriptors": """
        os.write(os.open("a.txt", os.O_WRONLY | os.O_TRUNC), b"new")
        os.ftruncate(os.open("b.txt", os.O_RDWR), 2)
        io.FileIO("log.txt", "w").write(b"new")
        here = os.open("ckpt/1", os.O_RDONLY)
        os.fdopen(os.open("w.bin", os.O_WRONLY | os.O_APPEND, dir_fd=here), "w").write("more")
        os.mkdir("made", dir_fd=here)
        os.rename("w.bin", "made/w.bin", src_dir_fd=here, dst_dir_fd=here)
        os.symlink("made", "link", dir_fd=here)
        os.fchmod(os.open("latest/w.bin", os.O_RDONLY), 0o400)
        assert os.open in os.supports_dir_fd and shutil.rmtree.avoids_symlink_attacks
        """,
    "past the replacements": """
        import posix
        posix.remove("a.txt")
        posix.rename("ckpt", "old")
        posix.truncate("old/1/w.bin", 1)
        posix.chmod("b.txt", 0o600)
        posix.mkdir("made")
        posix.symlink("b.txt", "link", dir_fd=os.open("made", os.O_RDONLY))
        posix.write(posix.open("log.txt", os.O_WRONLY), b"new")
        """,
    "pathlib": """
        pathlib.Path("a.txt").unlink()
        pathlib.Path("b.txt").replace("log.txt")
        pathlib.Path("x/y").mkdir(parents=True)
        pathlib.Path("x/y/new.txt").write_text("new")
        pathlib.Path("x/link").symlink_to("y")
        pathlib.Path("empty").rmdir()
        """,
    "renames": """
        os.replace("a.txt", "b.txt")
        open("b.txt", "a").write("the original under another name")
        os.rename("ckpt", "old")
        open("old/1/w.bin", "r+").write("edited")
        os.symlink("old", "ckpt")
        os.remove("latest")
        os.rename("old/2", "latest")
        with open("partial", "w") as file:
            os.replace("partial", "log.txt")
            file.write("written after the rename")
        os.rename("权重 1.bin", "away")
        os.rename("away", "权重 1.bin")
        """,
    "deletions": """
        shutil.rmtree("ckpt")
        pathlib.Path("ckpt").write_text("a file in a directory's place")
        os.unlink("a.txt")
        os.makedirs("a.txt/deep/er")
        os.rmdir("empty")
        os.mkfifo("empty")
        """,
    "attributes and links": """
        os.chmod("a.txt", 0o600)
        os.chmod("ckpt", 0o700)
        pathlib.Path("b.txt").touch()
        os.truncate("b.txt", 1)
        os.link("log.txt", "other")
        os.chmod("other", 0o600)
        open("other", "a").write("through a new link")
        open("linked.txt", "r+").write("through an old link")
        open("twin.txt", "w").write("and its twin")
        """,
    "shutil, tempfile and chdir": """
        shutil.copytree("ckpt", "empty", dirs_exist_ok=True)
        shutil.copy2("a.txt", "b.txt")
        os.chdir("latest")
        shutil.move("w.bin", "../1/w.bin")
        with tempfile.TemporaryDirectory(dir=".") as directory:
            subprocess.run(["dd", "if=../../a.txt", f"of={directory}/unseen", "status=none"])
        with tempfile.NamedTemporaryFile("w", dir="..", delete=False) as file:
            file.write("new")
        os.replace(file.name, "../../a.txt")
        """,
    "libraries": """
        import logging, pickle, sqlite3, numpy as np, safetensors.numpy
        logging.basicConfig(filename="log.txt")
        logging.error("a line")
        np.arange(9).tofile("a.txt")
        np.save("new", np.arange(9))
        mapped = np.memmap("b.txt", np.uint8)
        time.sleep(0.02)
        mapped[:] = 7
        safetensors.numpy.save_file({"w": np.ones(3)}, "latest/w.bin")
        database = sqlite3.connect("new.db")
        database.execute("pragma journal_mode=wal")
        database.execute("create table t (x)")
        assert pickle.loads(pickle.dumps([open, os.stat])) == [open, os.stat]
        os._exit(0)
        """,
    "children": """
        code = "import os; open('log.txt', 'a').write('a rank'); os.makedirs('ranks', exist_ok=True)"
        envs = None, {}, {"PYTHONPATH": "."}
        ranks = [subprocess.Popen([sys.executable, "-c", code], env=env) for env in envs]
        assert [rank.wait() for rank in ranks] == [0, 0, 0]
        with open("a.txt", "w") as file:
            child = subprocess.Popen("sleep 0.05; echo late", shell=True, stdout=file)
        child.wait()
        if os.fork() == 0:
            os.remove("b.txt")
            os._exit(0)
        os.wait()
        """,
    "commands": """
        os.system("mkdir -p x/y && cp -r ckpt x/y; rm -rf ckpt/* 2>/dev/null; echo new > a.txt")
        os.system("cd x && mv ../b.txt y/; ln -sfn x ../latest")
        subprocess.run(["cp", "../a.txt", "../log.txt"], cwd="empty")
        """,
}


@pytest.mark.parametrize("where", ["out", "far_out"])
@pytest.mark.parametrize("name", CHANGES)
def test_every_kind_of_change_is_made_and_then_undone(job, tmp_path, request, name, where):
    before, show = snapshot(job), f"\nos.chdir({str(job)!r}); os.system('ls -lR --full-time .')"
    printed, notices = launch(
        textwrap.dedent(CHANGES[name]) + show, job, out := request.getfixturevalue(where)
    )
    assert (snapshot(job), notices) == (before, [])
    assert name == "libraries" or printed.count(" 2001-") < len(before) - 1
    assert any((out / "base/written").rglob("*.txt")) or name == "deletions"
    assert where == "far_out" or (job / "linked.txt").samefile(job / "twin.txt")


@pytest.mark.parametrize("seed", [0, 4, 7, 13, 68])
def test_random_changes_work_as_by_hand_and_are_undone(job, tmp_path, request, seed):
    code = f"import runpy; sys.argv[1:] = [{seed}]; runpy.run_path({str(SCRIPTS / 'random_changes.py')!r})"
    by_hand, before = run(PYTHON, "-c", IMPORTS + code, cwd=fill(tmp_path / "by hand")).stdout, snapshot(job)
    assert launch(code, job, request.getfixturevalue("far_out" if seed % 2 else "out")) == (by_hand, [])
    assert snapshot(job) == before


@given(st.text("rm cv>&|;'\"*$()2\n\0", max_size=20))
def test_any_shell_line_is_split_without_an_error(line):
    assert all(words and all(words[1:]) for words in simple_commands(line, "/nowhere"))


def test_the_script_sees_its_own_changes_and_they_are_kept_within_the_budget(job, out):
    code = """
        open("log.txt", "a").write("more")
        open("a.txt", "w").write("x" * 100_000)
        os.rename("b.txt", "c.txt")
        print(open("log.txt").read(), os.path.getsize("a.txt"), os.path.exists("b.txt"))
        """
    assert launch(code, job, out, budget=50_000)[0] == "log.txt as it was\nmore 100000 False\n"
    written = out / "base/written" / job.relative_to("/")
    assert {p.name: p.read_text() for p in written.iterdir()} == {
        "log.txt": "log.txt as it was\nmore",
        "c.txt": "b.txt as it was\n",
    }
    assert not (written / "c.txt").samefile(job / "b.txt")


def test_a_file_that_is_never_closed_is_flushed_as_usual(job, out):
    code = """
        import gc
        class Logger:
            def __init__(self):
                self.itself, self.file = self, open("a.txt", "a")
                self.file.write("collected")
            def __del__(self):
                self.file.close()
        descriptors = os.listdir("/proc/self/fd")
        Logger()
        gc.collect()
        open("b.txt", "a").write("dropped")
        assert os.listdir("/proc/self/fd") == descriptors
        forgotten = open("log.txt", "a")
        forgotten.write("at exit")
        """
    before = snapshot(job)
    launch(code, job, out)
    ends = {path.read_text().splitlines()[1] for path in (out / "base/written").rglob("*.txt")}
    assert (ends, snapshot(job)) == ({"collected", "dropped", "at exit"}, before)


def test_nothing_is_copied_that_is_read_replaced_or_deleted(job, out):
    def check(files):
        kept = [path for path in next(out.glob(".script-files-*")).iterdir() if len(path.name) == 16]
        assert {path.stat().st_ino for path in kept} == inodes

    inodes = {(job / name).stat().st_ino for name in ("a.txt", "b.txt")}
    launch("open('log.txt').read(); open('a.txt', 'w'); os.remove('b.txt')" + PAUSE, job, out, check)


def test_a_launcher_that_replaces_pythonpath_in_another_file_is_covered(job, out):
    (job / "env.sh").write_text("export PYTHONPATH=.\n")
    before, command = (
        snapshot(job),
        ["bash", "-c", f". ./env.sh; {PYTHON} -c 'import os; os.remove(\"a.txt\")'"],
    )
    out.mkdir()
    with script_files.protect(out, out, 1e9, out) as files:
        assert run(*command, cwd=job, env=inject(ENV | files.variables, command, out)).returncode == 0
        assert not (job / "a.txt").exists()
    assert snapshot(job) == before


def test_a_download_stays(job, out, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    cache = tmp_path / "home/.cache/paddle/dataset"
    code = f"os.makedirs({str(cache)!r}); open('part', 'w').write('data'); os.rename('part', '{cache}/mnist')"
    assert (launch(code, job, out)[1], (cache / "mnist").read_text()) == ([], "data")


def test_another_process_keeps_its_changes(job, out):
    code = """
        import sqlite3
        log = open("log.txt", "a", buffering=1)
        log.write("the script's\\n")
        for name in ("a.txt", "b.txt", "latest/w.bin", "ckpt/1/w.bin"):
            pathlib.Path(name).write_text("the script's")
        held = open("权重 1.bin", "w")
        os.mkdir("made")
        sqlite3.connect("new.db").close()
        """
    after = "log.write('again\\n'); pathlib.Path('b.txt').write_text('again')"

    def meanwhile(files):
        for name in ("a.txt", "b.txt", "made/theirs", "untouched", "new.db", "next"):
            (job / name).write_text("theirs")
        (job / "next").replace(job / "权重 1.bin")
        (job / "ckpt/1/w.bin").unlink()
        (job / "ckpt/2/w.bin").chmod(0o600)
        with open(job / "log.txt", "a") as log:
            log.write("theirs\n")

    _, notices = launch(textwrap.dedent(code) + PAUSE + after, job, out, meanwhile)
    for name in ("a.txt", "b.txt", "made/theirs", "untouched", "new.db", "权重 1.bin"):
        assert (job / name).read_text() == "theirs"
    assert (job / "log.txt").read_text() == "log.txt as it was\ntheirs\n"
    assert not (job / "ckpt/1/w.bin").exists()
    changed_mode = job / "ckpt/2/w.bin"
    assert (changed_mode.read_text(), stat.S_IMODE(changed_mode.stat().st_mode)) == (
        "ckpt/2/w.bin as it was\n",
        0o600,
    )
    for name in ("a.txt", "b.txt", "ckpt/1/w.bin", "权重 1.bin"):
        original = out / "originals" / job.relative_to("/") / name
        assert original.read_text() == f"{name} as it was\n"
        assert any(str(original) in notice for notice in notices)


def test_a_file_that_cannot_be_kept_is_not_touched(job, out):
    (job / "large").write_bytes(b"x" * 200_000)
    before = snapshot(job)
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))  # as if the disk had no more room
        os.remove("a.txt")
        try:
            open("large", "r+").write("damage")
        except BaseException:
            os.truncate("large", 0)
        """
    with pytest.raises(InputError, match=r"before it changed .*large.*File too large"):
        launch(code, job, out)
    assert snapshot(job) == before


def test_a_script_that_deletes_out_is_stopped(job):
    before = snapshot(job)
    with pytest.raises(InputError, match="Choose an --out that it leaves alone"):
        launch("os.remove('a.txt'); shutil.rmtree('../out')", job, job.parent / "out")
    assert snapshot(job) == before


@pytest.mark.parametrize("look", ["open('a.txt').read()", "os.listdir('ckpt')", "os.path.exists('ckpt/3')"])
def test_two_launches_do_not_see_each_others_files(job, tmp_path, look):
    alone, before = launch(f"print({look})", job, tmp_path / "alone")[0], snapshot(job)
    with ThreadPoolExecutor() as pool:
        second = []

        def meanwhile(files):
            assert (
                launch("open('b.txt', 'w'); print(1)", job, tmp_path / "other")[0] == "1\n"
            )  # need not wait
            second.append(pool.submit(launch, f"print({look})", job, tmp_path / "second"))
            wait_until(lambda: any(b"waits" in log.read_bytes() for log in tmp_path.glob("second/.s*/log")))

        launch("open('a.txt', 'w'); os.mkdir('ckpt/3')" + PAUSE, job, tmp_path / "first", meanwhile)
        assert second[0].result()[0] == alone
    assert snapshot(job) == before


def test_of_two_launches_that_wait_for_each_other_one_is_stopped(job, tmp_path):
    before, second = snapshot(job), []
    with ThreadPoolExecutor() as pool:

        def meanwhile(files):
            second.append(pool.submit(launch, "open('b.txt', 'w'); open('a.txt')", job, tmp_path / "second"))
            wait_until(lambda: any(b"waits" in log.read_bytes() for log in tmp_path.glob("second/.s*/log")))

        with pytest.raises(script_files.FilesInUse, match=r"b\.txt"):
            launch("open('a.txt', 'w')" + PAUSE + "open('b.txt')", job, tmp_path / "first", meanwhile)
        second[0].result()
    assert snapshot(job) == before


def start_rotating(job, out):
    """Start the command, and return once its script is about to change the job."""
    (job.parent / "ready").unlink(missing_ok=True)
    (job.parent / "tmp").mkdir(exist_ok=True)
    command = subprocess.Popen(
        [BIN / "cinnbisect", "record", SCRIPTS / "rotate.py", "--profile", "static", "--out", out, "--force"],
        cwd=job,
        env=ENV | {"TMPDIR": str(job.parent / "tmp")},
        stderr=subprocess.DEVNULL,
    )
    wait_until(lambda: (job.parent / "ready").exists() or command.poll() is not None)
    assert command.poll() is None
    return command


def kill_everything(command):
    family = [psutil.Process(command.pid), *psutil.Process(command.pid).children(recursive=True)]
    for number in (signal.SIGSTOP, signal.SIGKILL):  # so that no guard sees the command die
        for process in family:
            process.send_signal(number)
    command.wait()
    wait_until(lambda: not any(is_alive(process.pid) for process in family))


def next_command(out):
    with claim(out, force=True):
        pass


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 24))]
)
def test_a_kill_at_any_moment_leaves_the_files_intact(job, request, seed):
    draw, before = random.Random(seed), snapshot(job)
    out = request.getfixturevalue(draw.choice(["out", "far_out"]))
    command = start_rotating(job, out)
    time.sleep(draw.expovariate(40))
    if seed % 4 == 0:
        kill_everything(command)
        next_command(out)
    else:
        # The second signal falls into the clean-up that the first began.
        for number in {1: ["SIGKILL"], 2: ["SIGINT", "SIGINT"], 3: ["SIGTERM", "SIGKILL"]}[seed % 4]:
            command.send_signal(signal.Signals[number])
            time.sleep(draw.uniform(0, 0.1))
        command.wait()
        wait_until(lambda: not [*out.glob(".script-files-*"), *job.parent.glob("tmp/cinnbisect-*")])
    assert snapshot(job) == before


def test_a_new_container_puts_the_files_back_but_spares_later_work(job, out, tmp_path, monkeypatch):
    before, command = snapshot(job), start_rotating(job, out)
    wait_until(lambda: b"saved" in (job / "log.txt").read_bytes())
    kill_everything(command)
    time.sleep(1.1)
    (job / "a.txt").write_text("later work")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another"))
    copy = shutil.copytree(out, tmp_path / "copy")
    with pytest.raises(InputError, match="was copied"):  # a journal from elsewhere could name any path
        next_command(copy)
    with pytest.raises(InputError, match="originals"):
        next_command(out)
    after = snapshot(job)
    assert after.pop("a.txt")[0] == b"later work"
    assert (out / "originals" / job.relative_to("/") / "a.txt").read_bytes() == before.pop("a.txt")[0]
    assert after == before
    run(BIN / "cinnbisect", "show", out, env={"TMPDIR": str(tmp_path / "tmp")})
    assert not list(tmp_path.glob("tmp/cinnbisect-*"))


def test_what_paddle_saves_is_undone(job, out):
    for name in ("ckpt/model.json", "ckpt/model.pdiparams", "ckpt/2/model.pdiparams", "old/model.pdiparams"):
        (job / name).parent.mkdir(exist_ok=True)
        (job / name).write_text("the user's export")
    before = snapshot(job)
    printed, notices = launch(f"import runpy; runpy.run_path({str(SCRIPTS / 'savers.py')!r})", job, out)
    assert (snapshot(job), notices, printed.endswith("saved all\n")) == (before, [], True)
    written = out / "base/written" / job.relative_to("/")
    assert (written / "log.txt").read_text().count("\n") == 3
    assert (written / "old/model.pdiparams").stat().st_size > 100


@pytest.mark.slow
def test_every_launch_resumes_from_the_users_checkpoint(tmp_path, out):
    job = shutil.copytree(FAULTS / "checkpoints", tmp_path / "job")
    shutil.copy(FAULTS / "kit.py", job)
    assert run(BIN / "python", "model.py", cwd=job, env={"LAST": "100"}).returncode == 0
    before = snapshot(job / "ckpt"), (job / "launches.txt").read_text()
    done = cinnbisect(
        "run", "model.py", "--profile", "profile.yaml", "--out", out, cwd=job, env={"LAST": "130"}
    )
    assert (done.returncode, report(out)["findings"][0]["sources"][0]["line"]) == (1, 22)
    assert (snapshot(job / "ckpt"), (job / "launches.txt").read_text()) == before
    starts = [path.read_text().splitlines()[1:] for path in out.rglob("launches.txt")]
    assert len(starts) >= 2
    assert all(lines == ["launch resumes at step 100"] for lines in starts)


@pytest.mark.slow
def test_a_slow_save_is_finished_and_then_undone(tmp_path, out):
    (tmp_path / "best.pdparams").write_bytes(bytes(15_000))
    cinnbisect("record", FAULTS / "killed_save/model.py", "--profile", "onednn", "--out", out, cwd=tmp_path)
    assert (tmp_path / "best.pdparams").read_bytes() == bytes(15_000)
    assert next(out.rglob("best.pdparams")).read_bytes() == b"x" * 15_000


def test_a_compiler_plugin_keeps_its_dumps_and_the_script_does_not_keep_its_files(tmp_path, out):
    (tmp_path / "dumps.py").write_text(
        "import os, pathlib\n"
        "def compile_program(program):\n"
        "    pathlib.Path('dump.new').write_text(str(program))\n"
        "    os.replace('dump.new', 'dump.txt')\n"
    )
    (tmp_path / "dumps.yaml").write_text("compiler: dumps.py:compile_program\n")
    (tmp_path / "train.py").write_text(
        "import paddle\n"
        "paddle.jit.to_static(paddle.nn.Linear(2, 2), full_graph=True)(paddle.ones([1, 2]))\n"
        "open('loss.txt', 'w').close()\n"
    )
    cinnbisect("record", "train.py", "--profile", "dumps.yaml", "--out", out, cwd=tmp_path)
    assert ((tmp_path / "dump.txt").exists(), (tmp_path / "loss.txt").exists()) == (True, False)
