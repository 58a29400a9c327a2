"""The process that torch-xla runs in. It reads lists of functions and answers with artifacts."""

import importlib.util
import os
import pickle
import sys
import threading
import time
import traceback


def _exit_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(0)


def _import_torch_xla_bare() -> None:
    """Skips its `__init__`, which spends seconds on Dynamo, Inductor and looking for a TPU."""
    importlib.import_module("torch")
    spec = importlib.util.find_spec("torch_xla")
    assert spec is not None
    package = sys.modules["torch_xla"] = importlib.util.module_from_spec(spec)
    vars(package)["_XLAC"] = importlib.import_module("_XLAC")
    package._XLAC._init_xla_lazy_backend()


def main() -> None:
    threading.Thread(target=_exit_with_parent, args=[int(sys.argv[1])], daemon=True).start()
    # Whatever torch-xla prints must not land in the answers.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    _import_torch_xla_bare()
    from opaque_backend.lowering import with_torch_xla

    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        functions = pickle.load(sys.stdin.buffer)
        answer: list[bytes] | str
        try:
            answer = [with_torch_xla.lower(function) for function in functions]
        except Exception:
            answer = traceback.format_exc()
        pickle.dump(answer, answers)
        answers.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
