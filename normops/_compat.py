"""Every private name of torch that normops uses, and every version test, each with its reason."""

import contextlib
import functools
import operator
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame, guards
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map

_C: Any = torch._C


def release_of(version: str) -> tuple[int, ...]:
    """A nightly or a source build counts as the release that it leads up to."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


# Stock's CUDA GroupNorm returns contiguous tensors before this release, and channels last since.
GROUP_NORM_KEEPS_LAYOUT = release_of(torch.__version__) >= (2, 15)
# Before this release, `group_norm` copies its input to the result's layout, and saves that copy.
GROUP_NORM_COPIES = release_of(torch.__version__) < (2, 14)
# Stock's CUDA backward of a padded `avg_pool2d` ignores the padding in channels last.
PADDED_POOL_IS_WRONG = release_of(torch.__version__) < (2, 15)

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
no_subclass_hooks = _C.DisableTorchFunctionSubclass
no_dispatch_modes = _disable_current_modes
below_autograd = _C._AutoDispatchBelowAutograd
privateuse1_name = _C._get_privateuse1_backend_name
foreach_copy, foreach_add = torch._foreach_copy_, torch._foreach_add_
dispatch_table = _C._dispatch_dump
version_of = operator.attrgetter("_version")
has_dispatch_mode = _C._len_torch_dispatch_stack
DispatchKey, DispatchKeySet = _C.DispatchKey, _C.DispatchKeySet


def tensor_guards(
    tensors: Sequence[Tensor], sizes: Any = None, strides: Any = None
) -> Callable[..., bool]:
    """Return Dynamo's check, in C++, that other tensors are distinct and are like these.

    It compares types, dtypes, devices, dispatch keys, `requires_grad`, sizes and strides. A None
    in the given `sizes` or `strides` matches any value.
    """
    sizes = list(sizes or (list(Tensor.size(tensor)) for tensor in tensors))
    strides = list(strides or (list(Tensor.stride(tensor)) for tensor in tensors))
    return guards.TensorGuards(
        *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
    ).check


def fast_apply(function: Any) -> Any:
    """`Function.apply` adds only checks for torch.func to its base class's."""
    return super(torch.autograd.Function, function).apply


def with_history_of(source: Tensor, values: Tensor) -> Tensor:
    """Return a tensor with these values, whose gradient goes to `source`. It launches nothing."""
    alias = torch.ops.aten._unsafe_view.default(source, source.shape)  # It has its own version.
    alias.data = values
    return alias


# The dispatcher


def arguments_of(op: Any) -> list[Any]:
    return op._schema.arguments


def has_kernel(op: Any, key: str) -> bool:
    """Return whether the op has a kernel of its own at this key. A fallback does not count."""
    return _C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def is_callable_at(op: Any, key: str) -> bool:
    return _C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), key)


def python_registration(op: Any, key: str) -> set[str]:
    """Return `torch.library`'s record of a Python kernel at this key, if there is such a kernel.

    The records themselves can be lost: a `Library` drops its own again when it is collected.
    """
    place = re.search(
        rf"^{key}: registered at (.*):\d+ ::", dispatch_table(op.name()), re.MULTILINE
    )
    found = place and not place[1].endswith((".cpp", ".cc", ".cu", ".h", "normops"))
    return {f"{op.name().replace('::', '/')}/{key}"} if found else set()


def destroy(library: Any, replaced: Iterable[str] = ()) -> None:
    """Remove a library's kernels now, and restore the records of the kernels that they replaced."""
    library._destroy()
    library._op_impls.clear()
    torch.library._impls.update(replaced)


def forget_dispatch(op: Any) -> None:
    """Tracing resolves keys through this cache, and a stale entry drops gradients silently."""
    op._dispatch_cache.clear()


# Modes, transforms and tracing

transforms_are_active = _C._are_functorch_transforms_active


def has_tangent(tensors: Sequence[Tensor | None]) -> bool:
    return forward_ad._current_level >= 0 and any(
        t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors
    )


def keys_of(tensor: Tensor) -> int:
    return _C._dispatch_keys(tensor).raw_repr()


def is_traced(tensor: Any) -> bool:
    """Return whether the value stands for an ordinary tensor in a trace."""
    return type(tensor) in (FakeTensor, FunctionalTensor)


