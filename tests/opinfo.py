"""PyTorch's OpInfo database through `torch.compile`, against eager.

python tests/opinfo.py [--lowerer jax] [--device gpu] [--kinds grad] [--only add] [--write-docs]
"""

import argparse
import collections
import dataclasses
import random
import sys
import warnings
import zlib
from pathlib import Path

import torch
from torch.testing._internal import common_methods_invocations
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

from opaque_backend.lowering.regions import choose_lowerer
from opaque_backend.program.islands import islands_of
from opaque_backend.report.session import observing

DTYPES = "float32 float64 bfloat16 float16 int64 int8 uint8 bool"
KINDS = {name: getattr(torch, name) for name in DTYPES.split()}
KINDS["grad"] = torch.float32
# (rtol, atol)
TOLERANCES = {
    torch.float64: (1e-9, 1e-10),
    torch.complex128: (1e-9, 1e-10),
    torch.float32: (1e-4, 3e-5),
    torch.complex64: (1e-4, 3e-5),
    torch.float16: (2e-3, 2e-3),
    torch.bfloat16: (1.6e-2, 1.6e-2),
}
SAMPLES_SEEN = 60
DOCS = Path(__file__).parents[1] / "docs" / "supported-ops.md"

# These entries reseed inside the op, which breaks the graph. `_run` seeds instead.
common_methods_invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)


@dataclasses.dataclass
class Outcome:
    # "right", "wrong", "torch's fault" or "no samples"
    verdict: str
    # "lowered", "islands" or "not captured"
    form: str = ""
    detail: str = ""


def entries(kind):
    found = [op for op in common_methods_invocations.op_db if op.supports_dtype(KINDS[kind], "cpu")]
    return [op for op in found if kind != "grad" or op.supports_autograd]


def _fresh(leaf):
    if not isinstance(leaf, torch.Tensor) or leaf.layout != torch.strided:
        return leaf
    storage = leaf.untyped_storage().clone()
    copy = leaf.new_empty(0).set_(storage, leaf.storage_offset(), leaf.shape, leaf.stride())
    return copy.detach().requires_grad_(leaf.requires_grad)


def _widened(leaf):
    floating = isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
    return leaf.detach().double().requires_grad_(leaf.requires_grad) if floating else leaf


def _run(op, samples, backend=None, options=None, prepare=_fresh):
    """Results, gradients and the inputs' final state, for all the samples in one graph."""
    call = op.op
    flat, spec = tree_flatten([((s.input, *s.args), s.kwargs) for s in samples])
    flat = [prepare(leaf) for leaf in flat]

    def function(arguments):
        return [call(*args, **kwargs) for args, kwargs in arguments]

    if backend:
        torch._dynamo.reset()
        function = torch.compile(function, backend=backend, options=options, dynamic=False)
    torch.manual_seed(0)
    results = function(tree_unflatten(flat, spec))
    tensors = [leaf for leaf in flat if isinstance(leaf, torch.Tensor)]
    processed = [
        s.output_process_fn_grad(result) for s, result in zip(samples, results, strict=True)
    ]
    roots = [x for x in tree_leaves(processed) if isinstance(x, torch.Tensor) and x.requires_grad]
    wanted = [x for x in tensors if x.requires_grad]
    grads = []
    if roots and wanted:
        seeds = [torch.linspace(-1, 2, x.numel()).reshape(x.shape).to(x.dtype) for x in roots]
        grads = torch.autograd.grad(roots, wanted, seeds, materialize_grads=True)
    return tree_leaves(results), list(grads), tensors


def _dense(x):
    return x.detach().to_dense() if x.layout != torch.strided else x.detach()


def _error(actual, exact):
    finite = exact.isfinite()
    return (actual.to(exact.dtype) - exact)[finite].abs().max().item() if finite.any() else 0.0


def _difference(op, actual, expected, exact):
    """How `actual` differs from eager's `expected`. `exact()` is eager in float64."""
    for part, name in enumerate(("result", "gradient", "input")):
        if len(actual[part]) != len(expected[part]):
            return f"{len(actual[part])} {name}s for {len(expected[part])}"
        for at, (got, want) in enumerate(zip(actual[part], expected[part], strict=True)):
            if not isinstance(want, torch.Tensor):
                if got != want and not (got != got and want != want):
                    return f"{name} {at}: {got} for {want}"
                continue
            if (got.shape, got.dtype, got.layout) != (want.shape, want.dtype, want.layout):
                return f"{name} {at}: {got.dtype}{got.shape} for {want.dtype}{want.shape}"
            if "empty" in op.name:
                continue
            got, want = _dense(got), _dense(want)
            rtol, atol = TOLERANCES.get(want.dtype, (0, 0))
            try:
                torch.testing.assert_close(got, want, rtol=rtol, atol=atol, equal_nan=True)
            except AssertionError as mismatch:
                # A difference in rounding is one that leaves us as near the truth as eager is.
                truth = exact()[part][at] if want.is_floating_point() and exact() else None
                same_specials = truth is not None and torch.equal(got.isfinite(), want.isfinite())
                if not same_specials or _error(got, _dense(truth)) > 2 * _error(
                    want, _dense(truth)
                ):
                    return f"{name} {at}: {' '.join(str(mismatch).split())}"
    return ""


def _check(op, samples, backend, options=None):
    cached = []

    def exact():
        if not cached:
            try:
                cached.append(_run(op, samples, prepare=_widened))
            except Exception:
                cached.append(None)
        return cached[0]

    expected = _run(op, samples)
    try:
        return _difference(op, _run(op, samples, backend, options), expected, exact)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())[-400:]}"


