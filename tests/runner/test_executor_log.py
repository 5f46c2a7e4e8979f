"""The executor's log, as Paddle 3.3.1 writes it, leads to one kernel of a program."""

from hypothesis import given
from hypothesis import strategies as st

from cinnbisect.analysis.align.by_names import kernels_at, ops_behind
from cinnbisect.model.graph import Graph, Node, Value
from cinnbisect.runner.executor_log import ExecutorLog

ENTER = "I1230 08:20:32.542804 7 pir_interpreter.cc:1699] Multi Thread Run Instruction List\n"
LEAVE = "I1230 08:20:32.555075 7 pir_interpreter.cc:1703] Done MultiThreadRunInstructionList\n"


def edge(word, number, name):
    return f"{word}: RunInstructionBase OP id:{number} name:{name} type:kCpuSync runs on HostTasks_thread_1\n"


def ran(*names):
    return "".join(edge(word, *entry) for entry in enumerate(names) for word in ("begin", "done"))


def started(text, piece=10**6):
    log, data = ExecutorLog(), text.encode(errors="replace")
    for start in range(0, len(data), piece):
        log.read(data[start : start + piece])
    return log.up_to_failure()


@given(st.integers(1, 300), st.text())
def test_the_unfinished_kernel_is_found_past_a_branch_however_the_log_arrives(piece, noise):
    branch = edge("begin", 1, "if_instruction") + ENTER + ran("pd_op.exp") + LEAVE
    text = ENTER + ran("pd_op.add") + branch + edge("done", 1, "if_instruction") + f"{noise}\n"
    assert started(text + edge("begin", 2, "cinn_jit"), piece) == ["pd_op.add", "if_instruction", "cinn_jit"]
    assert started(text, piece) == started(text + LEAVE, piece) == []


def chain(*nodes):
    linked = [Node(name, (n,), (n + 1,), **more) for n, (name, more) in enumerate(nodes)]
    return Graph(
        linked, [Value("float32", (2,))] * (len(nodes) + 1), {"input:0": 0}, {"output:0": len(nodes)}
    )


def test_a_forward_kernel_is_no_suspect_once_a_gradient_op_has_run():
    kernel, forward, backward = "cinn_runtime.jit_kernel", {"block": "forward"}, {"block": "backward"}
    kernels = chain((kernel, forward), ("pd_op.conv2d_grad", backward), (kernel, backward))
    assert kernels_at(kernels, ["pd_op.conv2d_grad", "cinn_jit"]) == [2]


def test_a_generated_kernel_gets_the_ops_of_its_own_place():
    ops = chain(*((f"pd_op.{name}", {}) for name in ("exp", "matmul", "exp", "sum", "tanh")))
    bodies = ("pd_op.exp",), ("pd_op.exp", "cinn_op.reduce_sum"), ("pd_op.tanh",)
    first, *rest = (("cinn_runtime.jit_kernel", {"members": body}) for body in bodies)
    kernels = chain(first, ("pd_op.matmul", {"op": 1}), *rest)
    assert kernels_at(kernels, ["cinn_jit", "pd_op.memcpy", "pd_op.matmul", "cinn_jit"]) == [2]
    assert kernels_at(kernels, ["pd_op.matmul", "cinn_jit"]) == []
    assert ops_behind(ops, kernels, 2) == ops.nodes[2:4]
