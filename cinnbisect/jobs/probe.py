"""``probe``: check a saved model in the Executor, where kernels can be seen, and in the Predictor.

The Predictor is what gets deployed, so it has the last word on the verdict.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from cinnbisect.agent.common.model_plan import DEVICE, NUMBERS
from cinnbisect.analysis.verdict import Assessment, conclude
from cinnbisect.formats.foreign.pir_json import PirModel
from cinnbisect.jobs.request import Request
from cinnbisect.jobs.run import Finish
from cinnbisect.model.errors import InputError
from cinnbisect.model.result import Result
from cinnbisect.pipeline.out_dir import OutDir, claim
from cinnbisect.pipeline.publish import publish
from cinnbisect.pipeline.run import record_and_assess
from cinnbisect.probe import deployed, tensor_table
from cinnbisect.probe.deployed import Checked, Rows
from cinnbisect.probe.examination import Examination
from cinnbisect.probe.inputs import signature
from cinnbisect.probe.judge import Answer
from cinnbisect.probe.recorded import Recorded, relate
from cinnbisect.probe.reproducer import has_fault
from cinnbisect.probe.subject import (
    DEFAULT_STEPS,
    DEVICE_KINDS,
    Probed,
    asks_about_executor,
    driver,
    open_subject,
    stands_for_predictor,
)
from cinnbisect.report import wording
from cinnbisect.runner.env import Env
from cinnbisect.runner.launch import Progress
from cinnbisect.runner.profiles import Profile, load_profile
from cinnbisect.runner.script import find_python
from cinnbisect.search.journal import Journal

_DEVICE = re.compile(r"[a-z][a-z_]{0,30}(:[0-9]{1,4})?")


class Details(Struct):
    """``Result.details["probe"]``"""

    model: str
    inputs: str
    inputs_origin: str
    devices: list[str] = []  # the base run's, then the other's
    finding_ids: list[dict[str, list[int]]] = []  # one for each finding
    after_layer: str = ""  # the nearest layer before a first finding whose own ops lie in none
    predictor: Answer | None = None
    tensors: list[tensor_table.Row] = []

    def rows(self, predictor: Rows) -> Rows:
        ids = (
            "; ".join(f"{part} {wording.ranges(found)}" for part, found in parts.items() if found)
            for parts in self.finding_ids[:1]
        )
        rows = [
            ("after", self.after_layer),
            ("ids", "".join(ids)),
            ("inputs", f"{self.inputs}, {self.inputs_origin}"),
            ("devices", " against ".join(reversed(self.devices))),
            *predictor,
        ]
        return [row for row in rows if row[1]] + (tensor_table.table(self.tensors) if self.tensors else [])


def probe(request: Request, progress: Progress = lambda _: None, finish: Finish = publish) -> Result:
    """``request.script`` is the model. Bad input is refused before ``request.out`` is touched."""
    subject = open_subject(request.script, request.inputs, request.seed or 0, request.shape)
    find_python(request.python)
    devices = [_device(text) for text in request.devices]
    profile, base = _profiles(request, subject, devices)
    ids, steps = tensor_table.parse_ids(request.tensors, subject.model), request.steps_or(DEFAULT_STEPS)
    budget, origin = request.budget_bytes, subject.inputs.origin.encode(errors="replace").decode()
    with claim(request.out, request.force, request.input_files(subject.model.files)) as out:
        directory = subject.write(out, devices)
        script, args = driver(directory)
        base_env, other_env = [{DEVICE: device} for device in devices or ("", "")]
        env = Env(
            script,
            out.path,
            args,
            profile=profile,
            base=base,
            steps=steps,
            tolerance=request.tolerance,
            python=request.python,
            timeout=request.timeout or None,
            budget=budget,
            base_env=base_env,
            other_env=other_env,
            progress=progress,
        )
        # Where the Predictor has the profile's passes, it is what checks the model's outputs.
        env.every_stage, env.watches = False, request.no_predictor or not stands_for_predictor(env.profile)
        if env.other_path.absolute() == directory:  # the user's profile is model.yaml
            env.other_name = "compiled"
        details = Details(subject.name, signature(subject.inputs.arrays), origin, devices)
        checked = _check(subject, env, out, directory, details, ids, not request.no_predictor)
        result = checked.result
        if not devices and not subject.model.is_old:  # both searches work on one device, and on PIR
            result.next_commands += request.next_commands(result, out.path, result.profile)
        if has_fault(out.path) and request.reduce_line(result, out.path) not in result.next_commands:
            result.next_commands.append(request.reduce_line(result, out.path))
        finish(result, out, checked.runs, checked.rows)
        return result


def _device(text: str) -> str:
    device = text.lower().replace("cuda", "gpu")
    if not _DEVICE.fullmatch(device):
        raise InputError(f"cannot read the device {device!r}. Write cpu, gpu or gpu:1.")
    return device


def _profiles(
    request: Request, subject: Probed, devices: Sequence[str]
) -> tuple[Profile | None, Profile | None]:
    profile, base = request.profiles()
    needs_executor = base or request.tensors or request.no_predictor or not _predictor_runs_on(devices)
    if subject.model.is_old and (needs_executor or (profile and not stands_for_predictor(profile))):
        raise InputError(
            f"{subject.name} is in Paddle 2's format, which is checked only in the Predictor. Leave out "
            "--base, --tensors and --no-predictor, and any profile or device that a Predictor does not have."
        )
    if devices and profile is None:
        profile = load_profile("static").replace(name=devices[1].replace(":", ""), base=None)
    if any(each and each.eager for each in (profile, base or (profile and profile.default_base()))):
        raise InputError(
            "a saved model has no eager form, so the eager profile cannot be one of the two. "
            "Choose another --profile or --base."
        )
    return profile, base


def _predictor_runs_on(devices: Sequence[str]) -> bool:
    return all(device.partition(":")[0] in DEVICE_KINDS for device in devices)


def _check(
    subject: Probed,
    env: Env,
    out: OutDir,
    directory: Path,
    details: Details,
    ids: list[int],
    in_predictor: bool,
) -> Checked:
    notices, asked = list(subject.inputs.notices), asks_about_executor(env)
    seen = None if subject.model.is_old else record_and_assess(env, out, env.tolerance)
    recorded = _read_recordings(seen, subject, directory, details) if seen else None
    if ids and recorded is not None:
        details.tensors, failure = tensor_table.tensor_rows(ids, subject.model, recorded, env, directory)
        notices += [failure] if failure else []
    elif ids:
        notices.append("--tensors has nothing to show, because no call was compared")
    if seen is not None and not (in_predictor and _predictor_runs_on(details.devices)):
        notices += [f"the Predictor is checked only on {' and '.join(DEVICE_KINDS)}"] * in_predictor
        return Checked(conclude(_with_details(seen, subject, details, notices)), details.rows([]), [], None)
    with subject.examined(env, Journal(env.progress), details.devices) as examination:
        out.own("predictor.log").write_text(examination.found.log, "utf-8")
        seen, judged = _join(examination, seen, recorded, env, asked, details)
        result = deployed.result_of(
            _with_details(seen, subject, details, notices), [examination], judged, out
        )
    rows = details.rows(deployed.rows(examination.summary, result))
    return Checked(result, rows, [examination], None if seen.base.path else seen.runs)


def _join(
    examination: Examination,
    seen: Assessment | None,
    recorded: Recorded | None,
    env: Env,
    asked: bool,
    details: Details,
) -> tuple[Assessment, bool]:
    """Return the assessment that stands, and whether its fault is the Predictor's."""
    summary, notices = examination.summary, []
    details.predictor = summary.answer
    if seen is not None:
        in_executor = conclude(seen)
        related = relate(summary.answer, examination.found, in_executor, recorded)
        counts = _executor_counts(related, examination, in_executor, env.profile, asked)
        if not deployed.predictor_decides(related, in_executor.verdict, counts):
            details.predictor = summary.answer = related
            seen.notices += examination.notices
            is_the_same = related.is_wrong and bool(related.shows_finding)
            for finding in seen.findings[:1] if is_the_same else ():
                finding.passes, finding.workaround = summary.faults[0].cause.passes, summary.avoid()
            return seen, is_the_same
        details.predictor = related.replace(text=summary.answer.text)
        notices = _set_aside(in_executor, related, env.given_profile is None)
    details.finding_ids = [fault.place.parts for fault in summary.faults if fault.place]
    del details.finding_ids[: summary.answer.outcome == "crashes"]  # the verdict's crash is no finding
    own = deployed.assess([examination], env.profile.name, env.tolerance)
    own.remark, own.notices = env.remark, own.notices + notices
    return own, True


