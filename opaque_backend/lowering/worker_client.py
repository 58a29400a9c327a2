"""Starts, asks and restarts the torch-xla worker."""

import atexit
import contextlib
import logging
import os
import pickle
import subprocess
import sys
import tempfile
import threading

from opaque_backend.errors import CompileError
from opaque_backend.graph.core import Function

log = logging.getLogger(__name__)
_WAY_OUT = 'Pass options={"lowerer": "jax"} to compile without torch-xla.'


class _Worker:
    def __init__(self) -> None:
        # Variables such as XLA_USE_BF16 would change what is lowered.
        environment = {k: v for k, v in os.environ.items() if not k.startswith(("XLA_", "PT_XLA_"))}
        environment |= {"PJRT_DEVICE": "CPU", "PYTHONPATH": os.pathsep.join(sys.path)}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (closed by `stop`)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "opaque_backend.lowering.worker", str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
            # Ctrl-C is for the parent to handle.
            start_new_session=True,
        )

    def ask(self, functions: list[Function]) -> list[bytes] | str:
        assert self._process.stdin and self._process.stdout
        pickle.dump(functions, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)

    def stop(self) -> str:
        """Returns how it ended, and the end of what it printed."""
        with self._log, contextlib.suppress(BrokenPipeError), self._process:
            self._process.kill()
            self._log.seek(0)
            printed = self._log.read()[-2000:].decode(errors="replace")
        return f"exit status {self._process.wait()}\n{printed}".strip()


_lock = threading.Lock()
_workers: dict[int, _Worker] = {}


def _worker() -> _Worker:
    if os.getpid() not in _workers:
        _workers[os.getpid()] = _Worker()
    return _workers[os.getpid()]


def start_worker() -> None:
    """Lets it import torch while the caller is still tracing."""
    with _lock:
        _worker()


def lower_in_worker(functions: list[Function]) -> list[bytes]:
    with _lock:
        for _ in range(2):
            try:
                answer = _worker().ask(functions)
            except (EOFError, BrokenPipeError, pickle.UnpicklingError):
                ending = stop_worker()
                log.info("The torch-xla worker died: %s", ending)
                continue
            except BaseException:
                # Its late answer would be taken for the next request's.
                stop_worker()
                raise
            if isinstance(answer, str):
                raise CompileError(f"torch-xla could not lower a region. {_WAY_OUT}\n{answer}")
            return answer
    raise CompileError(f"The torch-xla worker died twice in one compile. {_WAY_OUT}\n{ending}")


@atexit.register
def stop_worker() -> str:
    worker = _workers.pop(os.getpid(), None)
    return worker.stop() if worker else ""
