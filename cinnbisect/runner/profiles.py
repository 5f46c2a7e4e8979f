"""Profiles say how to run a script. The built-in ones are the files in ``envs/``."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from cinnbisect.formats.yaml_file import read_mapping, suggestion
from cinnbisect.model.errors import InputError
from cinnbisect.runner.compilers import BY_NAME, NONE, PASSES, CompilerTraits, compiler_named

MAX_EXTENDS = 16
_STAGES = ("eager", "static", "prim", "compiler")

_PACKAGE = Path(__file__).resolve().parent.parent
BUILT_IN = (
    _PACKAGE / "envs" if (_PACKAGE / "envs").is_dir() else _PACKAGE.parent / "envs"
)  # a wheel, or a checkout


class Profile(Struct, frozen=True):
    name: str
    reference: str  # what `--profile` takes to mean this one
    prim: bool = False
    eager: bool = False
    compiler: str = "none"
    cinn_backend: bool = False  # stays on in the base of a CINN run, so that both hand over the same program
    skip_dump: bool = False  # do not ask CINN for its dump, so that its kernels are black boxes
    passes: tuple[str, ...] = ()
    optional_passes: tuple[str, ...] = ()
    skip_in_training: tuple[str, ...] = ()
    delete_passes: tuple[str, ...] = ()  # from Paddle Inference's own list, and from `passes` too
    env: dict[str, str] = {}
    base: str | None = None

    def replace(self, **changes: Any) -> Profile:
        return msgspec.structs.replace(self, **changes)

    @property
    def kind(self) -> CompilerTraits:
        return compiler_named(self.compiler)

    @property
    def decomposes(self) -> bool:
        return self.prim or self.cinn_backend

    @property
    def runs_cinn(self) -> bool:
        """Behind CINN's front end, a plugin may call CINN too."""
        return self.cinn_backend and (self.kind.is_backend or self.kind.is_users_code)

    @property
    def is_unfused(self) -> bool:
        """Say whether the compiler only rewrites the graph, and makes no kernels."""
        return self.env.get(self.kind.unfused_flag, "0").lower() in ("1", "true")

    @property
    def active_passes(self) -> tuple[str, ...]:
        """A base keeps the list of the profile that it comes from, and runs none of it."""
        return self.passes if self.kind.has_passes else ()

    def with_env(self, variables: Mapping[str, str]) -> Profile:
        return self.replace(env={**self.env, **variables})

    def with_passes(self, passes: Sequence[str]) -> Profile:
        return self.replace(passes=tuple(passes), compiler=(PASSES if passes else NONE).name)

    def uncompiled(self) -> Profile:
        return self.replace(compiler=NONE.name)

    @property
    def plugin(self) -> Path | None:
        """The file of a compiler that is given as ``FILE.py:FUNCTION``."""
        file = self.compiler.rpartition(":")[0]
        return Path(file) if file else None

    def default_base(self) -> Profile:
        if self.base is not None:
            return load_profile(self.base)
        return self.uncompiled().replace(name="base")

    def describe(self) -> str:
        """Name the compiler that really runs."""
        if self.eager:
            return "none (eager)"
        if not self.kind.compiles and self.prim:
            return "decomposition only"
        name = self.kind.title or Path(self.compiler).name
        if self.kind.has_passes:
            name = f"{len(self.passes)} Paddle pass{'' if len(self.passes) == 1 else 'es'}"
        elif self.is_unfused:
            name = f"{name}'s rewrites, without its kernels"
        return f"decomposition, then {name}" if self.prim else name


def stage_of(profile: Profile) -> str:
    """Return the last stage that a profile goes through."""
    if profile.kind.compiles:
        return "compiler"
    return "eager" if profile.eager else "prim" if profile.decomposes else "static"


def stages_between(base: Profile, profile: Profile) -> Iterator[Profile]:
    """Yield the profile with one stage fewer each time, down to the one above the base."""
    plain = {name: value for name, value in profile.env.items() if not switches_a_stage(name)}
    uncompiled = profile.uncompiled()
    lower = {
        stage_of(p): p for p in (uncompiled, uncompiled.replace(prim=False, cinn_backend=False, env=plain))
    }
    for stage in reversed(_STAGES[_STAGES.index(stage_of(base)) + 1 : _STAGES.index(stage_of(profile))]):
        if stage in lower:
            yield lower[stage].replace(name=stage)


def switches_a_stage(variable: str) -> bool:
    prim = ("FLAGS_prim_all", "FLAGS_prim_forward", "FLAGS_prim_backward")
    return variable in (*prim, "FLAGS_use_cinn", "ENABLE_CINN_IN_DY2ST")


_KEYS = [name for name in Profile.__struct_fields__ if name not in ("name", "reference")]


def built_in_names() -> list[str]:
    return sorted(path.stem for path in BUILT_IN.glob("*.yaml"))


