"""One forward and backward call, checked against fp64. The tests and the stress tool share it."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

import normops
from normops import _compat
from normops._aten.batch_norm import gradient_strides
from normops._aten.group_norm import stock_strides
from normops._fused import schemas, spec
from normops._kernels.arguments import Scalars
from normops._operands import NAMES, Saves, Tensors
from normops._planner import layout, limits, signs
from normops._planner.choice import Choice
from normops._planner.plan import Plan, plan
from normops._planner.problem import Hardware
from normops._planner.spec import Norm, Signature, source_of
from normops._runtime import cache, executor, signature

from . import extended, masks, parts, reference
from .memory import arrange, guarded

STOCK_MARGIN = 1.5
ULPS = 4
SLOPE, FACTOR = 0.2, 0.7

Results = dict[str, Tensor]


@contextlib.contextmanager
def forced(choice: Choice | None) -> Iterator[None]:
    """Force a choice, and assert that at least one call ran its schedule."""
    made: list[Plan] = []

    def noted(*args: Any) -> Plan:
        made.append(plan(*args))
        return made[-1]

    with cache.forced(choice), mock.patch.object(executor, "plan", noted):
        yield
    assert choice is None or choice.schedule in {each.schedule for each in made}


def assert_accurate(
    name: str, ours: Tensor, exact: Tensor, stock: Tensor, scale: float = 0.0
) -> None:
    """At most STOCK_MARGIN times stock's error, or ULPS last places of the largest value.

    `scale` stands in for the largest value where terms of that size may have cancelled.
    """
    # An infinity stands for any value of its sign that is too large for the dtype.
    overflowed = exact.abs().clamp(min=torch.finfo(ours.dtype).max).copysign(ours)
    finite = torch.where(ours.isinf(), overflowed, ours.double())
    error, stock_error = ((t.double() - exact).abs().max().item() for t in (finite, stock))
    unit = torch.finfo(ours.dtype).eps * max(exact.abs().max().item(), scale)
    limit = max(ULPS * unit, STOCK_MARGIN * stock_error if math.isfinite(stock_error) else 0.0)
    if not error <= limit:
        raise AssertionError(
            f"{name} is off by {error:.3g}; stock by {stock_error:.3g}; ulp {unit:.3g}"
        )


@dataclasses.dataclass(frozen=True)
class Trial:
    op: str  # "group", "batch", "instance", or over channels "channel" or "rms"
    shape: tuple[int, ...]
    groups: int | None = None
    dtype: torch.dtype = torch.float32
    layout: str = "first"
    dy_layout: str | None = None  # None: the output's
    route: str = "default"  # or "keep_layout", or "functional"
    parameters: str = "both"  # or "weight", "bias", "none" or "per_sample"
    parameter_dtype: torch.dtype | None = None  # None: the input's
    buffer_dtype: torch.dtype | None = None  # None: the parameters'
    running: bool = True  # whether BatchNorm and InstanceNorm have buffers
    training: bool = True
    input_gradient: bool = True
    activation: str | None = None
    residual: str | None = None  # its layout
    residual_dtype: torch.dtype | None = None
    mask: str | None = None  # one of `masks.KINDS`; x, dy and the residual then have NaN as padding
    tiles: tuple[int, ...] = ()  # It runs tile by tile, with these lengths of the last side.
    lone_rank: bool = False  # It runs in a process group of one.
    # Only rewritten graphs have these four, so the trial calls the op that those hold.
    shift: str | None = None  # "shared" or "per_sample"
    prelu: bool = False  # with "leaky_relu"
    skip: bool = False  # The norm is then of the total, (x + skip + shift) · FACTOR.
    scaled: bool = False
    mean: float = 3.0
    eps: float = 1e-5
    momentum: float = 0.1
    choice: Choice | None = None
    seed: int = 0

    def __repr__(self) -> str:
        fields = [(field, getattr(self, field.name)) for field in dataclasses.fields(self)]
        return f"Trial({', '.join(f'{f.name}={v!r}' for f, v in fields if v != f.default)})"

    def inputs(self, device: str) -> Results:
        generator = torch.Generator(device).manual_seed(self.seed)

        def random(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device=device, dtype=torch.float64)

        channels, parameter_dtype = self.shape[1], self.parameter_dtype or self.dtype
        noise, centres = random(*self.shape), self.mean + random(channels)
        x = noise + reference.along_channels(centres, noise)
        tensors = {
            "x": arrange(x.to(self.dtype), self.layout),
            "dy": random(*self.shape).to(self.dtype),
        }
        for name in ("weight", "bias"):
            if self.parameters in (name, "both", "per_sample"):
                shape = self.shape[:2] if self.parameters == "per_sample" else (channels,)
                tensors[name] = random(*shape).to(parameter_dtype)
        if self.op in ("batch", "instance") and self.running:
            buffer_dtype = self.buffer_dtype or parameter_dtype
            tensors["running_mean"] = (centres + random(channels) / 4).to(buffer_dtype)
            tensors["running_var"] = (random(channels).square() + 0.5).to(buffer_dtype)
        if self.residual:
            residual = random(*self.shape).to(self.residual_dtype or self.dtype)
            tensors["residual"] = arrange(residual, self.residual)
        if self.shift:
            shift = random(self.shape[0] if self.shift == "per_sample" else 1, channels)
            tensors["shift"] = reference.along_channels(shift, noise).to(parameter_dtype)
        if self.prelu:
            tensors["prelu"] = random(channels).to(parameter_dtype)
        for name in ["skip"] * self.skip + ["scale"] * self.scaled:
            tensors[name] = arrange(random(*self.shape).to(self.dtype), self.layout)
        if self.mask:
            tensors["mask"] = masks.drawn(self.mask, random(self.shape[0], 1, *self.shape[2:]))
            for name in tensors.keys() & {"x", "dy", "residual"}:
                tensors[name].masked_fill_(~tensors["mask"], torch.nan)
        return tensors

    def _operands(self, tensors: dict[str, Any]) -> Tensors:
        named = Tensors(*map(tensors.get, NAMES))
        return named._replace(shift=None, sum_shift=named.shift) if self.skip else named

    @property
    def _is_rewritten(self) -> bool:
        return bool(self.shift or self.prelu or self.skip or self.scaled)

    def plans(self, device: str, hardware: Hardware) -> list[Plan] | None:
        """Predict the forward and backward plans, or return None if the choice cannot run."""
        tensors = dataclasses.replace(self, choice=None)._signatures(device)
        inputs, norm = self._operands(tensors), self._norm()
        strides = signature.preserved(x := inputs.x)
        if self.route != "functional" and self.op != "batch":
            stock = stock_strides(x) if self.op == "group" else layout.contiguous(x.shape)
            strides = signature.kept(x) if self.route == "keep_layout" else stock
        if self.residual and self.activation in signs.ACTIVATIONS and not self._is_rewritten:
            norm = norm._replace(saves=int(Saves.X | Saves.SIGNS))
        forward = spec.in_layout(
            schemas.Call(inputs, schemas.shaped(norm, inputs), Scalars()), strides
        )
        y, vector = forward.outputs.out, inputs.weight or inputs.bias or inputs.prelu
        wants_dx = self.input_gradient or self.shift or self.skip or not vector
        dy, dx = tensors["dy"] if self.dy_layout else y, y._replace(dtype=x.dtype)
        if self.route != "functional" and self.op == "batch":
            dx = dx._replace(
                strides=gradient_strides(x, dy, self.training or self.route != "default")
            )
        elif self.route == "default" and self.op == "group" and device == "cuda":
            # Stock's derivative copies it.
            dy = y if _compat.GROUP_NORM_COPIES and not forward.outputs.x_copy else dy
        residual = inputs.residual if self.activation and not forward.outputs.signs else None
        dresidual = dx if self.residual and (self.activation or self.mask) else None
        backward = forward._replace(
            direction="backward",
            inputs=forward.inputs._replace(
                x=forward.outputs.x_copy or forward.inputs.x,
                dy=dy,
                signs=forward.outputs.signs,
                residual=residual,
                skip=None,
                sum_shift=None,
            ),
            outputs=Tensors(
                out=dx if wants_dx else None,
                dweight=vector,
                dresidual=dresidual,
                dscale=inputs.scale,
            ),
            running=None,
            derivatives=(),
        )
        try:
            plans = [plan(each, hardware, 0, self.choice) for each in (forward, backward)]
        except limits.Illegal:
            return None
        ran = self.choice is None or self.choice.schedule in {each.schedule for each in plans}
        return plans if ran else None

    @functools.lru_cache(64)  # noqa: B019
    def _signatures(self, device: str) -> dict[str, Signature]:
        inputs, where = self.inputs("cpu"), torch.device(device)
        inputs["dy"] = arrange(inputs["dy"], self.dy_layout or "first")
        return {n: signature.signature_of(t)._replace(device=where) for n, t in inputs.items()}

    def _norm(self) -> Norm:
        name = "channel_norm" if self.op == "rms" else f"{self.op}_norm"
        form: Any = "rms" if self.op == "rms" else "centred"
        return Norm(name, self.groups or 0, source_of(self.training), form, self.activation)

    def check(self, device: str, **replaced: Tensor) -> Results:
        """Raises AssertionError unless our kernels ran and were right. Returns their results."""
        tensors = self.inputs(device) | replaced
        if self.activation:
            tensors["dy"] = tensors["dy"].masked_fill(self._near_kinks(tensors), 0)
        if self.dy_layout:
            tensors["dy"] = arrange(tensors["dy"], self.dy_layout)
        before = {name: t.clone() for name, t in tensors.items()}

        with normops.disabled():
            exact, stock = self.exact_results(tensors), self.stock_results(tensors)
        normops.reset_stats()
        scope = normops.enabled(device=device, keep_layout=self.route == "keep_layout")
        group = parts.lone_rank() if self.lone_rank else contextlib.nullcontext()
        with scope, forced(self.choice), guarded(device), group:
            ours = self._results(self._ours, tensors)

        usage = {
            op: counts for op, counts in normops.stats().items() if counts != normops.OpStats()
        }
        differentiates = bool(
            {"dx", "dweight", "dbias", "dshift", "dprelu", "dskip", "dscale"} & ours.keys()
        ) or bool((self.activation or self.mask) and self.residual)
        counted = "channel" if self.op == "rms" else self.op
        if self.tiles or self.lone_rank:  # Each step counts as a call.
            assert usage[f"{counted}_norm"].forward >= 2 * max(len(self.tiles), 1), usage
            assert not any(counts.fallbacks for counts in usage.values()), usage
        else:
            assert usage == {f"{counted}_norm": normops.OpStats(1, int(differentiates))}, usage
        torch.testing.assert_close(
            tensors, before, rtol=0, atol=0, equal_nan=True, msg="an input changed"
        )
        try:
            self._compare(ours, exact, stock)
        except AssertionError:
            if self.dtype != torch.float64 or self.mask:
                raise
            # The reference may be the one that is off. A better one is too slow for every call.
            self._compare(ours, exact | extended.results(self, tensors, SLOPE, FACTOR), stock)
        if self.route == "default":
            assert ours["y"].stride() == stock["y"].stride(), (
                ours["y"].stride(),
                stock["y"].stride(),
            )
        return ours

    def _where_valid(self, function: Any) -> Any:
        pooled = self.op == "batch" or not self.training
        return functools.partial(masks.on_valid, function, pooled) if self.mask else function

    def exact_results(self, tensors: Results) -> Results:
        wide = {name: t if name == "mask" else t.double() for name, t in tensors.items()}
        return self._results(self._where_valid(self._exact), wide)

    def stock_results(self, tensors: Results) -> Results:
        # cuDNN faults on an input or a gradient that starts off a 16-byte boundary.
        aligned = {name: t.clone() for name, t in tensors.items() if t.data_ptr() % 16}
        # The CPU's GroupNorm crashes on channels-last input that needs no gradient.
        return dataclasses.replace(self, input_gradient=True)._results(
            self._where_valid(self._stock), tensors | aligned
        )

    def scale(self, name: str) -> float:
        """A parameter's gradient is a sum of terms near 1, however small it turns out."""
        per_sample = (self.shift if name == "dshift" else self.parameters) == "per_sample"
        terms = math.prod(self.shape[2:]) * (1 if per_sample else self.shape[0])
        return math.sqrt(terms) if name in ("dweight", "dbias", "dshift", "dprelu") else 0.0

    @torch.no_grad()
    def _near_kinks(self, tensors: Results) -> Tensor:
        z = self._where_valid(self._exact_sum)(tensors)
        if self.dy_layout != "expanded":
            return reference.near_kink(z, self.activation)
        # A row shares one dy, so all of it goes. The usual margin would leave no long row standing.
        return reference.near_kink(z, self.activation, 1e-5).any(-1, keepdim=True)

    def _compare(self, ours: Results, exact: Results, stock: Results) -> None:
        for name, result in ours.items():
            assert (result.shape, result.dtype) == (stock[name].shape, stock[name].dtype), name
            if name == "dshift" and "dx" in ours:  # as in stock, the sum of dx after its rounding
                assert torch.equal(result, ours["dx"].sum_to_size(result.shape).to(result.dtype))
            else:
                assert_accurate(name, result, exact[name], stock[name], self.scale(name))

    def _results(self, function: Any, tensors: Results) -> Results:
        names = ["x"] * self.input_gradient + [
            "weight",
            "bias",
            "residual",
            "shift",
            "prelu",
            "skip",
            "scale",
        ]
        leaves = {
            name: tensors[name].detach().requires_grad_() for name in names if name in tensors
        }
        buffers = {name: _like(t) for name, t in tensors.items() if name.startswith("running")}
        y = function(tensors | leaves | buffers)
        dy = tensors["dy"] if self.dy_layout else torch.empty_like(y).copy_(tensors["dy"])
        gradients = torch.autograd.grad(y, list(leaves.values()), dy) if leaves else ()
        named = {f"d{name}": t for name, t in zip(leaves, gradients, strict=True)}
        return {"y": y.detach()} | buffers | named

    def _input(self, t: Results) -> Tensor:
        """A total is rounded as it is stored, and the rounding has no derivative."""
        if not self.skip:
            return t["x"] + t["shift"] if "shift" in t else t["x"]

        def total(dtype: torch.dtype) -> Tensor:
            return sum(t[name].to(dtype) for name in ("x", "skip", "shift") if name in t) * FACTOR  # type: ignore[return-value]

        exact, stored = total(t["x"].dtype), total(torch.promote_types(self.dtype, torch.float32))
        return exact + (stored.to(self.dtype) - exact).detach()

    def _exact_sum(self, t: Results) -> Tensor:
        frozen = () if self.training else (t["running_mean"], t["running_var"])
        z = reference.norm(
            self.op, self._input(t), self.groups, t.get("weight"), t.get("bias"), frozen, self.eps
        )
        z = z * t["scale"] if self.scaled else z
        return z + t["residual"] if self.residual else z

    def _exact(self, t: Results) -> Tensor:
        if self.training and "running_mean" in t:
            buffers = t["running_mean"], t["running_var"]
            updated = reference.running_statistics(self.op, self._input(t), buffers, self.momentum)
            torch._foreach_copy_(buffers, updated)
        return self._activate(self._exact_sum(t), t)

    def _activate(self, z: Tensor, t: Results) -> Tensor:
        if self.prelu:
            return torch.where(z > 0, z, z * reference.broadcast(t["prelu"].to(z.dtype), z))
        return reference.activate(z, self.activation, SLOPE)

    def call(self, library: Any, t: Results, **fusion: Any) -> Tensor:
        affine = t.get("weight"), t.get("bias")
        if self.op == "group":
            return library.group_norm(t["x"], self.groups, *affine, self.eps, **fusion)
        if self.op in ("channel", "rms"):
            if library is F:  # which is given no parameters
                last, norm = t["x"].movedim(1, -1), F.rms_norm if self.op == "rms" else F.layer_norm
                return norm(last, last.shape[-1:], eps=self.eps).movedim(-1, 1)
            return library.channel_norm(t["x"], *affine, self.eps, rms=self.op == "rms", **fusion)
        function = library.batch_norm if self.op == "batch" else library.instance_norm
        running = t.get("running_mean"), t.get("running_var")
        return function(t["x"], *running, *affine, self.training, self.momentum, self.eps, **fusion)

    def _ours(self, t: Results) -> Tensor:
        if self.route != "functional":
            return self.call(F, t)
        if self._is_rewritten:
            scalars = Scalars(self.eps, self.momentum, SLOPE, FACTOR)
            call = schemas.Call(self._operands(t), self._norm(), scalars)
            if not self.skip:
                return schemas.fused_norm(call)
            y, total = schemas.summed_norm(call)
            assert torch.equal(
                total.detach(), self._input({n: v.double() for n, v in t.items()}).to(self.dtype)
            )
            return y
        more = {"process_group": torch.distributed.group.WORLD} if self.lone_rank else {}

        def norm(tile: Results, **given: Any) -> Tensor:
            return self.call(normops.functional, tile, **self.fusion(tile), **more, **given)

        return parts.in_tiles(norm, t, self.tiles, **self.kind) if self.tiles else norm(t)

    def fusion(self, t: Results) -> dict[str, Any]:
        """Return the keywords that `functional` takes beyond stock's."""
        always = {"activation": self.activation, "negative_slope": SLOPE}
        return always | {name: t[name] for name in ("residual", "mask") if name in t}

    @property
    def kind(self) -> dict[str, Any]:
        """Return the keywords that give `moments` this norm's sets."""
        return {"num_groups": self.groups, "over_batch": self.op == "batch"}

    def _stock(self, t: Results) -> Tensor:
        if self.route != "functional":
            if self.parameters != "bias":
                return self.call(F, t)
            # Some stock kernels fail without a weight. Giving it one must not bring cuDNN in.
            with torch.backends.cudnn.flags(enabled=False):
                return self.call(F, t | {"weight": torch.ones_like(t["bias"])})
        # Stock has no fused op, so it gets the benefit of fp32 between its steps.
        wide = {name: v.to(torch.promote_types(self.dtype, torch.float32)) for name, v in t.items()}
        weight, bias = wide.pop("weight", None), wide.pop("bias", None)
        z = self.call(F, wide | {"x": self._input(wide).contiguous()})
        z = z if weight is None else z * reference.along_channels(weight, z)
        z = z if bias is None else z + reference.along_channels(bias, z)
        z = z * wide["scale"] if self.scaled else z
        z = z + wide["residual"] if self.residual else z
        for name in t.keys() & {"running_mean", "running_var"}:
            t[name].data.copy_(wide[name])
        return self._activate(z, wide).to(self.dtype)


def _like(tensor: Tensor) -> Tensor:
    """A copy that keeps even strides with gaps."""
    empty = torch.empty_strided(
        tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
    )
    return empty.copy_(tensor)
