"""The package as users get it, and the order of its layers."""

import ast
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import python

ROOT = Path(__file__).parents[1]
# A module may import only from its own layer and those before it.
LAYERS = [
    {"errors", "private"},
    {"options"},
    {"graph"},
    {"lowering"},
    {"runtime"},
    {"program"},
    {"backend", "exporting"},
    {"report"},
    {"__init__", "__main__"},
]


def test_imports_point_down():
    rank = {name: number for number, names in enumerate(LAYERS) for name in names}
    for file in (ROOT / "opaque_backend").rglob("*.py"):
        layer = file.relative_to(ROOT / "opaque_backend").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                top, *rest = node.module.split(".")
                assert top not in ("torch", "jax", "jaxlib") or "._" not in node.module, file
                for used in (
                    rest[:1] or [alias.name for alias in node.names]
                    if top == "opaque_backend"
                    else ()
                ):
                    assert rank[used] <= rank[layer], f"{file} imports {used}"


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_install_works_outside_the_checkout(source, tmp_path):
    copy = tmp_path / "source"
    shutil.copytree(
        ROOT / "opaque_backend",
        copy / "opaque_backend",
        ignore=shutil.ignore_patterns("*.so", "__pycache__"),
    )
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)

    def run(*command):
        subprocess.run(command, cwd=copy, check=True, capture_output=True)

    if source == "wheel":
        # This builds the wheel from the source distribution, so it checks both.
        run(sys.executable, "-m", "build")
        (requirement,) = (copy / "dist").glob("opaque_backend-*-abi3-*.whl")
    else:
        run("git", "init"), run("git", "add", ".")
        run(
            "git",
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.invalid",
            "commit",
            "-m",
            "Test",
        )
        requirement = f"git+{copy.as_uri()}"
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--target",
        tmp_path / "site é",
        requirement,
    )
    printed = python(
        """
        import sys
        sys.path.insert(0, sys.argv[1])
        import torch
        run = torch.compile(lambda x: torch.fft.fft(x.sin()).real, backend="opaque_stablehlo")
        print(run(torch.zeros(2)).tolist(), sys.modules["opaque_backend.runtime._bridge"].__file__)
        """,
        tmp_path / "site é",
        cwd=tmp_path,
    )
    assert printed.startswith(f"[0.0, 0.0] {tmp_path / 'site é'}")
