"""The subject whose trials compile and run a cut of the recorded program, without the script."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from cinnbisect.agent.common.minimize import (
    Answer,
    Choice,
    Oracle,
    clean_calls_needed,
    needed_steps,
    smallest_subset,
)
from cinnbisect.agent.common.sealed import write_sealed
from cinnbisect.formats.report_file import REPORT
from cinnbisect.formats.run_dir import open_run
from cinnbisect.model import secrets
from cinnbisect.model.errors import InconclusiveError, InputError, ReplayError
from cinnbisect.model.result import Result
from cinnbisect.model.run import Run, RunInfo
from cinnbisect.model.tensor import is_inexact
from cinnbisect.report.wording import listed, plural
from cinnbisect.runner.env import COMPILE_SECONDS, SLOWDOWN
from cinnbisect.runner.profiles import Profile, switches_a_stage
from cinnbisect.search.cuts import MAX_CALLS, Site, crash_sites, finding_site
from cinnbisect.search.journal import CRASHES, Journal, TrialOutcome, crash_cause
from cinnbisect.search.kernel_site import kernel_site
from cinnbisect.search.reproducer import Reproducer, of_ops
from cinnbisect.search.subject import Subject
from cinnbisect.search.worker import TrialWorker

# A run from elsewhere is data, so of its variables only Paddle's switches are taken, and no path.
_SWITCH = re.compile(r"FLAGS_(?!\w*(path|dir|file|lib|prefix|selected|_cuda_arch))\w+|NVIDIA_TF32_OVERRIDE")
_SETTING = re.compile(r"[\w;,.+-]*")
_INCIDENTAL_FLAGS = ("FLAGS_tensor_operants_mode", "FLAGS_low_precision_op_list")  # set by Paddle or by us
MAX_REPEATS, MAX_REPEATED_ELEMENTS = 40, 1 << 25  # a trial keeps the results of all its calls
UNLUCKY_RUNS = 3  # a race that shows this often in a row with fewer calls is none
_TITLE_PASSES, _TITLE_OPS = 3, 6  # more names would not fit the one line of an issue's title


def switches(variables: dict[str, str]) -> dict[str, str]:
    return {n: value for n, value in variables.items() if _SWITCH.fullmatch(n) and _SETTING.fullmatch(value)}


def recorded_profile(result: Result, path: Path) -> Profile:
    if not result.other.settings:
        raise InconclusiveError(f"{path / REPORT} compares runs that hold no Paddle program to replay.")
    try:
        profile = msgspec.convert(result.other.settings, Profile)
    except msgspec.ValidationError as error:
        raise InputError(f"{path / REPORT} has a damaged profile: {error}. Give --profile.") from error
    if profile.kind.is_users_code:
        raise InputError(
            f"the run's compiler is a plugin, and code that a run names is never loaded unasked. "
            f"If you trust it, add --profile {profile.reference}"
        )
    return profile.replace(env=switches(profile.env))


def decomposes(info: RunInfo) -> bool:
    return bool(info.settings.get("prim") or info.settings.get("cinn_backend"))


@dataclass(frozen=True)
class Candidate:
    site: Site
    ops: Choice
    profile: Profile
    calls: int
    lean: bool = True

    def replace(self, **changes: Any) -> Candidate:
        return dataclasses.replace(self, **changes)


class ReplayTrials(Subject):
    """Looks for the first fault of ``result``. The first cut that shows it says what "the same" means."""

    def __init__(
        self,
        result: Result,
        worker: TrialWorker,
        journal: Journal,
        scratch: Path,
        timeout: float | None,
        profile: Profile | None = None,  # for `shrink`
    ) -> None:
        hung = result.other.seconds if result.other.ending == "timeout" else None
        usual = result.other.seconds if result.base.ended_early else result.base.seconds
        super().__init__(
            result, worker, journal, scratch, timeout or hung or SLOWDOWN * usual + COMPILE_SECONDS
        )
        found = self.finding.output if self.finding else None
        self.aim_at(found)
        self._kind = "type" if found and found.base_type else "values"
        self._profile, self._decomposes = profile, decomposes(result.other) and not decomposes(result.base)
        self._absent: list[str] = []
        self._flags: dict[str, str] = {}
        self._trainable: frozenset[int] = frozenset()
        self._plugin: dict[str, bytes] = {}
        self._larger: list[Candidate] = []

    def reproduce(self, profile: Profile) -> Candidate:
        """Return the first of the growing cuts that fails. Raise ``ReplayError`` if none does."""
        unclear, tried = "no op can be replayed", 0
        for candidate in self._first_candidates(profile):
            outcome = self.run(candidate, plural(len(candidate.ops), "op"))
            if outcome.answer == "bad":
                self.failure = outcome
                return candidate
            unclear = outcome.text or unclear
            tried = max(tried, len(candidate.ops) if outcome.answer == "good" else 0)
        raise ReplayError(f"cuts of up to {plural(tried, 'op')} give the right result" if tried else unclear)

    def _first_candidates(self, given: Profile) -> Iterator[Candidate]:
        likelier = [given.replace(env={**given.env, **given.kind.to_repeat})] if given.kind.to_repeat else []
        for profile in (given, *likelier):
            for site in self._sites(profile):
                self._survey(site, profile)
                site.calls += site.calls[-1:] * self._repeats(site)
                for ops in site.growing() if site.suspects else ():
                    yield from self._variants(Candidate(site, ops, profile, len(site.calls)))

    def _repeats(self, site: Site) -> int:
        """Where only some of the script's calls went wrong, as in a race, one call could be right by luck."""
        symptom = self.result.symptom
        if not (symptom and 0 < symptom.wrong_calls < symptom.calls):
            return 0
        largest = max((math.prod(map(abs, value.shape)) for value in site.graph.values), default=1)
        affordable = min(MAX_REPEATS, MAX_REPEATED_ELEMENTS // max(largest, 1))
        return min(clean_calls_needed(symptom.wrong_calls, symptom.calls), affordable)

    def _sites(self, profile: Profile) -> Iterator[Site]:
        result = self.result
        base = open_run(Path(result.base.path))
        secrets.learn_from_launch(base.info.command)
        if self.crashes:
            lines = self.finding.sources if self.finding else result.other.failed_group_sources
            yield from crash_sites(base, self._decomposes, lines)
            return
        if not result.findings:
            raise ReplayError("a result is wrong, but no group was named")
        other = open_run(Path(result.other.path))
        if profile.kind.generates_kernels:
            with contextlib.suppress(ReplayError):  # the user's own ops come next
                yield self._kernel_site(other, profile)
        yield finding_site(result, base, other, self._decomposes)

    def _kernel_site(self, other: Run, profile: Profile) -> Site:
        path = self.scratch / "kernel.pir.json"
        site, body = kernel_site(self.result, other, path)
        request = {"body": msgspec.to_builtins(body), "path": str(path)}
        saved = self.ask("save_body", request, self._running(profile, site).env).fields
        write_sealed(self.scratch / "kernel.json", {"replay_values": saved["replay_values"]})
        return site

    @staticmethod
    def _variants(lean: Candidate) -> list[Candidate]:
        """Try a cut with all the outputs that it has in the model, and then with as few as possible.

        An output cannot be fused away or overwritten. That brings some faults out, and hides others.
        """
        with contextlib.suppress(ReplayError):  # its trial will say why
            if lean.site.cut(lean.ops, lean=True) != lean.site.cut(lean.ops, lean=False):
                return [lean.replace(lean=False), lean]
        return [lean]

    def _survey(self, site: Site, profile: Profile) -> None:
        """Ask Paddle which of the site's ops it can run, which passes it lacks, and what its flags are."""
        request = {"program": str(site.program.replay), "passes": list(profile.passes)}
        facts = self.ask("survey", request, self._running(profile, site).env).fields
        self._absent, self._trainable = facts["absent"], frozenset(facts["trainable"])
        computed = set(facts["computed"])
        site.barred |= {i for i, node in enumerate(site.graph.nodes) if not computed.issuperset(node.outputs)}
        if self.crashes:
            site.suspects = tuple(index for index in site.suspects if index not in site.barred)
        # The script or its shell may have set flags that the profile does not know of.
        for name, value in switches(self.result.other.flags).items():
            changed = name in os.environ or facts["flags"].get(name, value) != value
            if changed and name not in _INCIDENTAL_FLAGS:
                self._flags[name] = {"True": "1", "False": "0"}.get(value, value)

    def _running(self, profile: Profile, site: Site) -> Profile:
        """Return a profile as it applies to this site's program."""
        training = any(node.phase == "backward" for node in site.graph.nodes)
        skipped = {*self._absent, *(profile.skip_in_training if training else ())}
        env = {
            name: value for name, value in (self._flags | profile.env).items() if not switches_a_stage(name)
        }
        if self._decomposes and profile.cinn_backend:
            env["FLAGS_prim_enable_dynamic"] = "1"
        passes = tuple(name for name in profile.passes if name not in skipped)
        return profile.replace(prim=self._decomposes, passes=passes, env=env)

    def run(self, candidate: Candidate, label: str) -> TrialOutcome:
        def trial() -> TrialOutcome:
            try:
                return self.run_script(self._reproducer(candidate))
            except ReplayError as error:
                return TrialOutcome("cannot tell", text=str(error))

        site, (_, *traits) = candidate.site, vars(candidate).values()
        key = msgspec.json.encode([site.program.key, site.block, *traits]).decode()
        return self.journal.run("replay", key, label, trial)

    def is_sought(self, outcome: TrialOutcome) -> bool:
        other = self.result.other
        if not self.crashes:
            return outcome.kind == self._kind
        # All of CINN's errors raise the same exception, and only its log tells them apart.
        alike = not other.failed_in_cinn or crash_cause(outcome.logged) in crash_cause(other.detail)
        return alike and outcome.kind in CRASHES and (outcome.kind == "hang") == (other.ending == "timeout")

    def shrink(self) -> list[Reproducer]:
        assert self._profile is not None
        best = first = self.reproduce(self._profile)
        self.flaky = self._answer(best) != "bad"
        best = self._with_fewer_ops(best)
        if len(best.profile.active_passes) > 1:
            best = self._with_fewer_ops(self._with_fewer_passes(best))
        shorter = (best.replace(calls=calls) for calls in range(1, min(best.calls, MAX_CALLS + 1)))
        times = range(UNLUCKY_RUNS if self._repeats(best.site) else 1)
        best = next((case for case in shorter if all(self._answer(case) == "bad" for _ in times)), best)
        if not best.lean and self._answer(best.replace(lean=True)) == "bad":
            best = self._with_fewer_ops(best.replace(lean=True))
        self._larger = [case for case in (best.replace(calls=first.calls), first) if case != best]
        return [self._reproducer(best, in_python=True), self._reproducer(best)]

    def larger(self) -> Iterator[Reproducer]:
        return (self._reproducer(case, in_python) for case in self._larger for in_python in (True, False))

    def _answer(self, candidate: Candidate) -> Answer:
        return self.run(candidate, plural(len(candidate.ops), "op")).answer

    def _with_fewer_ops(self, best: Candidate) -> Candidate:
        oracle = Oracle(lambda ops: self._answer(best.replace(ops=ops)))
        oracle.flaky = self.flaky
        return best.replace(ops=smallest_subset(best.ops, oracle))

    def _with_fewer_passes(self, best: Candidate) -> Candidate:
        passes = best.profile.passes

        def keeping(choice: Choice) -> Candidate:
            return best.replace(profile=best.profile.replace(passes=tuple(passes[n] for n in choice)))

        oracle = Oracle(lambda choice: self._answer(keeping(choice)))
        oracle.flaky = self.flaky
        oracle.note(tuple(range(len(passes))), "bad")
        needed = needed_steps(len(passes), oracle).steps
        self.flaky = oracle.flaky
        return keeping(needed)

    def _reproducer(self, candidate: Candidate, in_python: bool = False) -> Reproducer:
        site, values = candidate.site, candidate.site.graph.values
        cut, profile = site.cut(candidate.ops, candidate.lean), self._running(candidate.profile, site)
        weights = [v for v in cut.inputs if v in site.parameters and -1 not in values[v].shape]
        inputs = {v: f"x{n}" for n, v in enumerate(v for v in cut.inputs if v not in weights)}
        inputs |= {v: f"w{n}" for n, v in enumerate(weights)}
        outputs = {v: f"out{n}" for n, v in enumerate(cut.outputs if site.gradients is None else cut.judged)}
        feeds = {name: value for value, name in inputs.items()}
        declared = {name: values[value].shape for name, value in feeds.items()}
        judged, trainable = [outputs[value] for value in cut.judged], []
        if site.gradients is not None:
            feeds |= {f"{name}_grad": site.gradients[value] for value, name in outputs.items()}
            declared |= {f"{name}_grad": values[value].shape for value, name in outputs.items()}
            trainable = [
                name for v, name in inputs.items() if v in self._trainable and is_inexact(values[v].dtype)
            ]
            judged = [f"{name}_grad" for name in trainable]
        if not (judged or cut.written):
            raise ReplayError("the cut has no result to compare")
        request = {
            "program": str(site.program.replay),
            "inputs": list(inputs.items()),
            "outputs": list(outputs.items()),
            "written": list(cut.written),
            "path": str(self.scratch / "program.json"),
        }
        files = dict(self._plugin_files(profile))
        spelling = self.spell(request, profile.env) if in_python else None
        if spelling is None:
            self.ask("save", request, profile.env)
            files["program.json"] = (self.scratch / "program.json").read_bytes()
        file, _, function = profile.compiler.rpartition(":")
        device = self.result.other.device or self.result.base.device
        fields = {
            "profile": profile,
            "plugin": {"file": Path(file).name, "function": function},
            "device": device if re.fullmatch(r"[a-z_]+:\d+", device) else "cpu",
            "parameters": [inputs[value] for value in weights],
            "trainable": trainable,
            "backward": site.block.startswith("backward"),
        }
        calls = [
            {name: call.get(value, site.calls[-1][value]) for name, value in feeds.items()}
            for call in site.calls[-candidate.calls :]
        ]
        nodes = (site.graph.nodes[index] for index in cut.ops)
        ops = [re.sub(r"\W", "_", n.name.removeprefix("pd_op.")) for n in nodes if n.kind != "constant"]
        ops = [name for name in ops if not name.startswith("assign_value")] or ops  # a constant too
        return of_ops(
            "executor",
            fields,
            declared,
            calls,
            spelling,
            about=_about(ops, profile, bool(trainable)),
            # The Executor of a CINN build would otherwise compile the reference too.
            env=profile.env | ({"FLAGS_use_cinn": "0"} if profile.cinn_backend else {}),
            ops=ops,
            passes=profile.active_passes,
            judged=judged,
            files=files,
        )

    def _plugin_files(self, profile: Profile) -> dict[str, bytes]:
        """Return a plugin, with the modules that it imports from its own directory."""
        if profile.kind.is_users_code and not self._plugin:
            home = Path(profile.compiler.rpartition(":")[0]).parent
            for name in self.ask("plugin_files", {"plugin": profile.compiler}, profile.env).fields["files"]:
                content = (home / name).read_bytes()
                if name.endswith(".py"):
                    content = secrets.hide(content.decode("latin-1")).encode("latin-1")  # keeps other bytes
                self._plugin[f"compiler/{name}"] = content
        return self._plugin


def _about(ops: list[str], profile: Profile, gradient: bool) -> str:
    stages = ["prim decomposition"] if profile.prim else []
    if profile.kind.has_passes:
        few = len(profile.passes) <= _TITLE_PASSES
        stages.append(listed(profile.passes) if few else f"{len(profile.passes)} passes")
    elif profile.kind.compiles:
        stages.append(profile.replace(prim=False).describe())
    names = listed(ops, " + ") if len(ops) <= _TITLE_OPS else f"{len(ops)} ops"
    return f"{'the gradient of ' * gradient}{names} with {' and '.join(stages) or 'no compiler'}"
