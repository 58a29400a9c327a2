"""Lets activations pass channels-last from a forward graph to its backward one."""

import dataclasses

from torch import fx

from opaque_backend.graph.channels_last import channels_last, copy_into, twin_type
from opaque_backend.graph.ir import Graph, Value, leaves, view_roots
from opaque_backend.options import Options


class SavedImages:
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
        self._chosen: list[int] = []

    def forward(self, graph: Graph, options: Options) -> Graph:
        if not options.prefers_faster_kernels or graph.symbols:
            return graph
        _, twins = channels_last(graph, options.opaque_ops)
        outputs, copies, roots = list(graph.outputs), [], view_roots(graph.calls)
        # Autograd must notice when the caller writes to one of these.
        seen = {
            roots.get(v, v) for v in leaves([graph.inputs, outputs[: self._first_saved]], Value)
        }
        for at in self._input_of:
            image = outputs[at]
            has_twin = twins.get(image, image) is not image
            private = roots.get(image, image) not in seen
            if has_twin and private and image.type == image.tensor.contiguous():
                outputs[at] = Value(twin_type(image.tensor))
                copies.append(copy_into(outputs[at], image))
                self._chosen.append(self._input_of[at])
        return dataclasses.replace(graph, calls=graph.calls + copies, outputs=outputs)

    def backward(self, graph: Graph) -> Graph:
        inputs, copies = list(graph.inputs), []
        for at in self._chosen:
            inputs[at] = Value(twin_type(inputs[at].tensor))
            copies.append(copy_into(graph.inputs[at], inputs[at]))
        return dataclasses.replace(graph, inputs=inputs, calls=copies + graph.calls)
