"""Write the stand-in compiler's kernels in the syntax of CINN's ``fusion_op_programs.py``."""

import itertools

TYPES = {"float32": "f32", "float64": "f64", "int32": "i32", "int64": "i64", "bool": "bool"}
CONVERTED = {"sum": "cinn_op.reduce_sum", "max": "cinn_op.reduce_max", "scale": "cinn_op.scale"}


class FakeDump:
    def __init__(self):
        self.ids, self.declarations, self.methods = itertools.count(1), [], []

    def declare(self, name, inputs, outputs):
        number = next(self.ids)
        short = f"{name.partition('.')[2]}_{number}"
        inputs, outputs = (
            ", ".join(f"self.t_dtensor({list(n.stored_shape)}, self.t_{TYPES[n.dtype]}())" for n in nodes)
            for nodes in (inputs, outputs)
        )
        types = f"input_types=[{inputs}], output_types=[{outputs}]"
        self.declarations.append(f'    self.{short} = self.Op("{name}", {number}, {types}, attrs={{}})')
        return short

    def method(self, op, parameters, statements):
        lines = [f"  def {op}_block00({', '.join(['self', 'call', *parameters])}):", "    def ret_lambda():"]
        self.methods += [*lines, *(f"      {statement}" for statement in statements), "    return ret_lambda"]

    def fusion(self, kernel, names):
        local, body = dict(names), []
        for node in kernel.members:
            op = self.declare(CONVERTED.get(node.name, f"pd_op.{node.name}"), node.inputs, [node])
            body.append(f"{op}0, = call({', '.join([f'self.{op}', *(local[n] for n in node.inputs)])})")
            local[node] = f"{op}0"
        end = self.declare("cf.yield", kernel.outputs, [])
        body.append(f"return call(self.{end}, {', '.join(local[n] for n in kernel.outputs)})")
        op, free = self.declare("cinn_op.fusion", [], kernel.outputs), [names[n] for n in kernel.inputs]
        self.method(op, free, body)
        names.update({node: f"{op}{i}" for i, node in enumerate(kernel.outputs)})
        results = "".join(f"{names[node]}, " for node in kernel.outputs)
        return f"{results}= call(self.{op}, blocks=[[(self.{op}_block00, {', '.join(free)})]])"

    def text(self, kernels):
        names, statements = {}, []
        for kernel in kernels:
            for node in (node for node in kernel.inputs if node not in names):
                op = self.declare("pd_op.data", [], [node])  # stands for whichever unfused op wrote it
                names[node] = f"{op}0"
                statements.append(f"{op}0, = call(self.{op})")
            statements.append(self.fusion(kernel, names))
        module = self.declare("builtin.module", [], [])
        self.method(module, [], statements or ["pass"])
        entry = f"    return call(self.{module}, blocks=[[(self.{module}_block00,)]])"
        lines = ["class PirProgram_1:", "  def __init__(self):", *self.declarations, *self.methods]
        return "\n".join([*lines, "  def __call__(self, call, *args, **kwargs):", entry, ""])
