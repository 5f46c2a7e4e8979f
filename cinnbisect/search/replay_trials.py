"""Trials that compile and run a cut of the recorded program, without the script."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import signal
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from cinnbisect.agent.common.error_text import error_class, error_line
from cinnbisect.agent.common.minimize import Choice
from cinnbisect.agent.common.sealed import write_sealed
from cinnbisect.formats.report_file import REPORT
from cinnbisect.formats.run_dir import open_run
from cinnbisect.model.errors import InconclusiveError, InputError, ReplayError
from cinnbisect.model.result import Result
from cinnbisect.model.run import Run, RunInfo
from cinnbisect.model.tensor import DTYPES, ArrayTensor
from cinnbisect.numerics.compare import compare
from cinnbisect.report.wording import difference, plural
from cinnbisect.runner import cinn_log
from cinnbisect.runner.env import COMPILE_SECONDS, SLOWDOWN
from cinnbisect.runner.profiles import Profile
from cinnbisect.runner.worker import Reply
from cinnbisect.search.cuts import Site, crash_sites, finding_site
from cinnbisect.search.journal import CRASHES, Journal, Kind, TrialOutcome, crash_cause
from cinnbisect.search.kernel_site import kernel_site
from cinnbisect.search.reproducer import SCRIPT, Reproducer
from cinnbisect.search.worker import TrialWorker, switches_a_stage

# A cut's error may be smaller than the finding's, since it feeds other inputs to some ops. One that is
# smaller by more than this factor is taken for rounding, and not for the fault.
MAX_ERROR_RATIO = 100
_ERROR_CHARACTERS = 200  # of an error in a trial's line of progress

# A run from elsewhere is data, so of its variables only Paddle's switches are taken, and no path.
_SWITCH = re.compile(r"FLAGS_(?!\w*(path|dir|file|lib|prefix|selected|_cuda_arch))\w+|NVIDIA_TF32_OVERRIDE")
_SETTING = re.compile(r"[\w;,.+-]*")
_INCIDENTAL_FLAGS = (
    "FLAGS_tensor_operants_mode",
    "FLAGS_low_precision_op_list",
)  # Paddle and the agent set these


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


class ReplayTrials:
    """Looks for the first fault of ``result``. The first cut that shows it says what "the same" means."""

    def __init__(
        self, result: Result, worker: TrialWorker, journal: Journal, scratch: Path, timeout: float | None
    ) -> None:
        self._result, self._worker, self._journal, self._scratch = result, worker, journal, scratch
        hung = result.other.seconds if result.other.ending == "timeout" else None
        usual = result.other.seconds if result.base.ended_early else result.base.seconds
        self._timeout = timeout or hung or SLOWDOWN * usual + COMPILE_SECONDS
        self._decomposes = decomposes(result.other) and not decomposes(result.base)
        self._absent: list[str] = []
        self._flags: dict[str, str] = {}
        self._trainable: frozenset[int] = frozenset()
        self.paddle = ""
        self.failure: TrialOutcome | None = None

    def reproduce(self, profile: Profile) -> Candidate:
        """Return the first of the growing cuts that fails. Raise ``ReplayError`` if none does."""
        unclear, tried = "no op can be replayed", 0
        for site in self._sites(profile):
            self._survey(site, profile)
            for ops in site.growing() if site.suspects else ():
                for candidate in self._variants(Candidate(site, ops, profile, len(site.calls))):
                    outcome = self.run(candidate, plural(len(ops), "op"))
                    if outcome.answer == "bad":
                        self.failure = outcome
                        return candidate
                    unclear = outcome.text or unclear
                    tried = max(tried, len(ops) if outcome.answer == "good" else 0)
        raise ReplayError(f"cuts of up to {plural(tried, 'op')} give the right result" if tried else unclear)

    def _sites(self, profile: Profile) -> Iterator[Site]:
        result = self._result
        base = open_run(Path(result.base.path))
        if result.verdict == "crash":
            yield from crash_sites(base, self._decomposes, result.other.failed_group_sources)
            return
        if not result.findings:
            raise ReplayError("a result is wrong, but no group was named")
        other = open_run(Path(result.other.path))
        if profile.kind.generates_kernels:
            with contextlib.suppress(ReplayError):  # the user's own ops come next
                yield self._kernel_site(other, profile)
        yield finding_site(result, base, other, self._decomposes)

    def _kernel_site(self, other: Run, profile: Profile) -> Site:
        path = self._scratch / "kernel.pir.json"
        site, body = kernel_site(self._result, other, path)
        request = {"body": msgspec.to_builtins(body), "path": str(path)}
        saved = _fields(self._worker.ask("save_body", request, self._running(profile, site).env))
        write_sealed(self._scratch / "kernel.json", {"replay_values": saved["replay_values"]})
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
        facts = _fields(self._worker.ask("survey", request, self._running(profile, site).env))
        self.paddle, self._absent = facts["paddle"], facts["absent"]
        self._trainable = frozenset(facts["trainable"])
        computed = set(facts["computed"])
        site.barred |= {i for i, node in enumerate(site.graph.nodes) if not computed.issuperset(node.outputs)}
        if self._result.verdict == "crash":
            site.suspects = tuple(index for index in site.suspects if index not in site.barred)
        # The script or its shell may have set flags that the profile does not know of.
        for name, value in switches(self._result.other.flags).items():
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

    def reproducer(self, candidate: Candidate) -> Reproducer:
        site, device = candidate.site, self._result.other.device or self._result.base.device
        return Reproducer(
            site,
            site.cut(candidate.ops, candidate.lean),
            self._running(candidate.profile, site),
            device if re.fullmatch(r"[a-z_]+:\d+", device) else "cpu",
            self._result.tolerance,
            candidate.calls,
            self._trainable,
            self._timeout,
        )

    def build(self, reproducer: Reproducer, task: str, directory: Path) -> dict[str, Any]:
        """Have the cut saved as ``program.json`` or, by the task ``spell``, turned into Python."""
        request = {
            "program": str(reproducer.site.program.replay),
            "inputs": list(reproducer.input_names.items()),
            "outputs": list(reproducer.output_names.items()),
            "written": list(reproducer.cut.written),
            "path": str(directory.absolute() / "program.json"),
        }
        return _fields(self._worker.ask(task, request, reproducer.profile.env))

    def plugin_files(self, profile: Profile, env: dict[str, str]) -> list[str]:
        files: list[str] = _fields(self._worker.ask("plugin_files", {"plugin": profile.compiler}, env))[
            "files"
        ]
        return files

    def run(self, candidate: Candidate, label: str) -> TrialOutcome:
        site = candidate.site
        traits = (
            site.program.key,
            site.block,
            candidate.ops,
            candidate.profile,
            candidate.calls,
            candidate.lean,
        )

        def trial() -> TrialOutcome:
            try:
                return self._run(self.reproducer(candidate))
            except ReplayError as error:
                return TrialOutcome("cannot tell", text=str(error))

        return self._journal.run("replay", msgspec.json.encode(traits).decode(), label, trial)

    def _run(self, reproducer: Reproducer) -> TrialOutcome:
        if not (reproducer.judged or reproducer.cut.written):
            return TrialOutcome("cannot tell", text="the cut has no result to compare")
        self.build(reproducer, "save", self._scratch)
        reproducer.write_script(self._scratch)
        calls = reproducer.arrays()
        arrays = {n: (a, a.dtype.name) for n, a in enumerate(a for call in calls for a in call.values())}
        log = self._scratch / "trial.log"
        log.write_bytes(b"")
        request = {
            "log": str(log),
            "script": str(self._scratch / SCRIPT),
            "inputs": [list(call) for call in calls],
            "judged": reproducer.judged,
        }
        reply = self._worker.ask("run", request, reproducer.profile.env, arrays, self._timeout)
        if reply.done:
            return self._weigh(self._compare(reply, reproducer))
        return self._weigh(_crash(reply, cinn_log.cause(log.read_text(errors="replace"))))

    def _compare(self, reply: Reply, reproducer: Reproducer) -> TrialOutcome:
        if self._result.verdict == "crash":
            return TrialOutcome("good")
        found = self._result.findings[0].output
        least = min(found.error, 1.0) / MAX_ERROR_RATIO if found else 0.0
        tensors = [
            ArrayTensor(array.view(DTYPES[dtype])) for _, (array, dtype) in sorted(reply.arrays.items())
        ]
        half = len(tensors) // 2
        for number, (expected, actual) in enumerate(zip(tensors[:half], tensors[half:])):
            seen = compare(expected, actual, reproducer.tolerance)
            if not seen.agrees and seen.error >= least:
                kind: Kind = "type" if seen.base_type else "values"
                return TrialOutcome("bad", kind, text=difference(seen), call=number // len(reproducer.judged))
        return TrialOutcome("good")

    def _weigh(self, outcome: TrialOutcome) -> TrialOutcome:
        """Count a failure only if it is the one that is sought. Any other may hide it, and cannot tell."""
        if self.failure is not None:
            same = (outcome.kind, outcome.cause) == (self.failure.kind, self.failure.cause)
        else:
            other = self._result.other  # all of CINN's errors raise the same exception
            alike = not other.failed_in_cinn or crash_cause(outcome.logged) in crash_cause(other.detail)
            same = alike and outcome.kind in _kinds_of(self._result)
        if outcome.answer != "bad" or same:
            return outcome
        return TrialOutcome("cannot tell", text=f"it fails in another way: {outcome.text}")


def _kinds_of(result: Result) -> tuple[str, ...]:
    if result.verdict != "crash":
        output = result.findings[0].output
        return ("type",) if output and output.base_type else ("values",)
    return ("hang",) if result.other.ending == "timeout" else tuple(k for k in CRASHES if k != "hang")


def _fields(reply: Reply) -> dict[str, Any]:
    if not reply.done:
        raise ReplayError(
            error_line(reply.error, _ERROR_CHARACTERS) or "Paddle crashed or hung while it read the program"
        )
    return reply.fields


def _crash(reply: Reply, logged: str) -> TrialOutcome:
    kind: Kind
    if reply.timed_out:
        kind, what = "hang", "it hangs"
    elif reply.error:
        kind, what = "error", error_line(reply.error, _ERROR_CHARACTERS)
    else:
        kind, what = "signal" if reply.status < 0 else "error", reply.death
    doing = reply.fields.get("doing", "")
    # Before the worker says what it is doing, it runs the uncompiled side. SIGKILL comes from outside.
    if not doing or (reply.status == -signal.SIGKILL and not reply.timed_out):
        return TrialOutcome(
            "cannot tell", text=f"{what}, {'while ' + doing if doing else 'even without the compiler'}"
        )
    text = f"{logged or what}, while {doing}"
    return TrialOutcome(
        "bad", kind, crash_cause(text), text, logged=logged, error_class=error_class(reply.error)
    )
