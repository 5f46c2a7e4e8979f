import paddle
from zoo.modeling import Config, Model

model = paddle.jit.to_static(Model(Config(__file__)), full_graph=True)
model.eval()
model(batch={"ids": paddle.randint(0, 10, [2, 5])}).square().sum().backward()
