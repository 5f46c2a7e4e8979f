"""Open a run directory."""

from __future__ import annotations

import hashlib
import re
import zlib
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

from cinnbisect.agent.common.cinn_dump import DumpError
from cinnbisect.agent.common.compare import Comparison
from cinnbisect.agent.common.eager_format import EAGER_WATCH_FILE
from cinnbisect.agent.common.settings import CURE_FILE, WATCH_FILE
from cinnbisect.agent.common.watch import CureTrials, Watch, WatchFile
from cinnbisect.formats import run_files
from cinnbisect.formats.kernel_bodies import read_bodies
from cinnbisect.formats.run_files import (
    MARKER,
    RUN_FORMAT,
    CallFile,
    LaunchFile,
    Marker,
    ProcessFile,
    ProgramFile,
    damaged,
)
from cinnbisect.formats.tensor_files import TensorFile, TensorFiles, verify
from cinnbisect.model.errors import InputError
from cinnbisect.model.run import Call, Ending, Program, Run
from cinnbisect.model.tensor import DTYPES, UnkeptTensor

_PROCESS = re.compile(r"rank-(\d{1,9})\.(\d{1,9})")
_WORST_FIRST: tuple[Ending, ...] = ("failed", "timeout", "incomplete", "stopped", "finished")


@dataclass(eq=False)
class StoredRun(Run):
    files: list[TensorFile] = field(default_factory=list)
    call_names: list[str] = field(default_factory=list)  # "process/call", in step with `calls`


def is_run(path: Path) -> bool:
    return (path / MARKER).is_file()


def verify_runs(*runs: StoredRun) -> None:
    verify(file for run in runs for file in run.files)


def open_run(path: Path) -> StoredRun:
    """Read a run's graphs and indexes. Tensors are read when they are used."""
    _check_format(path)
    launches = [run_files.read(file, path, LaunchFile) for file in sorted(path.glob("launch*.json"))]
    if not launches:
        raise damaged(path / "launch.json", "it is missing")
    info = min((launch.info for launch in launches), key=lambda info: _WORST_FIRST.index(info.ending))
    info.path = str(path.absolute())
    reader = _RunReader(path, StoredRun(info))
    listed = {name for launch in launches for name in launch.processes}
    present = {entry.name for entry in path.glob("processes/rank-*")}
    for name in sorted(listed | present, key=lambda name: _numbers(name, path)):
        # A process that was killed as it claimed its directory has left it empty.
        if name in listed or (path / "processes" / name / "process.json").exists():
            reader.add_process(name)
    if present - listed and info.ending in ("finished", "stopped"):
        info.ending, info.detail = "incomplete", f"no launch file accounts for {min(present - listed)}"
    return reader.finish()


def _check_format(path: Path) -> None:
    if not path.is_dir():
        raise InputError(f"{path} is not a directory. Give one that `cinnbisect record` or `run` wrote.")
    if not is_run(path):
        inner = ", ".join(str(marker.parent) for marker in sorted(path.glob(f"*/{MARKER}")))
        hint = (
            f"It holds these runs: {inner}"
            if inner
            else "Give a directory that `cinnbisect record` or `run` wrote."
        )
        raise InputError(f"{path} is not a run: it has no {MARKER}. {hint}")
    version = run_files.decode(
        path / MARKER, run_files.read_bytes(path / MARKER, path), Marker, False
    ).cinnbisect_run
    if version != RUN_FORMAT:
        raise InputError(
            f"{path} has run format {version}, and this release reads {RUN_FORMAT}. Upgrade cinnbisect."
        )


def _numbers(name: str, root: Path) -> tuple[int, int]:
    found = _PROCESS.fullmatch(name)
    if found is None:
        raise damaged(root / "processes", f"{name!r} is not the name of a process")
    return int(found[1]), int(found[2])


def _ledger_of(file: WatchFile) -> Watch:
    return Watch(**{entry.name: getattr(file, entry.name) for entry in fields(Watch)})


