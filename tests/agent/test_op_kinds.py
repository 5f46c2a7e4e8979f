"""Replay and the reader of saved models refuse the same unsafe ops."""

from types import SimpleNamespace

import pytest

from cinnbisect.agent.common.op_kinds import is_collective, is_replayable, why_unsafe
from cinnbisect.agent.workers.replay import _computes

UNSAFE = (
    "run_program tensorrt_engine ap_variadic send_and_recv alltoall save_combine load read_file py_func "
    "c_allreduce_sum_ broadcast_ reduce push_dense comm_init_all"
)


def replay_runs(name):
    return _computes(SimpleNamespace(name=lambda: name, num_regions=lambda: 0))


@pytest.mark.parametrize("name", UNSAFE.split())
def test_an_unsafe_op_is_refused_everywhere(name):
    assert why_unsafe(f"pd_op.{name}")
    assert not replay_runs(f"pd_op.{name}")


@pytest.mark.parametrize(
    "name", ["reduce_as", "broadcast_tensors", "send_u_recv", "fused_feedforward", "add_"]
)
def test_a_computing_op_with_a_like_name_is_run(name):
    assert replay_runs(f"pd_op.{name}")


@pytest.mark.parametrize("name", ["pd_op.sync_batch_norm_", "pd_op.c_embedding"])
def test_a_parallel_layer_may_be_in_a_model_but_is_not_replayed(name):
    assert (why_unsafe(name), is_collective(name), is_replayable(name)) == (None, True, False)
