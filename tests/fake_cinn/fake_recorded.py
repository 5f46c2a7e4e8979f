"""Plan the kernels of a program as real CINN did, from its dump of the same program."""

import ast
import re
from collections import defaultdict

import paddle
from fake_dump import TYPES
from fake_plan import Op, Value, fusion
from fake_rewrites import parallel_matmuls

DTYPES = {f"t_{short}": name for name, short in TYPES.items()}
_SLICE = re.compile(
    r'"starts":self\.a_array\(self\.a_i64\(\d+\)\), "ends":self\.a_array\(self\.a_i64\(\d+\)\)'
)


def with_swapped_slices(text):
    """The first two slices of the Llama's and the BERT's dump take the query and the key."""
    first, second, *_ = _SLICE.finditer(text)
    parts = (
        text[: first.start()],
        second[0],
        text[first.end() : second.start()],
        first[0],
        text[second.end() :],
    )
    return "".join(parts)


def plan(program, text):
    reader, block = _Reader(text), program.global_block()
    ops = reader.module(block.kwargs())
    merged = {op.id() for group in parallel_matmuls(program) for op in group}
    alike = defaultdict(list)
    for live in (live for live in block.ops if live.id() not in merged):
        shapes = [list(value.shape) for value in live.results() if _is_dense(value)]
        alike[_signature(live.name(), live.attrs(), shapes)].append(live)
    # Ids rise in the order of the original program, which ends with its outputs. Later ops are CINN's own.
    last = max(reader.ids[op] for op in ops if op.name == "builtin.shadow_output")
    for op in sorted((op for op in ops if not op.body and reader.ids[op] <= last), key=reader.ids.get):
        shapes = [value.shape for value in op.outputs if value.dtype]
        op.live = alike[_signature(op.name, op.attrs, shapes)].pop(0)
    return ops


def _is_dense(value):
    return not paddle.pir.is_fake_value(value) and value.is_dense_tensor_type()


def _signature(name, attrs, shapes):
    constant = f"{attrs['value']:g}" if name == "pd_op.full" else None
    return name, attrs.get("parameter_name"), attrs.get("output_name"), constant, str(shapes)


def _literal(node):
    """Return ``[1, 2]`` for ``self.a_array(self.a_i64(1), self.a_i64(2))``."""
    kind = node.func.attr
    if kind == "a_array":
        return [_literal(item) for item in node.args]
    items = [ast.literal_eval(item) for item in node.args]
    return items if kind == "a_intarray" or not items else float(items[0]) if kind[:3] == "a_f" else items[0]


def _new_value(node):
    if node.func.attr != "t_dtensor":
        return Value([], "")
    return Value(ast.literal_eval(node.args[0]), DTYPES.get(node.args[1].func.attr, ""))


class _Reader:
    """The dump is data, so it is parsed and not executed."""

    def __init__(self, text):
        text = re.sub(r'(, )?"__operands_symbols_signature__".*?\}', "}", text)
        self._methods = {node.name: node for node in ast.parse(text).body[0].body}
        assignments = (line for line in self._methods["__init__"].body if isinstance(line, ast.Assign))
        self._declared = {line.targets[0].attr: line.value for line in assignments}
        self._values, self.ids = {}, {}

    def module(self, live_arguments):
        (name,) = (name for name in self._declared if name.startswith("module_"))
        keywords = {keyword.arg: keyword.value for keyword in self._declared[name].keywords}
        for key, variable in ast.literal_eval(keywords["block_keyword_arg_names"])[0][0].items():
            self._values[variable] = Value([], "", live_arguments[key])
        return self._block(name)

    def _block(self, owner):
        return [self._op(statement) for statement in self._methods[f"{owner}_block00"].body[0].body]

    def _op(self, statement):
        name, *operands = statement.value.args
        declared = self._declared[name.attr]
        keywords = {keyword.arg: keyword.value for keyword in declared.keywords}
        outputs = [_new_value(kind) for kind in keywords["output_types"].elts]
        if declared.args[0].value == "cinn_op.fusion":
            op = fusion(self._block(name.attr), outputs)
        else:
            attrs = {
                key.value: _literal(item)
                for key, item in zip(keywords["attrs"].keys, keywords["attrs"].values)
            }
            inputs = [self._values[node.id] if isinstance(node, ast.Name) else None for node in operands]
            op = Op(declared.args[0].value, inputs, outputs, attrs)
            self.ids[op] = declared.args[1].value
        targets = statement.targets[0].elts if isinstance(statement, ast.Assign) else []
        self._values.update(zip((target.id for target in targets), outputs))
        return op
