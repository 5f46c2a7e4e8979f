"""What the watch holds of one call, from just before it runs until its backward pass is over."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ..common.labels import STATE
from ..pir import ir
from ..recording.writer import CallWriter
from .execution import Results, Snapshot, Tensors, checksum, read_all
from .inner_values import InnerValues
from .program import Rerun, WatchedProgram


@dataclass(eq=False)
class WatchedCall:
    program: WatchedProgram
    step: int
    turn: int  # counts the compiled calls of a step
    inputs: Tensors  # the script's own
    snapshot: Snapshot
    comparable: bool
    chosen: bool  # otherwise it is checked only if its results jump
    is_due: bool  # the ledger must account for it
    writer: CallWriter | None = None  # if it is recorded
    checksums: dict[str, int] = field(default_factory=dict)  # of the tensors that the snapshot shares
    earlier: dict[str, tuple[Any, ir.Copy]] = field(default_factory=dict)  # the last call's outputs
    outputs: Tensors = field(default_factory=dict)
    after_forward: Results = field(default_factory=dict)
    reference: Rerun | None = None  # waits for the backward pass
    inner: InnerValues | None = None  # if its tensors are too large to keep
    differs: bool = False  # in any bit

    def read(self) -> Results:
        """Return the outputs, and what the call has left in its inputs."""
        own = {label: tensor for label, tensor in self.inputs.items() if label not in self.snapshot.shared}
        return read_all(self.outputs) | read_all(own, STATE)

    def written_parameters(self) -> list[str]:
        return [label for label, known in self.checksums.items() if checksum(self.inputs[label]) != known]
