"""Find the kernel in which a compiled program failed. Its error seldom says, and a segfault never does."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from cinnbisect.agent.common.error_source import DECOMPOSING
from cinnbisect.agent.common.error_text import is_device_fault
from cinnbisect.agent.common.status import COMPILING, RUNNING_BACKWARD
from cinnbisect.analysis.align.by_names import kernels_at, ops_behind
from cinnbisect.analysis.verdict import has_crashed
from cinnbisect.formats import run_files
from cinnbisect.model.graph import Node
from cinnbisect.model.run import RunInfo
from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.runner.executor_log import LOG_EACH_KERNEL, ExecutorLog
from cinnbisect.runner.launch import Launch, record
from cinnbisect.runner.options import NO_WATCH

_HANG_SECONDS = 15  # in one call; it is known to hang, so this only has to outlast the kernels before it
_DAMAGED_HEAP = (
    "no kernel is named: malloc found the heap damaged, and the code that was running then need not be "
    "what wrote past the end of a buffer"
)


def locate_crash(run: Path, launch: Launch, out: OutDir) -> None:
    """If ``launch`` failed in a compiled program, repeat it, and write which kernel into ``run``."""
    stored = run_files.read(run / "launch.json", run, run_files.LaunchFile)
    info = stored.info
    if not (has_crashed(info) and _may_be_in_a_kernel(info)):
        return
    if info.damaged_heap:
        info.notices.append(_DAMAGED_HEAP)
    else:
        _repeat(launch, info, out)
    run_files.write(run / "launch.json", stored)


def _repeat(launch: Launch, info: RunInfo, out: OutDir) -> None:
    launch.progress("running the script again, to see in which kernel it fails\n")
    log = ExecutorLog()
    launch = launch.replace(
        directory=out.renew("again"),
        profile=launch.profile.replace(env=launch.profile.env | LOG_EACH_KERNEL),
        budget=0,
        reader=log.read,
    )
    if info.ending == "timeout":
        launch = launch.replace(spin_seconds=_HANG_SECONDS, users_timeout=False)
    if info.late_step is not None:  # a program is stored only in a step that is recorded
        launch = launch.replace(steps=((info.late_step, info.late_step),), watch_limit=NO_WATCH)
    try:
        again = record(launch).info
        if again.damaged_heap:
            info.notices.append(_DAMAGED_HEAP)
        elif again.ending != info.ending:
            info.notices.append(
                "no kernel is named, since the script did not fail in the same way when its kernels ran one "
                "at a time. That points to a race, or to memory that was damaged earlier"
            )
        elif again.activity and (started := log.up_to_failure()):
            suspects = list(_suspects(launch.directory, started))
            _name_kernel(info, started, [s for s in suspects if _was_running(s[0], again)] or suspects)
    finally:
        out.remove(launch.directory)


def _may_be_in_a_kernel(info: RunInfo) -> bool:
    """A card reports a kernel's fault late, when the script may be anywhere."""
    compiling = info.activity.startswith((COMPILING, DECOMPOSING)) or info.activity.endswith("_pass")
    return (bool(info.activity) and not compiling) or is_device_fault(info.error)


def _suspects(run: Path, started: list[str]) -> Iterator[tuple[Node, list[Node]]]:
    """Yield each kernel that fits the log, with its ops. Programs that begin alike give several."""
    for path in sorted(run.glob("processes/*/program-*[0-9].json")):
        program = run_files.read(path, run, run_files.ProgramFile)
        kernels = program.kernels or program.ops
        for index in kernels_at(kernels, started):
            yield kernels.nodes[index], ops_behind(program.ops, kernels, index)


def _was_running(kernel: Node, info: RunInfo) -> bool:
    """The log does not tell a program's halves apart, and both may begin with a generated kernel."""
    is_known = info.activity.startswith("running")
    return not is_known or kernel.block.startswith("backward") == (info.activity == RUNNING_BACKWARD)


def _name_kernel(info: RunInfo, started: list[str], suspects: list[tuple[Node, list[Node]]]) -> None:
    info.failed_kernel = suspects[0][0].name if suspects else started[-1]
    info.failed_functions = list(dict.fromkeys(kernel.function for kernel, _ in suspects if kernel.function))
    names = (list(kernel.members) or [op.name for op in ops] for kernel, ops in suspects)
    info.failed_group = max(names, key=len, default=[])
    info.failed_group_sources = list(
        dict.fromkeys(op.source for _, ops in suspects for op in ops if op.source)
    )