def _executor_counts(
    answer: Answer, examination: Examination, result: Result, profile: Profile, asked: bool
) -> bool:
    """Say whether the Executor's ``result`` is more than an imitation of the Predictor."""
    if not answer.is_wrong:
        # A finding that an argmax hides on these inputs may be in the Predictor too, and show on others.
        is_hidden = bool(result.findings) and answer.shows_finding is None and not profile.delete_passes
        return asked or is_hidden
    # Where both have the same single fault, the Executor's finding says more: it has a proof in float64.
    first, *others = examination.summary.faults
    has_its_passes = set(first.cause.passes) <= set(profile.passes)
    is_the_same = bool(answer.shows_finding) and has_its_passes and not others and len(result.findings) <= 1
    return is_the_same or not stands_for_predictor(profile)


def _set_aside(in_executor: Result, answer: Answer, chosen: bool) -> list[str]:
    """Mention a fault of the Executor that is not the Predictor's. ``chosen``: no profile was given."""
    if in_executor.verdict not in ("mismatch", "crash") or answer.shows_finding:
        return []
    what = f"gets {wording.op_chain(in_executor.findings[0].ops)} wrong" if in_executor.findings else "fails"
    text = f"with the profile's passes, Paddle's Executor {what}, but that is not what the Predictor does"
    hint = f". To see that fault, give --profile {in_executor.profile}"
    return [text + hint if chosen and not answer.is_wrong else text]


