"""The saved file: what it holds, how it binds, and what it refuses."""

import hashlib
import json
import struct
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from support import custom_op, my_op, python
from torch import Tensor, nn

import opaque_backend as ob
from opaque_backend.errors import ExportError, FileError, IslandError

FORMAT_1 = Path(__file__).parent / "data" / "format-1.program"


class Tied(nn.Module):
    """tests/data/format-1.program is this model, saved on torch 2.9 for lengths up to 64."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(7, 4), nn.Linear(4, 7, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, tokens):
        self.calls += 1
        hidden = torch.special.bessel_j0(my_op(self.embedding(tokens)))
        return {"logits": self.head(hidden).softmax(-1), "calls": self.calls + 0}


@pytest.fixture
def saved(tmp_path):
    ob.export(Tied(), (torch.tensor([1, 2, 3]),), lowerer="jax").save(tmp_path / "tied")
    return tmp_path / "tied"


def test_format_1_still_loads():
    program, model = ob.load(FORMAT_1), Tied()
    model.load_state_dict(program.weights | {"head.weight": program.weights["embedding.weight"]})
    for tokens in (torch.tensor([3]), torch.arange(20) % 7):
        torch.testing.assert_close(program(tokens), model(tokens))
    assert program.versions["torch"].startswith("2.9")


def test_contents(saved):
    with zipfile.ZipFile(saved) as archive:
        manifest = json.loads(archive.read("manifest.json"))
        weights = safetensors.torch.load(archive.read("weights.safetensors"))
        modules = [name for name in archive.namelist() if archive.read(name).startswith(b"ML\xefR")]
    assert manifest["format_version"] == 1
    assert sorted(weights) == sorted(manifest["weights"]) and len(weights) == 2
    assert len(manifest["aliases"]) == 1
    assert sorted(modules) == [
        "module.mlirbc",
        "regions/0.mlirbc",
        "regions/1.mlirbc",
    ]


def test_failed_save_leaves_the_old_file(saved, monkeypatch):
    before, program = saved.read_bytes(), ob.load(saved)

    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        program.save(saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


def test_unbound_islands_are_listed_together_then_bound_by_name(tmp_path, ffi_library):
    @custom_op()
    def scale(x: Tensor, factor: float = 3.0) -> Tensor:
        return x * factor

    shift = ob.opaque(lambda x, by: x + by, name="mine::shift")
    ob.export(lambda x: shift(scale(x.sin()), by=2), (torch.ones(2),)).save(tmp_path / "file")
    printed = python(
        """
        import sys, torch, opaque_backend as ob
        file, name, library = sys.argv[1:]
        before = set(sys.modules)
        program = ob.load(file)
        try:
            program(torch.zeros(2))
        except ob.errors.IslandError as error:
            print(error)
        ob.register_callback("mine::shift", lambda x, by: x + by + 1)
        ob.register_callback(name, lambda x, factor: x + factor)
        print(program(torch.zeros(2)).tolist())
        ob.register_ffi_target(name, library, "add_position")
        print(program(torch.zeros(2)).tolist(), "torch_xla" in sys.modules)
        """,
        tmp_path / "file",
        scale._qualname,
        ffi_library,
    )
    assert (
        f"2 island(s) of this program are not bound:\n  {scale._opoverload._schema}\n  mine::shift"
        in printed
    )
    assert "ob.register_callback" in printed
    assert printed.splitlines()[-2:] == ["[6.0, 6.0]", "[3.0, 4.0] False"]


def test_argument_that_a_file_cannot_hold(tmp_path):
    apply = ob.opaque(lambda x, function: function(x))
    program = ob.export(lambda x: apply(x, torch.sin), (torch.ones(2),))
    assert program(torch.zeros(2)).tolist() == [0, 0]
    with pytest.raises(ExportError, match="which a file cannot hold"):
        program.save(tmp_path / "file")


def rewrite(path, change, reseal=True, compression=zipfile.ZIP_STORED):
    """Edits the members, and with `reseal` also brings the checksums up to date."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(members)
    if reseal:
        manifest = json.loads(members["manifest.json"])
        manifest["sha256"] = {
            name: hashlib.sha256(members[name]).hexdigest() for name in manifest["sha256"]
        }
        members["manifest.json"] = json.dumps(manifest).encode()
        members["manifest.sha256"] = hashlib.sha256(members["manifest.json"]).hexdigest().encode()
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def replacing(member, old, new):
    def change(members):
        assert old in members[member]
        members[member] = members[member].replace(old, new)

    return change


def claiming_a_huge_weight(members):
    header = json.dumps(
        {"w": {"dtype": "F32", "shape": [2**38], "data_offsets": [0, 2**40]}}
    ).encode()
    members["weights.safetensors"] = struct.pack("<Q", len(header)) + header


def calling_a_stranger(members):
    members["regions/0.mlirbc"] = members["module.mlirbc"]


