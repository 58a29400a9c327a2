"""Times eager, the peers and this backend turn by turn, and checks every result.

python -m benchmarks [minilm gpt2 cnns ...] [--contenders eager,inductor,opaque] [--empty-caches]
"""

import argparse
import dataclasses
import statistics
import sys
import time

import numpy as np
import torch

from benchmarks import contenders, workloads
from benchmarks.contenders import OURS
from benchmarks.peak import fma_peak, processor
from benchmarks.processes import preloaded

_TURNS = 4


@dataclasses.dataclass
class Figures:
    failure: str = ""
    first_call: float = 0
    flops: int = 0
    peak_bytes: int = 0
    turns: list = dataclasses.field(default_factory=list)

    @property
    def seconds(self):
        return statistics.median(self.turns)


def _start(context, name, workload, empty_caches):
    ours, theirs = context.Pipe()
    context.Process(target=contenders.serve, args=(theirs, name, workload, empty_caches)).start()
    theirs.close()
    if empty_caches:
        # A first call is timed only while nothing else runs.
        ours.poll(None)
    return ours


def _first_answer(pipe, expected):
    try:
        answer = pipe.recv()
    except EOFError:
        answer = "crashed"
    if isinstance(answer, str):
        return Figures(answer), expected
    first_call, results, tolerance, flops = answer
    expected = results if expected is None else expected
    error = np.linalg.norm(results - expected) / np.linalg.norm(expected)
    failure = "" if error <= tolerance else f"wrong result: relative error {error:.1e}"
    return Figures(failure, first_call, flops), expected


def measure(context, workload, names, empty_caches):
    started = {name: _start(context, name, workload, empty_caches) for name in names}
    figures, expected = {}, None
    for name, pipe in started.items():
        figures[name], expected = _first_answer(pipe, expected)
    pipes = {name: pipe for name, pipe in started.items() if not figures[name].failure}
    for _ in range(_TURNS):
        for name, pipe in pipes.items():
            time.sleep(contenders.SETTLE_SECONDS)
            pipe.send(True)
            figures[name].turns.append(pipe.recv())
    for name, pipe in pipes.items():
        pipe.send(False)
        figures[name].peak_bytes = pipe.recv()
    return figures


def _lead(figures, *peers):
    times = [figures[peer].seconds for peer in peers if peer in figures and figures[peer].turns]
    return min(times) / figures[OURS].seconds if times and figures[OURS].turns else float("nan")


def _row(workload, figures, peak, empty_caches):
    def pair(field, unit, digits):
        found = (figures.get(name, Figures()) for name in (OURS, "inductor"))
        return " / ".join(
            f"{getattr(f, field) / unit:.{digits}f}" if f.turns else "-" for f in found
        )

    times = [
        f"{f.seconds * 1e3:.4g}" if f.turns else "wrong" if "wrong" in f.failure else "-"
        for f in figures.values()
    ]
    leads = [f"{_lead(figures, *peers):.2f}" for peers in (["inductor"], ["eager", "inductor"])]
    flops, ours = figures["eager"].flops, figures[OURS]
    share = f"{flops / ours.seconds / peak:.0%}" if flops and ours.turns else "-"
    return [
        workload,
        *times,
        *leads,
        share,
        pair("peak_bytes", 2**20, 0),
        *[pair("first_call", 1, 1)] * empty_caches,
    ]


def _print(cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="workloads or groups; all by default")
    parser.add_argument("--contenders", default=f"inductor,openxla,onnxruntime,{OURS}")
    parser.add_argument("--empty-caches", action="store_true")
    given = parser.parse_args()
    names = list(dict.fromkeys(["eager", *given.contenders.split(","), OURS]))
    known = {*workloads.GROUPS, *(name for group in workloads.GROUPS.values() for name in group)}
    if unknown := (set(given.only) - known) | (set(names) - set(contenders.CONTENDERS)):
        parser.error(
            f"unknown: {sorted(unknown)}. Known: {sorted(known | {*contenders.CONTENDERS})}"
        )
    context = preloaded("benchmarks.contenders")
    peak, notes, failed = fma_peak(), [], False
    print(f"{processor()}, FMA peak {peak / 1e9:.0f} GFLOP/s, torch {torch.__version__}\n")
    header = ["Workload", *(f"{name}, ms" for name in names), "x Inductor", "x faster of the two"]
    header += ["of peak", "Peak MiB (ours / Inductor)"]
    header += ["First call, s (ours / Inductor)"] * given.empty_caches
    _print(header), _print(["---"] * len(header))
    for group, members in workloads.GROUPS.items():
        leads = []
        for workload in members:
            if not given.only or {group, workload} & set(given.only):
                figures = measure(context, workload, names, given.empty_caches)
                _print(_row(workload, figures, peak, given.empty_caches))
                leads.append(_lead(figures, "eager", "inductor"))
                notes += [
                    f"{workload}, {name}: {f.failure}" for name, f in figures.items() if f.failure
                ]
                failed |= bool(figures[OURS].failure)
        if len(leads) > 1:
            mean = f"**{np.exp(np.mean(np.log(leads))):.2f}**"
            _print([f"**{group}**, geometric mean", *[""] * (len(names) + 1), mean, "", ""])
    print("", *notes, sep="\n")
    return failed


if __name__ == "__main__":
    sys.exit(main())
