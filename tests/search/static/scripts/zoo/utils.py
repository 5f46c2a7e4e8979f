import functools
import logging

import paddle

logger = logging.getLogger("zoo")
ACTIVATIONS = {
    "gelu": paddle.nn.functional.gelu,
    "soft": functools.partial(paddle.nn.functional.softmax, axis=-1),
}


def checked(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def scaler(factor):
    def scale(x):
        return x * factor

    return scale
