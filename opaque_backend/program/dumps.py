"""Keeps a readable copy of each stage, for `dump_dir` and for tlparse."""

from collections.abc import Callable
from pathlib import Path

from opaque_backend import private


def dump(folder: Path | None, key: str, stage: str, text: Callable[[], str]) -> None:
    """`text` is called only if something will read it."""
    private.trace_structured(
        "artifact",
        metadata_fn=lambda: {"name": f"opaque_backend_{Path(stage).stem}", "encoding": "string"},
        payload_fn=text,
    )
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{key[:12]}-{stage}").write_text(text(), encoding="utf-8")