def tracing_mode_is_active() -> bool:
    """Return whether a mode of PyTorch's records or fakes ops. A user's only watches them."""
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


# Collectives. Unlike the public ones, these ops can be traced, and they know a group by its name.

SYNC_FUNCTION: Any = torch.nn.modules._functions.SyncBatchNorm
# This is the unbound class method. Torch 2.11 has it in Python, and torch 2.16 in C.
_apply = vars(torch.autograd.Function)["apply"]
FUNCTION_APPLY = getattr(_apply, "__func__", _apply)


def group_named(name: str) -> Any:
    return _C._distributed_c10d._resolve_process_group(name)


def all_gather(tensor: Tensor, group: str) -> Tensor:
    """In gloo this op crashes on a GPU's tensor. gloo's other ops go through the host as well."""
    members = group_named(group)
    own = tensor.cpu() if members._get_backend(tensor.device).name() == "gloo" else tensor
    rows = _collective("all_gather_into_tensor", own.unsqueeze(0), members.size(), group)
    return rows.to(tensor.device)


def all_reduce(tensor: Tensor, group: str) -> Tensor:
    return _collective("all_reduce", tensor.contiguous(), "sum", group)


def _collective(name: str, *args: Any) -> Tensor:
    """Our own nodes have the derivatives. The ops' autograd kernels are Python, and slow."""
    ops = torch.ops._c10d_functional
    with below_autograd():
        return ops.wait_tensor.default(getattr(ops, name).default(*args))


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


def storage_id(tensor: Tensor) -> int:
    """Fake tensors have no addresses to tell aliases by."""
    return tensor.untyped_storage()._cdata


real_storage_id = _C._storage_address  # This is quicker, for real tensors.


