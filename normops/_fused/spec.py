"""The specs of the fused norm, `activation(norm(x + shift) · weight + bias + residual)`."""

import math
from typing import Any

from .._activations import ACTIVATIONS
from .._kernels.arguments import Scalars, Tensors
from .._planner import layout
from .._planner.signs import signs_for
from .._planner.spec import (
    COPIES,
    ITEMSIZE,
    Derivative,
    Maybe,
    Norm,
    Scalar,
    Signature,
    Spec,
    Strides,
    accumulation_type,
)
from .._runtime.signature import CHANNELS_LAST, preserved
from .._runtime.validation import require, validate
from . import schemas

NORMS = "group_norm", "batch_norm", "instance_norm", "channel_norm"
FORMS = "centred", "rms", "clamped"


def norm_of(
    name: str, groups: int, training: bool, activation: str | None, weight: Any, bias: Any,
    saves: str = "x",
) -> Norm:  # fmt: skip
    """`weight` and `bias` are tensors or their signatures."""
    norm = Norm.of(name, groups, training, activation)
    matrices = any(t is not None and len(t.shape) == 2 for t in (weight, bias))
    return norm._replace(
        per_sample=matrices and not (norm.pooled or norm.per_position), saves=saves
    )


def check(norm: Norm, inputs: Tensors, dtype: str | None = None) -> None:
    x, residual, running = inputs.x, inputs.residual, (inputs.running_mean, inputs.running_var)
    require(norm.name in NORMS and norm.form in FORMS)
    require(norm.activation is None or norm.activation in ACTIVATIONS)
    validate(norm, x, (inputs.weight, inputs.bias, inputs.prelu), running, (residual, inputs.shift))
    _check_extras(norm, inputs)
    dtypes = x.dtype, accumulation_type(x.dtype)
    require(dtype is None or dtype in dtypes)
    require(residual is None or (residual.shape == x.shape and residual.dtype in dtypes))
    require(norm.source == "input" or all(running))


def _check_extras(norm: Norm, inputs: Tensors) -> None:
    x, shift = inputs.x, inputs.shift
    if shift:
        require(shift.shape[1:] == (x.shape[1], *[1] * (len(x.shape) - 2)))
        shared = norm.pooled or norm.per_position
        require(shift.shape[0] in (1, 1 if shared else x.shape[0]) and shift.dtype in ITEMSIZE)
    if inputs.prelu:
        require(norm.activation == "leaky_relu" and not (norm.per_sample or norm.per_position))


def check_functional(norm: Norm, inputs: Tensors, dtype: str | None = None) -> None:
    """`torch.nn.functional` also rejects statistics of a single value."""
    check(norm, inputs, dtype)
    shape = inputs.x.shape
    if norm.source == "input" and not norm.per_position:
        require(math.prod(shape) > (norm.groups or math.prod(norm.sets(shape))))


def statistics_shape(norm: Norm, shape: Any) -> tuple[int, ...]:
    """The mean, its rounding error and rstd. Frozen statistics have no error."""
    rows = 1 if norm.form != "centred" else 3 if norm.source == "input" else 2
    return (rows, *norm.sets(shape))


def signs(norm: Norm, x: Signature) -> Maybe:
    return signs_for(norm, x) if "s" in norm.saves else None


def derivative(norm: Norm, inputs: Tensors, has_signs: bool) -> Derivative:
    # Only an activation's derivative reads these, and stock would let a caller change them.
    recomputes = norm.activation and not (has_signs or "y" in norm.saves)
    recomputed = ("bias", "residual") if recomputes else (None, None)
    full_size = "x" if "x" in norm.saves else None, "out" if "y" in norm.saves else None
    training = norm.source == "input"
    saved = *full_size, "weight", *recomputed, "shift", "prelu", "signs", "mean"
    copies = {
        name: f"{name}_copy"
        for name, letter in COPIES.items()
        if letter in norm.saves and name in saved and getattr(inputs, name)
    }
    return Derivative(
        schemas.backward,
        inputs=("x", "weight", "bias", "residual", "shift", "prelu"),
        saved=tuple(copies.get(name or "", name) for name in saved),
        copies=tuple((copy, name) for name, copy in copies.items()),
        scalars=("negative_slope",),
        constants=(
            norm.full_name, norm.groups or 0, training, norm.activation, norm.per_sample,
            *(t and t.dtype for t in (inputs.bias, inputs.residual)),
        ),
    )  # fmt: skip


def differentiable(
    norm: Norm, inputs: Tensors, scalars: Scalars, strides: Strides, dtype: str | None = None
) -> Spec:
    """Returns y alone, in `strides`, and updates the running statistics."""
    x = inputs.x
    statistics = layout.dense(statistics_shape(norm, x.shape), accumulation_type(x.dtype))
    updates = norm.source == "input" and inputs.running_mean is not None
    y, mask = Signature(x.shape, strides, dtype or x.dtype), signs(norm, x)
    node = derivative(norm, inputs, mask is not None)
    vectors = {copy: getattr(inputs, name) for copy, name in node.copies}
    copies = {copy: layout.dense(like.shape, like.dtype) for copy, like in vectors.items()}
    return Spec(
        norm,
        "forward",
        inputs,
        Tensors(out=y, mean=statistics, signs=mask, **copies),
        returns=("out",),
        scalars=scalars,
        statistics="packed",
        running="update" if updates else None,
        # Stock's InstanceNorm marks its buffers as written; its BatchNorm does not.
        bumps_versions=updates and not norm.pooled,
        # It writes them after its last save, unless an activation saves something later.
        updates_last=updates and not norm.pooled and norm.activation is None,
        derivative=node,
    )


