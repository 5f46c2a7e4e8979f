"""Stands in for a to_static that kills its process: no small function is known to do that on the CPU."""

import ctypes

import paddle


@paddle.jit.to_static(full_graph=True)
def function(x):
    h = paddle.tanh(x)
    if not paddle.in_dynamic_mode():
        ctypes.string_at(0)
    return h + 1


function(paddle.randn([4]))
