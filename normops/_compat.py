"""Every private name of torch that normops uses, and every version test, each with its reason."""

import contextlib
import functools
import re
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame, guards
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map

_C: Any = torch._C

# Stock's CUDA GroupNorm returns contiguous tensors before this release, and channels last since.
GROUP_NORM_KEEPS_LAYOUT = torch.__version__ >= "2.15.0a0"

_HAS_EXPORTING_FLAG = hasattr(torch.compiler, "_is_exporting_flag")

# What C++ that is built against this torch must agree with it on.
ABI_FLAG = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"

# The public forms of these take microseconds, which every call would pay.
current_device: Any = getattr(_C, "_cuda_getDevice", None)
current_raw_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)
empty_strided_cuda = guards._empty_strided_cuda  # type: ignore[attr-defined]
any_requires_grad = _C._any_requires_grad

# These have no public form.
no_torch_function = _C.DisableTorchFunction
no_dispatch_modes = _disable_current_modes
below_autograd = _C._AutoDispatchBelowAutograd
privateuse1_name = _C._get_privateuse1_backend_name
foreach_copy = torch._foreach_copy_
dispatch_table = _C._dispatch_dump
DispatchKey, DispatchKeySet = _C.DispatchKey, _C.DispatchKeySet


def tensor_guards(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Dynamo's check, in C++, that other tensors have these types, dtypes, shapes and strides."""
    sizes: Any = [list(Tensor.size(tensor)) for tensor in tensors]
    strides: Any = [list(Tensor.stride(tensor)) for tensor in tensors]
    return guards.TensorGuards(
        *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
    ).check


def fast_apply(function: Any) -> Any:
    """`Function.apply` adds only checks for torch.func to its base class's."""
    return super(torch.autograd.Function, function).apply


# The dispatcher


def arguments_of(op: Any) -> list[Any]:
    return op._schema.arguments


def has_kernel(op: Any, key: str) -> bool:
    """One of its own, not a fallback."""
    return _C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def is_callable_at(op: Any, key: str) -> bool:
    return _C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), key)


def python_registration(op: Any, key: str) -> set[str]:
    """`torch.library`'s record of a Python kernel there, if there is one.

    The records themselves can be lost: a `Library` drops its own again when it is collected.
    """
    place = re.search(
        rf"^{key}: registered at (.*):\d+ ::", dispatch_table(op.name()), re.MULTILINE
    )
    found = place and not place[1].endswith((".cpp", ".cc", ".cu", ".h", "normops"))
    return {f"{op.name().replace('::', '/')}/{key}"} if found else set()


def destroy(library: Any, replaced: Iterable[str] = ()) -> None:
    """The public way is to wait for garbage collection. It drops the records that we replaced."""
    library._destroy()
    library._op_impls.clear()
    torch.library._impls.update(replaced)


def forget_dispatch(op: Any) -> None:
    """Tracing resolves keys through this cache, and a stale entry drops gradients silently."""
    op._dispatch_cache.clear()


# Modes, transforms and tracing


def has_tangent(tensors: Sequence[Tensor | None]) -> bool:
    return forward_ad._current_level >= 0 and any(
        t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors
    )


def keys_of(tensor: Tensor) -> int:
    return _C._dispatch_keys(tensor).raw_repr()


def is_traced(tensor: Any) -> bool:
    """Whether it stands for an ordinary tensor while a compiler traces."""
    return type(tensor) in (FakeTensor, FunctionalTensor)


def tracing_mode_is_active() -> bool:
    """PyTorch's own dispatch modes, which record or fake ops. A user's modes only watch them."""
    keys = _C._TorchDispatchModeKey.__members__.values()
    return any(_C._get_dispatch_mode(key) is not None for key in keys)


def is_exporting() -> bool:
    """Dynamo in torch 2.11 reads the public function as True under `torch.compile` as well."""
    if _HAS_EXPORTING_FLAG:
        return torch.compiler._is_exporting_flag  # type: ignore[attr-defined, unused-ignore]
    return torch.compiler.is_exporting()


