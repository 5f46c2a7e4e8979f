"""The calls of PaDiff's ``cinn_diff``: run a script twice, then compare the two directories.

env = cinn_diff.Env("run_bert.sh")
env.run_base_model()
env.run_cinn_model()
findings = cinn_diff.auto_diff(env.base_path, env.cinn_path, rtol=1e-3)
"""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from cinnbisect.agent.common.compare import Tolerance
from cinnbisect.model.errors import InconclusiveError, InputError
from cinnbisect.pipeline.out_dir import OutDir, claim
from cinnbisect.report import wording
from cinnbisect.runner import env as runner
from cinnbisect.runner.launch import Recording
from cinnbisect.runner.options import DEFAULT_STEPS, parse_steps, watch_limit
from cinnbisect.runner.profiles import load_profile
from cinnbisect.sources import DiffRequest, source_of

__all__ = ["Env", "InconclusiveError", "InputError", "auto_diff"]

PathLike = str | os.PathLike[str]

_pythons: dict[Path, str] = {}  # the interpreter that this process saw record each run


def _notify(text: str) -> None:
    if text.endswith("\n"):
        print(f"cinnbisect: {wording.printable(text)}", end="", file=sys.stderr)


class Env:
    """Launches a script without and with the compiler.

    ``base_env`` and ``cinn_env`` are variables for each run, on top of the profile's. Without a
    ``profile`` it is ``cinn`` where that can run, and ``onednn`` elsewhere. ``steps`` and ``watch`` are
    as the options of ``cinnbisect run``. With neither, the runs agree only if the whole script was watched.
    """

    def __init__(
        self,
        script: PathLike,
        base_env: Mapping[str, object] | None = None,
        cinn_env: Mapping[str, object] | None = None,
        *,
        args: Sequence[str] = (),
        profile: PathLike | None = None,
        steps: str | None = None,
        watch: str | None = None,
        out: PathLike | None = None,
        python: str | None = None,
        timeout: float | None = None,
    ) -> None:
        self._env = runner.Env(
            Path(script),
            Path(),
            args,
            profile=None if profile is None else load_profile(os.fspath(profile)),
            steps=DEFAULT_STEPS if steps is None else parse_steps(str(steps)),
            watch=watch_limit(steps, watch),
            bounded=steps is not None or watch is not None,
            python=python,
            timeout=timeout,
            base_env={name: str(value) for name, value in (base_env or {}).items()},
            other_env={name: str(value) for name, value in (cinn_env or {}).items()},
            progress=_notify,
        )
        with claim(None if out is None else Path(out)) as directory:
            self._env.out = directory.path.absolute()
            self._out = OutDir(self._env.out)
        self._env.out.mkdir(parents=True, exist_ok=True)
        self._env.other_name = "compiled" if profile is None else None

    @property
    def profile(self) -> str:
        """The profile's name. An automatic choice is made by the first run."""
        return self._env.profile.name

    @property
    def base_path(self) -> str:
        return str(self._env.base_path)

    @property
    def cinn_path(self) -> str:
        return str(self._env.other_path)

    def run_base_model(self) -> None:
        """Record the base run. Raise ``InconclusiveError`` if it fails or compiles nothing."""
        recording = self._record(self._env.base_path, self._env.run_base)
        if not recording.recorded or recording.info.ending not in ("finished", "stopped"):
            raise InconclusiveError(
                f"the base run cannot be used: {recording.info.detail}\n{recording.info.log_tail}"
            )

    def run_cinn_model(self) -> None:
        """Record the compiled run. If it crashes, ``auto_diff`` says so."""
        self._record(self._env.other_path, self._env.run_other)

    def _record(self, path: Path, launch: Callable[[], Recording]) -> Recording:
        with claim(self._env.out, keep=True):
            self._out.renew(path.name)  # calling the method again asks for a new recording
            recording = launch()
        if recording.python:
            _pythons[path.resolve()] = recording.python
        return recording


def auto_diff(
    base_path: PathLike, compare_path: PathLike, rtol: float | None = None, atol: float | None = None
) -> list[dict[str, Any]]:
    """Return one record per fault, in execution order; none if the runs agree.

    A record has ``type`` (``group_output_diff`` or ``crash``), ``event`` in words, and a finding's
    fields as in ``report.json``. Raise ``InconclusiveError`` if the runs cannot be compared.
    """
    base = Path(base_path)
    python = _pythons.get(base.resolve())
    request = DiffRequest(base, Path(compare_path), Tolerance(rtol, atol), python=python)
    with tempfile.TemporaryDirectory(prefix="cinnbisect-") as scratch:  # some formats write tables
        result, _ = source_of(request).compare(request, OutDir(Path(scratch)))
    if result.verdict == "inconclusive":
        raise InconclusiveError(result.reason)
    records = [
        {
            "type": "group_output_diff",
            "event": wording.finding_line(finding, result),
            **msgspec.to_builtins(finding),
        }
        for finding in result.findings
    ]
    return [*records, {"type": "crash", "event": result.reason}] if result.verdict == "crash" else records
