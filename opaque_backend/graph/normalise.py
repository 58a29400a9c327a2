"""Decomposes one call at a time into core ops, or says why it stays an island."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from opaque_backend import private
from opaque_backend.graph import rules  # noqa: F401  (fills the table)
from opaque_backend.graph.array import TRACE, Array, Trace, Unlowerable, full, same_size
from opaque_backend.graph.core import Function
from opaque_backend.graph.ir import COMPUTED_DTYPES, Call, TensorType, Value, leaves, mapped
from opaque_backend.graph.rules.registry import RULES, apply
from opaque_backend.graph.sizes import Expr, SizeTable, evaluate

log = logging.getLogger(__name__)

CUSTOM_OP = "custom op"
PYTHON_FUNCTION = "Python function"
HIGHER_ORDER_OP = "higher-order op"
TORCH_GENERATOR = "draws from torch's generator"
SYMBOLIC = "symbolic shape"
DATA_DEPENDENT = "depends on a shape or value that only the data decides"
NO_LOWERING = "no lowering"

type SizeRanges = Mapping[str, tuple[int, int | None]]


@dataclasses.dataclass(frozen=True)
class Decomposition:
    """Takes the call's operands, then a random key if it draws. Returns its results, then one
    boolean for each check."""

    function: Function
    checks: tuple[str, ...]
    draws: bool


class Normaliser:
    """An export gives `ranges`. Its symbolic sizes are lowered, and its strides may not hold."""

    def __init__(self, ranges: SizeRanges | None = None) -> None:
        self._strides_hold = ranges is None
        self._memo: dict[Any, Decomposition | str] = {}
        self._sizes = SizeTable()
        self._symbols: dict[str, torch.SymInt] = {}
        shape_env = ShapeEnv() if ranges else None
        for name, (low, high) in (ranges or {}).items():
            assert shape_env is not None
            # Having no example value, it refuses any branch that its range does not settle.
            size = self._symbols[name] = shape_env.create_unbacked_symint()
            shape_env.constrain_symbol_range(size.node.expr, low, high or 2**40)
            self._sizes.name(size, name)

    def decompose(self, call: Call, may_draw: bool = False) -> Decomposition | str:
        """The call in core ops, or the reason why it has no such form."""
        if reason := self._refusal(call, may_draw):
            return reason
        places = {value: place for place, value in enumerate(call.operands)}

        def described(leaf: Any) -> Any:
            return (places.get(leaf), leaf.type) if isinstance(leaf, Value) else leaf

        key = call.target, repr(mapped((call.args, call.kwargs, call.result), described))
        if key not in self._memo:
            try:
                self._memo[key] = self._trace(call)
            except Unlowerable as refusal:
                self._memo[key] = f"{NO_LOWERING}: {refusal}"
            except Exception as error:
                # Torch's decompositions refuse some arguments that eager takes. Eager runs those.
                log.debug("Decomposing %s failed", call.target, exc_info=True)
                self._memo[key] = f"{NO_LOWERING}: decomposing it raised {type(error).__name__}"
        return self._memo[key]

    def _refusal(self, call: Call, may_draw: bool) -> str:
        if isinstance(call.target, private.HigherOrderOperator):
            return HIGHER_ORDER_OP
        if call.is_op and not call.is_aten and call.target not in RULES:
            return CUSTOM_OP
        types = [value.type for value in call.operands + call.results]
        if not call.is_op:
            return DATA_DEPENDENT if call.glue else PYTHON_FUNCTION
        if call.effectful or call.mutates:
            return "has side effects"
        if call.is_random and (not may_draw or call.kwargs.get("generator") is not None):
            return TORCH_GENERATOR
        if any(type is None or None in type.shape for type in types):
            return DATA_DEPENDENT
        sizes = [*leaves((call.args, call.kwargs), Expr), *(s for t in types if t for s in t.shape)]
        if not self._symbols and any(isinstance(size, Expr) for size in sizes):
            return SYMBOLIC
        for type in filter(None, types):
            if not self._symbols and not type.static:
                return SYMBOLIC
            if type.dtype not in COMPUTED_DTYPES:
                return f"{NO_LOWERING}: regions do not compute in {type.dtype}"
            if not type.plain:
                return f"{NO_LOWERING}: a tensor is sparse, lazily negated or not on the CPU"
        return ""

    def _trace(self, call: Call) -> Decomposition:
        trace = Trace(self._sizes)
        sized = functools.partial(evaluate, symbols=self._symbols)

        def parameter(type: TensorType) -> Array:
            position = trace.builder.parameter(type.shape, type.dtype)
            steps = enumerate(type.strides if self._strides_hold else ())
            repeats = tuple(dim for dim, step in steps if step == 0)
            return Array(position, tuple(map(sized, type.shape)), type.dtype, repeats)

        arrays = {value: parameter(value.tensor) for value in call.operands}
        draws = call.is_random
        if draws:
            trace.random_key = parameter(TensorType.dense((), torch.int64))
        args, kwargs = mapped((call.args, call.kwargs), arrays.__getitem__, Value)
        args, kwargs = mapped((args, kwargs), sized, Expr)
        with _tracing(trace):
            results = args[0] if _moves_no_element(call) else apply(call.target, *args, **kwargs)
            outputs = [
                self._as_declared(array, value.tensor)
                for array, value in zip(leaves(results), leaves(call.result), strict=True)
                if value is not None
            ]
        outputs += [holds for holds, _ in trace.checks]
        function, _ = trace.builder.finish([array.position for array in outputs])
        return Decomposition(function, tuple(message for _, message in trace.checks), draws)

    def _as_declared(self, array: Array | None, declared: TensorType) -> Array:
        shape = [evaluate(size, self._symbols) for size in declared.shape]
        if 0 in declared.shape:
            return full(shape, 0, declared.dtype)
        same_rank = array is not None and array.ndim == len(shape)
        if array is None or not same_rank or not all(map(same_size, array.shape, shape)):
            raise Unlowerable("its decomposition gives another shape than eager")
        # Statistics may be kept at another width than they were computed in.
        if array.dtype.is_floating_point and declared.dtype.is_floating_point:
            array = array.to(declared.dtype)
        if array.dtype != declared.dtype:
            raise Unlowerable("its decomposition gives another dtype than eager")
        return array.reshape(shape)


def _moves_no_element(call: Call) -> bool:
    """Pooling a channels-last image to one pixel ends in such an `as_strided`."""
    if call.name != "aten::as_strided" or call.named_args()["storage_offset"] is not None:
        return False
    before, after = call.args[0].tensor, call.result.tensor
    steps = zip(before.shape, before.strides, after.strides, strict=False)
    same = all(size == 1 or old == new is not None for size, old, new in steps)
    return bool(same and before.shape == after.shape)


@contextlib.contextmanager
def _tracing(trace: Trace) -> Iterator[None]:
    """Decomposes apart from whatever modes the compile was started in."""
    token = TRACE.set(trace)
    try:
        with (
            private._disable_current_modes(),
            private.DisableTorchFunction(),
            private._DisableAutocast(),
            torch.inference_mode(False),
            torch.no_grad(),
        ):
            yield
    finally:
        TRACE.reset(token)
