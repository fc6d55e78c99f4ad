"""Turn a call of one of our ops into a spec. The call holds signatures in place of tensors."""

import math
import typing
from typing import Any

from .._activations import ACTIVATIONS
from .._kernels.arguments import Form
from .._operands import (
    COPYABLE,
    DIFFERENTIABLE,
    OPERANDS,
    SUMMANDS,
    Saved,
    Saves,
    Shape,
    Tensors,
    copy_bit,
    present,
)
from .._planner import layout
from .._planner.plan import transposed_in
from .._planner.signs import signs_for
from .._planner.spec import (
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
from .schemas import Call

NORMS = "group_norm", "batch_norm", "instance_norm", "sync_batch_norm", "channel_norm"


def check(call: Call) -> None:
    """Raise Declined unless the kernels take the call."""
    tensors, norm = call.tensors, call.norm
    require(norm.name in NORMS and norm.form in typing.get_args(Form))
    require(norm.activation is None or norm.activation in ACTIVATIONS)
    validate(norm, tensors)
    require(norm.dtype in (None, tensors.x.dtype, accumulation_type(tensors.x.dtype)))
    require(norm.source == "input" or tensors.running_mean or tensors.dy)
    require(not (tensors.shift and schemas.has_total(tensors)))
    if tensors.mask:
        require(not (tensors.prelu or tensors.shift or tensors.scale or schemas.has_total(tensors)))
        # InstanceNorm's running statistics would need a count of the samples that have values.
        require(norm.pooled or not (tensors.running_mean or call.others.get("tracks")))
    if tensors.prelu:
        require(norm.activation == "leaky_relu" and not (norm.per_sample or norm.per_position))


def check_functional(call: Call) -> None:
    """Also decline statistics of a single value, which `torch.nn.functional` rejects."""
    check(call)
    norm, shape = call.norm, call.tensors.x.shape
    if norm.source == "input" and not norm.per_position:
        require(math.prod(shape) > (norm.groups or math.prod(norm.sets(shape))))


def statistics(norm: Norm, x: Signature) -> Signature:
    """Describe the stack of the mean, its rounding error and rstd, of which some may be absent."""
    rows = 1 if norm.form != "centred" else 2 if norm.source == "running" else 3
    return layout.dense((rows, *norm.sets(x.shape)), accumulation_type(x.dtype))


def signs(norm: Norm, x: Signature) -> Maybe:
    return signs_for(norm, x) if norm.saves & Saves.SIGNS else None


def saved_tensors(norm: Norm, has_signs: bool, has_scale: bool = False) -> set[str]:
    """Name the tensors that backward reads. Every autograd node takes its list from here."""
    has_output = bool(norm.saves & Saves.Y)
    reasons = {
        Saved.ALWAYS: True,
        Saved.ON_REQUEST: norm.saves & Saves.X,
        Saved.TO_RECOMPUTE: norm.activation and not (has_signs or has_output),
    }
    operands = {each.name for each in OPERANDS if reasons.get(each.saved)}
    operands |= (
        {"x", "bias"} if has_scale else set()
    )  # The scale's gradient needs the norm's value.
    return operands | {"mean", *["signs"] * has_signs, *["out"] * has_output}


def derivatives(norm: Norm, inputs: Tensors, has_signs: bool) -> tuple[Derivative, ...]:
    """A total has a node of its own, as on stock, so its other readers depend on no weight."""
    saved = saved_tensors(norm, has_signs, inputs.scale is not None)
    sums = [Derivative(None, "total", SUMMANDS, (), ("factor",), ())] * schemas.has_total(inputs)
    source = {"x": "total"} if sums else {}
    copies = {
        each.name: each.copy
        for each in COPYABLE
        if norm.saves & copy_bit(each.name) and each.name in saved and getattr(inputs, each.name)
    }
    unsaved = (getattr(inputs, name.removesuffix("_dtype")) for name in schemas.DTYPES)
    node = Derivative(
        schemas.backward.op,
        "out",
        inputs=tuple(source.get(each.name, each.name) for each in DIFFERENTIABLE),
        saved=tuple((copies | source).get(n, n) if n in saved else None for n in schemas.SAVED),
        scalars=("negative_slope",),
        constants=(*norm, *(like and like.dtype for like in unsaved)),
        copies=tuple((copy, name) for name, copy in copies.items()),
    )
    return *sums, node


def differentiable(call: Call, strides: Strides) -> Spec:
    """Return a spec that gives y alone, in `strides`, and updates the running statistics."""
    inputs, norm, x = call.tensors, call.norm, call.tensors.x
    updates = norm.source == "input" and inputs.running_mean is not None
    y, mask = Signature(x.shape, strides, norm.dtype or x.dtype), signs(norm, x)
    nodes = derivatives(norm, inputs, mask is not None)
    total = y._replace(dtype=x.dtype) if schemas.has_total(inputs) else None
    vectors = {copy: getattr(inputs, name) for copy, name in nodes[-1].copies}
    copies = {copy: layout.dense(like.shape, like.dtype) for copy, like in vectors.items()}
    return Spec(
        norm,
        "forward",
        inputs,
        Tensors(out=y, total=total, mean=statistics(norm, x), signs=mask, **copies),
        returns=("out",),
        scalars=call.scalars,
        statistics="packed",
        running="update" if updates else None,
        # Stock's InstanceNorm marks its buffers as written, and its BatchNorm does not.
        bumps_versions=updates and not norm.pooled,
        # It writes them after it has saved its tensors, but before an activation saves its own.
        updates_last=updates and not norm.pooled and norm.activation is None,
        derivatives=nodes,
        backward=_foreseen_backward,
    )


def _foreseen_backward(forward: Spec) -> Spec:
    node, device = forward.derivatives[-1], forward.inputs.x.device
    outputs = {n: t._replace(slot=0, device=device) for n, t in present(forward.outputs).items()}
    tensors = present(forward.inputs) | outputs
    wanted = sum(1 << bit for bit, name in enumerate(node.inputs) if name in tensors)
    saved = (tensors.get(name) for name in node.saved)
    return backward(outputs["out"], *saved, Scalar(0), *node.constants, wanted)


def in_layout(call: Call, strides: Strides) -> Spec:
    """Return `differentiable`. If x has other strides, backward gets a copy, as in stock."""
    x, spec = call.tensors.x, differentiable(call, strides)
    if layout.has_layout(x, strides):
        return spec
    spared_by = "keep_layout" if layout.is_channels_last(x) else None
    if transposed_in(spec) == ("out",):
        return _with_x_copy(spec._replace(spared_by=spared_by))
    first = strides == layout.contiguous(x.shape)
    copy = call.tensors._replace(x=x._replace(strides=strides, aligned=True))
    return differentiable(call._replace(tensors=copy), strides)._replace(
        relayout="contiguous_format" if first else CHANNELS_LAST[len(x.shape)], spared_by=spared_by
    )


def _with_x_copy(spec: Spec) -> Spec:
    """Apply transposes x as it does y. To save x itself would forbid the caller to change it."""
    (node,), y = spec.derivatives, spec.outputs.out
    saved = tuple("x_copy" if name == "x" else name for name in node.saved)
    return spec._replace(
        outputs=spec.outputs._replace(x_copy=y._replace(dtype=spec.inputs.x.dtype)),
        derivatives=(node._replace(saved=saved, copies=(*node.copies, ("x_copy", "x"))),),
        untracked=spec._replace(backward=None),
    )


def fused_norm(*args: Any) -> Spec:
    check_functional(call := schemas.fused_norm.parse(args))
    return differentiable(call, preserved(call.tensors.x))


def summed_norm(*args: Any) -> Spec:
    return fused_norm(*args)._replace(returns=("out", "total"))


def forward(*args: Any) -> Spec:
    check(call := schemas.forward.parse(args))
    norm, x, tracks = call.norm, call.tensors.x, call.others["tracks"]
    require(norm.source != "input" or call.tensors.running_mean is None)
    require(not tracks or (norm.source == "input" and norm.width(x.shape[1]) == 1))
    spec = differentiable(call, preserved(x))
    term = layout.dense(x.shape[1:2], accumulation_type(x.dtype)) if tracks else None
    y = spec.outputs.out if call.others["applies"] else None
    require(y or norm.source == "input")
    terms = ("running_mean", "running_var") if tracks else (None, None)
    return spec._replace(
        outputs=spec.outputs._replace(out=y, running_mean=term, running_var=term),
        returns=("out", "total", "mean", "signs", *terms),
        derivatives=spec.derivatives if y else (),
        backward=spec.backward if y else None,
        running="store" if tracks else None,
    )


def with_stand_ins(call: Call) -> Call:
    """Fill in an x that was not saved, whose values then go unused. Pass y as the residual."""
    tensors = call.tensors
    x = next(each for each in (tensors.x, tensors.out, tensors.dy) if each is not None)
    residual = tensors.residual if tensors.out is None else tensors.out
    return call._replace(tensors=tensors._replace(x=x, residual=residual))


def gradient_fields(call: Call) -> dict[str, Any]:
    """Map each operand whose gradient is wanted to the field of `Tensors` that will hold it."""
    wanted = schemas.wanted(call)
    fields = {each.name: each.gradient for each in DIFFERENTIABLE if each.name in wanted}
    is_plain = call.norm.activation is None and call.tensors.mask is None
    passes_through = is_plain and "residual" in fields
    return fields | ({"residual": "dy"} if passes_through else {})


def gradients(call: Call) -> dict[str, Signature]:
    """Describe each wanted gradient, by its operand's name, for a call with stand-ins."""
    x, wanted, described = call.tensors.x, schemas.wanted(call), {}
    for operand in (each for each in DIFFERENTIABLE if each.name in wanted):
        like = x if operand.gradient == "out" else getattr(call.tensors, operand.name)
        dtype = call.others.get(f"{operand.name}_dtype") or like.dtype
        if operand.shape is Shape.FULL or operand.gradient == "out":
            described[operand.name] = Signature(x.shape, x.strides, dtype)
        else:
            by_sample = call.norm.per_sample and operand.shape is Shape.AFFINE
            described[operand.name] = layout.dense(x.shape[0 if by_sample else 1 : 2], dtype)
    return described


def backward(*args: Any) -> Spec:
    given = schemas.backward.parse(args)
    norm, call = given.norm, with_stand_ins(given)
    inputs, x = call.tensors._replace(out=None), call.tensors.x
    require(given.tensors.x or not (norm.source == "input" or "weight" in schemas.wanted(given)))
    # y stands in the residual's place, but follows other rules.
    check(
        call._replace(
            tensors=inputs._replace(residual=given.tensors.residual), norm=norm._replace(dtype=None)
        )
    )
    require(all(each.shape == x.shape for each in (inputs.dy, inputs.residual) if each))
    packed = statistics(norm, x)
    require(inputs.mean and (inputs.mean.shape, inputs.mean.dtype) == (packed.shape, packed.dtype))

    described = gradients(
        call._replace(tensors=inputs._replace(x=x._replace(strides=preserved(x))))
    )
    returns = gradient_fields(call)
    return Spec(
        norm,
        "backward",
        inputs,
        Tensors(**{field: described[name] for name, field in returns.items() if field != "dy"}),
        returns=tuple(returns.get(each.name) for each in DIFFERENTIABLE),
        scalars=call.scalars,
        from_output=given.tensors.out is not None,
        statistics="packed",
    )
