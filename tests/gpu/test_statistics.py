"""Masks, tiles and ranks read nothing back to the host, so CUDA graphs can hold them."""

import contextlib

import pytest
import torch

from normops import functional
from tools import parts
from tools.trial import Trial

from ..common import OPS, groups_for, needs_gpu, usage

pytestmark = needs_gpu


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("way", ["whole", "tiles", "rank"])
def test_a_graph_follows_new_values_and_a_new_mask(op, way):
    options = {"route": "functional", "activation": "silu", "residual": "first", "mask": "holes"}
    first, second = (
        Trial(op, (3, 8, 40), groups_for(op, 2), torch.float64, running=False, seed=n, **options)
        for n in range(2)
    )
    tensors, graph = first.inputs("cuda"), torch.cuda.CUDAGraph()
    with parts.lone_rank("nccl") if way == "rank" else contextlib.nullcontext() as group:

        def norm(t, **more):
            return first.call(functional, t, **first.fusion(t), process_group=group, **more)

        def function(t):
            return parts.in_tiles(norm, t, [8, 32], **first.kind) if way == "tiles" else norm(t)

        with torch.cuda.stream(stream := torch.cuda.Stream()):
            stream.wait_stream(torch.cuda.default_stream())
            first._results(function, tensors)
        with torch.cuda.graph(graph, stream=stream):
            ours = first._results(function, tensors)
        for name, tensor in second.inputs("cuda").items():
            tensors[name].copy_(tensor)
        graph.replay()
        torch.cuda.synchronize()
        graph.reset()
    assert [fallbacks for *_, fallbacks in usage().values()] in ([{}], [{}, {}])
    torch.testing.assert_close(ours, second.exact_results(tensors))
