"""Builds the bridge. Everything else is in pyproject.toml."""

import glob
import importlib.util
from pathlib import Path

from setuptools import Extension, setup

jaxlib = Path(importlib.util.find_spec("jaxlib").origin).parent

setup(
    ext_modules=[
        Extension(
            "opaque_backend.runtime._bridge",
            ["opaque_backend/runtime/bridge.cc"],
            depends=glob.glob("opaque_backend/runtime/*.h"),
            include_dirs=[str(jaxlib / "include")],
            define_macros=[("Py_LIMITED_API", "0x030D0000")],
            extra_compile_args=["-std=c++17", "-O2", "-g0"],
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp313"}},
)
