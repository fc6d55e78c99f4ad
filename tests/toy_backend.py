"""A PrivateUse1 backend in Python, on host memory. Running this file trains stock modules on it."""

import copy

import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import normops
from normops._runtime import launcher

_setup_privateuseone_for_python_backend("toy")
TOY, CPU = torch.device("toy", 0), torch.device("cpu")
CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
aten = torch.ops.aten
owners = []  # relabelled storages do not own their memory
served_by_backend = set()


def relabel(tensor, device):
    """The same memory, as a tensor on `device`."""
    if tensor.device == device:
        return tensor
    owners.append(storage := tensor.untyped_storage())
    storage = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), device, storage.nbytes()
    )
    if device == TOY:
        alias = torch._C._acc.create_empty_tensor((0,), tensor.dtype)
    else:
        alias = torch.empty(0, dtype=tensor.dtype)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(CPU_KEY, alias, storage, *layout)


def on_host(tree):
    tree = tree_map_only(torch.device, lambda _: CPU, tree)
    return tree_map_only(torch.Tensor, lambda tensor: relabel(tensor, CPU), tree)


def fallback(op, *args, **kwargs):
    served_by_backend.add(op.name())
    result = op(*on_host(args), **on_host(kwargs))
    if op._schema.is_mutable:
        return kwargs.get("out", args[0])
    return tree_map_only(torch.Tensor, lambda tensor: relabel(tensor, TOY), result)


def copy_from(source, target, non_blocking=False):
    relabel(target, CPU).copy_(relabel(source, CPU))
    return target


everything, library = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
everything.fallback(fallback, "PrivateUse1")
library.impl("_copy_from", copy_from, "PrivateUse1")
for view in (aten.view, aten.as_strided, aten._reshape_alias):
    library.impl(
        view.default,
        lambda *args, view=view: view.default.redispatch(CPU_KEY, *args),
        "PrivateUse1",
    )

# A vendor's Triton backend takes its own tensors. The interpreter needs them labelled as the CPU's.
launches, run_kernel = [], launcher.run_kernel


def run_on_host(config, grid, sizes, tensors, *args):
    launches.append(config.launch)
    return run_kernel(config, grid, sizes, on_host(tensors), *args)


launcher.run_kernel = run_on_host


def results(module, x, dy):
    y = module(x.requires_grad_())
    return [y, *torch.autograd.grad(y, (x, *module.parameters()), dy), *module.buffers()]


def main():
    x, dy = torch.randn(2, 2, 4, 3, 5, dtype=torch.float64) + 2
    normops.enable(device="toy", keep_layout=True, keep_dtype=True)
    modules = (
        nn.GroupNorm(2, 4),
        nn.BatchNorm2d(4),
        nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
    )
    for module in modules:
        ours = results(copy.deepcopy(module.double()).to(TOY), x.detach().to(TOY), dy.to(TOY))
        assert all(tensor.device == TOY for tensor in ours)
        torch.testing.assert_close([t.cpu() for t in ours], results(module, x.detach(), dy))
    mean, _ = torch.batch_norm_stats(x.to(TOY), 1e-5)
    torch.testing.assert_close(mean.cpu(), x.mean((0, 2, 3)))
    assert launches
    assert not any(launch.pdl or launch.stage == "pipelined" for launch in launches)
    assert not any("norm" in name for name in served_by_backend)
    for op, counts in normops.stats().items():
        print(op, counts)


if __name__ == "__main__":
    main()
