"""A small ConvNet on scikit-learn's digits. The interpreter is slow, so it gets fewer steps."""

import copy

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

from .common import DEVICE, ON_GPU, OPS, enabled, layer, needs_gpu, usage

HELD_OUT = 297


def digits(dtype):
    images, labels = load_digits(return_X_y=True)
    images = torch.tensor(images, dtype=dtype, device=DEVICE).view(-1, 1, 8, 8) / 16
    return images, torch.tensor(labels, device=DEVICE)


def convnet(op, dtype):
    def block(inputs):
        norm = layer(op, 16, **({} if op == "group" else {"track_running_stats": True}))
        return nn.Conv2d(inputs, 16, 3, padding=1), norm, nn.ReLU(inplace=True)

    return nn.Sequential(*block(1), *block(16), nn.Flatten(), nn.Linear(1024, 10)).to(DEVICE, dtype)


def train(model, images, labels, steps, batch):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    generator, losses = torch.Generator().manual_seed(0), []
    for _ in range(steps):
        chosen = torch.randint(HELD_OUT, len(images), (batch,), generator=generator)
        losses.append(F.cross_entropy(model(images[chosen]), labels[chosen]))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


@pytest.mark.parametrize("op", OPS)
def test_fp64_training_follows_stock(op):
    steps, batch = (300, 32) if ON_GPU else (6, 2)
    data, stock = digits(torch.float64), convnet(op, torch.float64)
    ours = copy.deepcopy(stock)
    expected = train(stock, *data, steps, batch)
    with enabled():
        losses = train(ours, *data, steps, batch)
    torch.testing.assert_close(losses, expected, rtol=1e-10, atol=1e-12)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=1e-10, atol=1e-12)
    assert usage() == {op: (2 * steps, 2 * steps, {})}


@needs_gpu
@pytest.mark.parametrize("op", OPS)
def test_accuracy_and_checkpoint(op, tmp_path):
    (images, labels), stock = digits(torch.float32), convnet(op, torch.float32)
    ours, loaded = copy.deepcopy(stock), copy.deepcopy(stock)
    train(stock, images, labels, 400, 32)
    with enabled():
        train(ours, images, labels, 400, 32)
    torch.save(ours.state_dict(), tmp_path / "model.pt")
    loaded.load_state_dict(torch.load(tmp_path / "model.pt"))

    def accuracy(model):
        return (model.eval()(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]).float().mean()

    assert accuracy(loaded) >= accuracy(stock) - 0.01 > 0.85
    assert usage() == {op: (800, 800, {})}
