"""`ob.verify`: whether the compiled function does what eager does."""

import dataclasses
import shlex
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from opaque_backend import private
from opaque_backend.errors import OptionError, at
from opaque_backend.graph.ir import mapped
from opaque_backend.program.executable import Executable
from opaque_backend.program.specialise import CompiledGraph
from opaque_backend.report.culprit import Culprit, find_culprit
from opaque_backend.report.document import Document, Part, Table, Text
from opaque_backend.report.session import Session, Snapshot, deferred, observing

# Relative to an element, plus the same relative to the tensor's scale: a sum that cancels is
# only as exact as its terms.
_TOLERANCES = {8: 1e-9, 4: 2e-4, 2: 4e-2}


@dataclasses.dataclass(repr=False)
class Verification(Document):
    """True if nothing differs."""

    compared: int
    # How each output, gradient or changed tensor differs.
    differences: dict[str, str]
    culprit: Culprit | None

    @property
    def ok(self) -> bool:
        return not self.differences

    def __bool__(self) -> bool:
        return self.ok

    def _parts(self) -> Iterator[Part]:
        if self.ok:
            yield Text(f"Matches eager: {self.compared} outputs, gradients and inputs compared.")
            return
        yield Text(f"Differs from eager in {len(self.differences)} of {self.compared} places.")
        if culprit := self.culprit:
            yield Text(
                f"First to diverge: {culprit.op}{at(culprit.source)}, in the {culprit.phase} pass",
                "h4",
            )
            yield Text(culprit.difference)
            if culprit.script:
                yield Text(f"python {shlex.quote(str(culprit.script))}", "pre")
        else:
            yield Text(
                'No single op diverges. If backend="aot_eager" differs too, the cause is in torch.'
            )
        yield Table(["What", "Difference"], list(self.differences.items())[:20])


def _tolerance(dtype: torch.dtype) -> float:
    inexact = dtype.is_floating_point or dtype.is_complex
    return _TOLERANCES.get(dtype.to_real().itemsize, 0.25) if inexact else 0


def _difference(actual: Any, expected: Any, floor: float = 0) -> str:
    if not (isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor)):
        plain = isinstance(expected, int | float | str | torch.Tensor | None)
        same = type(actual) is type(expected) and (not plain or repr(actual) == repr(expected))
        return "" if same else f"{actual!r} where eager gives {expected!r}"
    tolerance = _tolerance(expected.dtype)
    try:
        atol = tolerance * max(_scale(expected), floor) if tolerance else 0
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=atol, equal_nan=True)
    except AssertionError as mismatch:
        return "; ".join(
            line for line in str(mismatch).splitlines()[:4] if line and "not close!" not in line
        )
    return ""


def _scale(tensor: torch.Tensor) -> float:
    """A typical magnitude, which a few huge mask values do not inflate."""
    sizes = tensor.detach().to_dense().abs().double()
    sizes = sizes[(sizes > 0) & (sizes < 1e30)]
    return sizes.mean().item() if sizes.numel() else 0.0


def verify(function: Callable[..., Any], **options: Any) -> Callable[..., Verification]:
    """`verify(fn, **options)(*args)` runs `fn` compiled and in eager, and compares the two.

    Tensors, their gradients and the random state are left as they were.
    """
    return deferred(_verify, function, options)


def _verify(function: Any, options: dict[str, Any], /, *args: Any, **kwargs: Any) -> Verification:
    # No other generator can give eager's draws.
    session = Session(function, options | {"rng": "torch"})
    if session.eager is session.compiled:
        raise OptionError("A Program has no eager form to compare with. Verify its model instead.")
    snapshot = Snapshot(session.eager, (args, kwargs))
    runs: list[tuple[CompiledGraph, list[Any]]] = []

    def record(graph: CompiledGraph, executable: Executable, inputs: Sequence[Any]) -> Any:
        if graph.origin.kind != "backward":
            # This finds what the function closes over. A later graph's inputs may be temporaries.
            snapshot.add(x for x in inputs if not runs or isinstance(x, torch.nn.Parameter))
            snapshot.add(inputs, compared=False)
        runs.append((graph, mapped(list(inputs), lambda x: x.detach().clone(), torch.Tensor)))
        return executable(inputs)

    with session.open(), observing(record):
        actual = _outcome(session.compiled, args, kwargs, snapshot)
    expected = _outcome(session.eager, args, kwargs, snapshot)
    # A gradient that should be zero is rounding noise, on the scale of the other gradients.
    gradients = [x for name, x in expected.items() if name.startswith("gradient") and x is not None]
    floor = 1e-2 * max(map(_scale, gradients), default=0)
    differences = {
        name: _difference(actual.get(name), expected.get(name), floor * name.startswith("gradient"))
        for name in expected | actual
    }
    differences = {name: text for name, text in differences.items() if text}
    culprits = (find_culprit(*run, _difference, _tolerance) for run in runs if differences)
    return Verification(len(expected), differences, next(filter(None, culprits), None))


def _outcome(run: Any, args: Any, kwargs: Any, snapshot: Snapshot) -> dict[str, Any]:
    try:
        outputs = private.tree_leaves(run(*args, **kwargs))
        found = {f"output {number}": output for number, output in enumerate(outputs)}
        roots = [x for x in outputs if isinstance(x, torch.Tensor) and x.requires_grad]
        wanted = {name: x for name, x in snapshot.named.items() if x.requires_grad}
        if roots and wanted:
            generator = torch.Generator().manual_seed(0)
            seeds = [torch.randn(x.shape, dtype=x.dtype, generator=generator) for x in roots]
            grads = torch.autograd.grad(roots, list(wanted.values()), seeds, materialize_grads=True)
            found |= {f"gradient of {name}": grad for name, grad in zip(wanted, grads, strict=True)}
        found |= {
            f"{name} after the call": x for name, x in snapshot.named.items() if not x.requires_grad
        }
        return mapped(found, lambda x: x.detach().clone(), torch.Tensor)
    finally:
        snapshot.restore()
