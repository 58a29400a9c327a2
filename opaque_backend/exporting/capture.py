"""From a model to an ExportedProgram, by the first strategy that works."""

import contextlib
import copy
import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import make_fx

from opaque_backend import private
from opaque_backend.errors import ExportError, OptionError
from opaque_backend.graph.annotations import hiding_unresolved, signature
from opaque_backend.graph.fakes import fake_stub, lacks_fake
from opaque_backend.graph.opaque import RUNS_FOR_REAL
from opaque_backend.graph.protect import protect


class Capture(NamedTuple):
    program: ExportedProgram
    strategy: str
    # Torch's TreeSpecs of `(args, kwargs)` and of the result.
    inputs: Any
    outputs: Any
    parameter_names: list[str]


class _Example(NamedTuple):
    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dynamic_shapes: Any


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        # A builtin has no signature for torch to read.
        self.forward = (
            (lambda *args, **kwargs: function(*args, **kwargs))
            if inspect.isbuiltin(function)
            else function
        )


def from_exported(program: ExportedProgram, strategy: str = "given") -> Capture:
    inputs, outputs = program.call_spec
    names = program.module_call_graph[0].signature.forward_arg_names or []
    return Capture(program, strategy, inputs, outputs, list(names))


def capture(model: Any, args: Any, kwargs: Any, dynamic_shapes: Any, strategy: str) -> Capture:
    if strategy != "fallback" and strategy not in _STRATEGIES:
        raise OptionError(
            f"strategy must be one of {[*_STRATEGIES, 'fallback']}, not {strategy!r}."
        )
    if not isinstance(args, tuple | list):
        raise OptionError(f"args must be a tuple of example inputs, not a {type(args).__name__}.")
    example = _prepared(model, tuple(args), dict(kwargs or {}), dynamic_shapes)
    failures: dict[str, Exception] = {}
    watcher, hooks = _CustomOps(), private._global_buffer_registration_hooks
    users_hooks = set(hooks)
    for name in _STRATEGIES if strategy == "fallback" else [strategy]:
        try:
            if name == "jit" and strategy == "fallback" and not dynamic_shapes:
                _refuse_black_boxes(example)
            with hiding_unresolved(example.model.forward):
                return _STRATEGIES[name](example)._replace(strategy=name)
        except Exception as error:
            failures[name] = error
        finally:
            # A failed torch.export leaves its hook behind, which breaks later compiles.
            for leaked in set(hooks) - users_hooks:
                del hooks[leaked]
    lines = [
        f"- {name}: {type(error).__name__}: {_gist(error)}" for name, error in failures.items()
    ]
    for op in filter(lacks_fake, watcher.called_by(example)):
        lines.append(
            f"\n{op.name()} has no fake kernel, so torch cannot follow its sizes. Call "
            f"ob.infer_fake on it, or register one:\n\n{fake_stub(op)}"
        )
    cause = next(iter(failures.values()))
    raise ExportError("\n".join(["The model could not be captured.", *lines])) from cause


def _gist(error: Exception) -> str:
    return "\n    ".join(str(error).strip().splitlines()[:6])


def _prepared(model: Any, args: Any, kwargs: dict[str, Any], dynamic_shapes: Any) -> _Example:
    model = model._orig_mod if isinstance(model, private.OptimizedModule) else model
    if isinstance(model, fx.GraphModule):
        model = copy.copy(model)
        model.graph = copy.deepcopy(model.graph)
        protect(model)
    model = model if isinstance(model, nn.Module) else _Function(private.innermost_fn(model))
    order = list(signature(model.forward).parameters)
    names = sorted(kwargs, key=lambda name: order.index(name) if name in order else len(order))
    if isinstance(dynamic_shapes, tuple | list) and len(dynamic_shapes) == len(args) + len(kwargs):
        by_name = dict(zip(kwargs, dynamic_shapes[len(args) :], strict=True))
        dynamic_shapes = (*dynamic_shapes[: len(args)], *(by_name[name] for name in names))
    # Torch would take one tensor that is passed twice for a single input.
    seen: set[int] = set()

    def distinct(tensor: torch.Tensor) -> torch.Tensor:
        repeated = id(tensor) in seen
        seen.add(id(tensor))
        # Detaching drops the marks that torch.compile leaves, which would make sizes dynamic.
        bare = tensor.detach().clone() if repeated else tensor.detach()
        return bare.requires_grad_(tensor.requires_grad)

    args, kwargs = private.tree_map_only(
        torch.Tensor, distinct, (args, {n: kwargs[n] for n in names})
    )
    return _Example(model, args, kwargs, dynamic_shapes)


def _exported(example: _Example, strict: bool) -> Capture:
    model, args, kwargs, dynamic_shapes = example
    program = torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes, strict=strict)
    return from_exported(program)


def _not_strict(example: _Example) -> Capture:
    try:
        with _NoGradients():
            return _exported(example, strict=False)
    except _TakesGradients:
        return _exported(example._replace(model=_with_backward_traced(example)), strict=False)


class _TakesGradients(Exception):
    pass


class _NoGradients(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward):
            raise _TakesGradients
        return func(*args, **(kwargs or {}))