def is_higher_order(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def is_pure_op(target: Any) -> bool:
    """Return whether the target is a dispatcher op, and no overload declares a write."""
    if isinstance(target, torch._ops.OpOverloadPacket):
        return all(is_pure_op(getattr(target, name)) for name in target.overloads())
    return isinstance(target, torch._ops.OpOverload) and not target._schema.is_mutable


def is_transform(target: Any) -> bool:
    """Return whether Dynamo puts this target in a graph for torch.func or forward AD."""
    name = f"{getattr(target, '__module__', '')}.{getattr(target, '__name__', '')}"
    return "_functorch" in name or "_dual" in name


@contextlib.contextmanager
def before_inductor(prepare: Callable[[Any], None]) -> Iterator[None]:
    """In this context, `torch.compile`'s default backend passes each graph to `prepare` first.

    The exception is a graph that Inductor turns into C++, which must run without Python.
    """
    backend: Any = torch._TorchCompileInductorWrapper
    compile_graph, is_open = backend.__call__, True

    @functools.wraps(compile_graph)
    def prepare_and_compile(self: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        from torch._inductor import config

        is_default = type(self) is backend
        if is_open and is_default and not self.config.get("cpp_wrapper", config.cpp_wrapper):
            prepare(module)
        return compile_graph(self, module, *args, **kwargs)

    backend.__call__ = prepare_and_compile
    try:
        yield
    finally:
        is_open = False
        # If another library has wrapped ours since, removing ours would remove theirs too.
        if backend.__call__ is prepare_and_compile:
            backend.__call__ = compile_graph


def layer_of(node: Any) -> str:
    """Return the path of the module that made a node, in Dynamo's graph or in our tracer's."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()] or [""]
    plain = re.sub(r"(\._modules)?\['?([^]']+)'?\]", r".\2", paths[-1])
    return node.meta.get("layer") or (plain.partition(".")[2].removeprefix("self").lstrip("."))


def undo_inlining(graph: Any) -> None:
    """Dynamo traces into `F.pad`, and leaves calls of the telemetry that modules make."""
    for node in list(graph.nodes):
        if node.target is _C._nn.pad:
            node.target = torch.nn.functional.pad
        elif node.target is _C._log_api_usage_once and not node.users:
            graph.erase_node(node)


def inductor(module: Any, inputs: Any, mode: str | None, options: dict[str, Any] | None) -> Any:
    """Do what `torch.compile`'s default backend does. Importing Inductor takes seconds."""
    from torch._inductor import list_mode_options
    from torch._inductor.compile_fx import compile_fx

    patches = list_mode_options(mode or "default") | (options or {})
    return compile_fx(module, inputs, config_patches=patches)


# The tracer of `fuse`. SymPy takes a second to import, so the functions that need it import it.

OP_TYPES = torch._ops.OpOverload, torch._ops.OpOverloadPacket, torch._ops._OpNamespace
OP_NAMESPACES = _C._VariableFunctions, _C._nn, _C._fft, _C._linalg, _C._special
OP_MODULES = "torch", *(each.__name__ for each in OP_NAMESPACES[1:])
HAS_TORCH_FUNCTION = (
    _C._has_torch_function, _C._has_torch_function_unary, _C._has_torch_function_variadic,
)  # fmt: skip
SETTINGS = (
    _C._is_tracing, _C._get_tracing_state, _C._get_cudnn_enabled, _C._get_deterministic_algorithms,
    _C._are_functorch_transforms_active, _C._is_any_autocast_enabled, privateuse1_name,
)  # fmt: skip
set_grad_enabled, log_api_usage = _C._set_grad_enabled, _C._log_api_usage_once
weight_norm = torch._weight_norm
has_function_mode = _C._is_torch_function_mode_enabled


def op_settings() -> tuple[Any, ...]:
    """Return the settings, other than the grad mode, that can change what an op returns."""
    devices = ("cuda", "cpu", privateuse1_name()) if _C._is_any_autocast_enabled() else ()
    return (
        [(torch.is_autocast_enabled(each), torch.get_autocast_dtype(each)) for each in devices],
        has_function_mode() and torch.get_default_device(),
        torch.cuda.is_initialized() and current_device(),
        torch.is_inference_mode_enabled(),
        _C._get_cudnn_enabled(),
        _C._get_flash_sdp_enabled(),
        _C._get_mem_efficient_sdp_enabled(),
        _C._get_cudnn_sdp_enabled(),
    )


def is_aten_op(value: Any) -> bool:
    if type(value) is torch._ops.OpOverloadPacket:
        return value._qualified_op_name.startswith("aten::")
    return type(value) is torch._ops.OpOverload and value.namespace == "aten"


def is_dynamos_tag(function: Any) -> bool:
    """Once Dynamo has run, each new module calls this function, which only Dynamo reads from."""
    tracker = getattr(sys.modules.get("torch._dynamo.mutation_guard"), "GenerationTracker", None)
    return tracker is not None and function is tracker.tag.__func__


def is_torchs(method: Any) -> bool:
    """Return whether a method of Tensor is torch's own, and no replacement."""
    return method.__globals__ is vars(torch._tensor)


def is_dense_backend(tensor: Tensor) -> bool:
    special = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
    return tensor.layout == torch.strided and not special and _C._has_storage(tensor)


def fake_mode() -> Any:
    """Return a mode in which an op fails if its result's shape depends on a tensor's values."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    sizes = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
    return FakeTensorMode(allow_fallback_kernels=False, shape_env=sizes)


def new_symbol(mode: Any, name: str, value: int, is_size: bool) -> Any:
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    sizes = mode.shape_env
    create = sizes.create_symbol if is_size else sizes.create_unspecified_symbol
    return sizes.create_symintnode(
        create(value, ConstantSource(name), DimDynamic.DYNAMIC), hint=value
    )


def hint(size: Any) -> int:
    """Return the value that a size had when it was traced. Unlike `int`, this adds no guard."""
    node: Any = size.node if isinstance(size, torch.SymInt) else None
    return size if node is None else node.hint


def are_same_size(first: Any, second: Any) -> bool:
    """Compare without a guard. A stride has max(1, size) for a size, in case that is zero."""
    import sympy
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    def plain(size: Any) -> Any:
        return size.node.expr.replace(
            lambda e: type(e).__name__ == "Max" and len(e.args) == 2 and e.args[0] == 1,
            lambda e: e.args[1],
        )

    both_symbolic = isinstance(first, torch.SymInt) and isinstance(second, torch.SymInt)
    return statically_known_true(first == second) or (
        both_symbolic
        and hint(first) == hint(second)
        and sympy.expand(plain(first) - plain(second)) == 0
    )


def simplified(number: Any) -> Any:
    """Return a symbolic number as a constant, if the guards so far fix its value."""
    return number.node.hint if number.node.expr.is_number else number


def printed(value: Any) -> str:
    """Return Python source for a number, which may be symbolic, or for a SymPy expression."""
    from torch.utils._sympy.printers import PythonPrinter

    return PythonPrinter().doprint(value.node.expr if hasattr(value, "node") else value)


def symbolic_functions() -> dict[str, Any]:
    """Return the globals that `printed` source needs."""
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

    return dict(SYMPY_INTERP)


def symbolic_guards(mode: Any) -> list[str]:
    return [printed(guard.expr) for guard in mode.shape_env.guards]


# Many composite ops keep symbolic sizes only in their Python forms, which this context selects.
python_composites = _C._EnablePythonDispatcher


def _for_real(function: Any, args: Any, kwargs: Any) -> Tensor:
    """Call the function with tensors of ones in place of the fake ones."""

    def real(each: Any) -> Any:
        if isinstance(each, Tensor):
            shape, strides = tree_map(real, (tuple(each.shape), each.stride()))
            ones = torch.empty_strided(shape, strides, dtype=each.dtype, device=each.device)
            return ones.fill_(1)
        return each.node.hint if isinstance(each, torch.SymInt | torch.SymFloat) else each

    with _disable_current_modes():
        return function(*tree_map(real, args), **tree_map(real, kwargs))


def interpolated(function: Any, args: Any, kwargs: Any) -> Tensor:
    """Interpolate a fake tensor. Only the real op shows the result's dtype and layout."""
    with python_composites():
        fake = function(*args, **kwargs)
    result = _for_real(function, args, kwargs)
    return fake.to(result.dtype, memory_format=torch._prims_common.suggest_memory_format(result))


_UNTAGGED = re.compile(
    r"aten::(_prelu_kernel|leaky_relu|hardswish|log_sigmoid_forward|glu|floor_divide)\b"
)


def _is_pointwise(op: Any) -> bool:
    """Some ops lay their result out as a pointwise op does, but lack the tag."""
    return torch.Tag.pointwise in op.tags or bool(_UNTAGGED.match(op.name()))


def _with_real_strides(op: Any, args: Any, kwargs: Any) -> Any:
    """Ask the real op for its result's layout, unless all its tensors are plainly contiguous.

    A pointwise op's fake errs only on a dimension of size 1, from which later ops infer a format.
    """
    results = op(*args, **kwargs)
    fake = results[0] if isinstance(results, tuple) else results
    tensors = [t for t in tree_leaves((args, fake)) if type(t) is FakeTensor and t.dim() in (4, 5)]
    # A batch of one matters only where its stride is not the largest.
    sizes = (size for t in tensors for size in t.shape[_order(t)[0] == 0 :])
    may_err = not _is_pointwise(op) or 1 in map(hint, sizes)
    is_plain = all(_order(t) == sorted(_order(t)) for t in tensors)
    if is_plain or not may_err or tensors[-1] is not fake:
        return results
    real = tree_leaves(_for_real(op, args, kwargs))[0]
    if real.stride() != tuple(map(hint, fake.stride())):
        fake = torch.empty_permuted(fake.shape, _order(real), dtype=fake.dtype, device=fake.device)
    return (fake, *results[1:]) if isinstance(results, tuple) else fake


def _group_norm(x: Tensor, *args: Any) -> Any:
    """The fake op gives a batch of one another stride than the real op does."""
    y, *statistics = torch.ops.aten.native_group_norm.default(x, *args)
    keeps = GROUP_NORM_KEEPS_LAYOUT or not x.is_cuda
    layout = torch._prims_common.suggest_memory_format(x) if keeps else torch.contiguous_format
    return torch.empty_like(y, memory_format=layout), *statistics


def _viewed(source: Tensor, shape: Any) -> Tensor:
    """View a fake tensor with the strides that a real view gives its dimensions of size 1."""
    fake = torch.ops.aten.view.default(source, shape)
    hints = ([*map(hint, each)] for each in (source.shape, source.stride(), fake.shape))
    with _disable_current_modes(), _C._DisablePythonDispatcher():
        real = torch.empty_strided(next(hints), next(hints), device="meta").view(next(hints))
    if real.stride() == tuple(map(hint, fake.stride())):
        return fake
    extents = map(operator.mul, fake.shape, fake.stride())
    known = {hint(each): each for each in (*source.stride(), *extents)}
    pairs = zip(fake.stride(), real.stride(), strict=True)
    return fake.as_strided(fake.shape, [a if hint(a) == b else known.get(b, a) for a, b in pairs])


def _order(tensor: Tensor) -> list[int]:
    sizes, strides = ([*map(hint, each)] for each in (tensor.shape, tensor.stride()))
    return sorted(range(len(sizes)), key=lambda dim: (-strides[dim], sizes[dim] == 1))


_INFERS_A_FORMAT = re.compile(
    r"aten::(cat|convolution|flip|pixel_\w+|_to_copy|native_layer_norm|_fused_rms_norm|\w+_pad\w+)$"
)


class watching_ops(TorchDispatchMode):
    """This mode shows each ATen op to a function, and corrects the strides of fake results."""

    def __init__(self, watch: Callable[[Any, dict[str, Any]], None]) -> None:
        super().__init__()
        self.watch = watch

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = {each.name: each.default_value for each in arguments_of(op)}
        self.watch(op, named | dict(zip(named, args, strict=False)) | (kwargs or {}))
        draws = torch.Tag.nondeterministic_seeded in op.tags
        if op is torch.ops.aten.view.default:
            return _viewed(*args)
        if op is torch.ops.aten.native_group_norm.default:
            return _group_norm(*args)
        infers = _is_pointwise(op) or _INFERS_A_FORMAT.match(op.name())
        if infers and is_pure_op(op) and not draws:
            return _with_real_strides(op, args, kwargs or {})
        return op(*args, **(kwargs or {}))


# Modules

MODULE_CALL, STOCK_CALL = torch.nn.Module.__call__, torch.nn.Module._call_impl
CALL_OVERRIDE = "_compiled_call_impl"
HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_hooks_of = operator.attrgetter(*HOOKS)


def call_override(module: Any) -> Any:
    """Read the slot that `module.compile()` sets. Copies drop it, and Dynamo looks past it."""
    return vars(module).get("_compiled_call_impl")


IGNORED = "__jit_ignored_attributes__"


def override_call(module: Any, function: Any, kind: Any) -> None:
    """TorchScript fails on an override that it is not told to ignore, in a list of this kind."""
    ignored = vars(module)[IGNORED] = kind(sorted({*getattr(module, IGNORED, []), CALL_OVERRIDE}))
    ignored.owner = vars(module)[CALL_OVERRIDE] = function


def restore_call(module: Any) -> None:
    del vars(module)[CALL_OVERRIDE]
    others = [name for name in vars(module).pop(IGNORED, []) if name != CALL_OVERRIDE]
    if others != sorted(getattr(module, IGNORED, [])):
        vars(module)[IGNORED] = others


def running_modules() -> list[Any]:
    """Return the modules that this thread is inside, innermost first.

    A global hook could tell too, but models and `fuse` itself behave differently under one.
    """
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return [frame.f_locals["self"] for frame in frames if frame.f_code is MODULE_CALL.__code__]


def has_own_dispatch(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def calling_module() -> Any:
    """Return the module that is calling its override.

    A module tells its override nothing, and DataParallel's replicas share the original's. So only
    the caller's frame shows which module it is.
    """
    return sys._getframe(2).f_locals["self"]


def stock_call(module: Any, args: Any, kwargs: Any) -> Any:
    """Run the module's hooks and its `forward`."""
    return module._call_impl(*args, **kwargs)


def has_hooks(module: Any) -> bool:
    return any(_hooks_of(module))


def is_watched() -> bool:
    """Return whether a mode or a hook on all modules expects to see stock's calls."""
    if _C._len_torch_dispatch_stack() or torch.nn.modules.module._has_any_global_hook():
        return True
    modes = torch.overrides._get_current_function_mode_stack() if has_function_mode() else []
    return any(type(mode) is not DeviceContext for mode in modes)


def stops_recomputation(error: BaseException) -> bool:
    """A checkpoint raises this once its second pass has made all that backward needs."""
    from torch.utils.checkpoint import _StopRecomputationError

    return isinstance(error, _StopRecomputationError)


def is_being_recorded() -> bool:
    """Return whether a compiler, an exporter or a transform is recording this call."""
    return bool(
        eval_frame.get_eval_frame_callback() is not None
        or torch.compiler.is_compiling()
        or _C._get_tracing_state()
        or _C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


pass_through_dynamo(calling_module)
pass_through_dynamo(stock_call)
pass_through_dynamo(is_being_recorded)