def _over_the_whole_range(leaf):
    """The database's own integers are single digits, which never reach a sign bit or overflow."""
    if isinstance(leaf, torch.Tensor) and leaf.dtype in (torch.int8, torch.uint8):
        limits = torch.iinfo(leaf.dtype)
        wide = torch.randint_like(leaf, limits.min, limits.max + 1)
        return torch.where(torch.rand(leaf.shape) < 0.5, wide, leaf)
    return leaf


def _samples(op, kind, count):
    torch.manual_seed(0)
    generated = op.sample_inputs("cpu", KINDS[kind], requires_grad=kind == "grad")
    seen = [sample for sample, _ in zip(generated, range(SAMPLES_SEEN), strict=False)]
    random.Random(zlib.crc32(f"{op.full_name} {kind}".encode())).shuffle(seen)
    usable = []
    for sample in seen:
        try:
            sample.input, sample.args = tree_map(_over_the_whole_range, (sample.input, sample.args))
            results, _, _ = _run(op, [sample])
        except Exception:
            continue
        # Beside a GPU some samples ask for CUDA tensors, which the backend refuses.
        if all(x.is_cpu for x in results if isinstance(x, torch.Tensor)):
            usable.append(sample)
        if len(usable) == count:
            break
    return usable


def check_entry(op, kind, lowerer, count, device="cpu"):
    options = {"lowerer": lowerer, "device": device, "rng": "torch", "cache_dir": None}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return _check_entry(op, kind, options, count)


def _check_entry(op, kind, options, count):
    samples = _samples(op, kind, count)
    if not samples:
        return Outcome("no samples")
    plans = []

    def record(graph, executable, inputs):
        plans.append(executable.plan)
        return executable(inputs)

    torch._dynamo.utils.counters.clear()
    with observing(record):
        together = _check(op, samples, "opaque_stablehlo", options)
    reasons = sorted({i.reason for plan in plans for i in islands_of(plan)})
    broke = any(torch._dynamo.utils.counters[name] for name in ("graph_break", "unimplemented"))
    form = "islands" if reasons else "not captured" if broke or not plans else "lowered"
    if not together:
        return Outcome("right", form, "; ".join(reasons))
    excused = ""
    for group in [*([sample] for sample in samples), samples]:
        if excused and group is samples:
            break
        if (
            fault := together
            if group is samples
            else _check(op, group, "opaque_stablehlo", options)
        ):
            if not _check(op, group, "aot_eager"):
                given = group[0].input, group[0].args, group[0].kwargs
                shapes = str(tree_map_only(torch.Tensor, torch.Tensor.size, given))
                return Outcome("wrong", form, f"{fault} <- {shapes[:300]}")
            excused = fault
    return Outcome("torch's fault", form, excused)


def _write_docs(outcomes, lowerer, count):
    kinds = list(outcomes)
    lines = [
        "# Supported ops",
        "",
        "Every op runs. This page says which ones lower to StableHLO, and which become islands.",
        "`python tests/opinfo.py --write-docs` wrote it from PyTorch's OpInfo database, "
        "with torch "
        f"{torch.__version__} and the `{lowerer}` lowerer, comparing up to {count} samples of each "
        "entry with eager. An entry counts as lowered only if none of its samples has an island.",
        "",
        "| | " + " | ".join(kinds) + " |",
        "|---" * (len(kinds) + 1) + "|",
    ]
    for field, value in [("verdict", v) for v in ("right", "wrong", "torch's fault")] + [
        ("form", form) for form in ("lowered", "islands", "not captured")
    ]:
        counts = (sum(getattr(o, field) == value for o in outcomes[k].values()) for k in kinds)
        lines.append(f"| {value} | " + " | ".join(map(str, counts)) + " |")
    lines += [
        "",
        '"grad" is float32 with gradients. "torch\'s fault" means that '
        '`backend="aot_eager"` differs '
        'from eager too. "Not captured" means that Dynamo broke the graph or found nothing '
        "to compute.",
    ]
    groups = collections.defaultdict(list)
    for name, outcome in outcomes["float32"].items():
        groups[outcome.form].append(name)
    faults = {n for found in outcomes.values() for n, o in found.items() if "fault" in o.verdict}
    sections = {
        "Lowered in float32": groups["lowered"],
        "With islands in float32": groups["islands"],
        "Not captured in float32": groups["not captured"],
        "Where `aot_eager` differs from eager too, in some dtype": faults,
    }
    if wrong := {
        n for found in outcomes.values() for n, o in found.items() if o.verdict == "wrong"
    }:
        sections["Wrong in some dtype"] = wrong
    for title, names in sections.items():
        lines += ["", f"## {title}", "", ", ".join(f"`{name}`" for name in sorted(names))]
    DOCS.write_text("\n".join(lines) + "\n", encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lowerer", default="auto")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--kinds", default=",".join(KINDS))
    parser.add_argument("--only", help="entry names, separated by commas")
    parser.add_argument("--samples", type=int, default=4)
    parser.add_argument("--write-docs", action="store_true")
    given = parser.parse_args()
    torch.set_num_threads(1)
    outcomes = {}
    for kind in given.kinds.split(","):
        found = outcomes[kind] = {}
        for op in entries(kind):
            if given.only is None or op.full_name in given.only.split(","):
                outcome = check_entry(op, kind, given.lowerer, given.samples, given.device)
                found[op.full_name] = outcome
                print(kind, op.full_name, *dataclasses.astuple(outcome), sep=" | ", flush=True)
        print(kind, collections.Counter(x for o in found.values() for x in (o.verdict, o.form)))
    if given.write_docs:
        _write_docs(outcomes, choose_lowerer(given.lowerer), given.samples)
    return any(o.verdict == "wrong" for found in outcomes.values() for o in found.values())


if __name__ == "__main__":
    sys.exit(main())
