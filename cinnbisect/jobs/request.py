"""What the user asked of ``run``, ``record``, ``bisect`` or ``probe``.

To add an option, give it a flag in ``cli/parsers.py``, a field of the same name here, its use in ``env``,
and a place in ``PASSED_ON``.
"""

from __future__ import annotations

import dataclasses
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.model.result import Result
from cinnbisect.runner import cases
from cinnbisect.runner.compilers import compiler_of
from cinnbisect.runner.env import Env
from cinnbisect.runner.launch import Progress
from cinnbisect.runner.options import (
    DEFAULT_STEPS,
    NO_WATCH,
    Steps,
    parse_size,
    parse_steps,
    watch_limit,
)
from cinnbisect.runner.profiles import Profile, load_profile, profile_files
from cinnbisect.runner.script import files_among, find_python

_LAUNCHING = {"profile", "steps", "python", "timeout"}
_SCRIPT, _JUDGING, _MODEL = (
    {"watch", "to_static", "train"},
    {"base", "rtol", "atol"},
    {"inputs", "seed", "shape"},
)
# By command, the options that a suggested line repeats. Where a command writes changes no answer.
PASSED_ON = {
    "run": _LAUNCHING | _SCRIPT | _JUDGING | {"base_python"},
    "record": _LAUNCHING | _SCRIPT,
    "bisect": _LAUNCHING | _SCRIPT | _JUDGING | _MODEL,
    "probe": _LAUNCHING | _JUDGING | _MODEL,
}
_REDUCIBLE = ("value", "rewrite", "overwrite")  # kinds of finding


@dataclass(frozen=True)
class Request:
    """Each option is kept as it was typed, and is None if it was not."""

    script: Path  # or a saved model
    script_args: Sequence[str] = ()
    profile: str | None = None
    base: str | None = None
    inputs: Path | None = None
    seed: int | None = None
    shape: Sequence[str] = ()
    steps: str | None = None
    watch: str | None = None
    python: str | None = None
    rtol: float | None = None
    atol: float | None = None
    timeout: float | None = None
    to_static: str | None = None
    budget: str | None = None
    out: Path | None = None
    force: bool = False
    train: bool = False
    base_python: str | None = None
    devices: Sequence[str] = ()  # this and the next two are for `probe`
    tensors: Sequence[str] = ()
    no_predictor: bool = False

    @classmethod
    def of(cls, args: object) -> Request:
        """Take the attributes of parsed arguments."""
        names = {field.name for field in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in vars(args).items() if name in names})

    def replace(self, **changes: Any) -> Request:
        return dataclasses.replace(self, **changes)

    @property
    def tolerance(self) -> Tolerance:
        return Tolerance(self.rtol, self.atol)

    @property
    def budget_bytes(self) -> int | None:
        return None if self.budget is None else parse_size(self.budget)

    def steps_or(self, default: Steps) -> Steps:
        return default if self.steps is None else parse_steps(self.steps)

    def profiles(self) -> tuple[Profile | None, Profile | None]:
        """Load ``--profile`` and ``--base``."""
        profile, base = (load_profile(name) if name else None for name in (self.profile, self.base))
        return profile, base

    def env(self, progress: Progress, default_steps: Steps = DEFAULT_STEPS) -> Env:
        """Check the script and the profiles before any directory is made. The caller then sets ``out``."""
        profile, base = self.profiles()
        watch = watch_limit(self.steps if default_steps == DEFAULT_STEPS else "", self.watch)
        env = Env(
            self.script,
            Path(),
            cases.arguments(self.script, self.script_args, self.train),
            profile=profile,
            base=base,
            steps=self.steps_or(default_steps),
            watch=watch,
            tolerance=self.tolerance,
            to_static=self.to_static or "",
            python=self.python,
            base_python=self.base_python,
            bounded=self.watch is not None or watch == NO_WATCH,
            timeout=self.timeout or None,
            budget=self.budget_bytes,
            progress=progress,
        )
        _ = env.base_profile
        return env

    def input_files(self, model_files: Sequence[Path] = ()) -> list[Path]:
        """Return the files that the command reads, which its output must not replace."""
        files = [*(model_files or [self.script]), *files_among(self.script_args)]
        files += [path for name in (self.profile, self.base) if name for path in profile_files(name)]
        return [*files, self.inputs] if self.inputs else files

    def command_line(self, command: str) -> str:
        """Return the line that asks the same of another command, with the options that it takes."""
        words = ["cinnbisect", command, str(self.script)]
        for name in (field.name for field in dataclasses.fields(self) if field.name in PASSED_ON[command]):
            value = getattr(self, name)
            for item in value if isinstance(value, (list, tuple)) else [value]:
                words += _option(name, item)
        return shlex.join([*words, "--", *self.script_args] if self.script_args else words)

    def reduce_line(self, result: Result, out: Path) -> str:
        """``reduce`` runs no plugin and no interpreter that only a result names, so the line names them."""
        plugin = compiler_of(result.other).is_users_code
        python, seen = self.python, result.base.python
        if seen and Path(seen).parent != Path(find_python(python)).parent:  # the script chose its own
            python = seen
        options = [*_option("profile", self.profile if plugin else None), *_option("python", python)]
        return shlex.join(["cinnbisect", "reduce", str(out), *options])

    def next_commands(self, result: Result, out: Path, chosen_profile: str) -> list[str]:
        """Suggest the searches that can follow a result of ``run`` or ``probe``."""
        lines = []
        if result.verdict in ("mismatch", "crash"):
            late = result.other.late_step  # a failure there is seen only if both runs go that far
            steps = self.steps if late is None else str(late)
            lines.append(
                self.replace(profile=self.profile or chosen_profile, steps=steps).command_line("bisect")
            )
        if result.verdict in ("mismatch", "crash") and result.base.settings.get("eager"):
            lines += [] if compiler_of(result.other).compiles else [self.reduce_line(result, out)]
        elif result.verdict == "crash" or any(
            first.confirmed and first.kind in _REDUCIBLE for first in result.findings[:1]
        ):
            lines.append(self.reduce_line(result, out))
        return lines


def _option(name: str, value: object) -> list[str]:
    flag = "--" + name.replace("_", "-")
    if value is None or value is False:
        return []
    return [flag] if value is True else [flag, str(value)]
