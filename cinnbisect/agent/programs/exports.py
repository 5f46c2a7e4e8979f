"""Keep what a layer computes in eager mode, beside the model that ``paddle.jit.save`` made of it.

The layer is called on generated inputs as it is saved, and later on whatever the script feeds to a Predictor
of that model. The command runs the saved files on the same inputs, and compares.
"""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.jit.dy2static.program_translator import ASTStaticFunction, ProgramTranslator

from ..common.error_text import error_line
from ..common.op_kinds import why_unsafe
from ..common.predictor_config import PARAMETERS, PROGRAM, Facts
from ..pir import generators
from ..pir.patching import wrap
from .predictors import Arrays, ModelFolder, Predictors, users_line

# For the sizes that an export leaves open, but for the batch. An image must survive being halved five times,
# and a text must fit the table of positions, so each is tried until the layer accepts one.
OPEN_BATCH, OPEN_SIZES = 2, (64, 8, 2)


class _TensorArgument:
    """Stands for a tensor among the arguments of the function that was saved."""

    def __init__(self, value: Any) -> None:
        self.name, self.shape, self.dtype = value.name, list(value.shape), value.dtype

    def generate(self, open_size: int, generator: np.random.Generator) -> Any:
        shape = [n if n >= 0 else open_size if axis else OPEN_BATCH for axis, n in enumerate(self.shape)]
        is_float = "FLOAT" in self.dtype.name  # otherwise 0 and 1 are safe as indices and as masks
        drawn = generator.standard_normal(shape) if is_float else generator.integers(0, 2, shape)
        return paddle.to_tensor(drawn).astype(self.dtype).numpy()


class _SavedFunction(NamedTuple):
    """One function that a call of ``jit.save`` wrote to a file."""

    prefix: str
    trace: Any  # Paddle's `ConcreteProgram`
    fed: list[str]  # the inputs that the file has
    outputs: list[Any]


class Export:
    """Holds the layer only weakly, so that a script can free it."""

    def __init__(self, saved: _SavedFunction, predictors: Predictors) -> None:
        arguments = list(saved.trace.inputs)
        layer = arguments.pop(0) if arguments and isinstance(arguments[0], paddle.nn.Layer) else None
        self._layer = None if layer is None else weakref.ref(layer)
        self._function, self._fed = saved.trace.function, saved.fed
        self._is_whole_layer = layer is not None and self._function.__name__ == "forward"
        self._arguments = paddle.utils.map_structure(
            lambda x: _TensorArgument(x) if _is_value(x) else x, arguments
        )
        results = paddle.utils.flatten(saved.trace.outputs)
        self._positions = [
            next(n for n, result in enumerate(results) if _is_value(result) and result.is_same(output))
            for output in saved.outputs
        ]
        self._weights = _fingerprint(layer)
        paths = {PROGRAM: f"{saved.prefix}.json", PARAMETERS: f"{saved.prefix}.pdiparams"}
        facts = Facts(paths[PROGRAM], users_line(), flags=predictors.flags(), created=True, handles=False)
        facts.layer = f"{self._function.__name__}()" if layer is None else type(layer).__name__
        facts.in_training = any(part.training for part in _layers_in(layer))
        self._kept = ModelFolder(predictors, facts, {n: p for n, p in paths.items() if os.path.isfile(p)})

    def call_on_generated_inputs(self) -> None:
        wanted = [x for x in paddle.utils.flatten(self._arguments) if isinstance(x, _TensorArgument)]
        for size in OPEN_SIZES:
            generator = np.random.default_rng(0)
            if not (error := self.call({x.name: x.generate(size, generator) for x in wanted})):
                return
        self.give_up(f"on generated inputs the layer raises {error}")

    def give_up(self, why: str) -> None:
        self._kept.facts.why_not_kept = why
        self._kept.save()

    def call(self, inputs: Arrays) -> str:
        """Keep the layer's outputs for some inputs. Return why it gave none."""
        layer: Any = self._layer and self._layer()
        if _fingerprint(layer) != self._weights or self._kept.pid != os.getpid():
            return "it is no longer the layer that was saved"
        try:
            with _without_a_trace(layer):
                arguments = paddle.utils.map_structure(
                    lambda x: paddle.to_tensor(inputs[x.name]) if isinstance(x, _TensorArgument) else x,
                    self._arguments,
                )
                owner = [] if self._layer is None else [layer]
                results = layer(*arguments) if self._is_whole_layer else self._function(*owner, *arguments)
                results = paddle.utils.flatten(results)
                outputs = {str(n): results[position].numpy() for n, position in enumerate(self._positions)}
        except Exception as error:  # the script did not make this call, so it must not see its error
            return error_line(f"{type(error).__name__}: {error}").rstrip(".")
        self._kept.end(self._kept.begin({name: inputs[name] for name in self._fed}), outputs)
        return ""


