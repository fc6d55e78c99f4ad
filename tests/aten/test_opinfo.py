"""PyTorch's own checks: its OpInfo samples and `opcheck`."""

import copy

import pytest
import torch

from tools.layouts import op_infos

from ..common import DEVICE, enabled, randn, usage

aten = torch.ops.aten
NAMES = ["nn.functional.group_norm", "nn.functional.batch_norm", "nn.functional.instance_norm"]


@pytest.fixture(scope="module")
def op_db():
    return op_infos().values()


def results(info, sample):
    x, args, kwargs = copy.deepcopy((sample.input, sample.args, sample.kwargs))
    tensors = [t for t in (x, *args, *kwargs.values()) if isinstance(t, torch.Tensor)]
    y = info.op(x, *args, **kwargs)
    y = y[0] if isinstance(y, tuple) else y
    leaves = [t for t in tensors if t.requires_grad]
    dy = torch.arange(y.numel(), device=DEVICE).view(y.shape).to(y.dtype).sin()
    return y, tensors, torch.autograd.grad(y, leaves, dy, allow_unused=True) if y.numel() else ()


@pytest.mark.parametrize("name", [*NAMES, "native_batch_norm"])
def test_samples(op_db, name):
    info = next(info for info in op_db if info.name == name and not info.variant_test_name)
    compared = 0
    for sample in info.sample_inputs(DEVICE, torch.float64, requires_grad=True):
        try:
            expected = results(info, sample)
        except RuntimeError:  # stock's CPU GroupNorm cannot differentiate a bias without a weight
            continue
        with enabled():
            torch.testing.assert_close(
                results(info, sample), expected, rtol=1e-9, atol=1e-9, equal_nan=True
            )
        compared += sample.input.numel() > 0
    assert sum(forward for forward, _, _ in usage().values()) == compared > 5
    assert all(fallbacks.keys() <= {"empty"} for _, _, fallbacks in usage().values())


def arguments(name):
    x, weight, bias = randn(2, 4, 6, grad=True), randn(4, grad=True), randn(4, grad=True)
    dy, plain, mask = randn(2, 4, 6), (x.detach(), weight.detach()), [True] * 3
    return {
        "native_group_norm": (x, weight, bias, 2, 4, 6, 2, 1e-5),
        "native_group_norm_backward": (
            dy,
            plain[0],
            randn(2, 2),
            randn(2, 2),
            plain[1],
            2,
            4,
            6,
            2,
            mask,
        ),
        "group_norm": (x, 2, weight, bias),
        "native_batch_norm": (x, weight, bias, None, None, True, 0.1, 1e-5),
        "native_batch_norm_backward": (
            dy,
            *plain,
            None,
            None,
            randn(4),
            randn(4),
            True,
            1e-5,
            mask,
        ),
        "instance_norm": (x, weight, bias, None, None, True, 0.1, 1e-5, False),
    }[name]


@pytest.mark.parametrize(
    "name",
    [
        "native_group_norm", "native_group_norm_backward", "group_norm",
        "native_batch_norm", "native_batch_norm_backward", "instance_norm",
    ],
)  # fmt: skip
def test_opcheck(name):
    with enabled(keep_layout=True):
        torch.library.opcheck(getattr(aten, name).default, arguments(name))
    assert usage()
    assert not any(fallbacks for _, _, fallbacks in usage().values())
