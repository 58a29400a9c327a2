"""The processor's float32 FMA peak, measured with a loop that touches no memory."""

import ctypes
import platform
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

_SOURCE = """
#if defined(__AVX512F__)
#define BYTES 64
#elif defined(__AVX__)
#define BYTES 32
#else
#define BYTES 16
#endif
typedef float Vector __attribute__((vector_size(BYTES)));
volatile float sink;
extern "C" double spin(long turns, float step) {
  Vector sums[12], zero = {}, factor = zero + step;
  for (int i = 0; i < 12; ++i) sums[i] = zero + step * i;
  for (long turn = 0; turn < turns; ++turn) {
#pragma GCC unroll 12
    for (int i = 0; i < 12; ++i) sums[i] = sums[i] * factor + factor;
  }
  Vector total = zero;
  for (int i = 0; i < 12; ++i) total += sums[i];
  sink = total[0];
  return 2.0 * 12 * (BYTES / 4) * turns;
}
"""


def fma_peak():
    """FLOP/s over torch's number of threads."""
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC", "-x", "c++"]
        subprocess.run(
            ["c++", *flags, "-", "-o", f"{folder}/peak.so"], input=_SOURCE.encode(), check=True
        )
        spin = ctypes.CDLL(f"{folder}/peak.so").spin
    spin.argtypes, spin.restype = [ctypes.c_long, ctypes.c_float], ctypes.c_double
    threads, rates = torch.get_num_threads(), []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            start = time.perf_counter()
            flops = sum(pool.map(spin, [100_000_000] * threads, [0.5] * threads))
            rates.append(flops / (time.perf_counter() - start))
    return max(rates)


def processor():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.split(": ")[1] for line in lines if "model name" in line), platform.machine())
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
