"""Sharding over a mesh, several processes, and PyTorch's data parallelism."""

import concurrent.futures
import os
import socket
from pathlib import Path

import jax
import pytest
import torch
from jax import P
from support import custom_op, python, watching
from torch import Tensor, nn

import opaque_backend as ob
from opaque_backend.errors import OptionError

seen = []


@custom_op()
def spy(x: Tensor) -> Tensor:
    seen.append(tuple(x.shape))
    if x.isnan().any():
        raise FloatingPointError("a shard holds NaN")
    return x.tanh()


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(6, 16), nn.Linear(16, 3)

    def forward(self, x):
        return self.down(spy(self.up(x)))


def mesh(**axes):
    return jax.make_mesh(tuple(axes.values()), tuple(axes), devices=jax.devices("cpu"))


BY_COLUMN = {"up.*": P("model"), "down.weight": P(None, "model")}


@pytest.mark.parametrize(
    ("axes", "specs", "island", "shapes"),
    [
        ({"data": 4}, {"x": P("data")}, None, [(8, 16)]),
        ({"data": 4}, {"x": P("data")}, P("data"), [(2, 16)] * 4),
        ({"model": 4}, BY_COLUMN, None, [(8, 16)]),
        ({"model": 4}, BY_COLUMN, P(None, "model"), [(8, 4)] * 4),
        ({"data": 2, "model": 2}, BY_COLUMN | {"x": P("data")}, P("data", "model"), [(4, 8)] * 4),
    ],
)
def test_sharded_program_matches_eager(axes, specs, island, shapes, lowerer):
    model, x = Mlp(), torch.randn(8, 6)
    expected, per_shard = model(x), {} if island is None else {spy: island}
    program = ob.export(model, (x,), lowerer=lowerer).shard(mesh(**axes), specs, per_shard)
    seen.clear()
    with watching() as (programs):
        torch.testing.assert_close(program(x), expected)
    assert seen == shapes
    partitioned = programs[0].compiled.as_text()
    rows, columns = 8 // axes.get("data", 1), 16 // axes.get("model", 1)
    assert f"f32[{rows},{columns}]" in partitioned
    assert island is None or "all-gather" not in partitioned


def test_exception_on_one_shard_reaches_the_caller():
    x = torch.randn(8, 6)
    program = ob.export(Mlp(), (x,)).shard(mesh(data=4), {"x": P("data")}, {spy: P("data")})
    with pytest.raises(FloatingPointError, match="a shard holds NaN"):
        program(x.index_fill(0, torch.tensor([5]), torch.nan))
    assert program(x).isfinite().all()


def test_bad_specs_are_named():
    program = ob.export(Mlp(), (torch.randn(6, 6),))
    with pytest.raises(OptionError, match="No input or weight is called 'y'. They are: up.weight"):
        program.shard(mesh(data=4), {"y": P("data")})
    with pytest.raises(OptionError, match="No island is called 'a::b'"):
        program.shard(mesh(data=4), {}, {"a::b": P("data")})
    with pytest.raises(OptionError, match=r"x, of shape \(6, 6\), cannot be split"):
        program.shard(mesh(data=4), {"x": P("data")})(torch.randn(6, 6))


def in_two_processes(script, *args):
    environment = os.environ | {
        "PYTHONPATH": str(Path(__file__).parent),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda rank: python(script, rank, *args, env=environment), range(2)))


@pytest.mark.slow
def test_mesh_across_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    printed = in_two_processes(
        """
        import sys, jax, torch, opaque_backend as ob
        from jax._src import distributed, xla_bridge
        from jaxlib import _jax
        from test_scaling_out import Mlp, P, mesh, seen, spy
        rank, address = int(sys.argv[1]), f"127.0.0.1:{sys.argv[2]}"
        jax.config.update("jax_platforms", "cpu")
        jax.distributed.initialize(
            address, 2, rank, cluster_detection_method="deactivate",
            coordinator_bind_address=address
        )
        # Gloo would otherwise listen on whatever the machine's name resolves to.
        make = _jax.make_gloo_tcp_collectives
        _jax.make_gloo_tcp_collectives = lambda **settings: make(**settings, hostname="127.0.0.1")
        torch.manual_seed(0)
        model, x = Mlp(), torch.randn(8, 6)
        expected, program = model(x), ob.export(model, (x,), lowerer="jax")
        seen.clear()
        for per_shard in ({}, {spy: P("data")}):
            sharded = program.shard(mesh(data=2), {"x": P("data")}, per_shard)
            torch.testing.assert_close(sharded(x), expected)
        print(seen)
        """,
        port,
    )
    assert [text.splitlines()[-1] for text in printed] == ["[(8, 16), (4, 16)]", "[(4, 16)]"]


@pytest.mark.slow
def test_distributed_data_parallel_and_functional_collectives(tmp_path):
    printed = in_two_processes(
        """
        import sys, torch, torch.distributed as dist
        import torch.distributed._functional_collectives as collectives
        from support import compiled, my_op, watching
        rank, store = int(sys.argv[1]), f"file://{sys.argv[2]}"
        dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)

        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.layers = torch.nn.ModuleList(torch.nn.Linear(600, 600) for _ in range(3))
            def forward(self, x):
                for layer in self.layers:
                    x = my_op(layer(x))
                return x

        def curve(wrap):
            torch.manual_seed(0)
            model = torch.nn.parallel.DistributedDataParallel(Model(), bucket_cap_mb=1)
            x, y = torch.randn(2, 2, 8, 600)[rank]
            run, optimiser, losses = wrap(model), torch.optim.SGD(model.parameters(), 1.0), []
            for _ in range(15):
                optimiser.zero_grad()
                losses.append((run(x) - y).square().mean())
                losses[-1].backward()
                optimiser.step()
            return torch.stack(losses).detach()

        with watching() as programs:
            actual = curve(lambda model: compiled(model, fullgraph=False, lowerer="jax"))
        torch.testing.assert_close(actual, curve(lambda model: model))
        print(set(programs.ops), bool(actual[-1] < actual[0]))

        def exchange(x):
            total = collectives.all_reduce(x.sin(), "sum", dist.group.WORLD)
            return total * 2, collectives.all_gather_tensor(my_op(x), 0, dist.group.WORLD).cos()

        x = torch.full([100_000], rank + 1.0)
        with watching() as programs:
            torch.testing.assert_close(compiled(exchange, lowerer="jax")(x), exchange(x))
        print([op.partition("::")[2] for op in programs.ops])
        dist.destroy_process_group()
        """,
        tmp_path / "store",
    )
    for text in printed:
        assert text.splitlines()[-2:] == [
            "{'mylib::my_op'} True",
            "['all_reduce', 'my_op', 'all_gather_into_tensor']",
        ]
