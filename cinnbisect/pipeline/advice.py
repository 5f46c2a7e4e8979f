"""Which op types ``FLAGS_deny_cinn_ops`` may name to keep a faulty group out of CINN.

CINN tests the list twice: on Paddle's name before it converts an op to its own dialect, and on its own
name afterwards. An op that passes the first test and fails the second stays in the program, where it
cannot run. So only Paddle's names are safe, and not even all of those.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from cinnbisect.model.result import Finding, Group, Result
from cinnbisect.model.run import Run
from cinnbisect.runner.compilers import CINN

# What CINN calls an op once it has converted it, or ops that it converts whatever the list says.
_PADDLES_NAME = {f"reduce_{name}": name for name in ("sum", "max", "min", "prod")}
_PADDLES_NAME |= {"reduce_as": "sum", "reverse": "flip", "add_n": "add", "split_with_num": "slice"}
# A squeeze always becomes CINN's reshape, and CINN adds broadcasts of its own, so these two strand ops.
_UNSAFE = ("reshape", "broadcast")
# Denying these changes nothing: CINN rewrites them regardless, or never fuses them.
_USELESS = (
    *("squeeze", "unsqueeze", "full", "full_int_array", "full_with_tensor", "generate_shape", "yield_store"),
    *("assign", "share_data_", "matmul", "conv2d", "depthwise_conv2d", "pool2d", "embedding", "dropout"),
)
# CINN's conversion of `flatten` builds these two under its own names.
_BUILT_BY_FLATTEN = ("slice", "concat")


def _short(op: str) -> str:
    name = op.partition(".")[2]
    return _PADDLES_NAME.get(name, name)


class Denials:
    def __init__(self, base: Run, variables: Mapping[str, str] | None = None) -> None:
        """``variables`` are the profile's, where the script will be launched again."""
        programs = dict.fromkeys(call.program for call in base.calls)
        self.all_ops = [node.name for program in programs for node in program.ops.nodes]
        self._counts = Counter(map(_short, self.all_ops))
        # A launcher may set a list itself, and the base run has then recorded it.
        sources = [base.info.flags] if variables is None else [variables, base.info.flags, os.environ]
        self._denied, self._allowed = (
            next((source[flag].split(";") for source in sources if source.get(flag)), [])
            for flag in (CINN.deny_flag, CINN.allow_flag)
        )

    def safe(self, ops: Iterable[str]) -> list[str]:
        """Return the safe names among some ops, the likeliest cure first.

        Writes in place lead, since CINN's kernels know nothing of them. Then come the types that are rarest
        in the model: most other kernels lack them and are right, and denying them costs the least fusion.
        """
        names = (name for name in map(_short, ops) if name.isidentifier() and not name.endswith("_grad"))
        safe, counts = (
            dict.fromkeys(name for name in names if name not in (*_UNSAFE, *_USELESS)),
            self._counts,
        )
        return sorted(safe, key=lambda name: (not name.endswith("_"), name not in counts, counts[name]))

    def variables(self, names: Sequence[str]) -> dict[str, str]:
        """Return the setting that denies these types, and keeps what the user had denied or allowed."""
        if self._counts["flatten"] and not set(names).isdisjoint(_BUILT_BY_FLATTEN):
            names = [*names, "flatten"]
        if self._allowed:  # CINN then ignores the denied ones. An empty list would allow every op
            return {CINN.allow_flag: ";".join(n for n in self._allowed if n and n not in names) or "none"}
        return {CINN.deny_flag: ";".join(dict.fromkeys(filter(None, [*self._denied, *names])))}


def _ops_of(finding: Finding, groups: Sequence[Group]) -> list[str]:
    """Return a finding's ops under Paddle's names and CINN's. There are none if CINN made no kernel of it."""
    members = [name for number in finding.groups or [finding.group] for name in groups[number].members]
    generated = any("jit_kernel" in name for name in finding.kernels)
    return [*finding.ops, *members] if generated else []


def guilty_ops(result: Result) -> list[str]:
    """Return the ops of the kernel that failed to compile, crashed, or is the first to be wrong."""
    if result.verdict == "crash" and result.other.failed_group:
        return result.other.failed_group
    return [name for finding in result.findings[:1] for name in _ops_of(finding, result.groups)]


def suggest_untried(findings: Sequence[Finding], groups: Sequence[Group], base: Run) -> None:
    denials = Denials(base)
    for finding in findings:
        if names := denials.safe(_ops_of(finding, groups)):
            ((flag, value),) = denials.variables(names).items()
            if all(name.isidentifier() for name in value.split(";")):  # a run from elsewhere is data
                finding.workaround = f"{flag}='{value}' (untried)"