def in_layout(norm: Norm, inputs: Tensors, scalars: Scalars, strides: Strides) -> Spec:
    """`differentiable`, with x copied to the output's strides first if it has others."""
    x = inputs.x
    if layout.has_layout(x, strides):
        return differentiable(norm, inputs, scalars, strides)
    first = strides == layout.contiguous(x.shape)
    copy = inputs._replace(x=x._replace(strides=strides, aligned=True))
    return differentiable(norm, copy, scalars, strides)._replace(
        relayout="contiguous_format" if first else CHANNELS_LAST[len(x.shape)],
        spared_by="keep_layout" if layout.is_channels_last(x) else None,
    )


# One function for each op in `schemas`, with its arguments.


def fused_norm(
    input: Signature, weight: Maybe, bias: Maybe, running_mean: Maybe, running_var: Maybe,
    residual: Maybe, shift: Maybe, prelu: Maybe, norm: str, groups: int, training: bool,
    momentum: Scalar, eps: Scalar, activation: str | None, negative_slope: Scalar,
    dtype: str | None, saves: str,
) -> Spec:  # fmt: skip
    kind = norm_of(norm, groups, training, activation, weight, bias, saves)
    inputs = Tensors(input, residual, None, weight, bias, running_mean, running_var, shift, prelu)
    check_functional(kind, inputs, dtype)
    scalars = Scalars(eps, momentum, negative_slope)
    return differentiable(kind, inputs, scalars, preserved(input), dtype)


def forward(
    input: Signature, weight: Maybe, bias: Maybe, running_mean: Maybe, running_var: Maybe,
    residual: Maybe, shift: Maybe, prelu: Maybe, norm: str, groups: int, tracks: bool, eps: Scalar,
    activation: str | None, negative_slope: Scalar, dtype: str | None, saves: str,
) -> Spec:  # fmt: skip
    kind = norm_of(norm, groups, running_mean is None, activation, weight, bias, saves)
    inputs = Tensors(input, residual, None, weight, bias, running_mean, running_var, shift, prelu)
    check(kind, inputs, dtype)
    require(not tracks or (kind.source == "input" and kind.groups is None))
    spec = differentiable(kind, inputs, Scalars(eps, None, negative_slope), preserved(input), dtype)
    term = layout.dense(input.shape[1:2], accumulation_type(input.dtype)) if tracks else None
    terms = ("running_mean", "running_var") if tracks else (None, None)
    return spec._replace(
        outputs=spec.outputs._replace(running_mean=term, running_var=term),
        returns=("out", "mean", "signs", *terms),
        running="store" if tracks else None,
    )


def backward(
    grad: Signature, input: Maybe, output: Maybe, weight: Maybe, bias: Maybe, residual: Maybe,
    shift: Maybe, prelu: Maybe, signs: Maybe, statistics: Signature, negative_slope: Scalar,
    norm: str, groups: int, training: bool, activation: str | None, per_sample: bool,
    bias_dtype: str | None, residual_dtype: str | None, input_grad: bool, weight_grad: bool,
    bias_grad: bool, residual_grad: bool, shift_grad: bool, prelu_grad: bool,
) -> Spec:  # fmt: skip
    kind = Norm.of(norm, groups, training, activation)._replace(per_sample=per_sample)
    require(input or not (training or weight_grad))
    input, residual = input or output or grad, output or residual  # a stand-in's values go unused
    inputs = Tensors(
        input, residual, grad, weight, bias, None, None, shift, prelu, signs, statistics
    )
    validate(kind, input, (weight, bias, prelu), others=(grad, residual, shift, signs, statistics))
    _check_extras(kind, inputs)
    wide = accumulation_type(input.dtype)
    require(all(t.shape == input.shape for t in (grad, residual) if t))
    require((statistics.shape, statistics.dtype) == (statistics_shape(kind, input.shape), wide))

    dx = Signature(input.shape, preserved(input), input.dtype)
    shape = input.shape[0 if per_sample else 1 : 2]
    passes_through = residual_grad and activation is None
    outputs = Tensors(
        out=dx if input_grad or shift_grad else None,
        dweight=layout.dense(shape, weight.dtype) if weight and weight_grad else None,
        dbias=layout.dense(shape, bias_dtype or wide) if bias_grad else None,
        dprelu=layout.dense(shape, prelu.dtype) if prelu and prelu_grad else None,
    )
    if residual_dtype and residual_grad and not passes_through:
        outputs = outputs._replace(dresidual=dx._replace(dtype=residual_dtype))
    return Spec(
        kind,
        "backward",
        inputs,
        outputs,
        returns=(
            "out" if input_grad else None, "dweight", "dbias",
            "dy" if passes_through else "dresidual", "out" if shift_grad else None, "dprelu",
        ),
        scalars=Scalars(negative_slope=negative_slope),
        from_output=output is not None,
        statistics="packed",
    )  # fmt: skip
