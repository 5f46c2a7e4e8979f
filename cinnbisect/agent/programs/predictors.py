"""Keep what is needed to check each Paddle Inference Predictor that a script makes.

The Predictor applies its passes in C++, where nothing can be hooked. So this saves its model, its
settings, and the inputs and outputs of some calls. The command then makes Predictors of its own.
"""

from __future__ import annotations

import dataclasses
import functools
import io
import os
import shutil
import threading
import time
import traceback
import weakref
from pathlib import Path
from typing import Any

import paddle
from paddle import inference

from ..common import predictor_config as files
from ..common import wire
from ..common.frames import is_the_users, source_at
from ..common.predictor_config import HARMLESS, REPEATED, Setting, encoded
from ..common.sealed import write_atomically, write_sealed
from ..pir import ir
from ..pir.patching import wrap
from ..recording import environment
from ..recording.recorder import Recorder

# Besides the calls that --steps names, the first call with each new input shape is kept, because oneDNN
# picks its kernels by shape. Text recognition has a new width in nearly every call, hence the limit.
MORE_SHAPES = 8
# A server never ends. It is stopped once no call has been worth keeping for this long.
PATIENCE_SECONDS = 60

_SETTERS = ("enable_", "disable_", "set_", "switch_", "exp_", "delete_pass", "use_optimized_model")


@dataclasses.dataclass
class _Kept:
    """The saved fields are those of ``cinnbisect.probe.script_models.Facts``."""

    directory: Path
    facts: dict[str, Any]
    shapes: set[object] = dataclasses.field(default_factory=set)
    more_shapes: int = 0
    pid: int = dataclasses.field(default_factory=os.getpid)

    def save(self) -> None:
        write_sealed(self.directory / files.FACTS, self.facts)

    def save_arrays(self, name: str, arrays: dict[str, Any]) -> None:
        buffer = io.BytesIO()
        wire.send(buffer, {"names": list(arrays)}, dict(enumerate(map(wire.with_dtype, arrays.values()))))
        write_atomically(self.directory / name, buffer.getbuffer())


