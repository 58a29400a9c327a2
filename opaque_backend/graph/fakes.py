"""Shape rules for ops that have no fake kernel: derived from a few runs, or as a stub to fill."""

import itertools
import math
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from opaque_backend import private
from opaque_backend.errors import FakeInferenceError
from opaque_backend.graph.ir import leaves, mapped
from opaque_backend.options import op_name

_GROWTHS = (1, 2, 3, 7, 12, 29, 70)
_DIVISORS = (2, 3, 4, 8, 16, 32, 64)
_BINARY = (
    operator.add,
    operator.sub,
    operator.mul,
    operator.floordiv,
    torch.sym_max,
    torch.sym_min,
)

# A variable is a dimension of the nth argument leaf, or (n, None) for an int argument itself.
type Sizes = dict[tuple[int, int | None], Any]
type Formula = Callable[[Sizes], Any]


class _Run(NamedTuple):
    sizes: Sizes
    shapes: list[tuple[int, ...]]


def _runs_while_tracing(op: Any) -> bool:
    """C++ registered for every device. Torch runs it on fake tensors, which fixes their sizes."""
    pattern = r"^CompositeImplicitAutograd\[alias\]: registered at .*\.c(c|pp|xx):"
    return bool(re.search(pattern, private._dispatch_dump(op.name()), re.MULTILINE))


def lacks_fake(op: Any) -> bool:
    return not private.has_fake_kernel(op) or _runs_while_tracing(op)


def fake_stub(op: Any) -> str:
    """Source for the user to complete."""
    arguments = op._schema.arguments
    names = [arg.name for arg in arguments]
    if keyword := next((at for at, arg in enumerate(arguments) if arg.kwarg_only), None):
        names.insert(keyword, "*")
    first = next((arg.name for arg in arguments if str(arg.type) == "Tensor"), None)
    like = f"torch.empty_like({first})" if first else "torch.empty(...)"
    results = [f"[{like}]" if "List" in str(r.type) else like for r in op._schema.returns]
    first_step = "# First register the C++ kernel under TORCH_LIBRARY_IMPL(..., CPU, m) alone.\n"
    return first_step * _runs_while_tracing(op) + (
        f'@torch.library.register_fake("{op.name()}")\n'
        f"def _({', '.join(names)}):\n"
        f"    return {', '.join(results) or None}  # the shape and dtype of each result"
    )


def infer_fake(op: Any, *example_args: Any, **example_kwargs: Any) -> None:
    """Registers a fake kernel for `op`, derived by running it at a few sizes.

    Each result size must be a constant or a simple function of the input sizes and int
    arguments. Otherwise this raises. The examples and the random state are left as they were.
    """
    overload = op if isinstance(op, private.OpOverload) else private.lookup_op(op_name(op))
    probe = _Probe(overload, example_args, example_kwargs)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        fake = probe.derive()
    torch.library.register_fake(overload, fake, allow_override=True)


