"""The look-up tells apart all that a plan or a compiled kernel depends on."""

import itertools

from normops._runtime import cache, calls
from normops._runtime.layout import Signature

from ..common import randn


def described(tensor):
    if tensor is None:
        return None
    aligned = tensor.data_ptr() % 16 == 0
    return Signature(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device, aligned)


def test_every_call_finds_its_own_entry():
    prepared = []
    look_up = cache.cached(lambda *key: prepared.append(key) or key)
    x, vector = randn(4, 4, 1), randn(9)
    inputs = [x, x.transpose(0, 1), x.as_strided(x.shape, (4, 1, 7)), x.double(), x[:2]]
    inputs += [randn(17)[1:].view(x.shape), x.cpu()]
    others = [None, vector[:4], vector[1:5], vector[:8:2], vector[:8], vector[:4].half(), x]
    keys = set()
    for *tensors, option in [*itertools.product(inputs, others, others, [1, 2])] * 2:
        key = tuple(map(described, tensors)), option
        assert look_up(tensors, option) == key
        keys.add(key)
    assert len(prepared) == len(keys)


def test_a_repeated_call_reads_no_signature(monkeypatch):
    look_up = cache.cached(lambda signatures: signatures)
    first = look_up((randn(2, 4), None, randn(4)))
    monkeypatch.delattr(cache, "_signatures")
    assert look_up((randn(2, 4), None, randn(4))) is first


def test_tensor_without_memory_is_not_launched_on():
    refusal, tensors = cache.cached(lambda found: calls.refusal(*found)), (randn(2, 4), randn(4))
    assert refusal(tensors) is None
    tensors[1].untyped_storage().resize_(0)  # as FSDP does between uses of a parameter
    assert refusal(tensors) == "tensor"