def _with_backward_traced(example: _Example) -> nn.Module:
    """torch.export cannot see into autograd, so a training step is first traced below it."""
    if example.dynamic_shapes:
        raise ExportError(
            "A model that takes gradients is traced for fixed sizes, so it cannot keep "
            "dynamic_shapes."
        )
    model, results = example.model, []
    leaves, inputs = private.tree_flatten((example.args, example.kwargs))

    def state_of(module: nn.Module) -> dict[str, torch.Tensor]:
        return {**dict(module.named_parameters()), **dict(module.named_buffers())}

    def tensors_of(flat: list[Any]) -> list[torch.Tensor]:
        return [leaf for leaf in flat if isinstance(leaf, torch.Tensor)]

    def step(state: dict[str, torch.Tensor], tensors: list[torch.Tensor]) -> list[Any]:
        given = iter(tensors)
        flat = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        outputs, nesting = private.tree_flatten(
            torch.func.functional_call(model, state, *private.tree_unflatten(flat, inputs))
        )
        results.append(nesting)
        return outputs

    with torch.enable_grad():
        graph = make_fx(step, tracing_mode="fake")(state_of(model), tensors_of(leaves))
    traced = copy.copy(model)

    @functools.wraps(model.forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            outputs = graph(state_of(traced), tensors_of(private.tree_leaves((args, kwargs))))
        return private.tree_unflatten(outputs, results[0])

    traced.forward = forward
    return traced


def _through_dynamo(example: _Example) -> Capture:
    model, args, kwargs, dynamic_shapes = example
    settings = {"dynamic_shapes": dynamic_shapes, "assume_static_by_default": True}
    graph, _ = torch._dynamo.export(model, **settings)(*args, **kwargs)
    return _exported(example._replace(model=graph), strict=False)


class _Flat(nn.Module):
    """The model as a function of tensors alone, which is all that a trace can take."""

    def __init__(self, example: _Example) -> None:
        super().__init__()
        self.model = example.model
        self.leaves, self.inputs = private.tree_flatten((example.args, example.kwargs))
        self.tensors = tuple(leaf.clone() for leaf in self.leaves if isinstance(leaf, torch.Tensor))

    def forward(self, *tensors: torch.Tensor) -> tuple[Any, ...]:
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        args, kwargs = private.tree_unflatten(leaves, self.inputs)
        results, self.outputs = private.tree_flatten(self.model(*args, **kwargs))
        return tuple(results)


def _rehearsed(example: _Example, run: Callable[[_Flat], Any]) -> Any:
    """Runs the model for real, then puts back its buffers and the random state."""
    buffers = [(buffer, buffer.clone()) for buffer in example.model.buffers()]
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            return run(_Flat(example))
    finally:
        for buffer, before in buffers:
            buffer.data.copy_(before)


def _through_jit(example: _Example) -> Capture:
    if example.dynamic_shapes:
        raise ExportError("A trace fixes every size, so it cannot keep dynamic_shapes.")
    if not (jit_trace := getattr(torch.jit, "trace", None)):
        raise ExportError(f"torch {torch.__version__} no longer has torch.jit.trace.")
    warnings.warn('strategy="jit" runs the model for real, to trace it.', stacklevel=5)

    def trace(flat: _Flat) -> Capture:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            traced = jit_trace(flat, flat.tensors, check_trace=False)
        for warning in caught:
            if "Converting a tensor" in str(warning.message):
                raise ExportError(
                    f"The trace would bake in a value that it read from a tensor, at "
                    f"{warning.filename}:{warning.lineno}. Use torch.cond, or ob.opaque."
                )
        program = private.TS2EPConverter(traced, flat.tensors).convert()
        positional = list(signature(example.model.forward).parameters)[: len(example.args)]
        return Capture(program, "jit", flat.inputs, flat.outputs, [*positional, *example.kwargs])

    if strays := [x for x in _Flat(example).leaves if not isinstance(x, torch.Tensor)]:
        raise ExportError(f"A trace takes only tensors as inputs, but one is {strays[0]!r}.")
    return _rehearsed(example, trace)


_STRATEGIES: dict[str, Callable[[_Example], Capture]] = {
    "nostrict": _not_strict,
    "strict": lambda example: _exported(example, strict=True),
    "dynamo": _through_dynamo,
    "jit": _through_jit,
}


def _would_run(name: str) -> None:
    raise ExportError(
        f'Skipped, as it would run {name} for real. Ask for strategy="jit" to allow it.'
    )


class _NoBlackBoxes(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for op in _custom_overloads(func):
            _would_run(op.name())
        return func(*args, **(kwargs or {}))


def _refuse_black_boxes(example: _Example) -> None:
    token = RUNS_FOR_REAL.set(_would_run)
    try:
        with _NoBlackBoxes():
            _rehearsed(example, lambda flat: flat(*flat.tensors))
    finally:
        RUNS_FOR_REAL.reset(token)


def _custom_overloads(func: Any) -> list[Any]:
    packet = isinstance(func, private.OpOverloadPacket)
    ops = [getattr(func, name) for name in func.overloads()] if packet else [func]
    own = ("aten", "prims", "profiler")
    return [op for op in ops if isinstance(op, private.OpOverload) and op.namespace not in own]


class _CustomOps(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._seen: dict[Any, None] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._seen.update(dict.fromkeys(_custom_overloads(func)))
        return func(*args, **(kwargs or {}))

    def called_by(self, example: _Example) -> list[Any]:
        """The custom ops that a run on fake tensors reaches before it fails."""
        mode = private.FakeTensorMode(allow_non_fake_inputs=True)
        state = {**dict(example.model.named_parameters()), **dict(example.model.named_buffers())}
        fakes = private.tree_map_only(torch.Tensor, mode.from_tensor, (state, *example[1:3]))
        with contextlib.suppress(Exception), mode, self:
            torch.func.functional_call(example.model, *fakes)
        return list(self._seen)
