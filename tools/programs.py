"""Build random small programs around norms, and compare each, rewritten, with eager.

Values, gradients, dtypes, strides, buffers, mutated inputs and aliasing must all agree. Autocast
leaves fp64 alone, so one program in four is in fp32, where all but the numbers are compared.
"""

import argparse
import contextlib
import functools
import itertools
import multiprocessing
import random
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import normops
from normops import _compat
from normops._graph.rewrite import rewrite

from . import chains, interpreter, stateful
from .memory import arrange

# In each, a and b are earlier tensors of the inputs' shape.
NORMS = [
    "F.group_norm({a}, 2, weight, bias)",
    "F.group_norm(input={a}, num_groups=4, bias=bias, weight=weight, eps=0.1)",
    "torch.group_norm({a}, 1)",
    "F.batch_norm({a}, mean, var, weight, bias, True)",
    "F.batch_norm({a}, None, None, training=True)",
    "torch.batch_norm({a}, weight, bias, mean, var, True, 0.5, 1e-3, True)",
    "F.instance_norm({a}, weight=weight, bias=bias)",
    "F.instance_norm({a}, mean, var, momentum=0.3)",
]
# Norms that only `fuse` takes, and near misses.
SPELLED = [
    "F.batch_norm({a}, mean.clone(), var.clone(), weight, bias)",
    "{a} * (s := (weight * (var + 0.1).rsqrt()).view(-1, 1, 1))"
    " + (bias.view(-1, 1, 1) - mean.view(-1, 1, 1) * s)",
    "({a} - mean[:, None, None]) / (var[:, None, None] + 0.1).sqrt()",
    "F.normalize({a}, eps=1.5) * 2 * weight[:, None, None]",
    "{a} * torch.rsqrt({a}.pow(2).mean(1, keepdim=True) + 0.1) + bias[:, None, None]",
    "{a} * torch.rsqrt({b}.pow(2).mean(1, keepdim=True) + 0.1)",
    "(d := {a} - {a}.mean(1, True)) / ((d * d).mean(1, True) + 0.1).sqrt() * 3",
    "F.layer_norm({a}.permute(0, 2, 3, 1), (4,), weight, bias, 0.1).permute(0, 3, 1, 2)",
    "F.rms_norm({a}.transpose(1, 3), (4,), weight, 0.1).transpose(3, 1)",
    "F.normalize({a}) + 0.0 * ({a} * bias[:, None, None])",
    "F.normalize({a}) * weight[:, None, None] + bias[:, None, None] - bias[:, None, None]",
]
# In these, v has a value for each channel, or for each channel of each sample.
VECTORS = [
    "bias[:, None, None]", "weight.view(1, -1, 1, 1)", "{b}.mean((2, 3), True)",
    "{b}[:, :, :1, :1]", "(1 + {b}[:, :, -1:, -1:].sin())", "mean.view(-1, 1, 1)",
    "{b}[:, :1, :1, :1]",
]  # fmt: skip
SHIFTS = [
    "F.conv2d({a}, kernel, bias)", "F.conv2d({a}, bias=weight, weight=kernel) + {v}", "{a} + {v}",
    "torch.add({v}, {a})", "F.conv_transpose2d({a}, kernel, mean)", "({a} * 2).add_({v})",
]  # fmt: skip
SCALES = ["{a} * {v}", "{v} * {a} + {v}", "{a} + {v}", "{a}.mul_({v})", "({a} + {v}) * {v}"]
ADDS = [
    "{a} + {b}", "{b} + {a}", "{a}.add_({b})", "torch.add(input={b}, other={a})", "{b}.add_({a})",
    "torch.add({a}, {b}, alpha=2)", "{a} + {b}[:1]", "{a} + {a}", "{a} + {b}.detach()",
]  # fmt: skip
# Not hardswish, for which stock's CUDA kernel has an fp32 constant even in fp64.
ACTIVATIONS = [
    "F.silu({a})", "F.silu(input={a}, inplace=True)", "F.relu({a}, True)", "{a}.relu_()",
    "torch.relu({a})", "F.leaky_relu({a}, negative_slope=0.3)", "F.gelu({a})", "F.mish({a})",
    "F.gelu({a}, approximate='tanh')", "F.hardtanh({a}, 0.0, 6.0)", "F.relu6({a})",
    "F.dropout({a}, 0.0)", "F.prelu({a}, weight)", "torch.prelu({a}, bias[:1])",
]  # fmt: skip
OTHERS = [
    "F.conv2d({a}, kernel)", "F.conv2d(input={a}, weight=kernel)", "{a} * {b}", "{a}.sin()",
    "{a}.view(len({a}), -1).view({a}.shape)", "{a}.reshape(-1).reshape({a}.shape)", "{a}[:]",
    "{a}.transpose(2, 3).contiguous().transpose(2, 3)", "{a}.contiguous()", "{a}.detach()",
    "{a}.contiguous(memory_format=torch.channels_last)", "torch.cat([{a}, {b}], 1)[:, 2:6]",
    "F.avg_pool2d({a}, 3, 1, 1)", "{a} * {b}.mean((2, 3), True)", "{a} / {a}.size(2)",
    "{a} + F.adaptive_avg_pool2d({b}, 1)", "F.batch_norm({a}, mean.clone(), var.clone())",
    "{a} * mean[:, None, None].clone()", "{a} * ({a}.stride(1) == 1)",
    "checkpoint(block, {a}, use_reentrant=False)",
    "F.conv2d(F.pad({a}, (1, 1, 2, 0)), kernel.repeat(1, 1, 3, 3) / 9)",
    "F.conv2d(F.pad({a}, (0, 0, 1, 1)), kernel.repeat(1, 1, 3, 1) / 3, bias)",
]  # fmt: skip
WRITES = [
    "{a}.mul_(2)", "{a}[0].zero_()", "{a}[:, 1] = 0.5", "{a}.copy_({b}.detach() * 2)", "{a} -= 1",
    "{a}.detach().add_(1)", "torch.mul({b}.detach(), 2, out={a})", "mean.add_(1)", "{a}.relu_()",
    "bias.detach().add_(1)", "{a}.unsqueeze_(2).squeeze_(2)",
    "{a}.transpose_(2, 3).transpose_(2, 3)",
]  # fmt: skip
TRANSFORMS = [
    "torch.func.jvp(block, ({a}.contiguous(),), ({b}.contiguous(),))[1]",
    "torch.vmap(block)({a}[None])[0]",
    "torch.func.grad(lambda t: block(t).sum())({a}.contiguous())",
]
REGIONS = ["torch.no_grad()", "torch.enable_grad()", "torch.autocast(x.device.type)"]


