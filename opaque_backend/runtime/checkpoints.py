"""Gives weights that still lie in a memory-mapped checkpoint the alignment that XLA needs.

Safetensors files put tensors at any byte offset, and `from_pretrained` leaves them there. XLA
cannot read such memory, and a copy on each call would cost more than the model. A kept copy
would miss writes. So the tensor itself moves, once, and only if nothing else can see its memory.
"""

import functools
import threading
import weakref

import torch

from opaque_backend import private

ALIGNMENT = 64
_lock = threading.Lock()


def move_out_of_checkpoint(tensor: torch.Tensor) -> int:
    """The tensor's address, after moving it if that is safe."""
    with _lock:
        storage = tensor.untyped_storage()
        # One use is the tensor, and one is `storage`.
        alone = private._storage_Use_Count(storage._cdata) <= 2
        if alone and not storage.resizable() and _in_checkpoint(tensor.data_ptr()):
            with torch.inference_mode(tensor.is_inference()):
                moved = torch.empty_strided(
                    tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu"
                )
                tensor.data = moved.copy_(tensor.detach())
            # Another thread may be reading the old pages. They are the file's, so cost no memory.
            weakref.finalize(tensor, id, storage)
        return tensor.data_ptr()


def _in_checkpoint(address: int) -> bool:
    try:
        with open("/proc/self/maps", "rb") as mappings:
            for line in mappings:
                span, permissions, *_, path = line.rstrip(b"\n").split(maxsplit=5)
                start, end = span.split(b"-")
                if address < int(end, 16):
                    private_file = permissions.endswith(b"p") and path.startswith(b"/")
                    return address >= int(start, 16) and private_file and _is_safetensors(path)
    except OSError:
        pass
    return False


@functools.lru_cache(maxsize=64)
def _is_safetensors(path: bytes) -> bool:
    with open(path, "rb") as file:
        return file.read(10)[8:] == b'{"'
