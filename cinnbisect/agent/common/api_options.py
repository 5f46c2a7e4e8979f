"""What the command and the tracer of API calls must agree on."""

from __future__ import annotations

from dataclasses import dataclass, field

TRACE_FORMAT = 1
MARKER = "trace.json"


@dataclass
class TraceOptions:
    out: str
    steps: list[list[int]]  # inclusive ranges
    real_data: bool = True
    unique: bool = True
    targets: list[str] = field(default_factory=list)  # patterns; none means every API
    ignored: list[str] = field(default_factory=list)
    budget: float = float("inf")

    def records(self, step: int) -> bool:
        return any(first <= step <= last for first, last in self.steps)
