"""New processes that start with the slow imports done."""

import multiprocessing
import os


def preloaded(module):
    # Otherwise an import that asks whether there is a GPU starts CUDA, which no fork survives.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([module, "transformers.modeling_utils"])
    return context