def block(x: Tensor) -> Tensor:
    return F.silu(F.group_norm(x, 2))


def source(rng: random.Random, norms: list[str]) -> str:
    lines, names = ["def program(x, y, weight, bias, mean, var, kernel):"], ["x", "y"]

    def emit(templates: list[str], a: str | None = None) -> str:
        code = rng.choice(templates).replace("{v}", rng.choice(VECTORS))
        code = code.format(a=a or rng.choice(names), b=rng.choice(names))
        if templates is not WRITES:
            names.append(f"t{len(lines)}")
            code = f"{names[-1]} = {code}"
        region = f"with {rng.choice(REGIONS)}: " if rng.random() < 0.08 else ""
        lines.append(f"    {region}{code}")
        return names[-1]

    last, results = None, set()
    for _ in range(rng.randint(1, 3)):
        if last and rng.random() < 0.4:  # one fused op feeds the next, and perhaps the caller too
            results.update([last] * rng.randint(0, 1))
        else:
            last = emit(OTHERS) if rng.random() < 0.5 else None
        if rng.random() < 0.4:
            last = emit(SHIFTS, last)
            if rng.random() < 0.15:
                emit(WRITES)
            if rng.random() < 0.8:  # or else later lines may share it
                names.remove(last)
        last = emit(norms, last)
        after = (SCALES, 0.25), (ADDS, 0.5), (ACTIVATIONS, 0.7), (OTHERS, 0.7), (OTHERS, 0.3)
        for templates, chance in after:
            if rng.random() < 0.15:
                emit(rng.choice([WRITES, OTHERS]))
            if rng.random() < chance:
                previous, last = last, emit(templates, last)
                if rng.random() < 0.7:  # or else later lines may share it
                    names[names.index(previous)] = last
        if rng.random() < 0.25:
            emit(WRITES)
    if rng.random() < 0.04:
        emit(TRANSFORMS)
    results |= {names[-1], *rng.sample(names, rng.randint(0, 2))}
    return "\n".join([*lines, f"    return {', '.join(sorted(results))},"])


