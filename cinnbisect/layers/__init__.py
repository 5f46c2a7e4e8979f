"""Compare two models layer by layer: Paddle against torch, or either against itself.

    from cinnbisect.layers import auto_diff
    auto_diff(torch_model, paddle_model, ({"x": torch_x}, {"x": paddle_x}))

The calls are PaDiff's. Importing this package imports neither framework.
"""

from cinnbisect.layers.auto_diff_models import assign_weight, auto_diff
from cinnbisect.layers.capture.copy_weights import add_special_init
from cinnbisect.layers.checks import check_dataloader, check_grads, check_params, check_report, check_weights
from cinnbisect.layers.older_calls import LayerMap
from cinnbisect.layers.proxy import create_model, get_dump_root_path, set_dump_root_path
from cinnbisect.model.errors import InputError

__all__ = [
    "InputError",
    "LayerMap",
    "add_special_init",
    "assign_weight",
    "auto_diff",
    "check_dataloader",
    "check_grads",
    "check_params",
    "check_report",
    "check_weights",
    "create_model",
    "get_dump_root_path",
    "set_dump_root_path",
]
