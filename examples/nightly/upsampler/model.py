"""A case in the form of GraphNet: the weights are arguments, which the two other files describe."""

import paddle
import paddle.nn.functional as F


class GraphModule(paddle.nn.Layer):
    def forward(self, parameter_0, data_0):
        features = F.relu(F.conv2d(data_0, parameter_0, padding=1))
        return F.interpolate(features, scale_factor=2, mode="bilinear")
