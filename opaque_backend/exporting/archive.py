"""A Program's file: a ZIP archive that is written atomically and checked when it is read."""

import dataclasses
import hashlib
import json
import os
import re
import secrets
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from opaque_backend.errors import ExportError, FileError
from opaque_backend.exporting import weights
from opaque_backend.exporting.codec import Attachments, Decoder
from opaque_backend.graph.ir import TensorType
from opaque_backend.lowering.artifacts import outside_calls
from opaque_backend.program.custom_calls import target_name

FORMAT_VERSION = 1
MODULE = "module.mlirbc"
_MANIFEST, _DIGEST, _WEIGHTS = "manifest.json", "manifest.sha256", "weights.safetensors"
_MAX_MANIFEST_BYTES = 1 << 28
# XLA's own targets, which a registered lowering may leave. None reaches Python or a file.
_XLA_TARGETS = re.compile(
    r"lapack_\w+_ffi|Sharding|ApproxTopK|TopK|Qr|Eigh|LuDecomposition"
    r"|ProductOfElementaryHouseholderReflectors|tpu_custom_call|mhlo\.(erf|topk|tan)"
    r"|stablehlo\.dynamic_(top_k|approx_top_k|reduce_window|rng_bit_generator)"
)


@dataclasses.dataclass
class Contents:
    # The manifest: versions, strategy, lowerer, weights, aliases, signature and plan.
    manifest: dict[str, Any]
    attachments: Attachments


def save(contents: Contents, path: str | os.PathLike[str]) -> None:
    if unsavable := contents.attachments.unsavable:
        raise ExportError(
            f"An island takes {unsavable[0]}, which a file cannot hold. Close over it instead."
        )
    target = Path(path).resolve()
    draft = target.with_name(f".{secrets.token_hex(8)}.draft")
    try:
        with open(draft, "xb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                digests = {
                    _WEIGHTS: _add(archive, _WEIGHTS, weights.written(contents.attachments.tensors))
                }
                for name, artifact in contents.attachments.artifacts.items():
                    digests[name] = _add(archive, name, [artifact])
                manifest = {
                    "format_version": FORMAT_VERSION,
                    **contents.manifest,
                    "sha256": digests,
                }
                digest = _add(archive, _MANIFEST, [json.dumps(manifest).encode()])
                _add(archive, _DIGEST, [digest.encode()])
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _add(archive: zipfile.ZipFile, name: str, pieces: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    with archive.open(zipfile.ZipInfo(name), "w", force_zip64=name == _WEIGHTS) as member:
        for piece in pieces:
            digest.update(piece)
            member.write(piece)
    return digest.hexdigest()


def load(path: str | os.PathLike[str]) -> Contents:
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                contents = _read(archive, os.fstat(file.fileno()).st_size)
            _validate(contents)
        except FileError as error:
            raise FileError(f"Cannot load {path}. {error}") from None
        except Exception as error:
            raise FileError(
                f"Cannot load {path}. It is truncated, edited or no saved program: "
                f"{type(error).__name__}: {str(error)[:300]}"
            ) from error
    return contents


def _read(archive: zipfile.ZipFile, file_bytes: int) -> Contents:
    members = archive.infolist()
    if sum(member.file_size for member in members) > file_bytes:
        raise FileError("Its members claim more bytes than it holds. They must not be compressed.")
    if archive.getinfo(_MANIFEST).file_size > _MAX_MANIFEST_BYTES:
        raise FileError(f"Its manifest is over the limit of {_MAX_MANIFEST_BYTES >> 20} MiB.")
    text = archive.read(_MANIFEST)
    manifest = json.loads(text)
    if (version := manifest.pop("format_version")) != FORMAT_VERSION:
        raise FileError(
            f"It has format version {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade opaque_backend to open a newer file."
        )
    _compare(_MANIFEST, hashlib.sha256(text), archive.read(_DIGEST).decode())
    attachments = Attachments()
    for name, expected in manifest.pop("sha256").items():
        digest = hashlib.sha256()
        with archive.open(name) as member:

            def take(count: int = -1) -> bytes:
                digest.update(piece := member.read(count))  # noqa: B023
                return piece

            if name == _WEIGHTS:
                attachments.tensors = weights.read(take, archive.getinfo(name).file_size)
            else:
                attachments.artifacts[name] = take()
        _compare(name, digest, expected)
    return Contents(manifest, attachments)


def _compare(name: str, digest: Any, expected: str) -> None:
    if digest.hexdigest() != expected:
        raise FileError(f"{name} does not match its checksum, so the file was edited or damaged.")


def _validate(contents: Contents) -> None:
    manifest, attachments = contents.manifest, contents.attachments
    plan, signature = (
        Decoder(attachments).decode(manifest[part]) for part in ("plan", "signature")
    )
    stored = [attachments.tensors[name] for name in manifest["weights"]]
    actual = [TensorType.dense(weight.shape, weight.dtype) for weight in stored]
    declared = [value.type for value in plan.inputs]
    if declared[: len(stored)] != actual or len(declared) != len(stored) + len(signature.paths):
        raise FileError("Its plan claims other weights or inputs than it holds.")
    islands = {target_name(island.name) for island in plan.islands}
    regions = {region.artifact for region in plan.regions}
    for name, artifact in {MODULE: attachments.artifacts[MODULE], **attachments.artifacts}.items():
        for target in outside_calls(artifact) - (set() if artifact in regions else islands):
            if not _XLA_TARGETS.fullmatch(target):
                raise FileError(
                    f"{name} calls {target!r}, which is neither an island nor XLA's own."
                )
