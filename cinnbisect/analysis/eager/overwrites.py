"""Move a finding to the op that overwrote its value, where the agent has found such an op."""

from __future__ import annotations

from collections.abc import Mapping

from cinnbisect.analysis.eager.match_tensors import StaticCall
from cinnbisect.analysis.walk.overwrites import EVIDENCE, describe_overwrite
from cinnbisect.model.comparison import Tolerance
from cinnbisect.model.result import Finding, Group
from cinnbisect.model.tensor import Tensor
from cinnbisect.numerics.compare import compare


def blame_overwriter(
    finding: Finding, group: Group, static: StaticCall, eager: Mapping[int, Tensor], tolerance: Tolerance
) -> None:
    """The value was right when it was written, if the tap's copy of it agrees with the eager tensor."""
    expected = None if finding.value is None else eager.get(finding.value.base_value or 0)
    for call in static.programs.values():
        graph = call.program.kernels
        for overwrite in call.overwrites:
            written, writer = call.tensors.get(overwrite.value), graph.nodes[overwrite.writer]
            if (
                expected is not None
                and written
                and writer.source
                and compare(expected, written, tolerance).agrees
            ):
                finding.kernels = finding.ops = group.kernels = [writer.name]
                finding.sources = group.sources = [writer.source]
                finding.layer, finding.kind, finding.confirmed = writer.layer, "overwrite", True
                finding.note, finding.evidence = describe_overwrite(graph, overwrite), EVIDENCE
                return