class _Probe:
    def __init__(self, op: Any, args: Any, kwargs: Any) -> None:
        self._op = op
        self._arguments = self._positional(args, kwargs)
        self._sizes = _sizes_of(self._arguments)

    def _positional(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        rest = self._op._schema.arguments[len(args) :]
        return [*args, *(kwargs.get(arg.name, arg.default_value) for arg in rest)]

    def _call(self, sizes: Sizes, change: Callable[[torch.Tensor], Any] = torch.clone) -> Any:
        numbers = itertools.count()

        def resized(leaf: Any) -> Any:
            number = next(numbers)
            if not isinstance(leaf, torch.Tensor):
                return sizes.get((number, None), leaf)
            for dim, size in enumerate(leaf.shape):
                # Repeating the example keeps indices and other constrained data valid.
                leaf = leaf.index_select(dim, torch.arange(sizes[number, dim]) % max(size, 1))
            return change(leaf)

        names = (arg.name for arg in self._op._schema.arguments)
        return self._op(**dict(zip(names, mapped(self._arguments, resized), strict=True)))

    def _attempt(self, sizes: Sizes, *change: Any) -> list[torch.Tensor] | None:
        try:
            return list(leaves(self._call(sizes, *change), torch.Tensor))
        except Exception:
            return None

    def _runs(self, groups: list[list[Any]]) -> Iterator[_Run]:
        for group, growth in itertools.product(groups, _GROWTHS):
            for grown in (lambda n: n + growth, lambda n: n * (growth + 1))[: 1 + (growth < 3)]:  # noqa: B023
                sizes = self._sizes | {variable: grown(self._sizes[variable]) for variable in group}
                if (results := self._attempt(sizes)) is not None:
                    yield _Run(sizes, _shapes(results))

    def _refusal(self, why: str) -> FakeInferenceError:
        return FakeInferenceError(
            f"Cannot infer a fake kernel for {self._op.name()}: {why}. Write one:\n\n"
            + fake_stub(self._op)
        )

    def derive(self) -> Callable[..., Any]:
        example = self._call(self._sizes)
        if any(not isinstance(leaf, torch.Tensor | None) for leaf in leaves(example)):
            raise self._refusal("it returns something other than tensors")
        results = list(leaves(example, torch.Tensor))
        for change in (torch.zeros_like, torch.ones_like, _scrambled, _scrambled, _scrambled):
            if _shapes(self._attempt(self._sizes, change) or results) != _shapes(results):
                raise self._refusal("the shape of a result depends on the data")
        dims = [variable for variable in self._sizes if variable[1] is not None]
        ints = [variable for variable in self._sizes if variable[1] is None]
        groups = [[v for v in dims if self._sizes[v] == n] for n in {self._sizes[v] for v in dims}]
        # Sizes that disagree could send an unchecked C++ kernel out of bounds.
        if self._op.name() in private.OPDEFS or len({number for number, _ in dims}) == 1:
            groups += [[variable] for variable in dims]
            groups += [
                list(pair)
                for pair in itertools.combinations(dims, 2)
                if pair[0][0] != pair[1][0] and self._sizes[pair[0]] == self._sizes[pair[1]]
            ]
        runs = [_Run(self._sizes, _shapes(results)), *self._runs(groups)]
        formulas, pinned = _fit([*runs, *self._runs([[v] for v in ints])]), []
        if formulas is None:
            formulas, pinned = _fit(runs), ints
        if formulas is None:
            raise self._refusal("a result's size is no simple function of the input sizes")
        doubled = self._attempt(self._sizes, _other_float) or results
        follows = [then.dtype != now.dtype for then, now in zip(results, doubled, strict=True)]
        return self._fake(example, formulas, pinned, follows)

    def _fake(self, example: Any, formulas: list[list[Formula]], pinned: Any, follows: Any) -> Any:
        examples = list(leaves(self._arguments))
        tensors = [at for at, leaf in enumerate(examples) if isinstance(leaf, torch.Tensor)]
        floating = next((at for at in tensors if examples[at].is_floating_point()), 0)
        # Metadata only, so that the kernel keeps none of the user's data alive.
        ranks = {at: examples[at].dim() for at in tensors}
        template = mapped(example, lambda result: result.dtype, torch.Tensor)
        fixed = {variable: self._sizes[variable] for variable in pinned}
        known, positional, name = set(self._sizes), self._positional, self._op.name()
        self._arguments = []

        def fake(*args: Any, **kwargs: Any) -> Any:
            given = list(leaves(positional(args, kwargs)))
            sizes = _sizes_of(given)
            if sizes.keys() != known or any(sizes[v] != size for v, size in fixed.items()):
                raise FakeInferenceError(
                    f"The fake kernel of {name} was inferred for tensors of ranks "
                    f"{list(ranks.values())} and int arguments "
                    f"{list(fixed.values()) or 'of any value'}. "
                    "Call ob.infer_fake with arguments like these, or write a fake kernel."
                )
            rules = zip(formulas, follows, strict=True)

            def result(dtype: torch.dtype) -> torch.Tensor:
                shape, follows_input = next(rules)
                dtype = given[floating].dtype if follows_input else dtype
                return torch.empty([formula(sizes) for formula in shape], dtype=dtype, device="cpu")

            return mapped(template, result, torch.dtype)

        return fake


def _sizes_of(arguments: Any) -> Sizes:
    sizes: Sizes = {}
    for number, leaf in enumerate(leaves(arguments)):
        if isinstance(leaf, torch.Tensor):
            sizes.update({(number, dim): size for dim, size in enumerate(leaf.shape)})
        elif type(leaf) in (int, torch.SymInt):
            sizes[number, None] = leaf
    return sizes


def _shapes(tensors: list[torch.Tensor]) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in tensors]


def _scrambled(x: torch.Tensor) -> torch.Tensor:
    if x.is_floating_point():
        return torch.randn_like(x)
    return x.flatten()[torch.randint(max(x.numel(), 1), x.shape)]


def _other_float(x: torch.Tensor) -> torch.Tensor:
    other = torch.float32 if x.dtype == torch.float64 else torch.float64
    return x.to(other) if x.is_floating_point() else x


def _fit(runs: list[_Run]) -> list[list[Formula]] | None:
    ranks = [len(shape) for shape in runs[0].shapes]
    if any([len(shape) for shape in run.shapes] != ranks for run in runs):
        return None
    formulas: list[list[Formula]] = []
    for result, rank in enumerate(ranks):
        formulas.append([])
        for dim in range(rank):
            seen = [(run.sizes, run.shapes[result][dim]) for run in runs]
            fitting = (f for f in _candidates(*seen[0], dim) if all(f(s) == n for s, n in seen))
            if (formula := next(fitting, None)) is None:
                return None
            formulas[-1].append(formula)
    return formulas


def _candidates(sizes: Sizes, wanted: int, dim: int) -> Iterator[Formula]:
    """Simplest first. Each term is shifted so that it fits the example."""

    def shifted(term: Formula) -> Formula:
        shift = wanted - term(sizes)
        return lambda given: term(given) + shift

    def of(function: Callable[..., Any], *variables: Any) -> Formula:
        return shifted(lambda given: function(*(given[variable] for variable in variables)))

    variables = sorted(sizes, key=lambda variable: variable[1] != dim)
    yield from (of(lambda n: n, variable) for variable in variables if sizes[variable] == wanted)
    yield lambda _: wanted
    for variable in variables:
        for factor in {*range(1, 9), wanted // max(sizes[variable], 1)}:
            yield of(lambda n, factor=factor: n * factor, variable)
        for divisor in _DIVISORS:
            for up in range(divisor):
                yield of(lambda n, up=up, divisor=divisor: (n + up) // divisor, variable)
        yield of(lambda n: n * n, variable)
    for pair, function in itertools.product(itertools.permutations(variables, 2), _BINARY):
        if function is not operator.floordiv or sizes[pair[1]] > 0:
            yield of(function, *pair)
    for triple in itertools.combinations(variables, 3):
        yield from (of(lambda *ns, total=total: total(ns), *triple) for total in (sum, math.prod))
    for number in {number for number, _ in variables}:
        yield of(lambda *ns: math.prod(ns), *(v for v in variables if v[0] == number))
