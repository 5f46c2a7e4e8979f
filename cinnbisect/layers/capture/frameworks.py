"""The little that differs between Paddle and torch. Neither is imported here: the user's script has."""

from __future__ import annotations

import contextlib
import ctypes
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from cinnbisect.model.errors import InputError
from cinnbisect.model.tensor import DTYPES, Array


class _HostAccess(ABC):
    def host(self, tensor: Any) -> Array:
        """Return a tensor's elements. This shares the memory of a contiguous tensor on the CPU."""
        dense = self._on_host(tensor)
        dtype, shape = DTYPES[dtype_name(dense)], tuple(dense.shape)
        if not math.prod(shape):
            return np.empty(shape, dtype)
        # Reading the memory directly also works for bfloat16 and float8, which `.numpy()` cannot give.
        memory: Any = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(dense.data_ptr())
        memory.owner = dense
        return np.frombuffer(memory, dtype).reshape(shape)

    def like(self, tensor: Any, array: Array) -> Any:
        """Return a new tensor with an array's elements, and another tensor's dtype and device."""
        made = self._empty_on_host(list(array.shape), tensor.dtype)
        self.host(made)[...] = array
        return self._moved(made, tensor)

    @abstractmethod
    def _on_host(self, tensor: Any) -> Any: ...

    @abstractmethod
    def _empty_on_host(self, shape: list[int], dtype: Any) -> Any: ...

    @abstractmethod
    def _moved(self, tensor: Any, like: Any) -> Any: ...


class Paddle(_HostAccess):
    def __init__(self, lib: Any) -> None:
        self.name, self.lib = "paddle", lib
        self.layer_class, self.custom_function = lib.nn.Layer, lib.autograd.PyLayer
        self.compiled_function = lib.jit.dy2static.program_translator.StaticFunction

    def is_tensor(self, thing: Any) -> bool:
        """Say whether something is a dense tensor that holds numbers now."""
        return isinstance(thing, self.lib.base.core.eager.Tensor) and bool(
            thing.is_dense() and (thing._is_initialized() or 0 in thing.shape)
        )

    def on_cpu(self, tensor: Any) -> bool:
        return bool(tensor.place.is_cpu_place())

    def _on_host(self, tensor: Any) -> Any:
        plain = tensor.detach() if self.on_cpu(tensor) else tensor.detach().cpu()
        return plain if plain.is_contiguous() else plain.contiguous()

    def _empty_on_host(self, shape: list[int], dtype: Any) -> Any:
        return self.lib._C_ops.empty(shape, dtype, self.lib.CPUPlace())

    def _moved(self, tensor: Any, like: Any) -> Any:
        return tensor if self.on_cpu(like) else tensor._copy_to(like.place, True)

    def tracked(self, tensor: Any) -> bool:
        """Say whether a gradient can reach a tensor."""
        return not tensor.stop_gradient and is_differentiable(tensor) and self.lib.is_grad_enabled()

    def track(self, tensor: Any) -> None:
        tensor.stop_gradient = False

    def alias(self, tensor: Any) -> Any:
        """Return a view with a backward node of its own, whose gradient is that of its one reader."""
        viewable = tensor.ndim and 0 not in tensor.shape and tensor.is_contiguous()
        return tensor.view(tensor.shape) if viewable else tensor.clone()

    def version(self, tensor: Any) -> int:
        """Return a number that each write in place changes."""
        return int(tensor.inplace_version)

    def adopt(self, tensor: Any, alias: Any) -> None:
        """A layer wrote in place to our alias: repeat that write on the tensor that its caller holds."""
        # The two share memory and a version counter. Give the tensor its own first, or this write would
        # make Paddle reject the values that the in-place op saved for its backward pass.
        before = self.version(tensor)
        alias.detach().clone()._share_underline_tensor_to(tensor)
        tensor[...] = alias
        while self.version(tensor) <= before:
            tensor._bump_inplace_version()

    def overwrite(self, tensor: Any, array: Array) -> None:
        """Change a tensor's elements without autograd noticing."""
        if self.on_cpu(tensor) and tensor.is_contiguous():
            self.host(tensor)[...] = array
        else:
            tensor.get_tensor()._share_data_with(self.like(tensor, array).get_tensor())

    def own_weights(self, layer: Any) -> dict[str, Any]:
        buffers = {name: found for name, found in layer._buffers.items() if name in RUNNING}
        return {name: found for name, found in (layer._parameters | buffers).items() if found is not None}

    def gradient(self, weight: Any) -> Array | None:
        grad = weight.grad
        if grad is None or not grad.is_selected_rows():
            return None if grad is None else self.host(grad)
        dense = np.zeros(weight.shape, DTYPES[dtype_name(weight)])
        np.add.at(dense, grad.rows(), grad.numpy().view(dense.dtype))
        return dense

    def clear_gradient(self, weight: Any) -> None:
        weight.clear_gradient(False)

    def is_compiled(self, layer: Any) -> bool:
        """Say whether a layer is compiled. Hooks inside it would change what is compiled."""
        members = (member for holder in (layer, *type(layer).__mro__) for member in vars(holder).values())
        static = any(isinstance(member, self.compiled_function) for member in members)
        return static or isinstance(layer, self.lib.jit.TranslatedLayer)

    def rank(self) -> int:
        return int(self.lib.distributed.get_rank())

    def widened(self, tensor: Any) -> Any:
        """Return a tensor in at least float32, for which every device has every kernel."""
        return tensor if tensor.element_size() >= 4 else tensor.astype("float32")


