import hashlib
import os
import subprocess
from pathlib import Path

import jax
import pytest
import torch
from torch.utils import cpp_extension

from opaque_backend.errors import UnavailableError
from opaque_backend.lowering.regions import choose_lowerer

pytest.register_assert_rewrite("support")
# The host route and sharding are tested on the extra devices.
jax.config.update("jax_num_cpu_devices", 4)


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        help="run the semantics suite on this JAX device, such as tpu, gpu or cpu:1",
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("device"):
        kept = [
            i
            for i in items
            if i.get_closest_marker("semantics") and not i.get_closest_marker("cpu_only")
        ]
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = kept


@pytest.fixture(scope="session", autouse=True)
def device(pytestconfig):
    """The device under test, or else a second CPU device."""
    import support

    platform, _, index = (pytestconfig.getoption("device") or "cpu:1").partition(":")
    found = jax.devices(platform)[int(index or 0)]
    if pytestconfig.getoption("device"):
        # Eager's draws are the oracle, so the program must not make its own.
        support.SUITE_OPTIONS.update(device=found, rng="torch")
    return found


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture(params=["jax", "torch_xla"])
def lowerer(request):
    try:
        return choose_lowerer(request.param)
    except UnavailableError as error:
        pytest.skip(str(error))


def _build(config, name, flags):
    source = Path(__file__).parent / "native" / f"{name}.cpp"
    digest = hashlib.sha256(source.read_bytes() + repr([flags, torch.__version__]).encode())
    library = config.cache.mkdir("native") / f"{name} é {digest.hexdigest()[:12]}.so"
    if not library.exists():
        draft = library.with_suffix(f".{os.getpid()}")
        command = ["c++", "-std=c++20", "-w", "-shared", "-fPIC", source, "-o", draft, *flags]
        subprocess.run(command, check=True)
        draft.replace(library)
    return library


@pytest.fixture(scope="session")
def cpp_library(pytestconfig):
    flags = [f"-I{folder}" for folder in cpp_extension.include_paths()]
    flags += [f"-L{cpp_extension.library_paths()[0]}", "-lc10", "-ltorch_cpu"]
    return _build(pytestconfig, "ops", flags)


@pytest.fixture(scope="session")
def cpp(cpp_library):
    """The ops of native/ops.cpp."""
    torch.ops.load_library(cpp_library)
    for name in ("mul4", "affine", "positive", "keep", "too_short"):
        torch.library.register_fake(f"cpp::{name}", lambda x, *_: torch.empty_like(x))
    torch.library.register_fake("cpp::both", lambda x: (torch.empty_like(x), x > 0))
    torch.library.register_fake("cpp::tile", lambda x, times: x.repeat(times))
    return torch.ops.cpp


@pytest.fixture(scope="session")
def ffi_library(pytestconfig):
    return _build(pytestconfig, "handlers", [f"-I{jax.ffi.include_dir()}"])
