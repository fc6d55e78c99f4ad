"""Draw chains of the ops between two convolutions, for `python -m tools.programs --mode chains`.

A chain has odd sizes, batches, second readers and in-place writes. It is called at two sizes, so
the second trace has symbolic ones. Convolutions turn to channels last on any device and in fp64.
"""

import contextlib
import itertools
import random
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import normops
from normops._graph import blindness
from normops._graph.rewrite import rewrite

from .memory import arrange

MAX_VALUES = 2500
# Here a is the chain's last tensor and b is an earlier one. Lines that stock rejects are dropped.
CONVOLUTIONS = [
    "conv({a}, 1)", "conv({a}, 3, 1)", "conv({a}, 2)", "conv({a}, 1, channels=8)", "conv({a}, 3)",
    "conv({a}, 3, 1) + {a}", "({a} + conv({a}, 1)) / 1.5", "conv({a}, 1) + conv({b}, 1)",
]  # fmt: skip
NORMS = [
    "F.group_norm({a}, 2, vector({a}), vector({a}, 1))", "F.instance_norm({a}, eps=0.1)",
    "F.normalize({a}, dim=1, eps=1.0) * 2.0 * along({a})", "F.group_norm({a} + along({a}), 1)",
    "{a} / ({a}.pow(2).mean(1, keepdim=True) + 0.1).sqrt()",
    "F.layer_norm({a}.movedim(1, -1), {a}.shape[1:2], eps=0.1).movedim(-1, 1)",
    "F.batch_norm({a}, vector({a}).detach(), vector({a}, 1).detach().exp(), vector({a}, 2))",
    "F.batch_norm({a}, None, None, training=True, eps=0.1)",
    "F.group_norm({a}, 2) * conv(u := F.interpolate(y, {a}.shape[2:]), 1) + conv(u, 1)",
    "F.group_norm({a}, 1, vector({a})) * {b} + {a}",
]  # fmt: skip
POINTWISE = [
    "F.silu({a})", "F.silu({a} * 1.5, inplace=True)", "{a} * torch.sigmoid({a})", "F.gelu({a})",
    "F.leaky_relu({a}, 0.2)", "{a} + {b}", "{a} * {b}", "2 - {a}", "({a} * 2).add_({b})",
    "F.dropout({a}, 0.5, False)", "{a}.clone()", "{a}.contiguous()", "{a}.to({b}.device)",
    "{a} - {b}[:1, :, :1]", "{a}.sin()", "{a}.half().double()", "{a}.type_as({b})",
    "{b}.view_as({a})",
]  # fmt: skip
MOVES = [
    "F.pad({a}, pads({a}, {n}), {mode})", "F.pad({a}, pads({a}, {n}), {mode})",
    "F.pad({a}, (1, 1, 1, 1))", "F.pad({a}, (-1, 2, 0, 1), value=0.5)",
    "F.pad({a}, (0, 0, 0, 0, 2, 0))",
    "torch.cat([{b}, {a}], {dim})", "torch.cat([{a}[:, :, :1]] * 2 + [{a}], dim=2)",
    "torch.cat([torch.zeros_like({a}), {a}], {dim})",
    "torch.cat([{a}[..., -1:], {a}[..., 1:]], -1)",
    "torch.cat([{b}[:, :, -1].unsqueeze(2), {a}], 2)", "{a}[:, :, -2:].clone()", "{a}[..., 1::2]",
    "{a}.repeat_interleave(2, {dim})", "{a}.tile(2, 1)", "{a}.flip({dim})",
    "{a}.repeat(1, 2, *[1] * ({a}.dim() - 2))", "{a}.chunk(2, {dim})[-1]",
    "{a}.split([1, 1, 2], 1)[2]",
    "F.interpolate({a}, scale_factor=2.0)",
    "F.interpolate({a}, scale_factor=1.5, mode='nearest-exact')",
    "F.interpolate({a}, size={b}.shape[2:])", "F.pixel_shuffle({a}, 2)",
    "F.pixel_unshuffle({a}, 2)",
    "torch.stack({a}.chunk(2, 1), 3).flatten(2, 3)",
    "{a}.unflatten(1, (-1, 2)).movedim(2, -1).flatten(-2)",
    "{a}.transpose(-1, -2)", "{a}.transpose(1, 2).reshape({a}.shape)", "{a}.narrow({dim}, 1, 2)",
    "{a}.permute(0, 2, 1, 3, 4).flatten(0, 1)", "{a}[:, :, None]", "{a}.unbind(2)[0]",
    "{a}[:, :, :1].expand_as({a})", "F.max_pool2d({a}, 2, 1)",
]  # fmt: skip
WRITES = ["{a}.mul_(2)", "{b}[:, 1] = 0.5", "{b}[..., :1].zero_()", "{b} += 1", "{a}.relu_()"]

HEADER = """def forward(x, y, weights):
    def vector(t, row=0):
        return weights[row, : t.shape[1]]

    def along(t):
        return vector(t).view(-1, *[1] * (t.dim() - 2))

    def pads(t, n):
        return [n % 3, n // 3 % 2, n // 6 % 2, n // 12 % 3, 1, 0][: 2 * t.dim() - 4]

    def conv(t, taps, padding=0, channels=4):
        shape = channels, t.shape[1], *[taps] * (t.dim() - 2)
        weight = weights.flatten()[: torch.Size(shape).numel()].view(shape) / 8
        convolve = F.conv2d if t.dim() == 4 else F.conv3d
        return convolve(t, weight, weights[3, :channels], 1, padding)
"""


