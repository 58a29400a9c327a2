"""Builds a function of core ops, sharing repeats and keeping data in the order it arrived."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from opaque_backend.graph.core import ELEMENTWISE, SPEC, Function, Instr, inverse, permuted
from opaque_backend.graph.ir import Label, TensorType

# A function, and the label of each of its instructions.
type Labelled = tuple[Function, tuple[Label, ...]]

# Added one by one, more would lose precision.
_MAX_LAYERS = 32


class Builder:
    def __init__(self) -> None:
        self.body: list[Instr] = []
        # Where each instruction came from, for locations in the StableHLO.
        self.labels: list[Label] = []
        self.label: Label = ("", "")
        self._positions: dict[Instr, int] = {}
        self._parameters = 0
        # What is made from no array of its own size, and so is as cheap in any order.
        self._orderless: set[int] = set()

    def parameter(self, shape: Sequence[Any], dtype: torch.dtype) -> int:
        self._parameters += 1
        return self.add(Instr("parameter", (), (self._parameters - 1,), tuple(shape), dtype))

    def add(self, instr: Instr) -> int:
        assert len(instr.attrs) == len(SPEC[instr.op]), instr
        simpler = self._simplified(instr)
        if simpler is not None:
            return simpler
        if instr not in self._positions:
            inherits = instr.op in ELEMENTWISE or instr.op == "transpose"
            follows = inherits and self._orderless.issuperset(instr.operands)
            if follows or instr.op in ("broadcast", "iota"):
                self._orderless.add(len(self.body))
            self._positions[instr] = len(self.body)
            self.body.append(instr)
            self.labels.append(self.label)
        return self._positions[instr]

    def transpose(self, operand: int, permutation: Sequence[int]) -> int:
        source = self.body[operand]
        shape = permuted(source.shape, permutation)
        return self.add(Instr("transpose", (operand,), (tuple(permutation),), shape, source.dtype))

    def inline(self, function: Function, arguments: Sequence[int]) -> list[int]:
        positions = list(arguments)
        for instr in function.body[len(arguments) :]:
            positions.append(self.add(instr._replace(operands=permuted(positions, instr.operands))))
        return [positions[output] for output in function.outputs]

    def finish(self, outputs: Sequence[int]) -> Labelled:
        """The function that computes `outputs`."""
        live = set(outputs)
        for position in reversed(range(len(self.body))):
            if position in live:
                live.update(self.body[position].operands)
        parameters = [at for at, instr in enumerate(self.body) if instr.op == "parameter"]
        kept = parameters + sorted(live.difference(parameters))
        moved = {old: new for new, old in enumerate(kept)}
        body = tuple(
            instr._replace(operands=tuple(moved[operand] for operand in instr.operands))
            for instr in permuted(self.body, kept)
        )
        function = Function(body, tuple(moved[output] for output in outputs))
        return function, permuted(self.labels, kept)

    def _simplified(self, instr: Instr) -> int | None:
        if not instr.operands:
            return None
        first = self.body[instr.operands[0]]
        if instr.op == "transpose":
            return self._simplified_transpose(instr, first)
        if instr.op in ("reshape", "broadcast", "slice") and instr.shape == first.shape:
            return instr.operands[0]
        if instr.op == "slice" and (source := self._before_updates(instr)) != instr.operands[0]:
            return self.add(instr._replace(operands=(source,)))
        if instr.op == "pad" and set(instr.attrs[0]) <= {(0, 0, 0)}:
            return instr.operands[0]
        if instr.op == "reshape" and first.op == "transpose":
            return self._reshape_before_transpose(instr, first)
        if instr.op == first.op == "reshape":
            return self.add(instr._replace(operands=first.operands))
        if instr.op == first.op == "broadcast":
            dims = permuted(instr.attrs[0], first.attrs[0])
            return self.add(instr._replace(operands=first.operands, attrs=(dims,)))
        if instr.op == "reduce" and (layers := self._layers(first, instr.attrs[1])):
            return self._combined(instr, layers)
        if instr.op == "dot":
            return self._dot_without_transposes(instr)
        if instr.op in ELEMENTWISE or instr.op in (
            "concatenate",
            "slice",
            "pad",
            "update",
            "reduce",
        ):
            return self._before_transpose(instr)
        return None

    def _layers(self, stack: Instr, dims: tuple[int, ...]) -> tuple[int, ...]:
        """What was stacked along the one dimension, if a few arrays were."""
        joined = self.body[stack.operands[0]] if stack.op == "reshape" else stack
        if joined.op != "concatenate" or joined.attrs != dims:
            return ()
        (dim,), layers = dims, joined.operands
        alike = len({self.body[layer].shape for layer in layers}) == 1
        apart = stack.shape[: dim + 1] == (*joined.shape[:dim], len(layers))
        return layers if alike and apart and len(layers) <= _MAX_LAYERS else ()

    def _combined(self, reduce: Instr, layers: Sequence[int]) -> int:
        def combine(*two: int) -> int:
            return self.add(reduce._replace(op=reduce.attrs[0], operands=two, attrs=()))

        flat = (reduce._replace(op="reshape", operands=(layer,), attrs=()) for layer in layers)
        return functools.reduce(combine, map(self.add, flat))

    def _before_updates(self, read: Instr) -> int:
        """Skips the updates that a slice misses. XLA would repeat or copy them for each reader."""
        (at,), (starts, limits, _) = read.operands, read.attrs
        while (update := self.body[at]).op == "update":
            sizes = self.body[update.operands[1]].shape
            axes = zip(starts, limits, update.attrs[0], sizes, strict=True)
            known = all(isinstance(bound, int) for bound in (*starts, *limits))
            if not known or all(low < first + n and first < high for low, high, first, n in axes):
                break
            at = update.operands[0]
        return at

    def _simplified_transpose(self, instr: Instr, source: Instr) -> int | None:
        (permutation,) = instr.attrs
        if permutation == tuple(range(len(permutation))):
            return instr.operands[0]
        if source.op == "transpose":
            return self.transpose(source.operands[0], permuted(source.attrs[0], permutation))
        long = [dim for dim in permutation if source.shape[dim] != 1]
        if long == sorted(long):
            return self.add(instr._replace(op="reshape", attrs=()))
        if source.op == "broadcast":
            dims = permuted(inverse(permutation), source.attrs[0])
            order = inverse(dims)
            operand = self.transpose(source.operands[0], order)
            attrs = (permuted(dims, order),)
            return self.add(Instr("broadcast", (operand,), attrs, instr.shape, instr.dtype))
        return None

    def _reshape_before_transpose(self, instr: Instr, source: Instr) -> int | None:
        shape = self.body[source.operands[0]].shape
        order = _reshaped_order(shape, source.attrs[0], instr.shape)
        if order is None:
            return None
        held = instr._replace(operands=source.operands, shape=permuted(instr.shape, order))
        return self.transpose(self.add(held), inverse(order))

    def _before_transpose(self, instr: Instr) -> int | None:
        """Computes in the operands' own order. XLA's CPU backend would make them row-major."""
        arrays = instr.operands[:1] if instr.op == "pad" else instr.operands
        sources = [self.body[at] for at in arrays if at not in self._orderless]
        permutation, attrs = _shared_permutation(sources), instr.attrs
        if permutation is None:
            return None
        back = inverse(permutation)
        operands = (*(self.transpose(at, back) for at in arrays), *instr.operands[len(arrays) :])
        if instr.op == "concatenate":
            attrs = (permutation[attrs[0]],)
        elif instr.op == "reduce":
            kept = [was for dim, was in enumerate(permutation) if dim not in attrs[1]]
            attrs = (attrs[0], tuple(sorted(permuted(permutation, attrs[1]))))
            back = inverse(kept)
            permutation = inverse(back)
        else:
            attrs = tuple(permuted(per_dim, back) for per_dim in attrs)
        shape = permuted(instr.shape, back)
        return self.transpose(
            self.add(Instr(instr.op, operands, attrs, shape, instr.dtype)), permutation
        )

    def _dot_without_transposes(self, instr: Instr) -> int | None:
        contracting, batch, precision = instr.attrs
        for side, operand in enumerate(instr.operands):
            source = self.body[operand]
            if source.op != "transpose":
                continue
            (permutation,) = source.attrs
            bound = contracting[side] + batch[side]
            free = [was for dim, was in enumerate(permutation) if dim not in bound]
            if free == sorted(free):
                operands, contracting, batch = list(instr.operands), list(contracting), list(batch)
                operands[side] = source.operands[0]
                contracting[side] = permuted(permutation, contracting[side])
                batch[side] = permuted(permutation, batch[side])
                attrs = (tuple(contracting), tuple(batch), precision)
                return self.add(instr._replace(operands=tuple(operands), attrs=attrs))
        return None


def rewritten(
    code: Labelled, chosen: Collection[int], replace: Callable[[Builder, int, list[int]], int]
) -> Labelled:
    """`replace` gets each chosen position, and the new positions of the instructions before it."""
    if not chosen:
        return code
    (function, labels), builder, moved = code, Builder(), list[int]()
    for at, instr in enumerate(function.body):
        builder.label = labels[at]
        if at in chosen:
            moved.append(replace(builder, at, moved))
        else:
            moved.append(builder.add(instr._replace(operands=permuted(moved, instr.operands))))
    return builder.finish(permuted(moved, function.outputs))


def _shared_permutation(sources: Sequence[Instr]) -> tuple[int, ...] | None:
    """The transpose that they all are. Among mixed images, channels-last wins."""
    permutations = [source.attrs[0] for source in sources if source.op == "transpose"]
    if not permutations:
        return None
    rank = len(permutations[0])
    long = {dim for source in sources for dim, size in enumerate(source.shape) if size != 1}
    orders = {tuple(dim for dim in inverse(each) if dim in long) for each in permutations}
    if len(permutations) == len(sources) and len(orders) == 1:
        return permutations[0]
    channels_last = (0, rank - 1, *range(1, rank - 1))
    return channels_last if rank > 3 and set(permutations) == {channels_last} else None


def _reshaped_order(
    held: Sequence[Any], permutation: Sequence[int], shape: Sequence[Any]
) -> tuple[int, ...] | None:
    """The memory order of `transposed.view(shape)`, if there is such a view."""
    if not all(isinstance(size, int) and size for size in (*held, *shape)):
        return None
    dense = TensorType.dense(held, torch.float32).strides
    # The size and stride of each run of dimensions that lie together, outermost first.
    runs: list[tuple[int, int]] = []
    for size, stride in ((held[dim], dense[dim]) for dim in permutation if held[dim] > 1):
        joins = runs and runs[-1][1] == size * stride
        runs.append((size * runs.pop()[0] if joins else size, stride))
    strides, left, stride = list[int](), 1, 0
    for size in reversed(shape):
        if left == 1 < size:
            left, stride = runs.pop()
        if left % size:
            return None
        strides.insert(0, stride)
        left, stride = left // size, stride * size
    return TensorType(tuple(shape), torch.float32, tuple(strides)).order
