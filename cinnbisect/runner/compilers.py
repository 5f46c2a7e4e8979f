"""What is particular to each compiler. Other code asks these records, and never tests a compiler's name."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from cinnbisect.model.run import RunInfo


@dataclass(frozen=True, eq=False)
class CompilerTraits:
    name: str
    title: str = ""  # for reports, unless the profile has a better one
    compiles: bool = True
    has_passes: bool = False  # it is the profile's list of passes, of which any may be left out
    is_users_code: bool = False  # so it is never loaded merely because a stored run names it
    # Paddle calls it, once a front end of its own has decomposed the program. It may be missing from a build.
    is_backend: bool = False
    generates_kernels: bool = False  # it writes their source, and tells what each one computes
    predictor_switch: str = ""  # the method of `paddle.inference.Config` that brings it into a Predictor

    # Variables that make a fault likelier to come back. They can hide a fault too, by waiting for the card
    # or by choosing other kernels, so they are only for repeating one that was seen without them.
    to_repeat: Mapping[str, str] = field(default_factory=dict)

    # Stages: this flag leaves the compiler's graph rewrites on, and unfolds its kernels into ops again.
    unfused_flag: str = ""

    # Remedies: a flag that lists op types to keep away from the compiler, and one that lists the only types
    # to give it. Then flags that may cure when set to 0, each with the op that the fault must involve.
    deny_flag: str = ""
    allow_flag: str = ""
    switches: Mapping[str, str] = field(default_factory=dict)


NONE = CompilerTraits("none", "none", compiles=False)
PASSES = CompilerTraits("passes", has_passes=True, predictor_switch="enable_mkldnn")
PLUGIN = CompilerTraits("plugin", is_users_code=True)
CINN = CompilerTraits(
    "cinn",
    "CINN",
    is_backend=True,
    generates_kernels=True,
    predictor_switch="enable_cinn",
    # A kernel that reads memory which it never wrote then fails each time: floats read these bytes as NaN.
    to_repeat={"FLAGS_alloc_fill_value": "255"},
    unfused_flag="FLAGS_enable_fusion_fallback",
    deny_flag="FLAGS_deny_cinn_ops",
    allow_flag="FLAGS_allow_cinn_ops",
    # CINN merges matmuls before it looks at the list of denied ops.
    switches={"FLAGS_enable_fuse_parallel_matmul_pass": "pd_op.matmul"},
)
BY_NAME = {compiler.name: compiler for compiler in (CINN, PASSES, NONE)}


def compiler_named(text: str) -> CompilerTraits:
    """``text`` is the value of a profile's ``compiler`` key. Any other than a name is a plugin's path."""
    return BY_NAME.get(text, PLUGIN)


def compiler_of(run: RunInfo) -> CompilerTraits:
    return compiler_named(str(run.settings.get("compiler", NONE.name)))
