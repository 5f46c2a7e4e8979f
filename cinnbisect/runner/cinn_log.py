"""Read what CINN logs about a failure. Its exception says only that compiling failed."""

from __future__ import annotations

import os
import re
from urllib.parse import unquote_to_bytes

from cinnbisect.agent.common.error_text import error_line
from cinnbisect.agent.common.settings import SOURCE_MARK
from cinnbisect.model.graph import Source
from cinnbisect.runner.stacks import source_at

# With these, CINN compiles one group after another, and logs each as it starts on it. The pattern stands for
# `compilation_task` and `pir_compiler`: Paddle frees a GLOG_ value of 16 bytes or more twice as it exits.
LOG_EACH_GROUP = {"FLAGS_cinn_compile_thread_num": "1", "GLOG_vmodule": "*compil*=5"}

# As in "E0101 12:00:00.000000  1234 multi_threading.cc:101] ": a level, a thread, and a place in the source.
# It may start in the middle of a line that LLVM left unfinished.
_ENTRY = re.compile(r"([IWEF])\d{4,8} [\d:.]+ +(\d+) ([\w.]+):\d+\] ")
_PYTHONS_REPORT = re.compile(r"^(Traceback \(most recent|terminate called|\*\*\* Check failure)", re.M)
# What follows a second colon is the instruction, which changes with every cut of the program.
_LLVM_ERROR = re.compile(r"^LLVM ERROR: [^:\n]{1,200}", re.M)
_OP = re.compile(r'= "?((?:pd_op|cinn_op)\.\w+)')
_MARK = re.compile(rf'{SOURCE_MARK}:"([^"]+)%3A(\d{{1,9}})"')


def _entries(log: str) -> list[tuple[str, int, str, str]]:
    """Return the level, thread, file and text of each. A text runs up to the next entry."""
    parts = _ENTRY.split(log)[1:]
    return [(parts[n], int(parts[n + 1][:20]), parts[n + 2], parts[n + 3]) for n in range(0, len(parts), 4)]


def cause(log: str) -> str:
    """Return the error that CINN's thread pool caught and only logged, a failed check, or LLVM's error."""
    for level, _, file, text in reversed(_entries(log)):
        if level == "F" or (level, file) == ("E", "multi_threading.cc"):
            return error_line(_PYTHONS_REPORT.split(text)[0].removeprefix("Parallel compile error "))
    return found[0] if (found := _LLVM_ERROR.search(log)) else ""


def unfinished_group(log: str, pid: int) -> tuple[list[str], list[Source]]:
    """Return the ops and lines of the group that a process was compiling under ``LOG_EACH_GROUP``."""
    for _, thread, _, text in reversed(_entries(log)):
        if thread == pid and text.startswith("Finished compiling"):
            break
        if thread == pid and text.startswith("Begin to lowering group"):
            ops = [name for name in _OP.findall(text) if name != "cinn_op.yield_store"]
            marks = {(os.fsdecode(unquote_to_bytes(file)), int(line)) for file, line in _MARK.findall(text)}
            return ops, [source_at(file, line) for file, line in sorted(marks)]
    return [], []
