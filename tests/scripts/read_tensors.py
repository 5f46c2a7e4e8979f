"""Print, for each kind of tensor, whether the agent reads it rightly and whether it shares its memory."""

import json

import numpy as np
import paddle

from cinnbisect.agent.pir.ir import read_tensor


def facts(tensor):
    expected, dense = tensor.numpy(), tensor.get_tensor()
    array, dtype = read_tensor(dense)
    shared = array.ctypes.data == tensor.data_ptr()
    # A tap is cleared before its array is written. Memory that had been freed would be reused here.
    dense._clear()
    fillers = [paddle.full([expected.size], 7, tensor.dtype) for _ in range(4)]
    right = array.shape == expected.shape and array.tobytes() == expected.tobytes()
    del fillers
    return {"dtype": dtype, "right": right, "shared": shared}


def numbers(dtype="float32"):
    return paddle.to_tensor(np.arange(24_000, dtype="float32").reshape(20, 30, 40) % 11).astype(dtype)


tensors = {
    dtype: numbers(dtype) for dtype in ("float32", "float16", "bfloat16", "int64", "bool", "complex64")
}
tensors |= {"scalar": paddle.to_tensor(2.5), "strided": numbers().transpose([2, 0, 1])[1:, ::2]}
tensors["float8"] = numbers("float8_e4m3fn")
print(json.dumps({name: facts(tensor) for name, tensor in tensors.items()}))
