"""Which op types ``FLAGS_deny_cinn_ops`` may name to keep a faulty group out of CINN.

CINN tests the list twice: on Paddle's name before it converts an op to its own dialect, and on its own
name afterwards. An op that passes the first test and fails the second stays in the program, where it
cannot run. So only Paddle's names are safe, and not even all of those.
"""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Sequence

from cinnbisect.model.result import Finding, Group
from cinnbisect.model.run import Run, RunInfo
from cinnbisect.runner.profiles import Profile

DENY = "FLAGS_deny_cinn_ops"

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


def op_counts(base: Run) -> Counter[str]:
    programs = dict.fromkeys(call.program for call in base.calls)
    return Counter(_short(node.name) for program in programs for node in program.ops.nodes)


def _short(op: str) -> str:
    name = op.partition(".")[2]
    return _PADDLES_NAME.get(name, name)


def deniable(ops: Iterable[str], counts: Counter[str]) -> list[str]:
    """Return the safe names among some ops, the likeliest cure first.

    Writes in place lead, since CINN's kernels know nothing of them. Then come the types that are rarest in
    the model: most other kernels lack them and are right, and denying them costs the least fusion.
    """
    names = (name for name in map(_short, ops) if name.isidentifier() and not name.endswith("_grad"))
    safe = dict.fromkeys(name for name in names if name not in (*_UNSAFE, *_USELESS))
    return sorted(safe, key=lambda name: (not name.endswith("_"), name not in counts, counts[name]))


def ops_of(finding: Finding, groups: Sequence[Group]) -> list[str]:
    """Return a finding's ops under Paddle's names and CINN's. There are none if CINN made no kernel of it."""
    members = [name for number in finding.groups or [finding.group] for name in groups[number].members]
    generated = any("jit_kernel" in name for name in finding.kernels)
    return [*finding.ops, *members] if generated else []


def deny_list(names: Sequence[str], counts: Counter[str], already: str) -> str:
    """Return the flag's value. It keeps what the user had ``already`` denied."""
    flatten = ["flatten"] if counts["flatten"] and not set(names).isdisjoint(_BUILT_BY_FLATTEN) else []
    return ";".join(dict.fromkeys(filter(None, [*already.split(";"), *names, *flatten])))


def already_denied(profile: Profile, base: RunInfo) -> str:
    """A launcher may set the flag itself, and the base run has then recorded it."""
    return profile.env.get(DENY) or base.flags.get(DENY) or os.environ.get(DENY, "")


def suggest_untried(findings: Sequence[Finding], groups: Sequence[Group], base: Run) -> None:
    counts = op_counts(base)
    for finding in findings:
        if names := deniable(ops_of(finding, groups), counts):
            value = deny_list(names, counts, base.info.flags.get(DENY, ""))
            if all(name.isidentifier() for name in value.split(";")):  # a run from elsewhere is data
                finding.workaround = f"{DENY}='{value}' (untried)"