def in_torch_compile() -> bool:
    """Unlike `torch.compiler.is_compiling`, this holds inside kernels, and not for export."""
    return TracingContext.try_get() is not None and not is_exporting()


def in_backward() -> bool:
    return _C._current_graph_task_id() != -1


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Keep our own bookkeeping ops from modes, which may count on seeing the same ops twice."""
    with _C.DisableTorchFunction(), _C._DisableTorchDispatch(), _C._DisableFuncTorch():
        yield


# Dynamo and Inductor


def hide_from_dynamo(function: Any) -> None:
    """Dynamo would trace a kernel that runs eagerly inside a compiled region.

    Unlike `torch.compiler.disable`, marking its code costs a call nothing.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


def pass_through_dynamo(function: Any) -> None:
    """Dynamo skips this function, and still compiles what it calls."""
    actions = eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(*actions))


def run_compiled(function: Any, *args: Any) -> Any:
    """What Dynamo has made of the function if its guards pass, and else the function itself."""
    outer = eval_frame.set_eval_frame(False)
    try:
        return function(*args)
    finally:
        eval_frame.set_eval_frame(outer)


def is_compiled(function: Any) -> bool:
    return bool(eval_frame._debug_get_cache_entry_list(function.__code__))


def settings_for_eager_graphs() -> Any:
    """A context in which Dynamo guards all that it reads, and changes as little as it can."""
    return torch._dynamo.config.patch(
        skip_nnmodule_hook_guards=False,
        skip_fsdp_guards=False,
        skip_tensor_guards_with_matching_dict_tags=False,  # `.to()` changes parameters in place
        use_recursive_dict_tags_for_guards=False,
        specialize_float=True,
        trace_numpy=False,
        optimize_ddp=False,  # an eager backward overlaps with communication as it is
        suppress_errors=False,
    )


@contextlib.contextmanager
def faithful_tracing() -> Iterator[None]:
    """In this context and thread, Dynamo fails where its code would not do what Python does.

    It would trace past `functools.lru_cache`, and freeze the draws of a `random.Random`. It also
    gets an interpolation's real dtype and layout.
    """
    from unittest import mock

    from torch._dynamo import utils
    from torch._dynamo.variables.functions import WrapperUserFunctionVariable as Wrapper
    from torch._dynamo.variables.misc import RandomVariable

    call, create, thread = Wrapper.call_function, RandomVariable.__init__, threading.get_ident()
    run_node = utils.run_node

    def run_as_eager(tracer: Any, node: Any, args: Any, kwargs: Any, module: Any) -> Any:
        result = run_node(tracer, node, args, kwargs, module)
        name = getattr(node.target, "__name__", "")
        if re.match("interpolate|_?upsample", name) and threading.get_ident() == thread:
            return _like_the_real_op(result, node.target, args, kwargs)
        return result

    def call_unless_cached(self: Any, *args: Any) -> Any:
        result = call(self, *args)
        if hasattr(self.wrapper_obj, "cache_info") and threading.get_ident() == thread:
            constant = result.as_python_constant() if result.is_python_constant() else []
            if not isinstance(constant, Hashable):  # an immutable one may as well be made anew
                raise NotImplementedError(f"{self.wrapper_obj.__name__} caches its result")
        return result

    def create_elsewhere(*args: Any, **kwargs: Any) -> None:
        if threading.get_ident() == thread:
            raise NotImplementedError("it draws from a random.Random")
        create(*args, **kwargs)

    with (
        mock.patch.object(Wrapper, "call_function", call_unless_cached),
        mock.patch.object(RandomVariable, "__init__", create_elsewhere),
        mock.patch.object(utils, "run_node", run_as_eager),
    ):
        yield