def run(function: Any, seed: int, device: str) -> dict[str, Any]:
    """All that the program's caller can observe."""
    rng, generator = random.Random(f"inputs {seed}"), torch.Generator().manual_seed(seed)
    shape = rng.choice([(2, 4, 3, 5), (2, 4, 3, 5), (1, 4, 4, 2), (3, 4, 1, 3)])
    dtype = torch.float32 if seed % 4 == 1 else torch.float64

    def leaf(*shape: int, layouts: tuple[str, ...] = ("first",), chance: float = 0.85) -> Tensor:
        values = torch.randn(shape, generator=generator, dtype=dtype).to(device)
        return arrange(values, rng.choice(layouts)).requires_grad_(rng.random() < chance)

    layouts = "first", "last", "last", "video"
    leaves = [
        leaf(*shape, layouts=layouts),
        leaf(*shape, layouts=layouts, chance=0.5),
        leaf(4),
        leaf(4),
    ]
    leaves += [leaf(4, chance=0), leaf(4, chance=0).exp(), leaf(4, 4, 1, 1, layouts=layouts[:2])]
    inputs = [t.clone() for t in leaves]  # not leaves, so that they may be written to
    with torch.autocast(device, torch.bfloat16, enabled=rng.random() < 0.5):
        outputs = function(*inputs)
    everything = [*outputs, *inputs]
    observed: dict[str, Any] = {
        "values": [t.detach().clone() for t in everything],
        "strides": [
            [s for s, n in zip(t.stride(), t.shape, strict=True) if n > 1] for t in outputs
        ],
        "requires_grad": [t.requires_grad for t in everything],
        "aliasing": [
            a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
            for a, b in itertools.combinations(everything, 2)
        ],
    }
    losses = [t.clone().sin().sum() for t in outputs if t.requires_grad]
    if rng.random() < 0.3:
        rng.choice(everything).detach().mul_(3)  # the caller's own write, before backward
    if losses:
        torch.stack(losses).sum().backward()
    observed["gradients"] = [t.grad for t in leaves]
    if dtype == torch.float32:  # a rounding may put a value on the other side of a kink
        for name in ("values", "gradients"):
            observed[name] = [t if t is None else torch.zeros_like(t) for t in observed[name]]
    return observed


@contextlib.contextmanager
def _sturdy_stock() -> Iterator[None]:
    """Step around two faults in stock's backward on the CPU."""
    aten, library = torch.ops.aten, torch.library.Library("aten", "IMPL")
    ops = aten.native_group_norm_backward.default, aten.native_batch_norm_backward.default
    group, batch = (torch.library.get_kernel(op, "CPU") for op in ops)

    def with_dx(keyset: Any, *args: Any) -> Any:
        """GroupNorm crashes on channels-last input that needs no gradient."""
        dx, *others = group.call_boxed(keyset, *args[:-1], [True, *args[-1][1:]])
        return dx if args[-1][0] else None, *others

    def with_contiguous_dy(keyset: Any, dy: Tensor, *args: Any) -> Any:
        """InstanceNorm misreads the channels-last gradient of a single sample."""
        return batch.call_boxed(keyset, dy.clone(memory_format=torch.contiguous_format), *args)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for op, kernel in zip(ops, (with_dx, with_contiguous_dy), strict=True):
            library.impl(op, kernel, "CPU", with_keyset=True)
    try:
        yield
    finally:
        _compat.destroy(library)


