"""What the agent keeps of a script's Predictors and exports, for the command to judge.

A ``Config`` cannot be saved, and has no getter for most of its state. So a setting is the call that made
it, and another process gets the same ``Config`` by repeating the calls.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from typing import Any

# In a run directory: a folder for each Predictor or export, and the files in such a folder.
PREDICTORS = "predictors"
FACTS, PROGRAM, OLD_PROGRAM, PARAMETERS = "predictor.json", "model.json", "model.pdmodel", "model.pdiparams"
INPUTS, OUTPUTS = "inputs-{}.bin", "outputs-{}.bin"  # by the number of the call
MORE_SETTINGS = "CINNBISECT_PREDICTOR_SETTINGS"  # a variable: JSON of settings that each Predictor gets last
CINN_FLAG = "FLAGS_use_cinn"
MIN_CALLS = 3  # some kernels go wrong only on a later call, once they have cached something

DEVICE_METHODS = ("enable_use_gpu", "disable_gpu", "enable_xpu", "set_xpu_device_id", "enable_custom_device")
_ONEDNN_METHODS = (
    "enable_{}",
    "disable_{}",
    "enable_{}_bfloat16",
    "enable_{}_int8",
    "disable_{}_fc_passes",
    "set_{}_op",
    "set_{}_cache_capacity",
)
# Only these are repeated. They can change the results, and none of them reads or writes a file.
REPEATED = frozenset(
    (
        *DEVICE_METHODS,
        *(method.format(name) for method in _ONEDNN_METHODS for name in ("mkldnn", "onednn")),
        "delete_pass",
        "enable_cinn",
        "enable_custom_passes",
        "enable_low_precision_io",
        "enable_memory_optim",
        "enable_new_executor",
        "enable_new_ir",
        "exp_disable_mixed_precision_ops",
        "exp_enable_mixed_precision_ops",
        "exp_enable_use_cutlass",
        "set_bfloat16_op",
        "set_cpu_math_library_num_threads",
        "set_optimization_level",
        "switch_ir_optim",
    )
)
# These name the model or change only what is logged, so nothing is lost by leaving them out.
HARMLESS = frozenset(
    (
        "disable_glog_info",
        "enable_profile",
        "set_model",
        "set_params_file",
        "set_prog_file",
        "switch_ir_debug",
        "switch_specify_input_names",
        "switch_use_feed_fetch_ops",
    )
)


@dataclass
class Setting:
    """One call of a method of ``Config``. Each argument is as ``encoded`` returns it."""

    method: str
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)

    def apply(self, config: Any) -> None:
        args = [_decoded(value, config) for value in self.args]
        getattr(config, self.method)(*args, **{k: _decoded(v, config) for k, v in self.kwargs.items()})

    def as_python(self) -> str:
        words = [*map(_source, self.args), *(f"{k}={_source(v)}" for k, v in self.kwargs.items())]
        return f"config.{self.method}({', '.join(words)})"


@dataclass
class Facts:
    """Each call has its files, or is one of ``repeats`` or ``not_asked``, or else could not be kept."""

    model: str  # the path that the script gave; empty if it is not known
    source: dict[str, Any]  # the script's line that made the Predictor or the export, if there is one
    settings: list[Setting] = field(default_factory=list)
    not_repeated: list[str] = field(default_factory=list)  # the other methods of `Config` that were called
    flags: dict[str, str] = field(default_factory=dict)  # Paddle's flags, and the variable for TF32
    onednn: bool = False
    created: bool = False  # otherwise `create_predictor` failed
    handles: bool = True  # otherwise the inputs were passed as `predictor.run([...])`
    calls: int = 0
    repeats: int = 0  # calls with the same inputs and the same ending as one that has files
    not_asked: int = 0  # calls outside the range that the user gave
    why_not_kept: str = ""
    raised: dict[str, list[int]] = field(default_factory=dict)  # the calls that raised, by the error
    raised_at: dict[str, Any] = field(default_factory=dict)  # the script's line of the first
    layer: str = ""  # for an export: what was saved. The outputs are then its own, in eager mode
    in_training: bool = False  # the layer was saved without `eval()`


def encoded(value: Any) -> Any:
    """Return an argument in a form that JSON can hold. Raise ``TypeError`` if it has none."""
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if type(value).__name__ == "Precision":
        return {"precision": value.name}
    if isinstance(value, (set, frozenset)):
        return {"set": sorted(map(str, value))}
    if isinstance(value, (list, tuple)):
        return list(map(encoded, value))
    return operator.index(value)  # NumPy's integers


def _decoded(value: Any, config: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return set(value["set"]) if "set" in value else config.Precision.__members__[value["precision"]]


def _source(value: Any) -> str:
    if isinstance(value, dict) and "set" in value:
        return f"set({_source(value['set'])})"
    if isinstance(value, dict):
        return f"config.Precision.__members__[{_source(value.get('precision'))}]"
    return f'"{value}"' if isinstance(value, str) and value.isidentifier() else ascii(value)