def _is_value(item: Any) -> bool:
    return isinstance(item, paddle.pir.Value)


def _layers_in(layer: Any) -> list[Any]:
    return [] if layer is None else list(layer.sublayers(include_self=True))


def _fingerprint(layer: Any) -> list[bytes]:
    tensors = [] if layer is None or not paddle.in_dynamic_mode() else layer.state_dict().values()
    with paddle.no_grad():
        return [t.astype("float32").sum().numpy().tobytes() for t in tensors if t._is_initialized()]


@contextlib.contextmanager
def _without_a_trace(layer: Any) -> Iterator[None]:
    """Run eagerly, for inference and with the worker's seed. Then put back what the call changed."""
    translator, parts = ProgramTranslator(), _layers_in(layer)
    enabled, attributes = translator.enable_to_static, [dict(vars(part)) for part in parts]
    with paddle.no_grad(), generators.at(generators.states()):
        buffers = [
            (part._buffers, name, tensor, tensor.clone())
            for part in parts
            for name, tensor in part._buffers.items()
            if tensor is not None and tensor._is_initialized()  # a recurrent layer has an empty one
        ]
        try:
            translator.enable_to_static = False
            for part in parts:
                part.training = False
            for generator, _ in generators.states():
                generator.manual_seed(0)
            yield
        finally:
            translator.enable_to_static = enabled
            for table, name, tensor, copy in buffers:
                table[name] = tensor
                if not np.array_equal(tensor.numpy(), copy.numpy()):
                    paddle.assign(copy, tensor)
            for part, before in zip(parts, attributes):
                vars(part).clear()
                vars(part).update(before)


class Exports:
    def __init__(self, predictors: Predictors) -> None:
        self._predictors = predictors
        self._saved: list[_SavedFunction] | None = None  # not None while `jit.save` runs
        self._trace: Any = None
        self._outputs: list[Any] = []
        self._by_path: dict[str, Export] = {}
        self._programs: set[object] = set()

    def install(self) -> None:
        settings = self._predictors.settings
        if not (settings.every_stage or settings.eager or settings.base == "eager"):
            wrap(paddle.jit, "save", self._save_unchecked)  # the profile leaves the stage of `to_static` out
            return
        wrap(paddle.jit, "save", self._save)
        wrap(ASTStaticFunction, "concrete_program_specify_input_spec", self._traced)
        wrap(paddle.jit.api, "_get_output_vars", self._chose_outputs)
        wrap(paddle.jit.api, "save_inference_model", self._write)
        self._predictors.on_call = self._predictor_called

    def _save_unchecked(self, original: Any, layer: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        original(layer, path, *args, **kwargs)
        if not self._programs:  # one is enough for the answer to say so
            self._programs.add(path)
            with self._predictors.status.own_work():
                ModelFolder(
                    self._predictors, Facts(str(path), {}, layer=type(layer).__name__, not_asked=1), {}
                )

    def _traced(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        trace = original(*args, **kwargs)
        self._trace = None if self._saved is None else trace
        return trace

    def _chose_outputs(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._outputs = original(*args, **kwargs)
        return self._outputs

    def _write(self, original: Any, **arguments: Any) -> None:
        original(**arguments)
        if self._saved is not None and all(map(_is_value, self._outputs)):
            fed = [value.name for value in arguments["feed_vars"]]
            self._saved.append(_SavedFunction(arguments["path_prefix"], self._trace, fed, self._outputs))

    def _save(self, original: Any, *args: Any, **kwargs: Any) -> None:
        saved = self._saved = []
        try:
            original(*args, **kwargs)
        finally:
            self._saved, self._trace, self._outputs = None, None, []
        with self._predictors.status.own_work():
            for function in saved:
                self._keep(function)

    def _keep(self, saved: _SavedFunction) -> None:
        path = os.path.realpath(f"{saved.prefix}.json")
        self._by_path.pop(path, None)
        if not os.path.isfile(path):
            return
        # A script may save the same layer after every epoch. Those exports differ only in their weights.
        ops = tuple(op.name() for op in saved.trace.main_program.global_block().ops)
        key = saved.trace.function.__qualname__, users_line().get("line"), ops
        if key not in self._programs:
            self._programs.add(key)
            export = Export(saved, self._predictors)
            if unsafe := next(filter(why_unsafe, ops), None):  # a call might wait for the other ranks, say
                export.give_up(f"it holds the op {unsafe}, which {why_unsafe(unsafe)}")
            else:
                self._by_path[path] = export
                export.call_on_generated_inputs()

    def _predictor_called(self, path: str, inputs: Arrays) -> None:
        if export := self._by_path.get(os.path.realpath(path)):
            export.call(inputs)