def _with_details(seen: Assessment, subject: Probed, details: Details, notices: list[str]) -> Assessment:
    if seen.findings and details.finding_ids and not seen.findings[0].layer:
        details.after_layer = _last_layer_before(details.finding_ids[0]["reads"], subject.model.program)
    has_failed = seen.base.ending == "failed" or (
        details.predictor and details.predictor.outcome == "unknown"
    )
    if has_failed and subject.inputs.generated:
        notices.append("the inputs were generated, and may not suit the model. Give --shape or --inputs")
    seen.notices += notices
    seen.details["probe"] = msgspec.to_builtins(details)
    return seen


def _last_layer_before(ids: list[int], program: PirModel) -> str:
    """Search back from some values, nearest first, for an op that lies in a layer."""
    queue, seen = deque(sorted(ids, reverse=True)), {0, *ids}
    while queue:
        value = program.values[queue.popleft()]
        if value.layer.strip("/"):
            return value.layer
        queue.extend(number for number in value.operands if number not in seen)
        seen.update(value.operands)
    return ""


def _read_recordings(seen: Assessment, subject: Probed, directory: Path, details: Details) -> Recorded | None:
    """The script is our own, so a base run that failed early is explained by the model or the Python."""
    base = seen.base
    if base.ending == "failed" and not base.paddle:
        raise InputError(
            f"{base.command[0]} cannot import Paddle: {base.log_tail.strip().rpartition(chr(10))[2]}. "
            "Give --python an interpreter that has Paddle 3."
        )
    if base.ending == "failed" and not (directory / NUMBERS).exists():
        raise InputError(
            f"Paddle {base.paddle} crashed as it loaded {subject.model.path}, so the file is probably "
            "damaged. Export the model again."
        )
    result = conclude(seen)
    if not result.groups or result.verdict == "inconclusive":
        return None
    recorded = Recorded(result, directory)
    details.finding_ids = [recorded.ids_of(finding) for finding in result.findings]
    return recorded