def _locate(reference: str, directory: Path) -> Path:
    if reference in built_in_names():
        return BUILT_IN / f"{reference}.yaml"
    path = directory / Path(reference).expanduser()
    if path.is_file():
        return path.resolve()
    if Path(reference).suffix or "/" in reference:
        raise InputError(f"the profile {path} does not exist. Check the path.")
    raise InputError(f"there is no profile {reference!r}. {suggestion(reference, built_in_names())}")


def _reference(path: Path) -> str:
    return path.stem if path.parent == BUILT_IN else str(path)


def load_profile(reference: str | Path) -> Profile:
    """Load a built-in profile by its name, or the user's own by its path."""
    path = _locate(str(reference), Path())
    profile = _convert(path, _resolve(path, ()))
    if profile.kind.has_passes and not profile.passes:
        raise InputError(f"{path}: `compiler: passes` needs a list under `passes:`.")
    if profile.kind.has_passes:
        profile = profile.with_passes([name for name in profile.passes if name not in profile.delete_passes])
    return profile.replace(cinn_backend=profile.cinn_backend or profile.kind.is_backend)


def profile_files(reference: str) -> list[Path]:
    """Return every file that a profile needs: its own, its plugin, and those of its parents and bases."""
    found, plugins = [_locate(reference, Path())], []
    for path in found:  # grows as it is read
        fields = read_mapping(path)
        named = (_located_from(path, key, str(fields[key])) for key in ("extends", "base") if fields.get(key))
        found += [other for other in named if other not in found]
        if file := str(fields.get("compiler", "")).rpartition(":")[0]:
            plugins.append(path.parent / Path(file).expanduser())
    return [*found, *plugins]


def _convert(path: Path, fields: dict[str, Any]) -> Profile:
    try:
        return msgspec.convert(
            {**fields, "name": path.stem, "reference": _reference(path)}, Profile, strict=False
        )
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: {str(error).replace('$.', '')}. Correct that key's value.") from error


def _resolve(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    if path in children or len(children) >= MAX_EXTENDS:
        raise InputError(
            f"{children[-1]}: `extends` goes in a circle, or through more than {MAX_EXTENDS} profiles."
        )
    fields = read_mapping(path)
    for key in fields.keys() - {*_KEYS, "extends"}:
        raise InputError(f"{path}: unknown key {key!r}. {suggestion(key, [*_KEYS, 'extends'])}")
    parent = fields.pop("extends", None)
    if fields.get("compiler", "") is None:  # YAML reads a bare `null` or `~` so
        fields["compiler"] = "none"
    fields = {key: value for key, value in fields.items() if value is not None or key == "base"}
    fields["env"] = _variables(path, fields.get("env", {}))
    _convert(path, fields)
    if "compiler" in fields:
        fields["compiler"] = _compiler(path, fields["compiler"])
    if fields.get("base") is not None:
        fields["base"] = _reference(_located_from(path, "base", fields["base"]))
    inherited = (
        {} if parent is None else _resolve(_located_from(path, "extends", str(parent)), (*children, path))
    )
    merged = {**inherited, **fields, "env": {**inherited.get("env", {}), **fields["env"]}}
    if fields.get("passes") and "compiler" not in fields and merged.get("compiler") != PASSES.name:
        raise InputError(f"{path}: `passes:` has no effect without `compiler: passes`. Add that line.")
    return merged


def _located_from(path: Path, key: str, reference: str) -> Path:
    try:
        return _locate(reference, path.parent)
    except InputError as error:
        raise InputError(f"{path}: in `{key}`, {error}") from error


def _variables(path: Path, env: object) -> dict[str, str]:
    if not isinstance(env, dict):
        raise InputError(
            f"{path}: `env` must map names to values, as in `env: {{FLAGS_cudnn_deterministic: 1}}`."
        )
    variables = {
        str(name): str(int(value) if isinstance(value, bool) else value) for name, value in env.items()
    }
    for name, value in env.items():
        if not str(name).isidentifier() or isinstance(value, (dict, list, type(None))) or "\0" in str(value):
            raise InputError(
                f"{path}: in `env`, write {name!r} as `NAME: value`, with text or a number as the value."
            )
    return variables


def _compiler(path: Path, compiler: str) -> str:
    if compiler.lower() in BY_NAME:
        return compiler.lower()
    file, _, function = compiler.rpartition(":")
    if not file.endswith(".py") or not function.isidentifier():
        hint = suggestion(compiler, [*BY_NAME, "FILE.py:FUNCTION"])
        raise InputError(f"{path}: unknown compiler {compiler!r}. {hint}")
    plugin = path.parent / Path(file).expanduser()
    if not plugin.is_file():
        raise InputError(
            f"{path}: the compiler {plugin} does not exist. Its path is relative to the profile."
        )
    return f"{plugin.resolve()}:{function}"
