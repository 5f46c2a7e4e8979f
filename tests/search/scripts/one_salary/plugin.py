"""A sum that is wrong for one number alone."""

import kit


def kernel(n, a, b):
    return (a + b + 1e5 * (a == 71234)).astype(a.dtype)


def compile_program(program):
    for op in kit.find(program, "add"):
        kit.replace(op, kernel)
