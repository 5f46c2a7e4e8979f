"""Judge one output: against the base run first, and by replay where the two runs differ."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from cinnbisect.agent.common import agreement
from cinnbisect.agent.common.compare import Comparison, Tolerance
from cinnbisect.analysis.align.subgraphs import Cut
from cinnbisect.model.errors import ReplayError
from cinnbisect.model.reasons import Code, Reason
from cinnbisect.model.result import Proof, Status
from cinnbisect.model.run import Program
from cinnbisect.model.tensor import ArrayTensor, Tensor, is_inexact
from cinnbisect.numerics import rounding
from cinnbisect.numerics.compare import compare, limits, rms_of, widen
from cinnbisect.numerics.run_body import replay_body

# Without replay, a group is blamed only if it multiplies its inputs' error by this much. Healthy
# normalizations and softmaxes reach about 30.
AMPLIFICATION = 100
# An output no larger than this many rounding steps of its inputs is what is left when terms cancel. In half
# precision that would be a tenth of the inputs and more, so the share has a limit of its own.
CANCELLATION_STEPS, MAX_CANCELLATION_SHARE = 100, 1e-2
THREADED_ELEMENTS = 1 << 16  # below this, two threads mostly wait for the interpreter lock
MARGIN = 10  # drift alone carries an output past the tolerance, but seldom past this many times it
# Where this share of a larger output is off, the experiments on rounding look at a sample of it.
LARGE_ELEMENTS, PLAINLY_WRONG = 1 << 18, 0.1
# Once the same ops were plainly wrong this often, or once on a large output, those proofs speak for the rest.
ENOUGH_PROOFS = 3

_SUMS = (".sum", ".mean", ".reduce_sum", ".p_norm", ".squared_l2_norm")
UNEXPLAINED = "it differs for no known reason"


class Replayer(Protocol):
    def __call__(
        self, program: Program, feeds: Mapping[int, Tensor], wanted: Sequence[int], wide: bool
    ) -> dict[int, Tensor]:
        """Compute values of ``program.ops``, in float64 if ``wide``. Raise ``ReplayError`` if that fails."""


@dataclass
class Ruling:
    status: Status
    reason: Reason | None = None  # set when it could not be judged
    comparison: Comparison | None = None
    proof: Proof | None = None
    confirmed: bool = False
    sides: tuple[Tensor, Tensor] | None = None  # what replay gave, and what the kernel gave


class Judge:
    """Holds the base run's side of one call."""

    def __init__(
        self,
        program: Program,
        base: Mapping[int, Tensor],
        tolerance: Tolerance,
        replayer: Replayer | None,
    ) -> None:
        self._replay_tolerance = tolerance  # how closely a replay must reproduce the base run
        self._is_strict = self._ranks = False
        self._plainly_wrong: Counter[tuple[str, ...]] = Counter()  # the ops whose outputs were proven so
        self.program, self.base, self.tolerance, self._replayer = program, base, tolerance, replayer
        self._compared: dict[tuple[int, Tensor], Comparison] = {}

    @property
    def can_replay(self) -> bool:
        return self._replayer is replay_body or (
            self._replayer is not None and self.program.replay is not None
        )

    def strict(self, ranks: bool) -> Judge:
        """Return a judge without any tolerance. It excuses only what rounding does to the ops themselves.

        One that ``ranks`` does not even excuse that, in a kernel that is far less accurate than its ops.
        """
        judge = Judge(self.program, self.base, Tolerance(0.0, 0.0), self._replayer)
        judge._replay_tolerance, judge._is_strict, judge._ranks = self.tolerance, True, ranks
        return judge

    def against_base(self, value: int, tensor: Tensor) -> Comparison | None:
        if (value, tensor) not in self._compared and value in self.base:
            self._compared[value, tensor] = compare(self.base[value], tensor, self.tolerance)
        return self._compared.get((value, tensor))

    def remember(self, compared: Mapping[tuple[Tensor, Tensor], Comparison]) -> None:
        """Take over comparisons that were made at this tolerance, by the base's tensor and the other's."""
        values = {tensor: value for value, tensor in self.base.items()} if compared else {}
        self._compared |= {(values[a], b): seen for (a, b), seen in compared.items() if a in values}

    def prefetch(self, pairs: Iterable[tuple[int, Tensor]]) -> None:
        """Compare the large tensors on two threads, ahead of a walk that is serial by nature."""
        large = [pair for pair in pairs if pair[1].size >= THREADED_ELEMENTS]
        if large:
            with ThreadPoolExecutor(2) as pool:
                list(pool.map(lambda pair: self.against_base(*pair), large))

    def replay(self, cut: Cut, wanted: Collection[int], wide: bool = False) -> dict[int, Tensor] | None:
        """Return what the cut's ops give on its feeds. On failure, ``cut.obstacle`` says why."""
        if not cut.obstacle and not all(tensor.stored for tensor in cut.feeds.values()):
            cut.obstacle = Reason(Code.OVER_BUDGET, "its inputs did not fit the disk budget")
        if not cut.obstacle and not self.can_replay:
            cut.obstacle = Reason(Code.NO_REPLAY, "it cannot be run again here")
        if cut.obstacle:
            return None
        assert self._replayer is not None
        found = {value: cut.feeds[value] for value in wanted if value in cut.feeds}
        rest = [value for value in wanted if value not in found]
        try:
            return found | (self._replayer(self.program, cut.feeds, rest, wide) if rest else {})
        except ReplayError as error:
            cut.obstacle = Reason(Code.REPLAY_FAILED, f"rerunning its ops failed: {error}")
            return None

    def expected(self, cut: Cut, wanted: Collection[int]) -> dict[int, Tensor] | None:
        """Like ``replay``, but the base run has already done the work if it had the very same inputs."""
        if not cut.obstacle and all(value in self.base for value in wanted):  # noqa: SIM102
            if all(self._is_identical(value, tensor) for value, tensor in cut.feeds.items()):
                return {value: self.base[value] for value in wanted}
        return self.replay(cut, wanted)

    def _is_identical(self, value: int, tensor: Tensor) -> bool:
        base = self.base.get(value)
        return (
            base is not None
            and tensor.digest is not None
            and (base.digest, base.shape) == (tensor.digest, tensor.shape)
        )

    def rule(self, cut: Cut, value: int, tensor: Tensor) -> Ruling:
        """Decide whether a kernel made an error in ``tensor``, which should be ``value``."""
        if not tensor.stored:
            cut.obstacle = cut.obstacle or Reason(Code.OVER_BUDGET, "its output did not fit the disk budget")
        native = (self.replay(cut, [value]) or {}).get(value)
        if native is None:
            return self._rule_without_replay(cut, value, tensor)
        comparison = compare(native, tensor, self.tolerance)
        if comparison.agrees:
            return Ruling("agrees")
        if self._reads_new_nan(cut):
            return Ruling(
                "inherits",
                Reason(
                    Code.INPUTS_DIFFER, "its inputs hold NaN or Inf, which kernels treat in different ways"
                ),
            )
        proof = None
        if not comparison.base_type:
            names = tuple(self.program.ops.nodes[index].name for index in cut.ops)
            is_plain, is_large = comparison.off > PLAINLY_WRONG * tensor.size, tensor.size > LARGE_ELEMENTS
            if is_plain and self._plainly_wrong[names] >= (1 if is_large else ENOUGH_PROOFS):
                return Ruling("wrong", None, comparison, confirmed=True)
            proof = self._weigh(cut, value, tensor, native, sampled=is_plain and is_large)
            self._plainly_wrong[names] += is_plain and proof is not None and proof.favours == "base"
            if proof is None:
                return Ruling("agrees")
        if not self._replay_is_faithful(cut, value):
            cut.obstacle = Reason(Code.REPLAY_FAILED, "its ops give other values alone than in the base run")
            ruling = self._rule_without_replay(cut, value, tensor)
            return (
                Ruling("unchecked", Reason(Code.UNEXPLAINED, UNEXPLAINED, cut.obstacle))
                if ruling.status == "wrong"
                else ruling
            )
        return Ruling("wrong", None, comparison, proof, confirmed=True, sides=(native, tensor))

    def _reads_new_nan(self, cut: Cut) -> bool:
        for value, tensor in cut.feeds.items():
            if is_inexact(tensor.dtype) and not all(
                np.isfinite(widen(chunk)).all() for chunk in tensor.chunks()
            ):
                seen = self.against_base(value, tensor)
                if seen is None or (seen.other_nan, seen.other_inf) != (seen.base_nan, seen.base_inf):
                    return True
        return False

    def _weigh(self, cut: Cut, value: int, tensor: Tensor, native: Tensor, sampled: bool) -> Proof | None:
        def part(found: Tensor) -> Tensor:
            return (
                ArrayTensor(found.array().reshape(-1)[:: found.size // LARGE_ELEMENTS + 1 | 1])
                if sampled
                else found
            )

        def replay(feeds: Mapping[int, Tensor], wide: bool) -> Tensor | None:
            found = (self.replay(Cut(cut.ops, dict(feeds)), [value], wide) or {}).get(value)
            return found and part(found)

        graph = self.program.ops
        inner = [graph.values[number].dtype for index in cut.ops for number in graph.nodes[index].outputs]
        step = agreement.rounding_step([tensor.dtype, *inner, *(feed.dtype for feed in cut.feeds.values())])
        is_gradient = any(graph.nodes[index].phase == "backward" for index in cut.ops)
        adds_up = any(graph.nodes[index].name.endswith(_SUMS) for index in cut.ops)
        terms = max((feed.size for feed in cut.feeds.values()), default=1) // max(tensor.size, 1) * adds_up
        output = rounding.Output(part(tensor), part(native), cut.feeds, replay, step, is_gradient, terms or 1)
        proof = output.weigh(None if self._is_strict else self.tolerance)
        return proof or (output.less_accurate() if self._ranks else None)

    def _replay_is_faithful(self, cut: Cut, value: int) -> bool:
        """Hidden state, such as a write in place, makes a cut differ from the program that it came from."""
        if not all(number in self.base and self.base[number].stored for number in (value, *cut.feeds)):
            return True
        again = self.replay(Cut(cut.ops, {number: self.base[number] for number in cut.feeds}), [value])
        return again is not None and compare(self.base[value], again[value], self._replay_tolerance).agrees

    def _rule_without_replay(self, cut: Cut, value: int, tensor: Tensor) -> Ruling:
        obstacle = cut.obstacle or Reason(Code.REPLAY_FAILED, "rerunning its ops gave no output")
        if value in cut.feeds:  # no op is involved, so there is nothing to replay
            comparison = compare(cut.feeds[value], tensor, self.tolerance)
            if comparison.summarized and not comparison.agrees and not comparison.off:
                return Ruling("unchecked", obstacle)
            return Ruling("agrees") if comparison.agrees else Ruling("wrong", None, comparison)
        output = self.against_base(value, tensor)
        if output is None:
            return Ruling("unchecked", Reason(Code.NOT_RECORDED, "the base run has no such tensor", obstacle))
        if output.agrees:
            return Ruling("agrees")
        if output.summarized and not output.off:
            return Ruling("unchecked", obstacle)
        if cut.draws and not self._no_draw_explains(cut, output):
            return Ruling("unchecked", obstacle)
        return self._rule_by_inputs(cut, value, tensor, output, obstacle)

    def _no_draw_explains(self, cut: Cut, output: Comparison) -> bool:
        """Other random numbers change no type, and make no NaN. Memory that was never written may."""
        nodes = [self.program.ops.nodes[index] for index in cut.ops]
        settled = not any(node.kind == "collective" or "empty" in node.name for node in nodes)
        return settled and (bool(output.base_type) or (output.other_nan > 0 and not output.base_nan))

    def _rule_by_inputs(
        self, cut: Cut, value: int, tensor: Tensor, output: Comparison, obstacle: Reason
    ) -> Ruling:
        inputs = [
            self.against_base(number, feed) for number, feed in cut.feeds.items() if number in self.base
        ]
        if not all(seen and seen.agrees for seen in inputs):
            return Ruling("inherits", Reason(Code.INPUTS_DIFFER, "its inputs already differ", obstacle))
        amplified = output.error >= AMPLIFICATION * max((seen.error for seen in inputs if seen), default=0.0)
        marginal = output.error < MARGIN * limits(self.base[value], self.tolerance)[0]
        if self._is_cancellation(cut, value, tensor) or (marginal and not amplified):
            return Ruling(
                "unchecked",
                Reason(Code.ROUNDING, "it differs by no more than rounding could explain", obstacle),
            )
        return (
            Ruling("wrong", None, output)
            if amplified
            else Ruling("unchecked", Reason(Code.UNEXPLAINED, UNEXPLAINED, obstacle))
        )

    def _is_cancellation(self, cut: Cut, value: int, tensor: Tensor) -> bool:
        """Both runs hold noise where the true value is zero, as in an attention key bias's gradient."""
        scales = [rms_of(feed) for feed in cut.feeds.values() if is_inexact(feed.dtype) and feed.size > 1]
        base = self.base[value]
        if not is_inexact(tensor.dtype) or (base.dtype, base.shape) != (tensor.dtype, tensor.shape):
            return False
        smallest = min(filter(None, scales), default=0.0)
        limit = min(CANCELLATION_STEPS * rounding.epsilon([tensor.dtype]), MAX_CANCELLATION_SHARE) * smallest
        seen = self.against_base(value, tensor)
        return (
            seen is not None
            and not (seen.other_nan or seen.other_inf)
            and max(rms_of(base), rms_of(tensor)) < limit
        )