class _RunReader:
    def __init__(self, root: Path, run: StoredRun) -> None:
        self._root, self._run = root, run
        self._tensors = TensorFiles(run_files.inside(root / "tensors", root))
        self._programs: dict[bytes, Program] = {}  # by content, so that ranks share their groups
        self._processes: list[ProcessFile] = []

    def add_process(self, name: str) -> None:
        directory, (rank, number) = self._root / "processes" / name, _numbers(name, self._root)
        process = run_files.read(directory / "process.json", self._root, ProcessFile)
        self._processes.append(process)
        programs: dict[int, Program] = {}
        first = len(self._run.calls)
        for index in range(process.calls):
            path = directory / f"call-{index}.json"
            call = run_files.read(path, self._root, CallFile)
            if call.program not in programs:
                programs[call.program] = self._program(directory / f"program-{call.program}.json")
            tensors = {value: self._tensors.open(entry, path) for value, entry in call.tensors.items()}
            for value, seen in call.compared.items():
                if seen.dtype not in DTYPES:
                    raise damaged(path, f"it has a tensor of the unknown dtype {seen.dtype!r}")
                tensor = tensors.setdefault(value, UnkeptTensor(seen.dtype, seen.shape, seen.rms))
                tensor.rms = seen.rms if tensor.rms is None else tensor.rms
                tensor.compared = seen.differs | {
                    base: Comparison(True, seen.dtype, seen.shape, error, base_rms=seen.rms)
                    for base, error in seen.agrees.items()
                }
            self._run.calls.append(
                Call(programs[call.program], tensors, call.step, rank, number, call.watched, call.rerun)
            )
            self._run.call_names.append(f"{name}/{index}")
        if (directory / WATCH_FILE).exists():
            self._add_watch(directory, rank, first)
        else:
            self._run.lacks_a_watch |= any(call.watched for call in self._run.calls[first:])
        if (directory / EAGER_WATCH_FILE).exists():
            found = run_files.read(directory / EAGER_WATCH_FILE, self._root, WatchFile)
            self._run.eager_watches.append(_ledger_of(found))
            self._run.eager_symptoms += [replace(symptom, rank=rank) for symptom in found.symptoms]

    def _add_watch(self, directory: Path, rank: int, first: int) -> None:
        """``first`` is the position of the process's first call."""
        path, calls = directory / WATCH_FILE, self._run.calls[first:]
        found = run_files.read(path, self._root, WatchFile)
        if found.compares:
            self._run.watches.append(_ledger_of(found))
        for call in calls:
            graph = call.program.kernels
            call.overwrites = [entry for entry in found.overwrites if entry.key == call.program.key]
            if not all(
                0 <= e.writer < len(graph.nodes) and 0 <= e.value < len(graph.values) for e in call.overwrites
            ):
                raise damaged(path, "it refers to a kernel or a value that does not exist")
        if (symptom := found.symptom) is not None:
            symptom.rank = rank
            self._run.symptoms.append(symptom)
            if symptom.call is not None:
                if not 0 <= symptom.call < len(calls):
                    raise damaged(path, "it refers to a call that does not exist")
                call, symptom.call = calls[symptom.call], first + symptom.call
                call.symptom = symptom
                if (directory / CURE_FILE).exists():
                    call.cure = run_files.read(directory / CURE_FILE, self._root, CureTrials)

    def _program(self, path: Path) -> Program:
        content = run_files.read_bytes(path, self._root)
        stored = run_files.decode(path, content, ProgramFile)
        replay = None if stored.replay_crc32 is None else path.with_suffix(".pir.json")
        if replay is not None and zlib.crc32(run_files.read_bytes(replay, self._root)) != stored.replay_crc32:
            raise damaged(replay, "its checksum does not match")
        kernels = stored.kernels or stored.ops
        flaw = stored.ops.flaw() or (stored.kernels and stored.kernels.flaw())
        if not flaw and any(
            not 0 <= (node.op or node.was or 0) < max(len(stored.ops.nodes), 1) for node in kernels.nodes
        ):
            flaw = "a kernel refers to an op that does not exist"
        if flaw:
            raise damaged(path, flaw)
        identity = hashlib.sha256(
            content.partition(b'"data":')[2].rpartition(b'"replay_values"')[0] or content
        )
        if identity.digest() not in self._programs:
            program = Program(stored.key, stored.name, stored.ops, kernels, replay and replay.absolute())
            try:
                program.bodies = read_bodies(path, self._root, stored)
                program.bodies_are_ordered = bool(stored.dump_crc32)
            except DumpError as error:
                self._run.info.notices.append(
                    f"CINN's dump beside {path} was not used ({error}), so kernels were judged as black boxes"
                )
            self._programs[identity.digest()] = program
        return self._programs[identity.digest()]

    def finish(self) -> StoredRun:
        info, processes = self._run.info, self._processes
        due = [process.counts["due_calls"] for process in processes if "due_calls" in process.counts]
        self._run.due_calls = sum(due) if due else None
        for first in processes[:1]:
            info.commit = first.commit
            info.paddle, info.device, info.python, info.flags = (
                first.paddle,
                first.device,
                first.python,
                first.flags,
            )
        notices = [*info.notices, *(text for process in processes for text in process.notices)]
        eager, compiled, skipped = (
            sum(process.counts.get(name, 0) for process in processes)
            for name in ("eager_ops", "compiled_ops", "skipped_calls")
        )
        if eager and compiled:
            share = eager / (eager + compiled)
            notices.append(
                f"{eager} ops ({share:.0%}) of the to_static functions ran eagerly and were never compiled"
            )
        if skipped and not self._run.watches:
            notices.append(
                f"{skipped} calls were skipped: only a program's first calls in a step are recorded"
            )
        info.notices = list(dict.fromkeys(notices))
        self._run.files = list(self._tensors.files.values())
        return self._run