def test_truncated_file(saved):
    whole = saved.read_bytes()
    for length in (0, 10, len(whole) // 2, len(whole) - 1):
        saved.write_bytes(whole[:length])
        with pytest.raises(FileError, match="truncated, edited or no saved program"):
            ob.load(saved)


@pytest.mark.parametrize(
    ("change", "reseal", "message"),
    [
        (
            replacing("manifest.json", b'"format_version": 1', b'"format_version": 2'),
            False,
            "version 2.*Upgrade",
        ),
        (
            replacing("manifest.json", b"nostrict", b"jit"),
            False,
            "manifest.json does not match its checksum",
        ),
        (
            replacing("weights.safetensors", b"\0" * 8, b"\1" * 8),
            False,
            "weights.safetensors does not match",
        ),
        (claiming_a_huge_weight, True, "claims more than the file holds"),
        (lambda members: members.update({"weights.safetensors": b"\xff" * 9}), True, "claims more"),
        (replacing("manifest.json", b"[7, 4]", b"[7000000000, 4]"), True, "claims other weights"),
        (
            replacing("manifest.json", b"aten::special_bessel_j0", b"aten::from_file"),
            True,
            "calls aten::from_file",
        ),
        (
            replacing("manifest.json", b"[7, 4]", b'[{"size": "symbol", "args": ["print()"]}, 4]'),
            True,
            "a symbol",
        ),
        (calling_a_stranger, True, "neither an island nor XLA's own"),
    ],
)
def test_edited_file_is_refused(saved, change, reseal, message):
    rewrite(saved, change, reseal)
    with pytest.raises(FileError, match=message):
        ob.load(saved)


def test_archive_that_would_expand_is_refused(saved):
    rewrite(
        saved,
        lambda members: members.update(padding=bytes(1 << 24)),
        compression=zipfile.ZIP_DEFLATED,
    )
    with pytest.raises(FileError, match="claim more bytes than it holds"):
        ob.load(saved)


def test_file_cannot_name_code_to_import_or_run(tmp_path):
    island = ob.opaque(lambda x: x + 1, name="this::s")
    ob.export(island, (torch.ones(2),)).save(tmp_path / "file")
    rewrite(
        tmp_path / "file",
        replacing("manifest.json", b'"function": "this::s"', b'"function": "os::getcwd"'),
    )
    with pytest.raises(IslandError, match="not bound:\n  os::getcwd"):
        ob.load(tmp_path / "file")(torch.ones(2))


def test_inspect(saved, tmp_path):
    script = "import runpy; runpy.run_module('opaque_backend', run_name='__main__')"
    printed = python(script, "inspect", saved, "--stablehlo", tmp_path / "out é.mlir")
    for part in (
        "tokens: int64[3]",
        "result['logits']: float32[3, 7]",
        "mylib::my_op",
        f"torch {torch.__version__}",
    ):
        assert part in printed
    assert "@mylib.my_op" in (tmp_path / "out é.mlir").read_text()


class Positive(nn.Module):
    def forward(self, x):
        return (x[x.sin() > 0] * 2, x.cos())


@pytest.mark.slow
def test_real_models_load_in_a_new_process(tmp_path):
    tokens = {
        "input_ids": torch.randint(1000, (2, 12)),
        "attention_mask": torch.ones(2, 12, dtype=torch.int64),
    }
    cases = {
        "sentence-transformers/all-MiniLM-L6-v2": (transformers.AutoModel, tokens),
        "distilbert/distilgpt2": (transformers.AutoModelForCausalLM, tokens | {"use_cache": False}),
        "google-t5/t5-small": (transformers.T5EncoderModel, tokens),
        "microsoft/resnet-50": (
            transformers.ResNetForImageClassification,
            {"pixel_values": torch.randn(1, 3, 64, 64)},
        ),
        "data-dependent": (None, {"x": torch.randn(30)}),
    }
    for number, (name, (kind, inputs)) in enumerate(cases.items()):
        model = kind.from_pretrained(name).eval() if kind else Positive()
        program = ob.export(model, (), inputs)
        assert bool(program.islands) == (kind is None), program.islands
        program.save(tmp_path / f"{number}.program")
        with torch.no_grad():
            torch.save((inputs, model(**inputs)[0]), tmp_path / f"{number}.pt")
    printed = python(
        """
        import pathlib, sys, torch, opaque_backend as ob
        for file in sorted(pathlib.Path(sys.argv[1]).glob("*.program")):
            inputs, expected = torch.load(file.with_suffix(".pt"))
            torch.testing.assert_close(ob.load(file)(**inputs)[0], expected, rtol=1e-4, atol=1e-4)
            print("same")
        print({"transformers", "torch_xla"} & set(sys.modules))
        """,
        tmp_path,
    )
    assert printed.split() == ["same"] * 5 + ["set()"]


@pytest.mark.slow
def test_loading_500_megabytes_holds_them_once(tmp_path):
    model = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(8)))
    ob.export(model, (torch.ones(1, 4096),), lowerer="jax").save(tmp_path / "large")
    printed = python(
        """
        import sys, torch, opaque_backend as ob
        def peak(): return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10
        load, before = ob.load, peak()
        load(sys.argv[1])(torch.ones(1, 4096))
        print(peak() - before)
        """,
        tmp_path / "large",
    )
    assert 400 < int(printed) < 512 * 1.35
