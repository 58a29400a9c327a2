"""Picks the layouts in which activations pass from a forward graph to its backward one.

Images pass channels-last. A slice passes without its gaps, since XLA cannot read those in place.
"""

import dataclasses

from torch import fx

from opaque_backend.graph.channels_last import channels_last, copy_into, is_convolution, twin_type
from opaque_backend.graph.ir import COMPUTED_DTYPES, Graph, TensorType, Value, leaves, view_roots
from opaque_backend.options import Options


class SavedLayouts:
    """Changes both graphs' signatures alike. The forward graph must come first."""

    def __init__(self, forward: fx.GraphModule, backward: fx.GraphModule, first_saved: int) -> None:
        self._first_saved = first_saved
        taken = {
            node.name: at for at, node in enumerate(backward.graph.find_nodes(op="placeholder"))
        }
        saved = enumerate(
            list(leaves(forward.graph.output_node().args[0]))[first_saved:], first_saved
        )
        # For each saved output, the backward graph's input that it becomes.
        self._input_of = {at: taken[node.name] for at, node in saved if node.name in taken}
        self._chosen: dict[int, TensorType] = {}

    def forward(self, graph: Graph, options: Options) -> Graph:
        if not options.prefers_faster_kernels or graph.symbols:
            return graph
        convolves = any(map(is_convolution, graph.calls))
        twins = channels_last(graph, options.opaque_ops)[1] if convolves else {}
        outputs, copies, roots = list(graph.outputs), [], view_roots(graph.calls)
        # Autograd must notice when the caller writes to one of these.
        seen = {
            roots.get(v, v) for v in leaves([graph.inputs, outputs[: self._first_saved]], Value)
        }
        for at in self._input_of:
            saved = outputs[at]
            if not isinstance(saved, Value):
                continue
            root = roots.get(saved, saved)
            if root not in seen and (type := _better_type(saved, root, twins)):
                outputs[at] = Value(type)
                copies.append(copy_into(outputs[at], saved))
                self._chosen[self._input_of[at]] = type
        return dataclasses.replace(graph, calls=graph.calls + copies, outputs=outputs)

    def backward(self, graph: Graph) -> Graph:
        inputs, copies = list(graph.inputs), []
        for at, type in self._chosen.items():
            inputs[at] = Value(type)
            copies.append(copy_into(graph.inputs[at], inputs[at]))
        return dataclasses.replace(graph, inputs=inputs, calls=copies + graph.calls)


def _better_type(saved: Value, root: Value, twins: dict[Value, Value]) -> TensorType | None:
    type = saved.type
    if not (
        type and type.plain and type.static and root.tensor.static and type.dtype in COMPUTED_DTYPES
    ):
        return None
    if twins.get(saved, saved) is not saved and type == type.contiguous():
        return twin_type(type)
    if type.order is None and all(type.strides) and type.nbytes < root.tensor.nbytes:
        order = sorted(range(len(type.shape)), key=lambda dim: -type.strides[dim])
        return TensorType.dense(type.shape, type.dtype, order)
    return None
