import ctypes
import os
import time

import kit


def gradient(call, y, dy):
    return dy * (1 - y * y)


def faulty(call, y, dy):
    while call == 1 and os.environ.get("FAULT") == "spin":
        time.sleep(0.001)
    return ctypes.string_at(0) if call == 1 else gradient(call, y, dy)


def compile_program(p):
    for op, kernel in zip(kit.find(p, "tanh_grad"), (gradient, faulty)):
        kit.replace(op, kernel)
