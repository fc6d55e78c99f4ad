"""The ops of our norms, whose schemas follow from the table of operands and the fields of `Norm`.

Each op is an overload named for the release, because compilers' disk caches know an op by its name
alone. A dtype is passed by name, because AOTInductor in torch 2.11 garbles a ScalarType.
"""

import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .. import _compat
from .._kernels.arguments import Scalars
from .._operands import DIFFERENTIABLE, NAMES, OPERANDS, Saved, Tensors
from .._planner.spec import Norm
from .._version import __version__

library = torch.library.Library("normops", "FRAGMENT")

SCHEMA_TYPES: dict[Any, str] = {int: "int", bool: "bool", str | None: "str?"}  # All else is a str.
OPTIONS = {name: SCHEMA_TYPES.get(kind, "str") for name, kind in Norm.__annotations__.items()}
# Forward reads `per_sample` off the shapes. Backward may not have the tensor that shows it.
FORWARD_OPTIONS = {name: kind for name, kind in OPTIONS.items() if name != "per_sample"}
INPUTS = dict.fromkeys(NAMES, "Tensor?") | {"x": "Tensor"}
# Backward takes these tensors after dy. `out` is y, and `mean` is the packed statistics.
SAVED = *(each.name for each in OPERANDS if each.saved is not Saved.NEVER), "out", "signs", "mean"
# An operand that is not always saved cannot show backward the dtype of its gradient.
DTYPES = tuple(f"{each.name}_dtype" for each in OPERANDS if each.saved is Saved.TO_RECOMPUTE)


class Call(NamedTuple):
    """The arguments of one of the ops, as tensors or as their signatures."""

    tensors: Tensors
    norm: Norm
    scalars: Scalars
    others: Mapping[str, Any] = types.MappingProxyType({})


class Op:
    def __init__(self, name: str, arguments: dict[str, str], results: int, *tags: Any) -> None:
        overload = "v" + __version__.replace(".", "_")
        listed = ", ".join(f"{kind} {name}" for name, kind in arguments.items())
        schema = f"{name}.{overload}({listed}) -> ({', '.join(['Tensor'] * results)})"
        library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
        self.op, self.names = getattr(getattr(torch.ops.normops, name), overload), list(arguments)
        # Each call pays for `arguments`, so the places are worked out here.
        fields = [*Tensors._fields, *Norm._fields, *Scalars._fields]
        self._others = [name for name in self.names if name not in fields]
        self._places = [[*fields, *self._others].index(name) for name in self.names]

    def parse(self, args: Sequence[Any]) -> Call:
        named = dict(zip(self.names, args, strict=True))

        def record(kind: Any) -> Any:
            return kind(**{name: named.pop(name) for name in kind._fields if name in named})

        tensors, norm = record(Tensors), record(Norm)
        norm = norm if "per_sample" in self.names else shaped(norm, tensors)
        return Call(tensors, norm, record(Scalars), named)

    def arguments(self, call: Call) -> list[Any]:
        others = [call.others[name] for name in self._others]
        values = [*call.tensors, *call.norm, *call.scalars, *others]
        return [values[place] for place in self._places]

    def __call__(self, call: Call) -> Any:
        return self.op(*self.arguments(call))


def implement(op: Any, kernel: Callable[..., Any], *keys: str) -> None:
    _compat.hide_from_dynamo(kernel)
    for key in keys:
        library.impl(op, kernel, key)


def shaped(norm: Norm, tensors: Tensors) -> Norm:
    """Fill in whether the weight and the bias differ by sample."""
    if norm.pooled or norm.per_position:
        return norm._replace(per_sample=False)
    matrices = any(t is not None and len(t.shape) == 2 for t in (tensors.weight, tensors.bias))
    return norm._replace(per_sample=matrices)


def has_total(tensors: Tensors) -> bool:
    return tensors.skip is not None or tensors.sum_shift is not None


def wanted(call: Call) -> list[str]:
    """Name the operands whose gradients a backward call asks for."""
    return [o.name for bit, o in enumerate(DIFFERENTIABLE) if call.others["wanted"] >> bit & 1]


def _floats(*names: str) -> dict[str, str]:
    return dict.fromkeys(names, "float")


# `functional` and rewritten graphs call this op. Like `aten::batch_norm` it is a composite, and
# updates its buffers without declaring so. A compiler sees it as `forward` and a few stock ops.
_ARGUMENTS = INPUTS | _floats(*Scalars._fields) | FORWARD_OPTIONS
fused_norm = Op("fused_norm", _ARGUMENTS, 1)
# This is the same op for a call that has a total, which it returns after y.
summed_norm = Op("summed_norm", _ARGUMENTS, 2)
# This one takes the moments of tiles, or the name of a process group whose ranks share theirs.
shared_norm = Op("shared_norm", _ARGUMENTS | {"moments": "Tensor?", "group": "str?"}, 1)

# This op changes nothing, so a compiler may run it twice. It returns y, the total, the packed
# statistics and the bit mask. With `tracks`, it also returns this batch's terms for the two running
# statistics. Without `applies` it leaves y out, for a gather to compute from the statistics.
# It takes any strides, as backward does, so Inductor may keep the layouts that it has chosen.
forward = Op(
    "fused_norm_forward",
    INPUTS | _floats("eps", "negative_slope", "factor") | FORWARD_OPTIONS
    | {"tracks": "bool", "applies": "bool"},
    6,
    torch.Tag.flexible_layout,
)  # fmt: skip

# This op is the derivative of all three. It returns None for each gradient that is not wanted.
backward = Op(
    "fused_norm_backward",
    {"dy": "Tensor"} | dict.fromkeys(SAVED, "Tensor?") | _floats("negative_slope") | OPTIONS
    | dict.fromkeys(DTYPES, "str?") | {"wanted": "int"},
    len(DIFFERENTIABLE),
    torch.Tag.flexible_layout,
)  # fmt: skip
