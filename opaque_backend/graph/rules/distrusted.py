"""Ops that stay islands because torch's decomposition of them differs from eager."""

from opaque_backend.graph.rules.registry import DISTRUSTED

for _reason, _names in {
    "it reads raw storage": ("as_strided", "as_strided_copy", "as_strided_scatter"),
    "its decomposition drops eager's check of the data": (
        "multi_margin_loss",
        "multilabel_margin_loss_forward",
        "max_unpool2d",
        "max_unpool3d",
    ),
    "its decomposition divides by zero": ("tril_indices", "triu_indices"),
    "its decomposition unrolls a loop": ("mkldnn_rnn_layer", "bucketize", "isin"),
}.items():
    DISTRUSTED.update({f"aten::{name}": _reason for name in _names})
