"""Name the profiles that a search arrives at, so that a command can use them."""

from __future__ import annotations

import yaml

from cinnbisect.pipeline.out_dir import OutDir
from cinnbisect.runner.profiles import Profile, built_in_names, load_profile


def _fields(profile: Profile) -> dict[str, object]:
    """Return the keys that decide how a script runs."""
    passes = profile.passes if profile.compiler == "passes" else ()
    fields = {
        "eager": profile.eager,
        "prim": profile.prim,
        "cinn_backend": profile.cinn_backend and profile.compiler != "cinn",
        "compiler": profile.compiler,
        "skip_dump": profile.skip_dump and profile.compiler == "cinn",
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
