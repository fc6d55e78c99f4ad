import dataclasses
import gc
import os

import numpy as np
import pytest
import torch

import normops
from normops._runtime import native

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
torch.set_num_threads(1)
torch.backends.cudnn.allow_tf32 = False


def pytest_collection_finish():
    gc.freeze()  # Dynamo collects garbage after each trace, and would walk all that was imported


@pytest.fixture(scope="session", autouse=True)
def one_executor():
    """The whole suite runs on the C++ executor, or on the Python one with NORMOPS_NATIVE=0."""
    native.adopt(wait=True)
    assert not native.status or os.environ.get("NORMOPS_NATIVE") == "0", native.status


@pytest.fixture(scope="session", autouse=True)
def tuned_interpreter():
    """Spare the interpreter work that changes no result, and have it sum as a GPU does."""
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()
    builder, numpy_dtype, dtypes = interpreter.interpreter_builder, interpreter._get_np_dtype, {}
    # It computes a check of each integer op for overflow, and outside debug mode drops the result.
    options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    def cached_dtype(dtype):
        name = dtype.scalar.name
        return dtypes[name] if name in dtypes else dtypes.setdefault(name, numpy_dtype(dtype))

    def patch_once(function):
        # It patches `triton.language` anew on every call of a step. Once a launch will do.
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    def sum_as_a_tree(self, tensor):
        # As a GPU does. NumPy adds pairwise only along a contiguous axis, and in series otherwise.
        total = np.moveaxis(tensor.handle.data, self.axis, -1).copy().sum(-1)
        return self.to_tensor(
            np.expand_dims(total, self.axis) if self.keep_dims else total, tensor.dtype
        )

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(builder, "options", options)
        monkeypatch.setattr(interpreter, "_get_np_dtype", cached_dtype)
        monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
        monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
        monkeypatch.setattr(interpreter.ReduceOps, "sum", sum_as_a_tree)
        yield


@pytest.fixture(autouse=True)
def clean_slate():
    torch.manual_seed(0)
    normops.reset_stats()
    yield
    normops.disable()
