"""What a search can switch off in a compiler, and the settings that may avoid a fault."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from cinnbisect.model.result import Result
from cinnbisect.model.run import Run
from cinnbisect.runner.profiles import Profile
from cinnbisect.search.bisect.stages import stage_of
from cinnbisect.search.oracle import Choice

DENY = "FLAGS_deny_cinn_ops"
# CINN tests an op's name both before and after it converts the op.
_CONVERTED = {name: f"reduce_{name}" for name in ("sum", "max", "min", "prod")} | {"expand": "broadcast"}


@dataclass(frozen=True)
class Knobs:
    """The passes of a list, or the op types that CINN may compile."""

    profile: Profile
    names: tuple[str, ...]

    @property
    def are_passes(self) -> bool:
        return self.profile.compiler == "passes"

    def named(self, choice: Choice) -> list[str]:
        return [self.names[position] for position in choice]

    def keeping(self, choice: Choice) -> Profile:
        if self.are_passes:
            return self.profile.replace(
                passes=tuple(self.named(choice)), compiler="passes" if choice else "none"
            )
        denied = [name for name in self.names if name not in self.named(choice)]
        denied += [_CONVERTED[name] for name in denied if name in _CONVERTED]
        setting = ";".join(filter(None, [self.profile.env.get(DENY), *denied]))
        return self.profile.replace(env=self.profile.env | {DENY: setting}) if denied else self.profile

    def without(self, names: Collection[str]) -> Profile:
        return self.keeping(tuple(n for n, name in enumerate(self.names) if name not in names))

    def label(self, choice: Choice) -> str:
        return f"{len(choice)} of {len(self.names)} {'passes' if self.are_passes else 'op types'}"


def knobs_of(profile: Profile, result: Result, base: Run) -> Knobs | None:
    """The finding's own op types come first, where a bisection reaches them soonest."""
    if profile.compiler != "cinn":
        return Knobs(profile, profile.passes) if profile.compiler == "passes" else None
    programs = dict.fromkeys(call.program for call in base.calls if call.program.replay)
    ops = [
        node.name for program in programs for node in program.ops.nodes if node.kind in ("compute", "random")
    ]
    suspects = [name for finding in result.findings[:1] for name in finding.ops]
    names = (name.removeprefix("pd_op.") for name in (*suspects, *sorted(ops)))
    return Knobs(profile, tuple(dict.fromkeys(name for name in names if name.isidentifier())))


@dataclass(frozen=True)
class Remedy:
    text: str
    profile: Profile


def remedies(profile: Profile, result: Result, knobs: Knobs | None, guilty: list[str]) -> Iterator[Remedy]:
    """Yield what might avoid the fault, the smallest sacrifice first."""
    if knobs is not None and guilty:
        for names in dict.fromkeys([(guilty[-1],), tuple(dict.fromkeys(guilty))]):
            spared = knobs.without(names)
            text = f"leave out {' and '.join(names)}" if knobs.are_passes else f"{DENY}='{spared.env[DENY]}'"
            yield Remedy(text, spared)
        return
    for name, value in _flags(profile, result):
        yield Remedy(f"{name}='{value}'", profile.replace(env=profile.env | {name: value}))


def _flags(profile: Profile, result: Result) -> list[tuple[str, str]]:
    stage = stage_of(profile)
    if stage == "static":
        return [("FLAGS_enable_cse_in_dy2st", "0"), ("FLAGS_pir_apply_inplace_pass", "0")]
    if stage == "compiler" or not result.findings:
        return []
    finding = result.findings[0]
    forward = ";".join(dict.fromkeys(name.removesuffix("_grad") for name in finding.ops))
    flags = [("FLAGS_prim_forward_blacklist", forward)]
    if finding.phase == "backward":
        flags.append(("FLAGS_prim_backward_blacklist", ";".join(dict.fromkeys(finding.ops))))
    return flags