class Predictors:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._settings, self._status = recorder, recorder.settings, recorder.status
        self._calls_made: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()  # by Config
        self._kept: weakref.WeakKeyDictionary[Any, _Kept] = (
            weakref.WeakKeyDictionary()
        )  # by Predictor or pool
        self._by_key: dict[str, _Kept] = {}
        self._room = self._settings.budget  # for copies of models, in bytes
        self._flags: dict[str, str] = {}  # those that the script has set by `paddle.set_flags`
        self._last_kept = time.monotonic()
        self._lock = threading.Lock()  # a server calls the clones of one Predictor from several threads

    def install(self) -> None:
        if self._settings.sibling is not None:  # the command's first run has kept them already
            return
        for method in [name for name in vars(inference.Config) if name.startswith(_SETTERS)]:
            wrap(inference.Config, method, functools.partial(self._set, method))
        wrap(inference.Config, "__init__", self._new_config)
        wrap(paddle, "set_flags", self._set_flags)
        for module in (inference, ir.core):
            wrap(module, "create_predictor", self._create)
        wrap(inference.PredictorPool, "__init__", self._new_pool)
        wrap(inference.PredictorPool, "retrieve", self._copy)
        wrap(inference.Predictor, "clone", self._copy)
        wrap(inference.Predictor, "run", self._run)

    def _set(self, method: str, original: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(config, *args, **kwargs)
        if method not in HARMLESS:
            self._calls_made.setdefault(config, []).append(_setting(method, args, kwargs))
        return result

    def _new_config(self, original: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        original(config, *args, **kwargs)
        if args and isinstance(args[0], inference.Config):
            self._calls_made[config] = list(self._calls_made.get(args[0], ()))

    def _set_flags(self, original: Any, flags: Any) -> None:
        original(flags)
        self._flags.update({name: str(value) for name, value in flags.items()})

    def _create(self, original: Any, config: Any) -> Any:
        kept = self._describe(config)
        with self._status.doing("creating a Predictor"):
            predictor = original(config)
        self._created(predictor, kept)
        return predictor

    def _new_pool(self, original: Any, pool: Any, config: Any, *args: Any) -> None:
        kept = self._describe(config)
        with self._status.doing("creating a Predictor"):
            original(pool, config, *args)
        self._created(pool, kept)

    def _created(self, owner: Any, kept: _Kept) -> None:
        self._kept[owner], kept.facts["created"] = kept, True
        with self._status.own_work():
            kept.save()

    def _copy(self, original: Any, owner: Any, *args: Any) -> Any:
        predictor = original(owner, *args)
        if owner in self._kept:
            self._kept[predictor] = self._kept[owner]
        return predictor

    def _describe(self, config: Any) -> _Kept:
        """Save everything before Paddle starts on the model, which may crash."""
        for name in self._settings.delete_passes:
            config.delete_pass(name)
        calls = self._calls_made.get(config, [])
        flags = {name: value for name, value in os.environ.items() if name.startswith("FLAGS_")}
        frames = [frame for frame in traceback.extract_stack() if is_the_users(frame.filename)]
        facts: dict[str, Any] = {
            "model": "" if config.model_from_memory() else config.prog_file() or config.model_dir(),
            "source": source_at(frames[-1].filename, frames[-1].lineno or 0) if frames else None,
            "settings": [dataclasses.asdict(call) for call in calls if isinstance(call, Setting)],
            "not_repeated": [call for call in calls if isinstance(call, str)],
            "flags": flags | self._flags,
            "calls": 0,
            "kept_calls": [],
        }
        paths = {files.PROGRAM: facts["model"], files.PARAMETERS: config.params_file()}
        paths = {
            name: path
            for name, path in paths.items()
            if facts["model"].endswith(".json") and os.path.isfile(path)
        }
        # A script may make the same Predictor anew for each request. Those count as one.
        key = repr(
            [os.getpid(), facts, [(os.path.abspath(p), os.stat(p).st_mtime_ns) for p in paths.values()]]
        )
        if key not in self._by_key:
            self._by_key[key] = self._keep(facts, paths)
        return self._by_key[key]

    def _keep(self, facts: dict[str, Any], paths: dict[str, Any]) -> _Kept:
        """The model is copied, because the script may replace or delete its files."""
        # The name sorts in the order of creation, over all processes.
        kept = _Kept(Path(self._settings.run, files.PREDICTORS, f"{time.time_ns()}.{os.getpid()}"), facts)
        with self._status.own_work():
            kept.directory.mkdir(parents=True)
            size = sum(map(os.path.getsize, paths.values()))
            if size > self._room:
                facts["over_budget"] = True
            else:
                self._room -= size
                for name, path in paths.items():
                    shutil.copyfile(path, kept.directory / name)
            kept.save()
            self._status.update(has_predictor=True, environment=environment.for_replay())
        return kept

    def _in_this_process(self, predictor: Any) -> _Kept | None:
        """A forked worker inherits a Predictor, and must not write over the calls that others keep of it."""
        kept = self._kept.get(predictor)
        if kept is not None and kept.pid != os.getpid():
            paths = {name: kept.directory / name for name in (files.PROGRAM, files.PARAMETERS)}
            facts = {**kept.facts, "calls": 0, "kept_calls": []}
            kept = self._kept[predictor] = self._keep(facts, {n: p for n, p in paths.items() if p.exists()})
        return kept

    def _run(self, original: Any, predictor: Any, *args: Any, **kwargs: Any) -> Any:
        kept = self._in_this_process(predictor)
        if kept is None:
            return original(predictor, *args, **kwargs)
        tensors = args[0] if args else kwargs.get("inputs")
        with self._lock, self._status.own_work():
            call = self._keep_inputs(kept, predictor, tensors)
        if call is None and time.monotonic() - self._last_kept > PATIENCE_SECONDS:
            self._stop_unless_recording()
        with self._status.doing("running a Predictor"):
            results = original(predictor, *args, **kwargs)
        if call is not None:
            names = predictor.get_output_names()
            if (outputs := _read(names, results, predictor.get_output_handle)) is not None:
                with self._status.own_work():
                    kept.save_arrays(files.OUTPUTS.format(call), outputs)
        return results

    def _keep_inputs(self, kept: _Kept, predictor: Any, tensors: Any) -> int | None:
        """Return the number of the call, if it is kept."""
        call, names = kept.facts["calls"], predictor.get_input_names()
        kept.facts["calls"] += 1
        shapes, asked = _shapes(names, tensors, predictor.get_input_handle), self._settings.records(call)
        wanted = asked or (shapes not in kept.shapes and kept.more_shapes < MORE_SHAPES)
        inputs = _read(names, tensors, predictor.get_input_handle) if wanted else None
        if inputs is not None:
            kept.save_arrays(files.INPUTS.format(call), inputs)
            kept.shapes.add(shapes)
            kept.more_shapes += not asked
            kept.facts["kept_calls"].append(call)
            kept.facts["handles"] = tensors is None
        if inputs is not None or call < self._settings.last_step:
            self._last_kept = time.monotonic()
        kept.save()
        return None if inputs is None else int(call)

    def _stop_unless_recording(self) -> None:
        """A script that also compiles programs is stopped by its steps."""
        if not self._recorder.has_joined and os.getpid() == self._status.pid:
            self._recorder.stop()


def _setting(method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Setting | str:
    """Return only the method's name for a call that cannot be repeated."""
    try:
        setting = Setting(method, encoded(args), {name: encoded(value) for name, value in kwargs.items()})
    except TypeError:
        return method
    return setting if method in REPEATED else method


def _shapes(names: list[str], tensors: Any, handle_of: Any) -> object:
    try:
        given = [handle_of(name).shape() for name in names] if tensors is None else [t.shape for t in tensors]
    except Exception:  # as in `_read`
        return None
    return tuple(map(tuple, given))


def _read(names: list[str], tensors: Any, handle_of: Any) -> dict[str, Any] | None:
    """Reading an input's handle gives what the Predictor will read, however the script put it there."""
    try:
        if tensors is None:
            return {name: handle_of(name).copy_to_cpu() for name in names}
        return {name: tensor.numpy() for name, tensor in zip(names, tensors)}
    except Exception:  # an input that was never set, say; Paddle is about to tell the script so itself
        return None
