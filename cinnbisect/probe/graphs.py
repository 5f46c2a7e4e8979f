"""A saved model's ops, and the kernels that a Predictor makes of them, as graphs for the page.

A value's number is its id in the model's JSON, which is how the answer names it.
"""

from __future__ import annotations

import itertools
import re

from cinnbisect.agent.common.predictor_config import Setting
from cinnbisect.formats.foreign.pir_json import PirModel
from cinnbisect.model.graph import Graph, Kind, Node, Value

# The last pass before the ops are lowered, after which the printed program no longer names them.
_LAST_REWRITE = "replace_fetch_with_shadow_output_pass"
PRINT_KERNELS = Setting("switch_ir_debug", [True, [_LAST_REWRITE]])
# An op at the top level, as in `(%3) = "pd_op.sin" (%2) {stop_gradient:[false]} : ...`
_PRINTED_OP = re.compile(r'^ {4}\((.*?)\) = "([\w.]+)"[^(\n]*\((.*?)\)(?: \{(.*?)\} :)?', re.MULTILINE)
_PRINTED_NAME = re.compile(r'\b(?:parameter_|output_)?name:"(.*?)"')
_GIVEN = re.compile(r"builtin\.parameter|.*\.(data|feed|fetch)")
_CONSTANT = re.compile(r"builtin\..*|.*\.full(_int_array)?")  # or only packs tensors into a list


def _node(name: str, inputs: list[int], outputs: list[int], layer: str = "", attrs: str = "") -> Node:
    kind: Kind = "constant" if _CONSTANT.fullmatch(name) else "compute"
    return Node(name, tuple(inputs), tuple(outputs), kind=kind, layer=layer, attrs=attrs)


def _graph(nodes: list[Node], model: PirModel) -> Graph:
    last = max([*model.values, *(value for node in nodes for value in (*node.inputs, *node.outputs))])
    types = (model.values[number].type if number in model.values else None for number in range(last + 1))
    inputs = {
        f"{'input' if value.name in model.inputs else 'param'}:{value.name}": number
        for number, value in model.values.items()
        if value.name
    }
    outputs = {f"output:{name}": number for name, number in model.outputs.items()}
    return Graph(nodes, [kind or Value("", ()) for kind in types], inputs, outputs)


def as_one_op(model: PirModel) -> Graph:
    """For a model whose ops are not told apart."""
    fed = [number for number, value in model.values.items() if value.name in model.inputs]
    return _graph([_node("Predictor", fed, sorted(set(model.outputs.values()) - set(fed)))], model)


def ops_of(model: PirModel) -> Graph:
    top = ((n, v) for n, v in model.values.items() if len(v.route) == 1 and not _GIVEN.fullmatch(v.op))
    nodes = []
    for _, same_op in itertools.groupby(top, key=lambda item: item[1].route):
        numbers = [number for number, _ in same_op]
        value = model.values[numbers[0]]
        nodes.append(_node(value.op, [number for number in value.operands if number], numbers, value.layer))
    return _graph(nodes, model)


def kernels_of(log: str, model: PirModel) -> Graph:
    """Read the program that ``PRINT_KERNELS`` put in a log. Its inner values get numbers past the model's."""
    printed = _PRINTED_OP.findall(log.partition(f"after {_LAST_REWRITE}")[2])
    given = {value.name: number for number, value in model.values.items() if value.name}
    ids: dict[str, int] = {}
    for results, name, operands, attributes in printed:
        label = next(iter(_PRINTED_NAME.findall(attributes)), "")
        if name == "builtin.shadow_output" and label in model.outputs:
            ids[operands] = model.outputs[label]
        elif _GIVEN.fullmatch(name) and label in given:
            ids[results] = given[label]
    new_ids = itertools.count(max(model.values) + 1)

    def numbers(text: str) -> list[int]:
        return [ids.get(word) or ids.setdefault(word, next(new_ids)) for word in re.findall(r"%\w+", text)]

    nodes = [
        _node(name, numbers(operands), numbers(results), attrs=attributes)
        for results, name, operands, attributes in printed
        if results and not _GIVEN.fullmatch(name)
    ]
    return _graph(nodes, model)
