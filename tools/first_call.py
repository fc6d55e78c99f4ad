"""Time a layer's first forward + backward on a cold compile cache, then another layer's."""

import os
import tempfile
import time

import torch

import normops


def main() -> None:
    x = torch.randn(16, 320, 64, 64, device="cuda", requires_grad=True)
    x.square().sum().backward()  # PyTorch's own start-up is not ours to count
    with tempfile.TemporaryDirectory() as cache, normops.enabled(keep_layout=True):
        os.environ["TRITON_CACHE_DIR"] = cache
        for layout in (torch.contiguous_format, torch.channels_last):
            for layer in (torch.nn.GroupNorm(32, 320), torch.nn.BatchNorm2d(320)):
                arranged = x.contiguous(memory_format=layout)
                start = time.perf_counter()
                layer.cuda()(arranged).backward(arranged)
                torch.cuda.synchronize()
                print(f"{type(layer).__name__}, {layout}: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
