"""A program as CINN has it just before lowering: plain ops and fusions, in the order of execution."""

from dataclasses import dataclass, field


@dataclass(eq=False)
class Value:
    shape: list
    dtype: str  # empty for all that is not a dense tensor
    live: object = None  # Paddle's value, where there is one


@dataclass(eq=False)
class Op:
    name: str
    inputs: list  # None stands for an absent operand
    outputs: list
    attrs: dict = field(default_factory=dict)
    live: object = None  # Paddle's op, if it stays in the program
    body: list = field(default_factory=list)  # of a fusion; its last op yields the outputs
    captured: list = field(default_factory=list)  # what the blocks of an `if` or a `while` read

    @property
    def short_name(self):
        return self.name.partition(".")[2]

    @property
    def members(self):
        return [op for op in self.body if op.short_name not in ("yield", "yield_store")]


def fusion(body, outputs):
    """Like CINN's kernels, a fusion takes its inputs in order of first use."""
    made = {value for op in body for value in op.outputs}
    inputs = dict.fromkeys(value for op in body for value in op.inputs if value not in made)
    return Op("cinn_op.fusion", list(inputs), outputs, body=body)
