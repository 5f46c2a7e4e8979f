"""Writes over a job's files with each of Paddle's savers, and opens files inside compiled functions."""

import os

import paddle

net = paddle.nn.Linear(8, 4)
spec = [paddle.static.InputSpec([-1, 8])]


def forward(x):
    y = paddle.tanh(net(x))
    with open("log.txt", "a") as log:
        log.write(f"{len(os.listdir('ckpt'))}\n")
    return y * 2


optimizer = paddle.optimizer.SGD(0.1, parameters=net.parameters())
for full_graph in (True, False):
    paddle.jit.to_static(forward, full_graph=full_graph)(paddle.ones([2, 8])).sum().backward()
    optimizer.step()

paddle.save(net.state_dict(), "a.txt")
paddle.save(net.weight, "b.txt", use_binary_format=True)
paddle.jit.save(net, "ckpt/model", input_spec=spec)
paddle.distributed.save_state_dict(net.state_dict(), "ckpt/1")
assert paddle.jit.load("ckpt/model")(paddle.ones([2, 8])).shape == [2, 4]


def save_static(directory):
    program, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(program, startup):
        x = paddle.static.data("x", [-1, 8])
        y = paddle.static.nn.fc(x, 4)
        executor = paddle.static.Executor(paddle.CPUPlace())
        executor.run(startup)
        paddle.static.save_inference_model(f"{directory}/model", [x], [y], executor, program=program)
        paddle.static.save(program, f"{directory}/state")
        paddle.static.io.save_vars(
            executor, f"{directory}/vars", program, vars=program.global_block().all_parameters()
        )


paddle.enable_static()
save_static("ckpt/2")
with paddle.pir_utils.OldIrGuard():  # here the Executor runs `save` ops
    save_static("old")
print("saved all")
