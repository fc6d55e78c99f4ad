import gc
import os

import pytest
import torch

import normops
from normops._aten import switch
from normops._runtime.native import native
from tools import interpreter

from .common import enabled

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
torch.set_num_threads(1)
torch.backends.cudnn.allow_tf32 = False


# These modules test what an executor does with a plan. CI runs them on the Python one too.
EXECUTOR_TESTS = {
    "test_cache", "test_contract", "test_executors", "test_explain", "test_functional", "test_main",
    "test_saved", "test_switch", "test_transforms", "test_launch", "test_memory",
}  # fmt: skip


def pytest_itemcollected(item):
    if item.path.stem in EXECUTOR_TESTS:
        item.add_marker("executor")


def pytest_collection_finish():
    gc.freeze()  # Dynamo collects garbage after each trace, and would walk all that was imported


@pytest.fixture(scope="session", autouse=True)
def one_executor():
    """The whole suite runs on the C++ executor, or on the Python one with NORMOPS_NATIVE=0."""
    native.adopt(wait=True)
    assert not native.status or os.environ.get("NORMOPS_NATIVE") == "0", native.status


@pytest.fixture(scope="session", autouse=True)
def tuned_interpreter():
    interpreter.tune()


@pytest.fixture(autouse=True)
def clean_slate():
    torch.manual_seed(0)
    normops.reset_stats()
    yield
    switch.reset()


@pytest.fixture
def served():
    """No op is overridden, so every count is fuse's. CUDA needs not even this."""
    with enabled(ops=[]):
        yield
