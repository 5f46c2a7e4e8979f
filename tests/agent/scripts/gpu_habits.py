"""A healthy script that does what only happens, or only matters, on a GPU with CINN."""

import paddle
from paddle import nn
from paddle.jit.dy2static.pir_partial_program import PartialProgramLayer
from paddle.jit.sot.opcode_translator.executor.executor_cache import OpcodeExecutorCache

# As if each compilation took the 40 s after which SOT gives a function up.
OpcodeExecutorCache.MAX_COMPILE_TIME_PER_CODE = 0
prepare = PartialProgramLayer._prepare_inputs


def on_the_card(tensor):
    """Paddle copies a batch that lies on the host to the card, and runs on the copy."""
    return tensor.clone() if tensor.name == "on_the_host" else tensor


PartialProgramLayer._prepare_inputs = lambda layer, inputs: list(map(on_the_card, prepare(layer, inputs)))
linear, norm = nn.Linear(8, 8), nn.LayerNorm(8)
optimizer = paddle.optimizer.SGD(0.1, parameters=[*linear.parameters(), *norm.parameters()])


@paddle.jit.to_static(full_graph=True)
def with_a_loop(x):
    count, limit, factor = paddle.zeros([1]), paddle.full([1], 3.0), paddle.ones([1])
    while count < limit:
        count, factor = count + 1, factor * 2
    return paddle.tanh(linear(x)) * factor


@paddle.jit.to_static(full_graph=True, backend=None)
def writes_its_input(x):
    x[:, 0] = 0.5
    return nn.functional.softmax(linear(x) * 2)


@paddle.jit.to_static
def under_sot(x):
    for _ in range(4):
        x = paddle.tanh(norm(x)) * 2 + 1
    return x


for rows in (4, 5):
    batch = paddle.randn([4, 8])
    batch.name = "on_the_host"
    results = with_a_loop(paddle.randn([3, 8])), writes_its_input(batch)
    sum(result.square().mean() for result in (*results, under_sot(paddle.randn([rows, 8])))).backward()
    optimizer.step()
    optimizer.clear_grad()
