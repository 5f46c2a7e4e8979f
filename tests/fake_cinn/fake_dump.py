"""Write a plan in the syntax of CINN's ``fusion_op_programs.py``."""

import itertools
import json

import paddle

TYPES = {"bool": "bool", "uint8": "ui8", "int32": "i32", "int64": "i64"}
TYPES |= {f"float{bits}": f"f{bits}" for bits in (16, 32, 64)}
WIDE = ("axis", "axes", "starts", "ends", "broadcast_axes", "out_shape", "infer_flags", "decrease_axis")


def _type(value):
    if value is None or not value.dtype:
        return "self.t_null()" if value is None else "self.t_vec()"
    return f"self.t_dtensor({list(value.shape)}, self.t_{TYPES[value.dtype]}())"


def _attribute(op, name, value, inner=False):
    if isinstance(value, list):
        if (op.name, name) == ("pd_op.full", "shape"):
            return f"self.a_intarray({', '.join(map(str, value))})"
        return f"self.a_array({', '.join(_attribute(op, name, item, inner=True) for item in value)})"
    if isinstance(value, float) or (op.name, name) == ("pd_op.full", "value"):
        return f'self.a_f{64 if name == "value" else 32}("{value:g}")'  # six digits, as CINN prints
    if isinstance(value, bool):
        return f"self.a_bool({value})"
    if isinstance(value, int):
        return f"self.a_i{64 if inner and name in WIDE else 32}({value})"
    if isinstance(value, paddle.base.core.DataType):
        return f'self.a_dtype("{str(value).rpartition(".")[2].lower()}")'
    if isinstance(value, paddle.base.core.Place):
        return 'self.a_place("cpu")' if value.is_cpu_place() else 'self.a_place("undefined", 0)'
    return f"self.a_str({json.dumps(str(value))})"


class FakeDump:
    def __init__(self, arguments):
        """``arguments`` holds the block's keyword arguments, by name."""
        self._ids, self._declarations, self._methods = itertools.count(10**6), [], []
        self._keywords = {name: f"arg_{number}" for number, name in enumerate(arguments)}
        self._arguments = {value.hash(): self._keywords[name] for name, value in arguments.items()}
        self._names = {}

    def _name(self, value):
        return "None" if value is None else self._names.get(value) or self._arguments[value.live.hash()]

    def _declare(self, op):
        number = next(self._ids) if op.live is None else op.live.id()
        inputs, outputs = (", ".join(map(_type, side)) for side in ([] if op.body else op.inputs, op.outputs))
        attrs = ", ".join(f'"{name}":{_attribute(op, name, value)}' for name, value in op.attrs.items())
        fields = f"input_types=[{inputs}], output_types=[{outputs}], attrs={{{attrs}}}"
        self._declarations.append(
            f'    self.{op.short_name}_{number} = self.Op("{op.name}", {number}, {fields})'
        )
        return f"{op.short_name}_{number}"

    def _method(self, owner, free, arguments, ops):
        statements, inner = [self._statement(op) for op in ops], f"ret_lambda_{owner}_block00"
        self._methods += [
            f"  def {owner}_block00({', '.join(['self', 'call', *free])}):",
            f"    def {inner}({', '.join(arguments)}):",
            *(f"      {statement}" for statement in statements or ["pass"]),
            f"    return {inner}",
        ]

    def _statement(self, op):
        variable, operands = self._declare(op), [self._name(value) for value in op.inputs]
        if op.body:
            self._method(variable, operands, [], op.body)
            operands = [f"blocks=[[({', '.join([f'self.{variable}_block00', *operands])},)]]"]
        results = [f"{variable}{number}" for number in range(len(op.outputs))]
        self._names.update(zip(op.outputs, results))
        call = f"call({', '.join([f'self.{variable}', *operands])})"
        return (
            f"{', '.join(results)}, = {call}"
            if results
            else f"return {call}"
            if op.name == "cf.yield"
            else call
        )

    def text(self, ops):
        self._method("module_1", [], self._keywords.values(), ops)
        blocks = (
            f"block_positional_arg_names=[[[]]], block_keyword_arg_names=[[{json.dumps(self._keywords)}]]"
        )
        lines = [
            "class PirProgram_1:",
            "  def __init__(self):",
            *self._declarations,
            f'    self.module_1 = self.Op("builtin.module", 1, input_types=[], output_types=[], {blocks})',
            *self._methods,
            "  def __call__(self, call, *args, **kwargs):",
            "    self.SetArgs(args)",
            "    self.SetKeywordArgs(kwargs)",
            "    return call(self.module_1, blocks=[[(self.module_1_block00,)]])",
        ]
        return "\n\n".join([*lines, ""])
