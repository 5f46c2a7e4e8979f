"""What ``bisect`` adds to a result, as data and in words, and the profiles that its commands use."""

from __future__ import annotations

from collections import Counter
from typing import Any

import msgspec
import yaml
from msgspec import Struct

from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.report.wording import listed
from cinnbisect.runner.profiles import Profile, built_in_names, load_profile
from cinnbisect.search.journal import Trial

_STAGES = {"static": "static: to_static itself", "prim": "prim: decomposition", "compiler": "compiler"}


class Bisection(Struct):
    part: str = ""  # of CINN
    passes: list[str] = []
    op_types: list[str] = []  # the fewest that were found to avoid the fault, if denied to CINN
    culprit: str = ""  # the pass that introduces the fault
    unsure: list[str] = []  # leaving one of these out gave no answer
    flaky: bool = False
    without_replay: str = ""  # why every trial reran the script
    last_good: str = ""
    first_bad: str = ""
    avoid: str = ""
    avoid_profile: str = ""
    trials: list[Trial] = []

    def as_json(self) -> dict[str, Any]:
        fields: dict[str, Any] = msgspec.to_builtins(self)
        for trial in fields["trials"]:
            del trial["key"]
        return fields

    def rows(self, stage: str | None) -> list[tuple[str, str]]:
        cut_only = "  # tried on the saved call alone" if self.passes and not self.without_replay else ""
        rows = [
            ("stage", ", ".join(filter(None, [_STAGES.get(stage or ""), self.part]))),
            ("passes", listed(self.passes)),
            ("op types", listed(self.op_types)),
            ("culprit", self.culprit if len(self.passes) > 1 else ""),
            ("unsure", self.unsure and f"without {listed(self.unsure)} the trials could not tell"),
            ("flaky", self.flaky and "the fault does not show in every run"),
            ("trials", self._count()),
            ("last good", self.last_good and self.last_good + cut_only),
            ("first bad", self.first_bad and self.first_bad + cut_only),
            ("avoid", self.avoid and f"{self.avoid}: --profile {self.avoid_profile}"),
        ]
        return [(f"{label:<9}", text) for label, text in rows if isinstance(text, str) and text]

    def _count(self) -> str:
        if not self.trials:
            return ""
        ways, seconds = Counter(trial.way for trial in self.trials), sum(t.seconds for t in self.trials)
        text = (
            f"{len(self.trials)} in {seconds:.0f} s: {ways['replay']} by replay, {ways['script']} by script"
        )
        return "; ".join(filter(None, [text, self.without_replay]))


def _fields(profile: Profile) -> dict[str, object]:
    """Return the keys that decide how a script runs."""
    passes = profile.active_passes
    fields = {
        "eager": profile.eager,
        "prim": profile.prim,
        "cinn_backend": profile.cinn_backend and not profile.kind.is_backend,
        "compiler": profile.compiler,
        "skip_dump": profile.skip_dump and profile.kind.generates_kernels,
        "passes": list(passes),
        "optional_passes": [name for name in profile.optional_passes if name in passes],
        "skip_in_training": [name for name in profile.skip_in_training if name in passes],
        "env": profile.env,
    }
    return {key: value for key, value in fields.items() if value}


def runs_alike(left: Profile, right: Profile) -> bool:
    return _fields(left) == _fields(right)


def reference_to(profile: Profile, out: OutDir, stem: str) -> str:
    """Return the name of the built-in profile that is the same, or else the path of a new file."""
    for name in built_in_names():
        if runs_alike(load_profile(name), profile):
            return name
    path = out.renew(f"{stem}.yaml")
    path.write_text(yaml.safe_dump(_fields(profile), sort_keys=False, allow_unicode=True), "utf-8")
    out.note_checksums(path.name)
    return str(path)


def references_for(profile: Profile, base: Profile, out: OutDir, stem: str) -> tuple[str, str | None]:
    """Return the ``--profile`` and, unless it is the default, the ``--base`` that compare two profiles."""
    reference = reference_to(profile, out, stem)
    # A run records whole functions, which a comparison with eager mode needs, only if its base is "eager".
    if base.eager:
        base = load_profile("eager")
    if runs_alike(load_profile(reference).default_base(), base):
        return reference, None
    return reference, reference_to(base, out, f"{stem}-base")
