"""Every private name of torch and JAX that the package imports.

Names load on first use, so that `graph/` never imports JAX.
"""

import importlib
from typing import Any

_NAMES_BY_MODULE = {
    "jax._src.interpreters.pxla": ("_dce_jaxpr",),
    "jaxlib._jax": (
        "CompileOptions",
        "DeviceList",
        "TracebackScope",
        "array_result_handler",
        "dlpack_managed_tensor_to_buffer",
        "get_tfrt_cpu_client",
        "register_custom_call_target",
    ),
    "torch._C": (
        "DisableTorchFunction",
        "DispatchKey",
        "DispatchKeySet",
        "_DisableAutocast",
        "_are_functorch_transforms_active",
        "_dispatch_dump",
        "_dispatch_get_all_op_names",
        "_dispatch_has_kernel",
        "_from_dlpack",
        "parse_schema",
        "_storage_Use_Count",
    ),
    "torch._C._nn": ("pad",),
    "torch._decomp": ("decomposition_table",),
    "torch._dynamo.backends.common": ("aot_autograd",),
    "torch._dynamo.convert_frame": ("input_codes", "register_bytecode_hook"),
    "torch._dynamo.eval_frame": ("OptimizedModule", "innermost_fn", "reset_code"),
    "torch._dynamo.exc": ("TorchDynamoException",),
    "torch._dynamo.utils": ("counters", "graph_break_reasons"),
    "torch._export.converter": ("TS2EPConverter",),
    "torch._functorch.partitioners": ("min_cut_rematerialization_partition",),
    "torch._guards": ("TracingContext", "detect_fake_mode"),
    "torch._higher_order_ops.auto_functionalize": (
        "get_mutable_args",
        "read_view_information_from_args",
    ),
    "torch._higher_order_ops.effects": ("_EffectType", "_register_effectful_op"),
    "torch._inductor.inductor_prims": ("fma",),
    "torch._library.custom_ops": ("OPDEFS", "CustomOpDef"),
    "torch._library.fake_impl": ("FakeImplCtx", "set_ctx_getter"),
    "torch._library.utils": ("has_fake_kernel", "lookup_op"),
    "torch._logging": ("trace_structured",),
    "torch._ops": ("HigherOrderOperator", "OpOverload", "OpOverloadPacket"),
    "torch._prims_common": ("clone_preserve_strides", "suggest_memory_format"),
    "torch._subclasses.fake_tensor": ("FakeTensor", "FakeTensorMode"),
    "torch._subclasses.functional_tensor": ("FunctionalTensorMode", "dispatch_functionalize"),
    "torch.nn.modules.module": ("_global_buffer_registration_hooks",),
    "torch.utils._python_dispatch": ("TorchDispatchMode", "_disable_current_modes"),
    "torch.utils._pytree": (
        "SUPPORTED_NODES",
        "tree_flatten",
        "tree_leaves",
        "tree_map_only",
        "tree_unflatten",
    ),
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(name)
    value = globals()[name] = getattr(importlib.import_module(_MODULE_BY_NAME[name]), name)
    return value
