"""Find PyTorch's ops that give other values, or fail, on channels-last input.

Each op runs in both layouts, forward and backward, on its OpInfo samples. `fuse` may hand a
channels-last tensor only to ops that pass, and `keep_layout` must protect those that do not.
"""

import argparse
import contextlib
import fnmatch
import functools
import multiprocessing
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import normops

from .memory import arrange

# These report strides or uninitialized memory, or draw random numbers in the order of memory.
TELL_BY_DESIGN = (
    "as_strided*", "*empty*", "view", "view_as*", "view_copy", "_unsafe_view", "resize*",
    "*dropout*", "*rand*", "normal*", "bernoulli", "cauchy", "exponential", "geometric",
    "log_normal", "uniform", "multinomial", "*rrelu", "*attention*", "jiterator*",
)  # fmt: skip


@functools.cache
def op_infos() -> dict[str, Any]:
    # Importing PyTorch's test helpers freezes the torch.backends flags; this thaws them afterwards.
    with getattr(torch.backends, "__allow_nonbracketed_mutation")():
        from torch.testing._internal.common_methods_invocations import op_db
    return {op.full_name: op for op in op_db}


def _observe(op: Any, arguments: Any, layouts: tuple[str, str]) -> list[Any]:
    """Return the results and gradients, with the inputs and the results' gradients in `layouts`."""

    def laid_out(tensor: Tensor, layout: str) -> Tensor:
        plain = tensor.layout == torch.strided and tensor.is_floating_point()
        copy = (
            arrange(tensor.detach(), layout if tensor.dim() > 2 else "first") if plain else tensor
        )
        return copy.requires_grad_(tensor.requires_grad)

    args, kwargs = tree_map_only(Tensor, lambda tensor: laid_out(tensor, layouts[0]), arguments)
    torch.manual_seed(0)
    results = [each for each in tree_leaves(op(*args, **kwargs)) if isinstance(each, Tensor)]
    inputs = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor) and t.requires_grad]
    if not (outputs := [each for each in results if each.requires_grad]):
        return results
    upstream = [laid_out(torch.randn_like(t.contiguous()), layouts[1]).detach() for t in outputs]
    return [*results, *torch.autograd.grad(outputs, inputs, upstream, allow_unused=True)]


def samples(name: str, device: str, dtype: torch.dtype) -> Iterator[Any]:
    """Yield the arguments of each sample that has a tensor with channels and positions."""
    op = op_infos()[name]
    if dtype in op.supported_dtypes(device):
        differentiable = op.supports_autograd and dtype in op.supported_backward_dtypes(device)
        for sample in op.sample_inputs(device, dtype, requires_grad=differentiable):
            arguments = (sample.input, *sample.args), sample.kwargs
            if any(isinstance(t, Tensor) and t.dim() > 2 for t in tree_leaves(arguments)):
                yield arguments


def mismatch(op: Any, arguments: Any, tolerance: float = 1e-9) -> str | None:
    """Return how a call differs in channels last, if it does."""
    expected = _observe(op, arguments, ("first", "first"))
    for layouts in ("last", "last"), ("last", "first"), ("first", "last"):
        try:
            torch.testing.assert_close(
                _observe(op, arguments, layouts), expected, rtol=tolerance, atol=tolerance,
                equal_nan=True,
            )  # fmt: skip
        except (AssertionError, RuntimeError) as error:
            shapes = tree_map_only(Tensor, lambda tensor: list(tensor.shape), arguments)
            return f"{shapes}, input and gradient {layouts}: {' '.join(str(error).split())[:120]}"
    return None


def _check(name: str, args: argparse.Namespace) -> str | None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    scope = normops.enabled(device=args.device, keep_layout=True)
    with scope if args.keep_layout else contextlib.nullcontext():
        for arguments in samples(name, args.device, torch.float64):
            with contextlib.suppress(RuntimeError):  # Stock rejects some samples in any layout.
                if found := mismatch(op_infos()[name], arguments):
                    return f"{name}: {found}"
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--op", nargs="+", default=["*"], help="globs: 'nn.functional.*'")
    parser.add_argument("--keep-layout", action="store_true", help="with normops' protection")
    parser.add_argument("--jobs", type=int, default=12)
    parser.add_argument("--device", default="cuda", help="cpu needs TRITON_INTERPRET=1")
    args = parser.parse_args()

    def matches(name: str, patterns: Any) -> bool:
        return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)

    names = [n for n in op_infos() if matches(n, args.op) and not matches(n, TELL_BY_DESIGN)]
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        found = list(filter(None, pool.map(functools.partial(_check, args=args), names)))
    print(*found, f"{len(names)} ops, {len(found)} differ in channels last", sep="\n")
    raise SystemExit(bool(found))


if __name__ == "__main__":
    main()
