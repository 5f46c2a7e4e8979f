"""Run tasks side by side, here or on a Dask cluster. Each gets a process, so that it can be limited."""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import itertools
import os
import pickle
import queue
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from cinnbisect.model.errors import InputError

CARDS = "CUDA_VISIBLE_DEVICES"
_DRIVERS_CARDS = Path("/proc/driver/nvidia/gpus")
_POLL_SECONDS = 0.25
_POLLS_PER_LISTING = 8  # to list the children of a process, psutil reads every process of the machine
_CLEAN_UP_SECONDS = 30  # for a task that is stopped to end its script and put the user's files back
_CONNECT_SECONDS = 15
# `python -m` would import from the user's directory first, where a `random.py` may lie.
_START = (
    "import sys; sys.path[0] = sys.argv[1]; from cinnbisect.runner.memory import tune; tune(); "
    "from cinnbisect.sweep.tasks import main; main()"
)


@dataclass(frozen=True)
class Limits:
    seconds: float
    memory: int | None  # by default, a share of the machine's
    flag: Path  # a file; when it goes, every task stops, on whichever machine it is
    directory: str = field(default_factory=os.getcwd)
    variables: dict[str, str] = field(default_factory=dict)


@dataclass
class TaskEnd:
    answer: bytes = b""  # the last line that the task wrote. It writes a better one as it learns more
    cut_short: str = ""  # why it did not finish
    seconds: float = 0.0


Pool = Callable[[Sequence[Any]], Iterator[tuple[int, TaskEnd]]]  # yields positions as their tasks end


def run_task(task: object, limits: Limits, side_by_side: int = 1) -> TaskEnd:
    if not (limits.flag.exists() and os.path.isdir(limits.directory)):
        raise InputError(
            f"a worker cannot see {limits.flag.parent} or {limits.directory}. "
            "Run the sweep in a directory, and with an --out, that all workers have under the same path."
        )
    command = [sys.executable, "-c", _START, str(Path(__file__).parents[2])]
    memory, started = limits.memory or psutil.virtual_memory().total * 0.8 / side_by_side, time.monotonic()
    with tempfile.TemporaryFile() as answers, tempfile.TemporaryFile() as errors:
        env, pipe = os.environ | limits.variables, subprocess.PIPE
        # The task ends itself when its input closes, so it cannot outlive this process.
        with subprocess.Popen(
            command, 0, None, pipe, answers, errors, cwd=limits.directory, env=env, start_new_session=True
        ) as process:
            assert process.stdin is not None
            with contextlib.suppress(BrokenPipeError):
                pickle.dump(task, process.stdin)
            why = _wait(process, limits, memory)
            process.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_CLEAN_UP_SECONDS)
            process.kill()
        if process.returncode and not why:
            why = f"cinnbisect itself ended with status {process.returncode}: {os.fsdecode(_last(errors))}"
        return TaskEnd(_last(answers), why, round(time.monotonic() - started, 2))


def _last(file: Any) -> bytes:
    file.seek(0)
    return next((line.strip() for line in reversed(file.readlines()) if line.endswith(b"\n")), b"")


def _wait(process: subprocess.Popen[bytes], limits: Limits, memory: float) -> str:
    deadline, root = time.monotonic() + limits.seconds, psutil.Process(process.pid)
    members: list[psutil.Process] = []
    for poll in itertools.count():
        if not limits.flag.exists():
            break
        time.sleep(_POLL_SECONDS)
        if process.poll() is not None:
            return ""
        if time.monotonic() > deadline:
            return f"it took more than {limits.seconds:g} s, which is the --case-timeout"
        with contextlib.suppress(psutil.Error):  # one of them has just ended
            if poll % _POLLS_PER_LISTING == 0 or not all(member.is_running() for member in members):
                members = [root, *root.children(recursive=True)]
            # The first sum counts shared pages again for each process. The second does not, but is slow.
            over = sum(member.memory_info().rss for member in members) > memory
            if over and sum(member.memory_full_info().pss for member in members) > memory:
                return f"it took more than {memory / 1e6:,.0f} MB, which is the limit of --memory"
    return "the sweep was interrupted"


def cards() -> list[str]:
    if CARDS in os.environ:
        return [card.strip() for card in os.environ[CARDS].split(",") if card.strip() not in ("", "-1")]
    return [str(number) for number, _ in enumerate(_DRIVERS_CARDS.glob("*"))]


@contextlib.contextmanager
def local_pool(jobs: int, limits: Limits) -> Iterator[Pool]:
    """A single job sees every card, so that a case may use several."""
    free: queue.SimpleQueue[dict[str, str]] = queue.SimpleQueue()
    places = [{CARDS: card} for card in cards()[:jobs] if jobs > 1] or [{}] * jobs
    for place in places:
        free.put(place)

    def on_a_free_card(task: object) -> TaskEnd:
        place = free.get()
        try:
            return run_task(task, dataclasses.replace(limits, variables=place), len(places))
        finally:
            free.put(place)

    def run(tasks: Sequence[Any]) -> Iterator[tuple[int, TaskEnd]]:
        futures = {threads.submit(on_a_free_card, task): number for number, task in enumerate(tasks)}
        for future in concurrent.futures.as_completed(futures):
            yield futures[future], future.result()

    threads = concurrent.futures.ThreadPoolExecutor(len(places))
    try:
        yield run
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        limits.flag.unlink(missing_ok=True)
        threads.shutdown()


@contextlib.contextmanager
def dask_pool(address: str, limits: Limits, progress: Callable[[str], None]) -> Iterator[Pool]:
    """Dask itself gives the task of a lost worker to another."""
    try:
        import distributed
    except ImportError as error:
        raise InputError("--scheduler needs Dask. Install it with: pip install 'cinnbisect[dask]'") from error
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot reach a Dask scheduler at {address}: {error}. Check the address."
        ) from error
    flags = {name: value for name, value in os.environ.items() if name.startswith("FLAGS_")}
    limits = dataclasses.replace(limits, variables=flags)

    def run(tasks: Sequence[Any]) -> Iterator[tuple[int, TaskEnd]]:
        if not client.nthreads():
            progress(f"waiting for a worker to join {address}\n")
        futures = {client.submit(run_task, task, limits, pure=False): n for n, task in enumerate(tasks)}
        for future in distributed.as_completed(futures, loop=client.loop):
            try:
                end = future.result()
            except distributed.KilledWorker:
                end = TaskEnd(cut_short="each worker that ran it was lost")
            except (concurrent.futures.CancelledError, ImportError) as error:
                raise InputError(
                    f"the cluster at {address} failed: {error!r}. Check that the scheduler is up and that "
                    "its workers have cinnbisect, then repeat the command with the same --out to resume."
                ) from error
            yield futures.pop(future), end
            future.release()  # or the loss of the worker that holds the answer would run the task again

    try:
        yield run
    finally:
        limits.flag.unlink(missing_ok=True)
        client.close()
