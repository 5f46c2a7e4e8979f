"""Have Paddle's executor log each kernel that it starts on, and read which one it never finished.

This works alike for an exception, a segfault and a hang, and needs no change to the program.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, field

LOG_EACH_KERNEL = {
    "GLOG_vmodule": "pir_interp*=6",  # Paddle frees a GLOG_ value of 16 bytes or more twice as it exits
    "FLAGS_new_executor_sequential_run": "1",
    # A card reports a kernel's illegal access at some later call, unless each launch is waited for.
    "CUDA_LAUNCH_BLOCKING": "1",
    "FLAGS_benchmark": "1",
}

_EVENT = re.compile(
    rb"\] (?P<enter>Build Instructions for pir|Multi Thread Run Instruction List|Tracing Instruction List)"
    rb"|\] (?P<leave>Done (?:BuildInstruction|MultiThreadRunInstructionList|TraceRunInstructionList))$"
    rb"|\] Build Instruction for op: (?P<building>\d{1,9})$"
    rb"|\] process (?P<built>\w+\.\w+)$"
    rb"|^(?P<edge>begin|done): RunInstructionBase OP id:(?P<id>\d{1,9}) name:(?P<name>[\w.]+)",
    re.M,
)
_LINE_BYTES = 1 << 10  # of a line's start, in which any event lies


@dataclass
class _Block:
    """One pass of the executor over a block of kernels: it first prepares them all, and then runs them."""

    names: dict[int, str] = field(default_factory=dict)  # by position
    open: list[int] = field(default_factory=list)


class ExecutorLog:
    """Takes the log as it is written, since a large model's is far too long to keep."""

    def __init__(self) -> None:
        self._rest = b""
        self._blocks: list[_Block] = []  # a branch or a loop runs inside the block that holds it

    def read(self, piece: bytes) -> None:
        lines, _, rest = (self._rest + piece).rpartition(b"\n")
        self._rest = rest[:_LINE_BYTES]
        for event in _EVENT.finditer(lines):
            if event["enter"]:
                self._blocks.append(_Block())
            elif event["leave"]:
                del self._blocks[-1:]
            elif self._blocks:
                self._note(event, self._blocks[-1])

    @staticmethod
    def _note(event: re.Match[bytes], block: _Block) -> None:
        if event["building"]:
            block.open = [int(event["building"])]
        elif event["built"]:
            block.names.update(dict.fromkeys(block.open, event["built"].decode()))
        elif event["edge"] == b"begin":
            block.names[int(event["id"])] = event["name"].decode()
            block.open.append(int(event["id"]))
        else:
            block.open = [position for position in block.open if position != int(event["id"])]

    def up_to_failure(self) -> list[str]:
        """Return the kernels of the unfinished block, in order, up to the one that was not finished."""
        block = self._blocks[-1] if self._blocks else _Block()
        last = max(block.open, default=-1)
        return [block.names[n] for n in sorted(block.names) if n <= last] if last in block.names else []
