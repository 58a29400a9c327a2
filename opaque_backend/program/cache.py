"""Compiled programs on disk. Whatever goes wrong here costs a compile and nothing else."""

import contextlib
import functools
import hashlib
import logging
import os
import platform
import stat
import tempfile
from collections.abc import Mapping
from pathlib import Path

import jaxlib
import numpy as np
import torch

log = logging.getLogger(__name__)

MAX_BYTES = 1 << 30
_SUFFIX = ".opaque-program"
_DIGEST_BYTES = hashlib.sha256().digest_size


@functools.cache
def _installation() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    features = np._core._multiarray_umath.__cpu_features__  # type: ignore[attr-defined]
    with contextlib.suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        features = {line: True for line in lines if line.startswith(("flags", "Features"))}
    return repr(
        {
            "package": hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest(),
            "versions": (torch.__version__, jaxlib.__version__),
            "cpu": (platform.machine(), features),
        }
    )


def cache_key(parts: Mapping[str, object]) -> str:
    parts = {
        "installation": _installation(),
        "tag": torch.compiler.config.cache_key_tag,
        "XLA_FLAGS": os.environ.get("XLA_FLAGS"),
        **parts,
    }
    digests = {
        name: hashlib.sha256(repr(part).encode()).hexdigest() for name, part in parts.items()
    }
    log.debug("Cache key parts: %s", digests)
    return hashlib.sha256(repr(digests).encode()).hexdigest()


def _entry(folder: Path | None, key: str) -> Path | None:
    disabled = folder is None or torch.compiler.config.force_disable_caches
    return None if disabled or folder is None else folder / f"{key}{_SUFFIX}"


def _digest(key: str, program: bytes) -> bytes:
    return hashlib.sha256(key.encode() + program).digest()


def load(folder: Path | None, key: str) -> bytes | None:
    if (entry := _entry(folder, key)) is None:
        return None
    try:
        with entry.open("rb") as file:
            status = os.fstat(file.fileno())
            stored = file.read()
    except OSError:
        return None
    # An entry is machine code, so one that anyone else could have written is not run.
    ours = status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    digest, program = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    if not ours or digest != _digest(key, program):
        log.info("Ignoring %s, which is damaged or not private", entry)
        return None
    with contextlib.suppress(OSError):
        entry.touch()
    return program


def store(folder: Path | None, key: str, program: bytes) -> None:
    if (entry := _entry(folder, key)) is None:
        return
    try:
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # With the suffix, a draft that a killed process leaves behind is evicted like an entry.
        handle, draft = tempfile.mkstemp(_SUFFIX, "draft-", entry.parent)
        try:
            with open(handle, "wb") as file:
                file.write(_digest(key, program) + program)
            os.replace(draft, entry)
        finally:
            Path(draft).unlink(missing_ok=True)
        _evict(entry.parent)
    except OSError as error:
        log.info("Could not update the cache in %s: %s", entry.parent, error)


def entries(folder: Path) -> list[tuple[Path, os.stat_result]]:
    """The most recently used first."""
    found = []
    for path in folder.glob(f"*{_SUFFIX}"):
        with contextlib.suppress(FileNotFoundError):
            found.append((path, path.stat()))
    return sorted(found, key=lambda entry: -entry[1].st_mtime)


def is_empty(folder: Path | None) -> bool:
    """Whether the next program is sure to be a miss."""
    return _entry(folder, "") is None or folder is None or not any(folder.glob(f"*{_SUFFIX}"))


def _evict(folder: Path) -> None:
    total = 0
    for path, status in entries(folder):
        total += status.st_size
        if total > MAX_BYTES:
            path.unlink(missing_ok=True)