class Program(torch.nn.Module):
    def __init__(self, function: Any) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


@_sturdy_stock()
def check(seed: int, device: str, mode: str = "compile") -> bool:
    """Raises on a mismatch. Returns whether anything was rewritten."""
    rng, matches = random.Random(seed), list[Any]()
    scope: dict[str, Any] = {"torch": torch, "F": F, "checkpoint": checkpoint, "block": block}

    def compiled(rewrites: bool) -> Any:
        def backend(module: Any, _: Any) -> Any:
            matches.extend(rewrite(module) if rewrites else [])
            return module

        torch.compiler.reset()
        return torch.compile(
            scope["program"], backend=backend, fullgraph=True, dynamic=seed % 8 == 0
        )

    def fused(*inputs: Tensor) -> Any:
        model = normops.fuse(Program(scope["program"]), keep_dtype=seed % 8 == 1)
        normops.reset_stats()
        outputs = model(*inputs)
        matches.extend(each for each in normops.stats().values() if each.forward)
        return outputs

    def compare(ours: dict[str, Any]) -> None:
        torch.testing.assert_close(ours, expected, rtol=1e-7, atol=1e-7, equal_nan=True)

    while True:  # until a program is drawn that stock runs
        text = source(rng, NORMS + SPELLED * (mode == "fuse"))
        exec(text, scope)
        with contextlib.suppress(RuntimeError), normops.disabled():
            expected = run(scope["program"], seed, device)
            if not all(t is None or t.abs().max() < 1e4 for t in expected["gradients"]):
                continue  # such as the norm of a constant, which amplifies rounding
            try:
                with normops.enabled(device=device, ops=[]):
                    compare(run(fused if mode == "fuse" else compiled(True), seed, device))
                return bool(matches)
            except Exception as error:
                failure = error
            if mode == "fuse":
                break
            # Only a fault of ours counts: Dynamo has programs that it cannot run as eager does.
            with contextlib.suppress(Exception):
                compare(run(compiled(False), seed, device))
                break
            matches.clear()
    raise AssertionError(f"seed {seed}: {failure!r:.400}\n{text}") from failure


def _report(seed: int, device: str, mode: str) -> bool | None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    try:
        if mode == "chains":
            with _sturdy_stock():
                return chains.check(seed, device)
        return stateful.check(seed, device) if mode == "state" else check(seed, device, mode)
    except AssertionError as error:
        print(error, flush=True)
        return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=20000)
    parser.add_argument("--seed", type=int, default=0, help="the first program's")
    parser.add_argument(
        "--mode",
        choices=["compile", "fuse", "state", "chains"],
        default="compile",
        help="state draws Python state, errors and changes between calls; chains draws index maps",
    )
    parser.add_argument("--jobs", type=int, default=12)
    parser.add_argument("--device", default="cuda", help="cpu needs TRITON_INTERPRET=1")
    args = parser.parse_args()
    seeds = range(args.seed, args.seed + args.programs)
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(args.jobs, spawn, interpreter.tune) as pool:
        outcomes = list(
            pool.map(
                functools.partial(_report, device=args.device, mode=args.mode), seeds, chunksize=20
            )
        )
    failed = outcomes.count(None)
    print(f"{len(outcomes)} programs, {outcomes.count(True)} rewritten, {failed} mismatches")
    raise SystemExit(failed > 0)


if __name__ == "__main__":
    main()
