"""Run a Python file beside a real Paddle in which faults have been planted."""

import os
import runpy
import signal
import sys
import time

import paddle

functional = paddle.nn.functional
gelu, softmax = functional.gelu, functional.softmax


def gelu_with_an_outlier(x, *args, **kwargs):
    result = gelu(x, *args, **kwargs)
    offset = paddle.zeros([result.size], result.dtype)
    offset[3] = 0.5
    return result + offset.reshape(result.shape)


functional.gelu = gelu_with_an_outlier
functional.softmax = lambda x, *args, **kwargs: softmax(x.astype("float64"), *args, **kwargs)
functional.embedding = lambda *_, **__: os.kill(os.getpid(), signal.SIGSEGV)
functional.cross_entropy = lambda *_, **__: time.sleep(600)
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