class Torch(_HostAccess):
    """Its methods do what those of ``Paddle`` say."""

    def __init__(self, lib: Any) -> None:
        self.name, self.lib = "torch", lib
        self.layer_class, self.custom_function = lib.nn.Module, lib.autograd.Function

    def is_tensor(self, thing: Any) -> bool:
        return isinstance(thing, self.lib.Tensor) and thing.layout == self.lib.strided and not thing.is_nested

    def on_cpu(self, tensor: Any) -> bool:
        return bool(tensor.is_cpu)

    def _on_host(self, tensor: Any) -> Any:
        return tensor.detach().to_dense().cpu().resolve_conj().resolve_neg().contiguous()

    def _empty_on_host(self, shape: list[int], dtype: Any) -> Any:
        return self.lib.empty(shape, dtype=dtype, device="cpu")

    def _moved(self, tensor: Any, like: Any) -> Any:
        return tensor.to(like.device)

    def tracked(self, tensor: Any) -> bool:
        return bool(tensor.requires_grad and self.lib.is_grad_enabled())

    def track(self, tensor: Any) -> None:
        tensor.requires_grad_(True)

    def alias(self, tensor: Any) -> Any:
        return tensor.view_as(tensor)

    def version(self, tensor: Any) -> int:
        return 0 if tensor.is_inference() else int(tensor._version)

    def overwrite(self, tensor: Any, array: Array) -> None:
        if self.on_cpu(tensor) and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg():
            self.host(tensor)[...] = array
        else:
            tensor.data.copy_(self.like(tensor, array))

    def own_weights(self, layer: Any) -> dict[str, Any]:
        buffers = {name: found for name, found in layer.named_buffers(recurse=False) if name in RUNNING}
        return dict(layer.named_parameters(recurse=False)) | buffers

    def gradient(self, weight: Any) -> Array | None:
        return None if weight.grad is None else self.host(weight.grad)

    def clear_gradient(self, weight: Any) -> None:
        weight.grad = None

    def is_compiled(self, layer: Any) -> bool:
        in_place = getattr(layer, "_compiled_call_impl", None) is not None
        return in_place or isinstance(layer, self.lib.jit.ScriptModule) or "_orig_mod" in layer._modules

    def rank(self) -> int:
        group = self.lib.distributed
        return int(group.get_rank()) if group.is_available() and group.is_initialized() else 0

    def widened(self, tensor: Any) -> Any:
        return tensor if tensor.element_size() >= 4 else tensor.float()


Framework = Paddle | Torch

# Other buffers, such as a table of positions, are computed by the model. Copying them would hide a fault.
RUNNING = ("running_mean", "running_var", "_mean", "_variance")


def dtype_name(tensor: Any) -> str:
    name = str(tensor.dtype).rpartition(".")[2]
    if name not in DTYPES:
        raise InputError(f"tensors of dtype {name} cannot be compared. Put their layer on the black list.")
    return name


def is_differentiable(tensor: Any) -> bool:
    return "float" in str(tensor.dtype) or "complex" in str(tensor.dtype)


def loaded() -> list[Framework]:
    return [kind(lib) for kind in (Paddle, Torch) if (lib := sys.modules.get(kind.__name__.lower()))]


def framework_of(model: Any) -> Framework:
    for framework in loaded():
        if isinstance(model, framework.layer_class):
            return framework
    raise InputError(f"expected a paddle.nn.Layer or a torch.nn.Module, and got a {type(model).__name__}.")


@contextlib.contextmanager
def patched(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Replace an attribute for a while. One that was inherited is inherited again afterwards."""
    # A layer's own `__setattr__` registers sublayers and parameters, so it is bypassed.
    kind: Any = type if isinstance(owner, type) else object
    was_own, before = name in vars(owner), vars(owner).get(name)
    kind.__setattr__(owner, name, replacement)
    try:
        yield
    finally:
        kind.__setattr__(owner, name, before) if was_own else kind.__delattr__(owner, name)
