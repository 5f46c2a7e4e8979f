"""Join the two searches of ``bisect``: that of the stages, and that of a Predictor's own passes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import yaml

from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.probe import deployed, reproducer
from cinnbisect.probe.deployed import Checked
from cinnbisect.probe.examination import Summary
from cinnbisect.probe.inputs import signature
from cinnbisect.probe.script_models import check_script
from cinnbisect.probe.subject import Probed, asks_about_executor, stands_for_predictor
from cinnbisect.runner.env import Env
from cinnbisect.runner.profiles import Profile
from cinnbisect.runner.script import find_python
from cinnbisect.search.bisect.job import Command
from cinnbisect.search.bisect.summary import Bisection
from cinnbisect.search.journal import Journal


def bisect_anything(
    subject: Probed | None,
    env: Env,
    out: OutDir,
    journal: Journal,
    command: Command,
    in_executor: Callable[[], Checked],
) -> Checked:
    """``subject`` is the saved model, or None for a script, which may or may not make a Predictor."""
    checked = _check_model(subject, env, journal, out) if subject else None
    if checked is None or (subject and not subject.model.is_old and _executor_counts(checked, env)):
        stages = in_executor()
        result = stages.result
        if checked is None:
            python = (env.base_recording and env.base_recording.python) or find_python(env.python)
            checked = check_script(result, env.base_path, python, env, journal, out)
        elif not deployed.predictor_decides(checked.examinations[0].answer, result.verdict, True):
            _add_predictor(stages, checked, out)
            return stages
        if checked is None:
            return stages
    _add_bisection(checked, env.profile, journal, out, lambda profile: command(profile, None, False))
    return checked


def _check_model(subject: Probed, env: Env, journal: Journal, out: OutDir) -> Checked:
    """Judge a saved model in the Predictor alone. If ``env`` has no profile yet, this chooses it."""
    with subject.examined(env, journal) as examination:
        seen = deployed.assess([examination], env.profile.name, env.tolerance)
        seen.remark, seen.notices = env.remark, seen.notices + subject.inputs.notices
        result = deployed.result_of(seen, [examination], True, out)
    rows = [("inputs", f"{signature(subject.inputs.arrays)}, {subject.inputs.origin}")]
    return Checked(result, rows + deployed.rows(examination.summary, result), [examination], seen.runs)


def _executor_counts(checked: Checked, env: Env) -> bool:
    """Say whether the stages are worth searching in the Executor, now that the Predictor has answered."""
    summary = checked.examinations[0].summary
    if not summary.faults:
        return summary.answer.outcome != "agrees" or asks_about_executor(env)
    # CINN's own passes cannot be deleted. The stages can narrow such a fault to op types.
    in_cinn = env.profile.kind.generates_kernels and not summary.faults[0].cause.passes
    return in_cinn or not stands_for_predictor(env.profile)


def _add_predictor(stages: Checked, checked: Checked, out: OutDir) -> None:
    summary, result = checked.examinations[0].summary, stages.result
    for kept in out.path.glob(f"{reproducer.SMALLEST}*"):
        out.remove(kept)  # `reduce` is to take the fault that the result names
    result.details["deployed"] = checked.result.details["deployed"]
    stages.rows.append(("deployed ", "\n".join(filter(None, [summary.answer.text, summary.avoid()]))))
    if summary.answer.outcome == "agrees" and result.verdict in ("mismatch", "crash"):
        result.notices.append(
            "this fault, and the way to avoid it, are those of the profile in Paddle's Executor. "
            "The Predictor needs no change on these inputs"
        )


def _add_bisection(
    checked: Checked, profile: Profile, journal: Journal, out: OutDir, command: Callable[[str], str]
) -> None:
    """Write the profiles that the search arrived at. ``command`` makes the line that uses one."""
    result, wrong = checked.result, deployed.worst(checked.examinations).summary
    answer = Bisection(trials=journal.file.trials)
    if wrong.faults:
        _add_profiles(answer, wrong, profile, out, command)
    result.details["bisect"] = answer.as_json()
    rows = [
        ("trials", f"{len(answer.trials)} on the Predictor" if answer.trials else ""),
        ("last good", answer.last_good),
        ("first bad", answer.first_bad),
        ("cured", answer.avoid_profile and command(answer.avoid_profile)),
    ]
    checked.rows = [(f"{label:<9}", text) for label, text in [*checked.rows, *rows] if text]


def _add_profiles(
    answer: Bisection, wrong: Summary, profile: Profile, out: OutDir, command: Callable[[str], str]
) -> None:
    def write(stem: str, passes: Sequence[str]) -> str:
        fields = {"extends": profile.reference, "delete_passes": [*profile.delete_passes, *passes]}
        path = out.renew(f"{stem}.yaml")
        path.write_text(yaml.safe_dump(fields, sort_keys=False, allow_unicode=True), "utf-8")
        out.note_checksums(path.name)
        return str(path)

    cause = wrong.faults[0].cause
    answer.passes, answer.unsure, answer.flaky = cause.passes, cause.unsure, cause.flaky
    answer.avoid = "; ".join(wrong.advice)
    if wrong.delete_passes:
        answer.avoid_profile = write("avoid", wrong.delete_passes)
    if cause.passes:
        answer.culprit = cause.passes[-1]
        answer.first_bad = command(write("first-bad", cause.innocent))
        if answer.culprit not in cause.unsure:
            answer.last_good = command(write("last-good", [*cause.innocent, answer.culprit]))
