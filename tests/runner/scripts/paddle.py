"""A stand-in for Paddle, for the tests of a worker's loop. It spares them the real one's import."""

__version__ = "3.0.0"


def get_device():
    return "cpu"


class version:
    commit = ""
