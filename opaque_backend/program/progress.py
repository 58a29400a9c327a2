"""A line that shows a slow compile's progress, to a person and never to a log or a pipe."""

import contextlib
import contextvars
import sys
import threading
import time
from collections.abc import Iterator

QUIET_SECONDS = 3.0
_stages: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("stages", default=None)


def stage(text: str) -> None:
    if (stages := _stages.get()) is not None:
        stages.append(text)


@contextlib.contextmanager
def showing_progress(text: str) -> Iterator[None]:
    stream, start = sys.stderr, time.monotonic()
    watched = stream is not None and (
        stream.isatty() or type(stream).__module__.startswith("ipykernel")
    )
    if _stages.get() is not None or not watched:
        stage(text)
        yield
        return
    stages, finished = [text], threading.Event()

    def show() -> None:
        width = 0
        while not finished.wait(0.25 if width else QUIET_SECONDS):
            line = f"opaque_backend: {stages[-1]}, {time.monotonic() - start:.0f} s"
            width = max(width, len(line))
            print(f"\r{line:{width}}", end="", file=stream, flush=True)
        if width:
            print(f"\r{'':{width}}\r", end="", file=stream, flush=True)

    token, thread = _stages.set(stages), threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
        _stages.reset(token)
