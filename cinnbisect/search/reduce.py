"""The one driver of ``reduce``: shrink a subject, take the user's data out, verify it and describe it."""

from __future__ import annotations

import itertools
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from cinnbisect.agent.common.agreement import type_name
from cinnbisect.agent.common.error_text import error_line, lines_after_error
from cinnbisect.agent.common.minimize import FLAKY_RUNS
from cinnbisect.model import secrets
from cinnbisect.model.errors import ReplayError
from cinnbisect.report import wording
from cinnbisect.runner.environment import script_variables
from cinnbisect.runner.processes import ProcessTree
from cinnbisect.runner.worker import START_SECONDS
from cinnbisect.search.inputs import Inputs, generated, smaller
from cinnbisect.search.journal import CRASHES
from cinnbisect.search.reproducer import MAX_LINES, SCRIPT, TEMPLATES, Reproducer
from cinnbisect.search.subject import BASE_NOT_FINITE, MAX_ERROR_RATIO, Subject
from cinnbisect.search.worker import plain_environment

_OUTPUT_LINES, _LINE_CHARACTERS = 6, 1000
_CODE_LINES = 12  # more would not leave the answer on one screen
_VERSIONS = "import platform as p; print(f'Python {p.python_version()}, on {p.platform()}')"

Rows = list[tuple[str, str]]


@dataclass
class Reduction:
    directory: Path
    title: str
    rows: Rows  # labelled lines for the answer
    recorded: list[str]  # what it still holds of the user's data
    test: Path | None  # the unit test, unless that could not be made to fail
    ops: list[str]
    passes: list[str]

    @property
    def warning(self) -> str:
        """What has to be said before anything else."""
        return _warning(self.recorded)


def _warning(recorded: list[str]) -> str:
    text = "This reproducer holds your own data, which generated values could not replace: {}."
    return f"{text.format(wording.listed(recorded))} Check it before you share it." if recorded else ""


def reduce_subject(subject: Subject, directory: Path, progress: Callable[[str], None]) -> Reduction:
    """Write the reproducer into a new directory. Raise ``ReplayError`` if there is none."""
    for reproducer in _candidates(subject):
        progress("verifying the reproducer in a fresh process")
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir()
        reproducer.write(directory, subject.check)
        if output := _verify(subject, directory):
            return _describe(subject, reproducer, directory, output)
    raise ReplayError("it shows in the trials, but not in a fresh process, so it may come and go")


def _candidates(subject: Subject) -> Iterator[Reproducer]:
    """Yield what failed in a trial, the best first. A fresh process, with another heap, may disagree."""
    forms = subject.shrink()
    for form in itertools.chain(forms, subject.larger()):
        if not subject.shows(form, "the smallest case"):
            continue
        too_long = form.script(subject.check, inline=False).count("\n") > MAX_LINES
        if too_long and form.template != "to_static" and form is not forms[-1]:
            continue
        # From here on the ops stay, and other inputs must not bring out another fault of theirs.
        subject.failure = subject.check.failure
        subject.least_error = max(subject.least_error, subject.error / MAX_ERROR_RATIO)

        def shows(inputs: Inputs, form: Reproducer = form) -> bool:
            return subject.shows(replace(form, inputs=inputs), "other inputs")

        stages = [form.inputs, generated(form.inputs, shows)]
        if not (subject.flaky or subject.failure.kind == "hang"):  # there each size would take long
            stages.append(smaller(stages[-1], lambda inputs: not subject.out_of_time and shows(inputs)))
        for number, inputs in reversed(list(enumerate(stages))):
            # Rounding was ruled out only on the recorded inputs.
            candidate = replace(form, inputs=inputs, tests_rounding=inputs != form.inputs)
            if inputs not in stages[number + 1 :] and subject.shows(candidate, "the final case"):
                yield candidate


def _launch(subject: Subject, directory: Path, *args: str, errors: bool = False) -> tuple[int | None, str]:
    """Return the exit status of a fresh process, or None if it hangs, and what it prints."""
    python = subject.worker.python
    env = plain_environment() | script_variables(python) | {"TMPDIR": str(subject.scratch)}
    with tempfile.TemporaryFile() as printed:
        stderr = printed if errors else subprocess.DEVNULL
        with ProcessTree([python, *args], env, cwd=directory, stdout=printed, stderr=stderr) as tree:
            try:
                status = tree.root.wait(subject.timeout + START_SECONDS)
            except subprocess.TimeoutExpired:
                return None, ""
        printed.seek(0)
        return status, printed.read(1 << 20).decode(errors="replace")


