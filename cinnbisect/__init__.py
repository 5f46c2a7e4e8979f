"""Find the first wrong kernel group when a PaddlePaddle script goes wrong under a compiler."""

__version__ = "0.1.0"
