"""Runs many architectures through every interface, checks each against eager, and ranks them.

python -m benchmarks.sweep [whisper dlrm ...] [--interfaces static,loaded] [--modes training]
"""

import argparse
import concurrent.futures
import copy
import functools
import logging
import statistics
import sys
import tempfile
import time
import warnings

import jax
import numpy as np
import torch

import opaque_backend as ob
from benchmarks.architectures import ARCHITECTURES
from benchmarks.contenders import SETTLE_SECONDS, median_seconds
from benchmarks.peak import processor
from benchmarks.processes import preloaded
from benchmarks.workloads import Case, gradients

SCALES = (1, 10)
_BACKENDS = {"inductor": "inductor", "static": "opaque_stablehlo"}
_EXPORTS = ("exported", "loaded", "as_jax")
INTERFACES = (*_BACKENDS, "dynamic", *_EXPORTS)
_TURNS, _BURST_SECONDS = 3, 0.1
# Torch cannot capture the model, or as_jax says that it takes only shapes that are known.
_REFUSALS = ("The model could not be captured", "as_jax needs every value")


class Step(torch.nn.Module):
    """The model's result, or in training every gradient, as a list."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return gradients(self.model, inputs) if self.model.training else [self.model(*inputs)]


def _compiled(model, backend, dynamic, device):
    options = {"device": device} if backend == "opaque_stablehlo" else None
    return Step(torch.compile(model, backend=backend, dynamic=dynamic, options=options))


def _through_jax(program):
    weights, function = program.as_jax()
    jitted = jax.jit(function)

    def run(*inputs):
        results = jitted(weights, *(x.numpy() for x in inputs))
        return jax.block_until_ready(results[0] if isinstance(results, tuple) else results)

    return run


def _reloaded(program, device):
    with tempfile.TemporaryDirectory() as folder:
        program.save(f"{folder}/model")
        return ob.load(f"{folder}/model", device=device)


def _difference(actual, expected):
    """The worst tensor's relative error. One that is next to zero is judged beside the rest."""
    actual, expected = ([np.asarray(x) for x in xs] for xs in (actual, expected))
    floor = 1e-3 * max(map(np.linalg.norm, expected))
    pairs = zip(actual, expected, strict=True)
    return np.max([np.linalg.norm(a - e) / (np.linalg.norm(e) + floor) for a, e in pairs])


def _attempt(make, case, expected):
    """A function that gives eager's result, or else what went wrong."""
    try:
        run = make()
        actual = run(*case.inputs)
        difference = _difference(actual, expected)
    except Exception as error:
        kind = "refused" if str(error).startswith(_REFUSALS) else "FAILED"
        return f"{kind}: {type(error).__name__}: {' '.join(str(error).split())[:600]}"
    if difference <= case.tolerance or _as_near_the_truth(case, actual, expected):
        return run
    return f"FAILED: relative error {difference:.1e}"


def _as_near_the_truth(case, actual, expected):
    """Eager's own rounding can flip a ReLU, and so move a gradient far from float64's."""
    inputs = (x.double() if x.is_floating_point() else x for x in case.inputs)
    truth = Step(copy.deepcopy(case.model).double())(*inputs)
    return _difference(actual, truth) <= 2 * _difference(expected, truth)


def _compile_attempt(backend, dynamic, device, case, expected):
    def through(backend):
        return _attempt(lambda: _compiled(case.model, backend, dynamic, device), case, expected)

    outcome = through(backend)
    if isinstance(outcome, str) and (
        backend == "inductor" or isinstance(through("aot_eager"), str)
    ):
        return outcome.replace("FAILED", "torch's fault")
    return outcome


def _measure(case, interfaces, device):
    """For each interface, its time in seconds or its failure."""
    eager = Step(case.model)
    expected, runs = eager(*case.inputs), {"eager": eager}
    program = functools.cache(lambda: ob.export(eager, case.inputs, device=device))
    makers = program, lambda: _reloaded(program(), device), lambda: _through_jax(program())
    for name in interfaces:
        if name in _EXPORTS:
            runs[name] = _attempt(makers[_EXPORTS.index(name)], case, expected)
        else:
            backend = _BACKENDS.get(name, "opaque_stablehlo")
            runs[name] = _compile_attempt(backend, name == "dynamic", device, case, expected)
    turns = {name: [] for name, run in runs.items() if not isinstance(run, str)}
    for _ in range(_TURNS):
        for name, times in turns.items():
            time.sleep(SETTLE_SECONDS)
            times.append(median_seconds(lambda run=runs[name]: run(*case.inputs), _BURST_SECONDS))
    return runs | {name: statistics.median(times) for name, times in turns.items()}


def sweep(name, modes, interfaces, device):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    model, inputs = ARCHITECTURES[name]()
    rows = {}
    for mode in modes:
        torch.compiler.reset()
        model.train(mode == "training")
        for scale in SCALES:
            rows[f"{name}, {mode}, x{scale}"] = _measure(
                Case(model, inputs(scale), mode), interfaces, device
            )
    return rows


def _lead(row):
    peers = [row[peer] for peer in ("eager", "inductor") if isinstance(row.get(peer), float)]
    return min(peers) / row["static"] if isinstance(row.get("static"), float) else float("nan")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help=f"some of: {' '.join(ARCHITECTURES)}")
    parser.add_argument("--interfaces", default=",".join(INTERFACES))
    parser.add_argument("--modes", default="inference,training")
    parser.add_argument("--device", default="cpu", help="for this backend; peers stay on the CPU")
    given = parser.parse_args()
    interfaces, modes = given.interfaces.split(","), given.modes.split(",")
    if unknown := {*given.only, *interfaces, *modes}.difference(
        ARCHITECTURES, INTERFACES, ["inference", "training"]
    ):
        parser.error(f"unknown: {sorted(unknown)}")
    context = preloaded("benchmarks.architectures")
    print(f"{processor()}, torch {torch.__version__}. Times are in ms.\n")
    print("| Case | eager", *interfaces, "static's lead |", sep=" | ")
    print("|---" * (len(interfaces) + 3) + "|")
    rows, notes = {}, []
    for name in given.only or ARCHITECTURES:
        with concurrent.futures.ProcessPoolExecutor(1, context) as process:
            found = process.submit(sweep, name, modes, interfaces, given.device).result()
        for case, row in found.items():
            cells = [
                x.split(":")[0] if isinstance(x, str) else f"{x * 1e3:.4g}" for x in row.values()
            ]
            print(f"| {case}", *cells, f"{_lead(row):.2f} |", sep=" | ", flush=True)
            for interface, outcome in row.items():
                if isinstance(outcome, str):
                    notes.append(outcome)
                    print(f"{case}, {interface}: {outcome}", file=sys.stderr, flush=True)
        rows |= found
    leads = sorted((_lead(row), case) for case, row in rows.items() if _lead(row) > 0)
    if leads:
        mean = statistics.geometric_mean(lead for lead, _ in leads)
        print(f"\nGeometric mean of the lead: {mean:.2f}. The worst:")
        print(*(f"{lead:.2f} {case}" for lead, case in leads[:10]), sep="\n")
    return any(note.startswith("FAILED") for note in notes)


if __name__ == "__main__":
    sys.exit(main())
