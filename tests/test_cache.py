"""Both executors' look-ups tell apart all that a plan or a compiled kernel depends on."""

import contextlib
import itertools

import torch
import torch.nn.functional as F

from normops._planner.spec import Scalar
from normops._runtime import cache, executor
from normops._runtime.signature import signature_of
from tools import reference
from tools.trial import assert_accurate

from .common import enabled, randn, usage

library = torch.library.Library("normops_tests", "DEF")
library.define("op(Tensor x, Tensor? a, Tensor? b, int option, float scalar, bool[] mask) -> ()")
OP = torch.ops.normops_tests.op.default


def test_every_call_finds_its_own_entry():
    made = []
    entries = cache.Cache(OP, lambda *key: made.append(key) or key)
    x, vector = randn(4, 4, 1), randn(9)
    inputs = [x, x.transpose(0, 1), x.as_strided(x.shape, (4, 1, 7)), x.double(), x[:2]]
    inputs += [randn(17)[1:].view(x.shape), x.cpu()]
    others = [None, vector[:4], vector[1:5], vector[:8:2], vector[:8], vector[:4].half(), x]
    keys = set()
    calls = itertools.product(inputs, others, others, [(1, True), (2, True), (1, False)])
    for scalar, (*tensors, (option, flag)) in enumerate([*calls] * 2):
        signatures = [t if t is None else signature_of(t, slot) for slot, t in enumerate(tensors)]
        key = *signatures, option, Scalar(4), (flag,)
        assert entries.find((*tensors, option, float(scalar), [flag])) == key
        keys.add(key)
    assert len(made) == len(keys)


def test_a_repeated_call_reads_no_signature(monkeypatch):
    entries = cache.Cache(OP, lambda *key: key)
    first = entries.find((randn(2, 4), None, randn(4), 1, 0.1, []))
    monkeypatch.delattr(cache, "signature_of")
    assert entries.find((randn(2, 4), None, randn(4), 1, 0.2, [])) is first


def test_calls_that_differ_in_one_thing_get_their_own_plans(monkeypatch):
    made, plan = [], executor.plan
    monkeypatch.setattr(executor, "plan", lambda *args: made.append(args) or plan(*args))
    x, vector = randn(4, 4, 4), randn(9)
    inputs = [x, x.transpose(1, 2), x[:2], randn(65)[1:].view(x.shape)]
    others = [None, vector[:4], vector[1:5], vector[:8:2]]
    calls = [(x, 1, None, None), (x.double(), 2, None, None), (x, 2, None, vector[:4])]
    calls += [(each, 2, weight, None) for each in inputs for weight in others]
    cache.forget()
    with enabled(keep_layout=True):
        for eps in (0.1, 0.2):
            for call in calls:
                exact = reference.norm("group", *call, eps=eps)
                assert_accurate("y", F.group_norm(*call, eps), exact, exact)
    assert len(made) == len(calls)


def test_tensor_without_memory_is_not_launched_on():
    x, mean = randn(2, 4, 3), randn(4)
    with enabled():
        torch.batch_norm_backward_reduce(x, x, mean, mean, weight := randn(4), True, True, True)
        weight.untyped_storage().resize_(0)  # as FSDP does between uses of a parameter
        with contextlib.suppress(RuntimeError):  # only CUDA has a stock kernel
            torch.batch_norm_backward_reduce(x, x, mean, mean, weight, True, True, True)
    assert usage() == {"sync_batch": (0, 1, {"tensor": 1})}
