"""One contender on one workload, in a process of its own.

Importing torch-xla changes torch globally, and first calls and peak memory need a new process.
"""

import contextlib
import logging
import os
import statistics
import tempfile
import time
import warnings

import numpy as np
import psutil
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import workloads

OURS = "opaque"
_BURST_SECONDS = 0.25
# Long enough for the last contender's threads to stop spinning.
SETTLE_SECONDS = 0.05


def _onnx_runtime(case, scratch):
    import onnxruntime

    if case.kind != "inference" or any(w.dtype != torch.float32 for w in case.model.parameters()):
        raise NotImplementedError("float32 inference only")
    torch.onnx.export(case.model, case.inputs, f"{scratch}/model.onnx", dynamo=True, verbose=False)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(f"{scratch}/model.onnx", settings)
    feed = {spec.name: x.numpy() for spec, x in zip(session.get_inputs(), case.inputs, strict=True)}
    return lambda: torch.from_numpy(session.run(None, feed)[0])


def _openxla(case, scratch):
    os.environ["PJRT_DEVICE"] = "CPU"
    import torch_xla

    if case.kind != "inference":
        raise NotImplementedError("inference only")
    model = torch.compile(case.model.to(torch_xla.device()), backend="openxla")
    return lambda: model(*(x.to(torch_xla.device()) for x in case.inputs)).cpu()


def _compiled(**settings):
    return lambda case, _: workloads.runner(case, lambda model: torch.compile(model, **settings))


def _frozen_inductor(case, scratch):
    import torch._inductor.config

    torch._inductor.config.freezing = True
    return _compiled()(case, scratch)


def _loaded(case, scratch):
    import opaque_backend as ob

    if case.kind != "inference":
        raise NotImplementedError("inference only")
    ob.export(case.model, case.inputs).save(f"{scratch}/model")
    program = ob.load(f"{scratch}/model")
    return lambda: program(*case.inputs)


CONTENDERS = {
    "eager": lambda case, _: workloads.runner(case, lambda model: model),
    "inductor": _compiled(),
    "openxla": _openxla,
    "onnxruntime": _onnx_runtime,
    OURS: _compiled(backend="opaque_stablehlo"),
    "inductor-frozen": _frozen_inductor,
    f"{OURS}-frozen": _compiled(backend="opaque_stablehlo", options={"freeze": True}),
    f"{OURS}-loaded": _loaded,
    f"{OURS}-jax": _compiled(backend="opaque_stablehlo", options={"lowerer": "jax"}),
}


def median_seconds(run, seconds=_BURST_SECONDS):
    times, end = [], time.perf_counter() + seconds
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _peak_bytes(run):
    """The most that the process holds during one more call. Compiling is over by then."""
    try:
        with open("/proc/self/clear_refs", "w") as counters:
            counters.write("5")
    except OSError:
        return psutil.Process().memory_info().rss
    run()
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


def _flops(run):
    # The counter does not know the fused attention kernel.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        run()
    return counter.get_total_flops()


def _on_other_data(case, run):
    """A second result, since a contender may have baked the first one in."""
    for x in case.inputs[:1]:
        x.copy_(x.flip(-1))
    return run()


def serve(pipe, contender, workload, empty_caches):
    """Answers with the first call, then with a time for each request, then with peak memory."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_grad_enabled(False)
    with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(EOFError):
        try:
            case = workloads.build(workload)
            if empty_caches:
                os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["XDG_CACHE_HOME"] = scratch
            start = time.perf_counter()
            run = CONTENDERS[contender](case, scratch)
            results = [run().float().numpy().copy()]
            first_call = time.perf_counter() - start
            results.append(_on_other_data(case, run).float().numpy().copy())
            flops = _flops(run) if contender == "eager" and case.kind != "generate" else 0
        except Exception as error:
            pipe.send(f"{type(error).__name__}: {str(error).strip()[:80]!r}")
            return
        tolerance = case.tolerance if case.deterministic or contender.startswith(OURS) else np.inf
        pipe.send((first_call, np.stack(results), tolerance, flops))
        while pipe.recv():
            pipe.send(median_seconds(run))
        pipe.send(_peak_bytes(run))
