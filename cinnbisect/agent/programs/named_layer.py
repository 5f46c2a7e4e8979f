"""Apply ``to_static`` to the layer class that ``--to-static`` names, in a script that does not.

The class's ``forward`` is decorated, as ``@paddle.jit.to_static`` in its source would do. Decorating each
instance instead would miss the copies that ``copy.deepcopy`` makes, since those never run ``__init__``.
"""

from __future__ import annotations

from typing import Any

import paddle
from paddle.jit.dy2static.program_translator import ProgramTranslator, StaticFunction

from ..pir.patching import wrap
from ..recording.recorder import Recorder


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


class NamedLayer:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._name = recorder, recorder.settings.to_static
        self._classes: set[type] = set()  # of all layers made so far
        self._forwards: list[Any] = []  # the plain functions behind the decorated ones
        self._was_called = False

    def install(self) -> None:
        wrap(paddle.nn.Layer, "__init__", self._new_layer)
        wrap(StaticFunction, "__call__", self._call)

    def _is_named(self, kind: type) -> bool:
        """The name may have any part of its module in front. A subclass of the named class counts too."""
        return any(f".{_full_name(base)}".endswith(f".{self._name}") for base in kind.__mro__)

    def _new_layer(self, original: Any, layer: Any, /, *args: Any, **kwargs: Any) -> None:
        original(layer, *args, **kwargs)
        kind, status = type(layer), self._recorder.status
        if kind in self._classes:
            return
        self._classes.add(kind)
        with status.own_work():
            status.update(layer_classes=sorted(map(_full_name, self._classes)))
            if self._is_named(kind):
                if not isinstance(kind.forward, StaticFunction):
                    kind.forward = paddle.jit.to_static(kind.forward)
                self._forwards.append(kind.forward._dygraph_function)
                status.update(layer_made=True)

    def _call(self, original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        plain = function._dygraph_function
        if getattr(plain, "__func__", plain) not in self._forwards:
            return original(function, *args, **kwargs)
        if self._recorder.recording and not self._was_called:
            self._was_called = True
            self._recorder.status.update(layer_called=True)
        # A suite whose own switch is off may have called `paddle.jit.enable_to_static(False)`.
        translator = ProgramTranslator()
        enabled, translator.enable_to_static = translator.enable_to_static, True
        try:
            return original(function, *args, **kwargs)
        finally:
            translator.enable_to_static = enabled
