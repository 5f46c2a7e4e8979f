"""The two recordings of a model, addressed by the ids in its JSON file, and held against the Predictor."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

from cinnbisect.agent.common.model_plan import NUMBERS
from cinnbisect.formats.run_dir import open_run
from cinnbisect.model.result import Finding, Group, Result
from cinnbisect.model.run import Call
from cinnbisect.model.tensor import Tensor
from cinnbisect.numerics.compare import compare
from cinnbisect.probe.judge import Answer
from cinnbisect.probe.predictor import Prediction


class Recorded:
    """One call of each run: that of the first finding, or else the first."""

    def __init__(self, result: Result, directory: Path) -> None:
        self._result = result
        self._index = result.findings[0].call if result.findings else 0
        self._other = open_run(Path(result.other.path)).calls[self._index]
        self.step = self._other.step
        self._base = next(call for call in open_run(Path(result.base.path)).calls if call.step == self.step)
        # Decomposition replaces the model's ops, so the file's ids name none of the values of such a base.
        numbers = {} if result.base.settings.get("prim") else json.loads((directory / NUMBERS).read_bytes())
        self._numbers: dict[int, int] = {int(key): number for key, number in numbers.items()}
        self._ids = {number: key for key, number in reversed(self._numbers.items())}

    def shows_in(self, answer: Answer, found: Prediction) -> tuple[bool | None, str]:
        """Say whether the Predictor has the finding. Only the same wrong outputs prove it the same fault."""
        wrong = _outputs(self._other)
        if self._same(_outputs(self._base), wrong):
            return (
                None,
                "the finding does not reach the outputs on these inputs, so the Predictor cannot show it",
            )
        if answer.outcome == "agrees":
            return False, "the finding does not show there"
        if self.step < len(found.outputs) and self._same(wrong, found.outputs[self.step]):
            return True, "the finding shows there, with the same wrong outputs"
        return None, "it is wrong there too, but in another way, so the cause may be another"

    def _same(self, left: Sequence[Tensor | None], right: Sequence[Tensor | None]) -> bool:
        agreeing = (a and b and compare(a, b, self._result.tolerance).agrees for a, b in zip(left, right))
        return len(left) == len(right) and all(agreeing)

    def ids_of(self, finding: Finding) -> dict[str, list[int]]:
        """Return the ids that a finding's ops read and compute, and that of its wrong output."""
        nodes = [self._base.program.ops.nodes[index] for index in finding.op_nodes]
        parts: dict[str, Sequence[int | None]] = {
            "reads": [pair.base_value for pair in finding.feeds],
            "computes": [value for node in nodes if node.kind != "constant" for value in node.outputs],
            "wrong": [finding.value.base_value] if finding.value else [],
        }
        return {part: [self._ids[n] for n in numbers if n in self._ids] for part, numbers in parts.items()}

    def group_of(self, identity: int) -> Group | None:
        node = self._base.program.ops.producers.get(self._numbers.get(identity, -1))
        return next((group for group in self._result.groups if node in group.op_nodes), None)

    def pair(self, identity: int) -> tuple[Tensor, Tensor] | None:
        """Return a value as each run computed it, if both kept its elements."""
        number, program = self._numbers.get(identity, -1), self._base.program
        base = self._base.tensors.get(number) if program.kernels is program.ops else None
        if base is None or not base.stored:
            return None
        for label, value in self._other.program.kernels.inputs.items():
            given = self._other.tensors.get(value)
            if program.ops.inputs.get(label) == number and given is not None and given.stored:
                return base, given
        for group in self._result.groups:
            for found in (pair for pair in group.outputs if pair.base_value == number):
                other = self._other.tensors.get(found.value)
                if other is not None and other.stored and self._is_itself(group, base, other):
                    return base, other
        return None

    def _is_itself(self, group: Group, base: Tensor, other: Tensor) -> bool:
        """Say whether ``other`` is the base's value itself, and not its negation or a reshape of it.

        The walk pairs those too. They differ from the base's value by more than the error that it measured.
        """
        error = compare(base, other, self._result.tolerance).error
        checks = (check for check in group.checks if check.call == self._index)
        return any(check.error is None or error <= check.error for check in checks)


def _outputs(call: Call) -> list[Tensor | None]:
    outputs = call.program.kernels.outputs
    return [call.tensors.get(value) for label, value in outputs.items() if label.startswith("output:")]


def relate(answer: Answer, found: Prediction, result: Result, recorded: Recorded | None) -> Answer:
    """Return the Predictor's answer, with what it says about the Executor's ``result``."""
    if result.verdict == "crash" and answer.outcome != "unknown":
        shows: bool | None = answer.outcome == "crashes"
        relation = "it fails there too" if shows else "the crash does not show there"
    elif result.findings and recorded is not None and answer.outcome in ("agrees", "differs"):
        shows, relation = recorded.shows_in(answer, found)
    else:
        return answer
    return answer.replace(shows_finding=shows, text=f"{relation}: {answer.text}")
