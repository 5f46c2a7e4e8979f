"""What the graph says of ops that hide random draws and work space inside them."""

import paddle
import pytest

from cinnbisect.agent.common.settings import ranks_on_this_machine
from cinnbisect.agent.pir import ir
from cinnbisect.agent.pir.graph import GraphBuilder


def recurrent(dropout):
    program, builder = paddle.static.Program(), GraphBuilder({})
    with ir.editing(program):
        x, state = (paddle._pir_ops.data(name, [2, 2, 4], paddle.float32, ir.core.Place()) for name in "xh")
        drawn = paddle._pir_ops.data("d", [1], paddle.uint8, ir.core.Place())
        out = paddle._pir_ops.rnn(x, [state], [x], None, drawn, dropout, False, 4, 4, 2, "GRU", 0, False)[0]
        out.get_defining_op().set_bool_attr("is_recompute_op", True)
    builder.add(program, "forward")
    return builder.nodes[-1]


@pytest.mark.parametrize(("dropout", "kind"), [(0.0, "compute"), (0.05, "random")])
def test_an_op_with_dropout_inside_is_random_only_if_the_rate_is_above_zero(dropout, kind):
    assert recurrent(dropout)["kind"] == kind


def test_work_space_is_scratch_and_a_mark_of_recomputation_is_no_attribute():
    node = recurrent(0.0)
    _, generator, _, reserve = node["outputs"]
    assert node["scratch"] == [generator, reserve]
    assert ("mode=GRU" in node["attrs"], "recompute" in node["attrs"]) == (True, False)


@pytest.mark.parametrize(("local", "ranks"), [("2", 2), ("", 8)])
def test_spawned_ranks_share_the_budget_too(monkeypatch, local, ranks):
    monkeypatch.setenv("PADDLE_LOCAL_SIZE", local)
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "8")
    assert ranks_on_this_machine() == ranks
