"""The tracer computes what Python computes, guards what it reads, and refuses all else."""

import collections
import contextlib
import dataclasses
import enum
import functools
import inspect
import math
import os
import random
import threading
import time
import types
import typing
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import normops
from tools import stateful

from .common import DEVICE, enabled, output_of, randn, usage

pytestmark = pytest.mark.usefixtures("served")

F64 = torch.float64


class Module(nn.Module):
    """Its forward is `body(self, silu(norm(x)), *args)`."""

    gain = 2.0

    def __init__(self, body, **attributes):
        super().__init__()
        self.norm, self.body = nn.GroupNorm(2, 4, device=DEVICE, dtype=F64), body
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x, *args):
        return self.body(self, F.silu(self.norm(x)), *args)

    def helper(self, h, by=3):
        return h * by


def sample(length=3):
    return randn(2, 4, length, dtype=F64)


def plain(value):
    """Tensors rounded into lists, so that `==` compares whole structures, with their types."""
    if isinstance(value, torch.Tensor):
        return value.double().round(decimals=9).tolist(), value.stride(), value.requires_grad
    if isinstance(value, dict):
        return type(value), [(key, plain(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), list(map(plain, value))
    return type(value), plain(vars(value)) if dataclasses.is_dataclass(value) else value


def run(model, *args):
    """Return the fused model's result, and why it ran its own code, or None."""
    with normops.explain() as report:
        result = model(*args)
    reasons = [row.outcome for row in report.rows if row.op == type(model).__name__]
    return result, reasons[0] if reasons else None


def agrees(model, *args):
    """Return `run`'s reason. The forward must not change state."""
    result, reason = run(model, *args)
    with enabled(ops=[]), torch.overrides.BaseTorchFunctionMode():  # Nothing is fused under it.
        assert plain(result) == plain(model(*args))
    return reason


Pair = collections.namedtuple("Pair", "first second")


class Mode(enum.Enum):
    UP = 1
    DOWN = 2


@dataclasses.dataclass
class Output(collections.OrderedDict):
    sample: typing.Any
    extra: int = 3

    def __post_init__(self):
        for field in dataclasses.fields(self):
            self[field.name] = getattr(self, field.name)


def loops(m, h):
    total, index = 0, 0
    while True:
        index += 1
        if index % 2:
            continue
        if index > 6:
            break
        total = total + h * index
    for a, (b, *c) in zip(range(2), [(1, 2, 3), (4, 5)], strict=True):
        total += a * b + len(c)
    else:
        total -= 1
    return total


def comprehensions(m, h):
    i = 7
    rows = [h * i for i in range(3) if i != 1]
    late = [lambda: k for k in range(2)]  # noqa: B023
    named = {f"k{i:02d}{'x'!r}": row for i, row in enumerate(rows, 1)}
    return named, i, {n % 2 for n in range(5)}, [f() for f in late], tuple(-r for r in rows)


def generators(m, h):
    def inner(n):
        yield from range(n)
        return 5

    def outer():
        last = yield from inner(2)
        yield last

    return sum(h * n for n in outer()), any(n > 9 for n in outer()), next(inner(0), "none")


def calls(m, h):
    count = 0

    def f(a, /, b=2, *rest, c=3, **more):
        nonlocal count
        count += 1
        return a * b + c + len(rest) + len(more)

    options = {"c": 4, "a": 1}
    results = f(h), f(h, 5, 6, **options), f(*[h, 1], c=0), functools.partial(f, h, c=1)(b=3)
    return (
        results,
        count,
        Module.helper(m, h),
        m.helper(h, by=2),
        inspect.signature(f).parameters.keys() == {"a", "b", "rest", "c", "more"},
    )


def operators(m, h):
    h[:, 1:3] = 0.5
    h = h + 0
    h += 1
    a, b = divmod(7, 2)
    numbers = a**b, a << 2, ~a, +a, 1 < a <= 3, a and b, 0 or None, not a, f"{a / 4:.1f}"
    return (-2) ** h.round(), 2 / h, -h @ h.mT, h[..., None][0], h > 1, numbers, h is None


def containers(m, h):
    items = [h, 1]
    items += [2, 3]
    items[1:3] = (4,)
    del items[-1]
    table = dict([("a", h)], z=0) | {"b": 2}
    table.setdefault("c", []).append(table.pop("b"))
    order = sorted([3, 1, 2], key=lambda n: -n)
    return [*items, *reversed(order)], {**table}, 4 in order, "a" in table, items * 2


def objects(m, h):
    pair, out = Pair(h, second=Mode.UP), Output(h)
    kinds = isinstance(h, torch.Tensor | int), isinstance(m.norm.weight, nn.Parameter), type(h)
    return pair, pair.second is Mode.UP, pair.second.value, out, out["extra"], kinds


def modules(m, h):
    layers = nn.ModuleList([m.norm, m.norm])[1:]
    sizes = [p.numel() for p in m.parameters()], hasattr(m, "absent"), getattr(h, "absent", 0)
    return layers[0](h).to(next(m.parameters()).dtype), sizes


@torch.no_grad()
def frozen_sine(h):
    return h.sin()


def blocks(m, h):
    with torch.no_grad(), contextlib.nullcontext():
        frozen = h * 2
        with torch.set_grad_enabled(True):
            live = h * 3
    try:
        h = frozen_sine(h) + h
    finally:
        live = live + 1
    return frozen, live, h


def libraries(m, h):
    import os.path
    from math import sqrt

    values, indices = top = h.max(1)
    scale = sqrt(h.size(-1)) * math.pi * np.sqrt(2) + len(os.path.sep) + torch.finfo(h.dtype).eps
    return top.values * scale, indices, torch.ops.aten.relu(values), torch.cat(h.chunk(2)[::-1])


def sizes(m, h):
    *_, length = h.shape
    half = F.interpolate(h, size=math.ceil(length / 2) + int(length * 1.5))
    return half.view(len(h), -1)[:, : max(length, 3)] / length, h.shape[1:] + h.shape[:1]


@pytest.mark.parametrize(
    "body",
    [loops, comprehensions, generators, calls, operators, containers, objects, modules, blocks, libraries, sizes],
)  # fmt: skip
def test_it_computes_what_python_does(body):
    model = normops.fuse(Module(body))
    for length in (3, 4, 6, 8):
        assert agrees(model, sample(length)) is None
    assert len(model._compiled_call_impl.traces) == (4 if body is libraries else 2)


GLOBAL = 1.0


def with_default(h, by=1.0, *, plus=0.0):
    return h * by + plus


class Derived(Module):
    def helper(self, h):
        return super().helper(h) + 1


# Each has a forward's body, and a change to what that reads.
STATE = {
    "global": (lambda m, h: h * GLOBAL, lambda m, p: p.setitem(globals(), "GLOBAL", 3.0)),
    "builtin": (lambda m, h: h * abs(2), lambda m, p: p.setitem(globals(), "abs", lambda _: 5)),
    "shadowed": (lambda m, h: h * m.gain, lambda m, p: setattr(m, "gain", 4.0)),
    "class": (lambda m, h: h * m.gain, lambda m, p: p.setattr(Module, "gain", 4.0)),
    "subclass": (lambda m, h: h * m.gain, lambda m, p: p.setattr(Derived, "gain", 4.0)),
    "new class": (lambda m, h: m.helper(h), lambda m, p: setattr(m, "__class__", Module)),
    "method": (lambda m, h: m.helper(h), lambda m, p: p.setattr(Module, "helper", lambda m, h: -h)),
    "layer": (lambda m, h: h, lambda m, p: p.setattr(nn.GroupNorm, "forward", lambda m, h: F.group_norm(h, 1))),
    "function": (lambda m, h: h, lambda m, p: p.setattr(F, "silu", torch.tanh)),
    "tensor method": (lambda m, h: h.sin(), lambda m, p: p.setattr(torch.Tensor, "sin", lambda h: h + 1)),
    "default": (lambda m, h: with_default(h), lambda m, p: p.setattr(with_default, "__defaults__", (2.0,))),
    "keyword": (lambda m, h: with_default(h), lambda m, p: p.setitem(with_default.__kwdefaults__, "plus", 1)),
    "code": (lambda m, h: h, lambda m, p: p.setattr(m.body, "__code__", (lambda m, h: -h).__code__)),
    "absent": (lambda m, h: h * hasattr(m, "new"), lambda m, p: m.register_buffer("new", None)),
    "object": (lambda m, h: h * m.options.by[0], lambda m, p: m.options.by.insert(0, 5)),
    "zero": (lambda m, h: h * math.copysign(1, m.zero), lambda m, p: setattr(m, "zero", -0.0)),
    "environment": (lambda m, h: h * int(os.environ["GAIN"]), lambda m, p: p.setenv("GAIN", "3")),
}  # fmt: skip


@pytest.mark.parametrize("name", STATE)
def test_what_it_reads_is_guarded(name, monkeypatch):
    (body, change), x = STATE[name], sample()
    monkeypatch.setenv("GAIN", "1")
    model = normops.fuse(Derived(body, options=types.SimpleNamespace(by=[2]), zero=0.0))
    before, reason = run(model, x)
    change(model, monkeypatch)
    assert (reason, agrees(model, x)) == (None, None)
    assert not torch.equal(before, model(x))


REFUSED = {
    "it calls time": lambda m, h: h * (time.time() > 0),
    "it calls Random.random": lambda m, h: h * (random.random() < 2),
    "it calls a _lru_cache_wrapper": lambda m, h: h * m.cached(),
    "it compares, hashes, formats or converts a deque": lambda m, h: h * len(m.window),
    "it reads an attribute of a _local": lambda m, h: h * m.local.gain,
    "it branches on a tensor's value": lambda m, h: h if h.sum() < 1e9 else -h,
    "item needs a tensor's values": lambda m, h: h * h.sum().item(),
    "it asks for the strides": lambda m, h: h * h.stride(0),
    "it raises KeyError, and handles that, inside getenv": lambda m, h: h * int(os.getenv("UNSET", "2")),
    "it returns or stores a generator": lambda m, h: setattr(m, "rest", (t for t in h)) or h,
}  # fmt: skip


@pytest.mark.parametrize("reason", REFUSED)
def test_all_else_runs_its_own_code_and_says_where(reason):
    body, local = REFUSED[reason], threading.local()
    local.gain = 2
    window, cached = collections.deque([1, 2, 3], 2), functools.cache(lambda: 2)
    model = normops.fuse(Module(body, cached=cached, window=window, local=local))
    outcome = agrees(model, sample())
    assert outcome.startswith(f"runs its own code: {reason}")
    assert outcome.endswith(f"({__file__}:{body.__code__.co_firstlineno})")
    assert usage() == {"group": (1, 0, {})}  # Its child is fused.


def factors(m, h, matrix):
    try:
        return h * torch.linalg.cholesky(matrix).sum()
    except torch.linalg.LinAlgError:
        return h * torch.linalg.cholesky(matrix + 2).sum()


def runs_out_of_memory(m, h, matrix):
    try:
        return h * matrix.new_empty(2**55 if len(matrix) else 1).numel() * matrix
    except RuntimeError:
        return h


def test_a_handler_sees_an_error_at_run_time():
    model, one = normops.fuse(Module(factors)), torch.ones(1, 1, device=DEVICE, dtype=F64)
    reasons = [agrees(model, sample(), matrix) for matrix in (one, -one, one)]
    assert reasons == [None, "runs its own code: an op raised, and it has a try", None]
    assert "an op raised" in agrees(normops.fuse(Module(runs_out_of_memory)), sample(), one)


def test_a_handler_beside_a_change_runs_in_python():
    def body(m, h, matrix):
        m.calls += 1
        return factors(m, h, matrix)

    model = normops.fuse(Module(body, calls=0))
    _, reason = run(model, sample(), -torch.ones(1, 1, device=DEVICE))
    assert (model.calls, "it has a try, and changes state" in reason) == (1, True)


def test_changes_before_an_error_stand():
    def body(m, h, matrix, notes):
        m.calls += 1
        notes.append(kept := [h])
        kept.append(m.calls)
        with torch.no_grad():
            torch.linalg.cholesky(matrix)
        kept.append("end")
        m.finished += 1

    model, x = normops.fuse(Module(body, calls=0, finished=0)), sample()
    for count, sign in enumerate([1, -1, -1, 1, -1], 1):
        notes = []
        with pytest.raises(torch.linalg.LinAlgError) if sign < 0 else contextlib.nullcontext():
            assert run(model, x, sign * torch.ones(1, 1, device=DEVICE), notes) == (None, None)
        assert notes[0][1:] == [count, "end"][: 1 + (sign > 0)]
        assert torch.is_grad_enabled()
    assert (model.calls, model.finished) == (5, 2)
    assert len(model._compiled_call_impl.traces) <= 3


def counts(m, h, matrix):
    for counter in (m.before, m.twice, m.twice, m.read):
        counter.add_(1)
    h = h * m.read + torch.linalg.cholesky(matrix).sum()
    m.after.add_(1)
    return h


def test_counters_share_one_launch_and_stop_at_an_error():
    names = "before", "twice", "read", "after"
    model = normops.fuse(Module(counts, **{n: torch.tensor(0, device=DEVICE) for n in names}))
    eye = torch.eye(2, device=DEVICE)
    x = sample()
    y, reason = run(model, x, eye)
    assert reason is None
    torch.testing.assert_close(y, F.silu(model.norm(x)) + 2)
    with pytest.raises(torch.linalg.LinAlgError):
        model(sample(), -eye)
    with torch.profiler.profile() as profile:
        model(sample(), eye)
    assert [int(getattr(model, name)) for name in names] == [3, 6, 3, 2]
    assert "aten::_foreach_add_" in {event.name for event in profile.events()}


def replaces_its_cache(m, h, matrix):
    m.cache[0] = h + m.cache[0]
    return torch.linalg.cholesky(matrix)


def test_a_cache_that_it_replaces_is_freed_at_once():
    """The error stops the graph after the replacement, and its traceback keeps the frames."""
    model = normops.fuse(Module(replaces_its_cache, cache=[sample()])).requires_grad_(False)
    eye = torch.eye(2, device=DEVICE)
    assert run(model, sample(), eye)[1] is None
    old = weakref.ref(model.cache[0])
    with pytest.raises(torch.linalg.LinAlgError) as caught:
        model(sample(), -eye)
    assert caught.traceback
    assert old() is None


def test_objects_that_come_to_be_one():
    def body(m, h, first, second):
        first.append(1)
        return h * len(second)

    model, x, shared = normops.fuse(Module(body)), sample(), []
    assert not model(x, [], []).any()
    assert model(x, shared, shared).all()


@pytest.mark.parametrize("alias", [lambda a: a, lambda a: a[:]])
def test_inputs_that_come_to_share_memory(alias):
    class Writes(nn.Module):
        def forward(self, a, b):
            h = F.group_norm(a, 2)
            b.mul_(b)
            return F.silu(h)

    model, x = normops.fuse(Writes()), sample()
    model(x.clone(), x.clone())
    torch.testing.assert_close(model(a := x.clone(), alias(a)), F.silu(F.group_norm(x, 2)))


def test_the_eager_branch_is_taken_in_every_thread(monkeypatch):
    from normops._graph import trace

    seen, rewrite = [], trace.rewrite_for_eager

    def look():
        seen.append((torch.compiler.is_compiling(), torch.rand(1).item(), random.random()))

    def meanwhile(*args, **kwargs):
        thread = threading.Thread(target=look)
        thread.start()
        thread.join()
        return rewrite(*args, **kwargs)

    monkeypatch.setattr(trace, "rewrite_for_eager", meanwhile)
    asks = (
        torch.compiler.is_compiling,
        torch.compiler.is_exporting,
        torch.compiler.is_dynamo_compiling,
    )
    model = normops.fuse(Module(lambda m, h: (h, [ask() for ask in asks])))
    (_, answers), reason = run(model, sample())
    look()
    assert (answers, reason, seen[0][0]) == ([False] * 3, None, False)
    assert seen[0][1] != seen[1][1]  # The other thread's draws were not undone.
    assert seen[0][2] != seen[1][2]


def test_a_transformer_encoder_zeroes_its_padding():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)
    model = Module(lambda m, h, mask: m.encoder(h, src_key_padding_mask=mask), encoder=encoder)
    normops.fuse(model.to(DEVICE, F64).eval())
    mask = torch.tensor([[0, 0, 0, 1], [0, 0, 1, 1]], device=DEVICE).bool()
    with torch.no_grad():
        assert not model(sample(8), mask)[mask].any()


def test_tracing_leaves_no_mark_on_the_process():
    code = """if True:
        import warnings, pytest, torch, normops
        from tests.common import DEVICE, enabled, randn, usage
        model = torch.nn.Sequential(torch.nn.GroupNorm(2, 4), torch.nn.SiLU()).to(DEVICE)
        methods, x = dict(vars(torch.nn.Module)), randn(2, 4, 3)
        with enabled(ops=[]), torch.no_grad():
            normops.fuse(model)(x)
            with pytest.raises(ValueError):
                torch.distributions.Normal(0.0, -1.0)
            assert methods == dict(vars(torch.nn.Module))
            torch.__future__.set_swap_module_params_on_conversion(True)
            model.double().load_state_dict({"0.weight": torch.zeros(4), "0.bias": torch.zeros(4)})
            assert not model(x.double()).any()
        print(usage())
    """
    assert output_of("-c", code) == "{'group': (2, 0, {})}\n"


def test_it_makes_modules_after_dynamo_has_patched_their_class():
    torch.compile(lambda x: x + 1, backend="eager")(sample())
    assert agrees(normops.fuse(Module(modules)), sample()) is None


def test_a_default_device():
    model, x = normops.fuse(Module(lambda m, h: (h, torch.ones(1).device))), sample()
    with torch.device("meta"):
        assert run(model, x)[0][1].type == "meta"
    assert model(x)[1].type == "cpu"
    assert usage() == {"group": (2, 0, {})}


@pytest.mark.parametrize("first", [0, 30])
def test_random_stateful_modules_agree_with_their_own_code(first):
    whole = [stateful.check(seed, DEVICE) for seed in range(first, first + 30)]
    assert sum(whole) > 0.4 * len(whole)
