"""`fuse` and `unfuse`: give each of a model's modules a `Fuser`, or take it away."""

from typing import Any, TypeVar

from torch import nn

from .. import _compat
from .fuser import NORMS, Fuser, fuser_of
from .holders import modules_in

Model = TypeVar("Model")


def fuse(model: Model, *, keep_dtype: bool = False) -> Model:
    """Fuse the model's norms with the ops around them, in place and in eager code.

    Args:
        model: a module, or an object that holds modules, such as a pipeline.
        keep_dtype: under autocast, a residual stream may stay in 16 bits where stock's has 32.
    """
    roots = _roots("fuse", model)
    if not isinstance(keep_dtype, bool):
        raise TypeError(f"keep_dtype must be True or False, not {keep_dtype!r}")
    for root, prefix in roots.items():
        for path, module in root.named_modules(prefix=prefix):
            install(module, keep_dtype, path, picks=root is not model)
    return model


def unfuse(model: Model) -> Model:
    """Undo `fuse`, in place. A model that is not fused stays as it is."""
    for root in _roots("unfuse", model):
        for module in filter(fuser_of, root.modules()):
            _compat.restore_call(module)
    return model


def install(
    module: nn.Module,
    keep_dtype: bool = False,
    path: str = "",
    picks: bool = False,
    has_children: bool = False,
) -> None:
    is_layer = type(module).__module__.startswith("torch.") and not (
        has_children or list(module.children())
    )
    if is_layer and not isinstance(module, NORMS):
        return
    if (current := fuser_of(module)) and (current.keep_dtype, current.picks) == (keep_dtype, picks):
        current.path = path
    elif current or _compat.call_override(module) is None:  # Any other is from `module.compile()`.
        Fuser(module, keep_dtype, path, picks).install()


def _roots(name: str, model: Any) -> dict[nn.Module, str]:
    if not (roots := modules_in(model)):
        kind = type(model).__name__
        raise TypeError(f"{name} takes a torch.nn.Module or an object that holds one, not {kind}")
    return roots
