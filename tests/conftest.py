import os

import pytest
import torch

import normops

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
torch.set_num_threads(1)
torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(autouse=True)
def clean_slate():
    torch.manual_seed(0)
    normops.reset_stats()
    yield
    normops.disable()
