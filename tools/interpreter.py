"""Spare Triton's interpreter the work that changes no result, and have it sum as a GPU does."""

import dataclasses
from typing import Any

import numpy as np


def tune() -> None:
    """For the rest of the process."""
    from triton.runtime import interpreter  # This import reads TRITON_INTERPRET.

    if not interpreter.triton.knobs.runtime.interpret:
        return
    _share_types(interpreter.tl)

    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    builder, numpy_dtype = interpreter.interpreter_builder, interpreter._get_np_dtype
    patched, dtypes = set[str](), dict[str, Any]()

    def cached_dtype(dtype: Any) -> Any:
        name = dtype.scalar.name
        return dtypes[name] if name in dtypes else dtypes.setdefault(name, numpy_dtype(dtype))

    def patch_once(function: Any) -> Any:
        # It patches `triton.language` anew on every call of a step. Once a launch will do.
        if (package := function.__module__.partition(".")[0]) not in patched:
            patched.add(package)
            return patch(function)

    def launch_afresh(*args: Any, **kwargs: Any) -> Any:
        patched.clear()
        return launch(*args, **kwargs)

    def sum_as_a_tree(self: Any, tensor: Any) -> Any:
        # NumPy adds pairwise only along a contiguous axis, and in series otherwise.
        total = np.moveaxis(tensor.handle.data, self.axis, -1).copy().sum(-1)
        return self.to_tensor(
            np.expand_dims(total, self.axis) if self.keep_dims else total, tensor.dtype
        )

    # It computes a check of each integer op for overflow, and outside debug mode drops the result.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    interpreter._get_np_dtype, interpreter._patch_lang = cached_dtype, patch_once
    interpreter.GridExecutor.__call__, interpreter.ReduceOps.sum = launch_afresh, sum_as_a_tree


def _share_types(tl: Any) -> None:
    """Half of the interpreter's time goes to building the same shapes and types again."""
    make_type, make_tensor = tl.block_type.__init__, tl.tensor.__init__
    types, tensors = dict[Any, Any](), dict[str, Any]()

    def init_type(self: Any, element_ty: Any, shape: Any) -> None:
        if (key := (element_ty.name, *map(int, shape))) not in types:
            make_type(self, element_ty, shape)
            types[key] = vars(self)
        self.__dict__ = types[key]

    def init_tensor(self: Any, handle: Any, type: Any) -> None:
        if type.name not in tensors:
            make_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        self.__dict__ = tensors[type.name] | {"handle": handle}

    tl.block_type.__init__, tl.tensor.__init__ = init_type, init_tensor
