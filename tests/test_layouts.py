"""Layout in and out, weights, and who owns which memory."""

import gc
import weakref

import numpy as np
import pytest
import torch
from support import assert_same, check, compiled, custom_op, my_op, significant_strides
from torch import Tensor

pytestmark = pytest.mark.semantics

LAYOUTS = {
    "transposed": lambda: torch.randn(5, 4).t(),
    "sliced": lambda: torch.randn(8, 9)[::2, 1:6],
    "expanded": lambda: torch.randn(1, 5).expand(4, 5),
    "overlapping": lambda: torch.randn(8).unfold(0, 5, 1),
    "channels last": lambda: torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "offset": lambda: torch.randn(23)[3:].view(4, 5),
    "negated": lambda: torch.randn(4, 5)._neg_view(),
    "imaginary part": lambda: torch.randn(4, 5, dtype=torch.complex64).conj().imag,
    "empty": lambda: torch.randn(0, 5),
    "0-d": lambda: torch.randn(()),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_input_layout(layout):
    programs = check(lambda x: (x * 2 + 1, x.sum(), my_op(x) + 1), LAYOUTS[layout](), islands=None)
    assert programs.ops == ["mylib::my_op"] or layout in ("negated", "imaginary part")


def test_conjugated_input():
    x = torch.randn(4, 5, dtype=torch.complex64).conj()
    check(lambda x: ((x * 2).imag + 1, x.imag.sin(), x.conj()), x, islands=None)


def test_one_program_serves_every_offset_and_alignment():
    run, base = compiled(lambda x: (x * 2, x[1:], my_op(x[2:]))), torch.randn(64)
    raw = np.frombuffer(bytearray(b"\0" + base.numpy().tobytes()), np.float32, offset=1)
    for x in [*(base[start : start + 8] for start in (0, 1, 4, 16, 0)), torch.from_numpy(raw[:8])]:
        assert_same(run(x), (x * 2, x[1:], x[2:].tanh()))


def test_expanded_input_is_not_materialised():
    x = torch.randn(1, 8).expand(1 << 20, 8)
    assert "%arg0: tensor<1x8xf32>" in check(lambda x: x[5] + 1, x).text


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.permute(2, 0, 1),
        lambda x: x[:, ::2, 1:],
        lambda x: x[:1].expand(5, -1, -1),
        lambda x: x.unfold(2, 2, 1),
        lambda x: x[1].as_strided((2, 2), (1, 7), 3),
    ],
)
def test_island_sees_eagers_strides(view):
    seen = []

    @custom_op(fake=lambda x: x.new_empty(x.shape))
    def spy(x: Tensor) -> Tensor:
        seen.append(significant_strides(x))
        return x.contiguous() + 1

    check(lambda x: spy(view(x)) + spy(view(x * 2)), torch.randn(3, 4, 5), islands=[spy] * 2)
    assert seen[:2] == seen[2:]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_results_keep_channels_last_where_eagers_kernels_do(layout, dynamic):
    def model(x):
        rolls = x.roll(1, 2), torch.roll(x, shifts=(1, 2), dims=(0, 1)), x.roll(3)
        modes = "constant", "reflect", "replicate"
        pads = [torch.nn.functional.pad(x, (1, 2, 0, 1), mode) for mode in modes]
        return rolls, pads, torch.channel_shuffle(x, 2)

    x = torch.randn(2, 4, 5, 6).to(memory_format=layout)
    check(model, x, dynamic=dynamic, islands=None if dynamic else ())


def test_results_have_eagers_aliasing():
    def model(x):
        y = x.sin()
        return y, y[1:], y.t(), y.clone(), x.sin(), x[0], x.clone(), torch.zeros(3), torch.zeros(3)

    def sharing(tensors):
        storages = [tensor.untyped_storage().data_ptr() for tensor in tensors]
        return [
            (storages.index(s), t.storage_offset()) for s, t in zip(storages, tensors, strict=True)
        ]

    x = torch.randn(3, 4)
    check(model, x)
    assert sharing([x, *compiled(model)(x)]) == sharing([x, *model(x)])


def test_results_are_writable_and_untouched_by_later_calls():
    run = compiled(lambda x: (x + 1, torch.ones(3), torch.tensor([1.0, 2.0])))
    first = run(torch.zeros(3))
    for result in first:
        result.mul_(5)
    assert_same(run(torch.ones(3)), (torch.full([3], 2.0), torch.ones(3), torch.tensor([1.0, 2.0])))
    assert_same(first, (torch.full([3], 5.0), torch.full([3], 5.0), torch.tensor([5.0, 10.0])))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.weight.data.mul_(2),
        lambda model: model.weight.detach().numpy().fill(3),
        lambda model: setattr(model.weight, "data", torch.randn(3, 4)),
        lambda model: setattr(model.weight, "data", torch.randn(13)[1:].view(3, 4)),
        lambda model: setattr(model.weight, "data", torch.randn(4, 3).t()),
        lambda model: model.load_state_dict(torch.nn.Linear(4, 3).state_dict()),
        lambda model: model.load_state_dict(torch.nn.Linear(4, 3).state_dict(), assign=True),
        lambda model: model.share_memory(),
    ],
)
def test_every_change_of_a_weight_is_seen(change):
    model, x = torch.nn.Linear(4, 3), torch.randn(2, 4)
    run = compiled(model)
    with torch.no_grad():
        for _ in range(2):
            assert_same(run(x), model(x))
            change(model)
            assert_same(run(x), model(x))
            model.weight.data.add_(1)


def test_inputs_stay_resizable_and_are_not_kept_alive():
    run, x = compiled(lambda x: x * 2), torch.randn(100)
    run(x)
    x.resize_(1000)
    storage = weakref.ref(x.untyped_storage())
    del x
    gc.collect()
    assert storage() is None


@pytest.mark.parametrize("size", [8, 1 << 17])
def test_island_may_keep_its_inputs(size):
    kept = []

    @custom_op()
    def keeping(x: Tensor) -> Tensor:
        kept.extend([x, x.numpy()[1:]])
        return x + 1

    run = compiled(lambda x: (keeping(x * 2) * 3).sin().cumsum(0))
    for value in range(4):
        run(torch.full([size], float(value)))
    assert [set(np.asarray(x).tolist()) for x in kept] == [{2.0 * (n // 2)} for n in range(8)]


def test_cpp_op_may_keep_its_input(cpp):
    compiled(lambda x: (cpp.keep(x * 2) * 3).sin())(torch.ones(50))
    kept = cpp.kept()
    compiled(lambda x: (cpp.mul4(x * 7) * 3).sin())(torch.ones(50))
    assert_same(kept, torch.full([50], 2.0))


def test_sparse_and_float8_values_pass_between_islands():
    def model(x):
        return (x * 2).to(torch.float8_e4m3fn).float() + 1

    assert check(model, torch.randn(4), islands=None).ops == ["aten::_to_copy"] * 2