def _verify(subject: Subject, directory: Path) -> list[str]:
    """Return what the script prints, or nothing unless it fails with the compiler alone."""
    failure = subject.check.failure
    subject.worker.close()  # it may hold the memory of the device
    runs = (_launch(subject, directory, SCRIPT) for _ in range(FLAKY_RUNS if subject.flaky else 1))
    text = next((text for status, text in runs if status == 1 and (text or failure.kind == "hang")), None)
    if text is None or _launch(subject, directory, SCRIPT, "--no-compile")[0] != 0:
        return []
    # The Predictor and the user's own code print too.
    own = [line for line in text.splitlines() if re.match(r"call \d+, |It is killed|Results that", line)]
    if failure.kind == "error":  # without Paddle's frames
        text = text.rpartition("It fails ")[2].partition("\n")[2]
        own = [error_line(text), *lines_after_error(text).splitlines()]
    lines = own[:_OUTPUT_LINES] or [f"It is still running after {subject.timeout:.0f} s."]
    lines += [f"Before that it logs: {failure.logged}"] if failure.logged else []
    return [wording.printable(secrets.hide(line))[:_LINE_CHARACTERS] for line in lines]


def _write_test(subject: Subject, reproducer: Reproducer, directory: Path) -> Path | None:
    """Write the fault as a unit test, and keep that only if it fails as the reproducer does."""
    name = "_".join(dict.fromkeys(op.strip("_") for op in reproducer.ops[:3])) or reproducer.template
    path = directory / f"test_{name}.py"
    path.write_text(reproducer.script(subject.check, test=name), "utf-8")
    failure = subject.check.failure
    mark = failure.error_class if failure.kind in CRASHES else "AssertionError"
    for _ in range(FLAKY_RUNS if subject.flaky else 1):
        status, text = _launch(subject, directory, path.name, errors=True)
        if status and mark in text and (status < 0) == (failure.kind == "signal"):
            return path
    path.unlink()
    return None


def _wrong_side(subject: Subject, reproducer: Reproducer) -> tuple[str, str]:
    """Return the side that is known to be wrong, if one is, and the evidence in sentences.

    The bug is then filed against the right part.
    """
    proof, (base, other) = subject.finding.proof if subject.finding else None, reproducer.sides
    measured = proof is not None and proof.ops_error is not None
    side = {"compiled": base, "base": other if measured else ""}.get(proof.favours, "") if proof else ""
    sentences = [f"The result {side} is the wrong one."] if side else []
    if subject.check.failure.cause == BASE_NOT_FINITE:
        sentences.append(f"Where they differ, only the result {base} is NaN or infinite.")
    elif proof and measured:
        sentences.append(f"In the whole model, {wording.proof_text(proof)}.")
    return side, " ".join(sentences)


def _describe(subject: Subject, reproducer: Reproducer, directory: Path, output: list[str]) -> Reduction:
    title, test = reproducer.title(subject.check), _write_test(subject, reproducer, directory)
    ops, passes = list(reproducer.ops), list(reproducer.passes)
    side, evidence = _wrong_side(subject, reproducer)
    form = "in Python" if reproducer.code else "as a saved program"
    inputs = [
        f"{name} {type_name(x.recorded.dtype, x.shape)} {'generated' if x.draw else 'RECORDED'}"
        for name, x in reproducer.inputs.items()
    ]
    caller = {"executor": "executor", "to_static": "function", "predictor": "Predictor"}[reproducer.template]
    case = [
        ("ops", f"{len(ops)}, {form}: {wording.op_chain(ops)}" if ops else ""),
        ("passes", wording.listed(passes)),
        ("inputs", wording.listed(inputs)),
        ("calls", f"{reproducer.calls} of the same {caller}" if reproducer.calls > 1 else ""),
        ("flaky", "the fault does not show in every run" if subject.flaky else ""),
    ]
    # The text of the user's lines stays out of the report, which is to be public.
    origin = [
        ("source", wording.places(subject.result.sources_of_fault)),
        ("layer", subject.finding.layer if subject.finding else ""),
        ("variables", " ".join(f"{name}={value}" for name, value in reproducer.env.items())),
    ]
    text = TEMPLATES.get_template("report.md.jinja").render(
        reproducer=reproducer,
        title=title,
        recorded=wording.printable(_warning(reproducer.recorded)),
        paddle=subject.paddle,
        system=_launch(subject, directory, "-c", _VERSIONS)[1].strip().rpartition("\n")[2],
        facts=[(label.capitalize(), _code_span(text)) for label, text in (*origin, *case)],
        test=test and test.name,
        output=output,
        wrong_side=evidence,
        # Switching the compiler off is no way around a bug of the other side.
        workaround=[] if side == reproducer.sides[0] else _shown(subject.workaround),
    )
    (directory / "report.md").write_text(text, "utf-8")
    code = "\n".join(reproducer.code) if not ops and len(reproducer.code) <= _CODE_LINES else ""
    checked = f"in a fresh process, after {wording.plural(len(subject.journal.file.trials), 'trial')}"
    rows = [("code", code), *case, *subject.notes, ("prints", "\n".join(output)), ("side", evidence)]
    rows = [(label, text) for label, text in [*rows, ("checked", checked)] if text]
    return Reduction(directory, title, rows, reproducer.recorded, test, ops, passes)


def _shown(lines: list[str]) -> list[str]:
    return [wording.printable(secrets.hide(line)) for line in lines]


def _code_span(text: str) -> str:
    """Quote the user's text for Markdown, whatever backticks it holds."""
    (text,) = _shown([" ".join(text.split())])
    fence = "`" * (text.count("`") + 1)
    return text and (f"{fence} {text} {fence}" if "`" in text else f"`{text}`")
