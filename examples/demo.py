"""MiniLM with a NumPy black box in the middle: the report, and the time beside eager."""

import numpy as np
import torch
import transformers

import opaque_backend as ob

NAME = "sentence-transformers/all-MiniLM-L6-v2"


@torch.library.custom_op("demo::clip_outliers", mutates_args=())
def clip_outliers(x: torch.Tensor, deviations: float) -> torch.Tensor:
    values = x.numpy()
    limit = deviations * float(values.std())
    return torch.from_numpy(np.clip(values, -limit, limit))


clip_outliers.register_fake(lambda x, deviations: torch.empty_like(x))

model = transformers.AutoModel.from_pretrained(NAME).eval().requires_grad_(False)
model.encoder.layer[2].output.register_forward_hook(lambda _, __, x: clip_outliers(x, 10.0))
texts = ["The black box runs inside the program.", "Everything around it is StableHLO."]
inputs = transformers.AutoTokenizer.from_pretrained(NAME)(texts, padding=True, return_tensors="pt")

print(ob.explain(model)(**inputs), end="\n\n")
print(ob.verify(model)(**inputs), end="\n\n")
print(ob.profile(model)(**inputs))