class Chain(nn.Module):
    def __init__(self, text: str) -> None:
        super().__init__()
        scope: dict[str, Any] = {"torch": torch, "F": F}
        exec(text, scope)
        self.function = scope["forward"]

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(*inputs)


def inputs_for(seed: int, call: int, device: str) -> list[Tensor]:
    rng, generator = random.Random(f"inputs {seed}"), torch.Generator().manual_seed(seed)
    sides = [rng.randint(1, 4) + call * rng.choice([0, 2]) for _ in range(rng.choice([2, 3, 3]))]
    shape, trains = (rng.choice([1, 1, 2]), 4, *sides), rng.random() < 0.25
    values = [
        torch.randn(s, generator=generator, dtype=torch.float64) for s in (shape, shape, (64, 64))
    ]
    layouts = *(rng.choice(["first", "first", "last", "video"]) for _ in "xy"), "first"
    return [
        arrange(v.to(device), a).requires_grad_(trains)
        for v, a in zip(values, layouts, strict=True)
    ]


def observe(model: Any, leaves: list[Tensor]) -> dict[str, Any]:
    inputs = [leaf.clone() for leaf in leaves]
    outputs = model(*inputs)
    everything, losses = [*outputs, *inputs], [t.sin().sum() for t in outputs if t.requires_grad]
    storages = [t.untyped_storage().data_ptr() for t in everything]
    return {
        "values": [t.detach().clone() for t in everything],
        "strides": [
            [s for s, n in zip(t.stride(), t.shape, strict=True) if n > 1] for t in outputs
        ],
        "aliasing": [a == b for a, b in itertools.combinations(storages, 2)],
        "requires_grad": [t.requires_grad for t in outputs],
        "gradients": torch.autograd.grad(losses, leaves, allow_unused=True) if losses else None,
    }


def source(seed: int, device: str) -> str:
    rng, lines, names = random.Random(seed), list[str](), ["x", "y"]

    def text(more: list[str], results: Any) -> str:
        return "\n".join([HEADER, *lines, *more, f"    return {', '.join(results)},"])

    def is_valid(line: str, name: str) -> bool:
        with contextlib.suppress(RuntimeError, ValueError, IndexError, AssertionError):
            runs = (
                observe(Chain(text([line], [name])), inputs_for(seed, c, device)) for c in (0, 1)
            )
            results = [run["values"][0] for run in runs]
            return all(
                0 < t.numel() < MAX_VALUES and t.dim() in (4, 5) and t.shape[1] < 17
                for t in results
            )
        return False

    for _ in range(rng.randint(1, 2)):
        stages = (CONVOLUTIONS, 0.7), (MOVES, 0.3), (NORMS, 0.7), (POINTWISE, 0.6), (MOVES, 0.8)
        for templates, chance in [*stages, (MOVES, 0.6), (POINTWISE, 0.3), (CONVOLUTIONS, 0.5)]:
            for kind in [templates] * (rng.random() < chance) + [WRITES] * (rng.random() < 0.06):
                code = rng.choice(kind).format(
                    a=names[-1] if rng.random() < 0.9 else rng.choice(names), b=rng.choice(names),
                    n=rng.randrange(36), dim=rng.choice([1, 2, 2, -1, 0]),
                    mode=repr(rng.choice(["constant", "reflect", "replicate", "circular"])),
                )  # fmt: skip
                name = names[-1] if kind is WRITES else f"t{len(lines)}"
                line = f"    {code}" if kind is WRITES else f"    {name} = {code}"
                if is_valid(line, name):
                    lines.append(line)
                    names += [name] * (kind is not WRITES)
    return text([], sorted({names[-1], *rng.sample(names, rng.randint(0, 2))}))


def check(seed: int, device: str) -> bool:
    """Raise on a mismatch. Return whether any of our kernels ran."""
    text = source(seed, device)
    try:
        expected = [observe(Chain(text), inputs_for(seed, call, device)) for call in (0, 1)]
    except RuntimeError:  # A write has changed what backward needs.
        return False
    gradients = (t for run in expected for t in run["gradients"] or () if t is not None)
    if not all(
        t.abs().max() < 1e4 for t in gradients
    ):  # The norm of a constant amplifies rounding.
        return False

    def backend(module: Any, _: Any) -> Any:
        rewrite(module)
        return module

    torch.compiler.reset()
    normops.reset_stats()
    model = (
        torch.compile(Chain(text), backend=backend) if seed % 4 == 0 else normops.fuse(Chain(text))
    )
    try:
        with normops.enabled(device=device, ops=[]), mock.patch.object(blindness, "_gains"):
            ours = [observe(model, inputs_for(seed, call, device)) for call in (0, 1)]
        if seed % 4 == 0:  # A compiled graph follows its fakes, whose strides can differ.
            for run in (*ours, *expected):
                del run["strides"]
        torch.testing.assert_close(ours, expected, rtol=1e-7, atol=1e-7)
    except Exception as error:
        raise AssertionError(f"seed {seed}: {error!r:.400}\n{text[len(HEADER) :]}") from error
    return any(each.forward for each in normops.stats().values())
