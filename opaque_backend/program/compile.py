"""From a Plan to the kind of executable that its device needs."""

from opaque_backend import private
from opaque_backend.graph.plan import Plan
from opaque_backend.options import Options
from opaque_backend.program.devices import Residents
from opaque_backend.program.executable import Executable
from opaque_backend.program.on_cpu import CpuExecutable
from opaque_backend.program.on_device import DeviceExecutable
from opaque_backend.program.sharding import Sharding


def compile_plan(
    plan: Plan,
    lowerer: str,
    options: Options,
    residents: Residents | None = None,
    sharding: Sharding | None = None,
) -> Executable:
    # As in a call, nothing that JAX keeps may hold the caller's code.
    with private.TracebackScope():
        if options.shares_memory and sharding is None:
            return CpuExecutable(plan, lowerer, options)
        return DeviceExecutable(plan, lowerer, options, residents or Residents({}), sharding)