def _like_the_real_op(fake: Tensor, op: Any, args: Any, kwargs: Any) -> Tensor:
    """A fake interpolation is decomposed ahead of autocast, and may choose another layout."""

    def real(each: Any) -> Any:
        if isinstance(each, Tensor):
            shape, strides = tree_map(real, (tuple(each.shape), each.stride()))
            return torch.empty_strided(shape, strides, dtype=each.dtype, device=each.device)
        return each.node.hint if isinstance(each, torch.SymInt | torch.SymFloat) else each

    with _disable_current_modes(), _C._DisablePythonDispatcher():
        result = op(*tree_map(real, args), **tree_map(real, kwargs))
    return fake.to(result.dtype, memory_format=torch._prims_common.suggest_memory_format(result))


def storage_id(tensor: Tensor) -> int:
    """Fake tensors have no addresses to tell aliases by."""
    return tensor.untyped_storage()._cdata


def is_higher_order(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def is_pure_op(target: Any) -> bool:
    """Whether it is a dispatcher op, none of whose overloads is declared to write."""
    if isinstance(target, torch._ops.OpOverloadPacket):
        return all(is_pure_op(getattr(target, name)) for name in target.overloads())
    return isinstance(target, torch._ops.OpOverload) and not target._schema.is_mutable


def is_transform(target: Any) -> bool:
    """Whether Dynamo puts it in a graph for torch.func or forward AD."""
    name = f"{getattr(target, '__module__', '')}.{getattr(target, '__name__', '')}"
    return "_functorch" in name or "_dual" in name


def before_inductor(prepare: Callable[[Any], None]) -> None:
    """Have `torch.compile`'s default backend pass each graph to `prepare` first.

    Not where Inductor makes C++ of it, as AOTInductor does, which must run without Python.
    """
    backend: Any = torch._TorchCompileInductorWrapper
    compile_graph = backend.__call__

    @functools.wraps(compile_graph)
    def prepare_and_compile(self: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        from torch._inductor import config

        if type(self) is backend and not self.config.get("cpp_wrapper", config.cpp_wrapper):
            prepare(module)
        return compile_graph(self, module, *args, **kwargs)

    backend.__call__ = prepare_and_compile


def inductor(module: Any, inputs: Any, mode: str | None, options: dict[str, Any] | None) -> Any:
    """What `torch.compile`'s default backend does. Importing Inductor takes seconds."""
    from torch._inductor import list_mode_options
    from torch._inductor.compile_fx import compile_fx

    patches = list_mode_options(mode or "default") | (options or {})
    return compile_fx(module, inputs, config_patches=patches)


# Modules


def call_override(module: Any) -> Any:
    """What `module.compile()` sets. Copies and pickles drop it, and Dynamo looks past it."""
    return vars(module).get("_compiled_call_impl")


def override_call(module: Any, function: Any) -> None:
    ignored = getattr(module, "__jit_ignored_attributes__", [])  # or TorchScript fails on its type
    vars(module)["__jit_ignored_attributes__"] = sorted({*ignored, "_compiled_call_impl"})
    vars(module)["_compiled_call_impl"] = function


def calling_module() -> Any:
    """For an override, which is not told whose it is."""
    return sys._getframe(2).f_locals["self"]


def stock_call(module: Any, args: Any, kwargs: Any) -> Any:
    """`forward` between the hooks."""
    return module._call_impl(*args, **kwargs)


def has_hooks(module: Any) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def is_watched() -> bool:
    """Whether a dispatch mode or a hook on all modules expects to see stock's calls."""
    return bool(_C._len_torch_dispatch_stack() or torch.nn.modules.module._has_any_global_hook())


def is_being_recorded() -> bool:
    """By a compiler, an exporter or a transform."""
    return bool(
        eval_frame.get_eval_frame_callback() is not None
        or torch.compiler.is_compiling()
        or _C._get_tracing_state()
        or _C._are_functorch_transforms_active()
    )


pass_through_dynamo(calling_module)
pass_through_dynamo(stock_call)
pass_through_dynamo(is_being_recorded)
