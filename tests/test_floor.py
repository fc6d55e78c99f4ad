import torch
from torch import nn

from tools.floor import floor_time

from .common import DEVICE, randn


def test_the_floor_times_each_product_once_and_counts_every_call():
    conv, linear = nn.Conv2d(4, 4, 3, padding=1).to(DEVICE), nn.Linear(6, 2).to(DEVICE)
    x, results = randn(2, 4, 5, 6), []

    def time(work):
        results.append(work())
        return 10 ** len(results)

    with torch.no_grad():
        assert floor_time(lambda: linear(conv(conv(x).relu())), time) == 2 * 10 + 100
    assert [tuple(each.shape) for each in results] == [(2, 4, 5, 6), (40, 2)]
    assert results[0].is_contiguous(memory_format=torch.channels_last)
