"""Draw modules with Python state, and compare a few calls of each, fused, with its own code.

A module's `forward` reads and writes attributes, containers, globals and closures, and handles
errors. Between calls its caller changes those, its methods, its mode or the input's size.
"""

import os
import random
from typing import Any
from unittest import mock

import torch

import normops

PRELUDE = """
import collections, functools, os, random, torch, torch.nn.functional as F
from torch import nn

GAIN, TABLE = 1.5, {"a": 2.0}

@functools.lru_cache
def first_seen(key): return GAIN

def scaled(x, by=2.0, *, plus=0.0): return x * by + plus

def make_counter():
    count = 0
    def counter():
        nonlocal count
        count += 1
        return count
    return counter

class Options:
    level = 1
    def __init__(self): self.items = [1.0]
    @property
    def double(self): return 2 * self.level

class Base(nn.Module):
    gain = 3.0
    def helper(self, x): return x + 1

class Model(Base):
    def __init__(self):
        super().__init__()
        self.norm, self.batch, self.act = nn.GroupNorm(2, 4), nn.BatchNorm2d(4), nn.SiLU()
        self.calls, self.flag, self.last, self.log, self.seen = 0, False, None, [], {}
        self.window, self.options = collections.deque(maxlen=2), Options()
        self.counter, self.other = make_counter(), self.log

    def forward(self, x, y, matrix, notes):
        h = x
"""
NORMS = ["h = self.act(self.norm(h))", "h = F.relu(self.batch(h) + y)", "h = self.norm(h + 1) * 2"]
READS = [
    "h = h * self.gain", "h = h * GAIN", "h = h + TABLE.get('b', 0.5)", "h = scaled(h)",
    "h = self.helper(h)", "h = h * self.options.double", "h = h + sum(self.options.items)",
    "h = h * float(os.getenv('NORMOPS_DRAWN', '1'))", "h = h * first_seen(0)", "h = h + len(notes)",
    "h = -h if self.flag else h", "h = h + len(self.other)", "h = h + self.calls % 3",
    "h = h + getattr(self, 'extra', 0.25)", "h = h * (2 if self.training else 3)",
    "h = h if self.last is None else h + self.last.mean()", "h = h + random.random()",
    "h = h + sum(frame.mean() for frame in self.window)", "h = h / h.shape[-1]",
    "h = h * (5 if torch.compiler.is_compiling() else 1)", "h = h + (x is y)",
    "h = h * len(self.seen)", "h = F.dropout(h.contiguous(), 0.5)",
]  # fmt: skip
WRITES = [
    "self.calls += 1", "self.flag = not self.flag", "self.last = h.detach()", "notes.append(h)",
    "self.log.append(self.calls)", "self.seen[h.shape[-1]] = (h, [self.flag])", "y.mul_(0.5)",
    "self.window.append(h.detach())", "h = h + self.counter()", "TABLE['b'] = 0.75",
    "self.options.level += 1", "self.other = []", "self.options.items[0] = 4.0",
]  # fmt: skip
FAILS = "h = h + torch.linalg.cholesky(matrix).sum()"
BLOCKS = [
    ("try:", "except RuntimeError:"), ("try:", "finally:"), ("try:", "except KeyError:"),
    ("with torch.no_grad():", None), ("if self.flag:", "else:"), ("for _ in range(2):", None),
]  # fmt: skip
CHANGES = [
    "model.gain = 4.0", "Base.gain = 5.0", "GAIN += 1", "TABLE['b'] = 7.0", "model.extra = 2.0",
    "scaled.__defaults__ = (3.0,)", "scaled.__kwdefaults__['plus'] = 1.0", "model.flag = True",
    "Base.helper = lambda self, x: x - 1", "Model.helper = lambda self, x: x * 3", "model.eval()",
    "model.helper = torch.sin", "Options.level = 6", "model.options.items.append(2.0)",
    "os.environ['NORMOPS_DRAWN'] = '2'", "model.other = []", "model.other = model.log",
    "model.act = nn.Tanh()", "model.norm.eps = 0.5", "model.calls = 7", "model.log.clear()",
    "scaled.__code__ = (lambda x, by, *, plus: x / by).__code__", "model.norm.bias = None",
    "model.options = Options()", "pass", "pass", "pass",
]  # fmt: skip
CALLS = 5


def source(rng: random.Random) -> str:
    def statement() -> str:
        return rng.choice(rng.choice([NORMS, READS, READS, WRITES, WRITES, [FAILS]]))

    parts = [[rng.choice(NORMS)]]
    for _ in range(rng.randint(1, 4)):
        if rng.random() < 0.3:
            start, other = rng.choice(BLOCKS)
            body = [f"    {each}" for each in (statement(), rng.choice([FAILS, statement()]))]
            parts.append([start, *body, *([other, f"    {statement()}"] if other else [])])
        else:
            parts.append([statement()])
    rng.shuffle(parts)
    lines = [line for part in parts for line in part]
    return PRELUDE + "".join(f"        {line}\n" for line in [*lines, "return h, notes"])


def observe(text: str, seed: int, device: str, fused: bool) -> list[Any]:
    """Return all that the caller can see after each call."""
    scope: dict[str, Any] = {}
    exec(compile(text, f"<drawn {seed}>", "exec"), scope)
    rng, observed = random.Random(seed), list[Any]()
    random.seed(seed)
    torch.manual_seed(seed)
    scope["model"] = model = scope["Model"]().to(device, torch.float64)
    if fused:
        normops.fuse(model)
    for _ in range(CALLS):
        x, y = (
            t.clone()
            for t in torch.randn(2, 2, 4, 3, rng.choice([2, 2, 3, 5])).to(model.norm.weight)
        )
        y = rng.choice([y, y, y, x, x[:]])
        matrix = torch.eye(2).to(x) * rng.choice([1, 1, -1])
        notes: list[Any] = [None] * rng.randint(0, 1)
        try:
            with torch.set_grad_enabled(rng.random() < 0.5):
                result, same = model(x, y, matrix, notes)
                observed.append([result, result.requires_grad, same is notes])
        except RuntimeError as error:
            observed.append(type(error).__name__)
        observed.append([x, y, notes, torch.rand(1, device=device), random.random()])
        state = [model.calls, model.flag, model.last, model.log, model.other, model.seen]
        state += [list(model.window), vars(model.options), scope["TABLE"], model.state_dict()]
        observed[-1] = _snapshot([observed[-1], state])
        exec(rng.choice(CHANGES), scope)
    return observed


def _snapshot(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _snapshot(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_snapshot, value))
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def check(seed: int, device: str) -> bool:
    """Raise on a mismatch. Return whether a trace of the whole module ran."""
    text, results = source(random.Random(seed)), []
    for fused in (False, True):
        scope = normops.enabled(device=device, ops=[])
        with mock.patch.dict(os.environ), scope, normops.explain() as report:
            results.append(observe(text, seed, device, fused))
    try:
        for ours, expected in zip(*reversed(results), strict=True):
            if isinstance(ours, str) or isinstance(expected, str):
                assert ours == expected
            else:
                torch.testing.assert_close(ours, expected, rtol=1e-7, atol=1e-7)
    except (AssertionError, TypeError) as error:
        raise AssertionError(f"seed {seed}: {error!r:.400}\n{text[len(PRELUDE) :]}") from error
    return sum(n for row, n in report.rows.items() if row.op == "Model") < CALLS
