"""`fuse` reaches the programs that people run, and one switch turns all of it off."""

import copy
import dataclasses
import functools
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import normops
from normops._graph.fuser import fuser_of
from normops.compiler import backend
from tools.memory import arrange
from tools.programs import Program

from .common import DEVICE, enabled, import_monai, output_of, randn, usage

pytestmark = pytest.mark.usefixtures("served")

F64 = torch.float64


class RmsNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(4, 1, 1))

    def forward(self, x):
        return F.normalize(x, dim=1) * self.gain


def network():
    blocks = [
        (nn.Conv2d(4, 4, 1), norm, nn.SiLU())
        for norm in (nn.GroupNorm(2, 4), nn.BatchNorm2d(4), RmsNorm())
    ]
    return nn.Sequential(*(nn.Sequential(*block) for block in blocks)).to(DEVICE, F64)


def sample():
    return randn(2, 4, 3, 5, dtype=F64)


def outcomes(function, *args, **kwargs):
    """Return the call's result, and what became of each of its norms."""
    with normops.explain() as report:
        result = function(*args, **kwargs)
    return result, [row.outcome for row in report.norms.values()]


def all_fused(model, x):
    return [each.endswith("silu") or each.endswith("gather") for each in outcomes(model, x)[1]] == [
        True
    ] * 3


@dataclasses.dataclass(slots=True)
class Holder:
    parts: object
    name: str = "holder"


@pytest.mark.parametrize("wrap", [Holder, lambda m: [m], lambda m: Holder({"a": (None, m)})])
def test_any_object_that_holds_modules(wrap):
    holder, x = wrap(model := network()), sample()
    assert normops.fuse(holder) is holder
    assert all_fused(model, x)
    assert normops.unfuse(holder) is holder
    assert [set(vars(m)) for m in model.modules()] == [set(vars(m)) for m in network().modules()]
    assert outcomes(model, x)[1] == []


@pytest.mark.parametrize("function", [normops.fuse, normops.unfuse])
@pytest.mark.parametrize("holder", [None, "model", Holder([3]), nn.Linear, torch])
def test_an_object_without_modules_is_an_error(function, holder):
    with pytest.raises(TypeError, match="or an object that holds one"):
        function(holder)


def test_a_pipelines_transformers_are_not_traced():
    encoder = nn.Sequential(nn.Linear(5, 5), nn.LayerNorm(5)).to(DEVICE, F64)
    normops.fuse(Holder([encoder]))
    encoder(sample())
    assert fuser_of(encoder).history == {}


def test_a_deep_copy_is_fused_and_its_own():
    model, x = normops.fuse(network()), sample()
    averaged = torch.optim.swa_utils.AveragedModel(model)
    nn.init.zeros_(model[0][0].weight)
    assert all_fused(averaged, x)
    assert all_fused(copy.deepcopy(averaged), x)
    with normops.disabled():
        expected = averaged(x)
    torch.testing.assert_close(averaged(x), expected)
    assert b"normops" not in pickle.dumps(averaged)
    assert not any(map(fuser_of, copy.deepcopy(normops.unfuse(model)).modules()))


def test_a_parametrized_module_is_copied_too():
    block = nn.Sequential(nn.GroupNorm(2, 4)).to(DEVICE, F64)
    nn.utils.parametrize.register_parametrization(block[0], "weight", nn.Softplus())
    other = copy.deepcopy(normops.fuse(block))
    assert fuser_of(other[0]).module() is other[0]


def offloaded_by_accelerate(model):
    accelerate = pytest.importorskip("accelerate")
    accelerate.cpu_offload(model, torch.device(DEVICE))
    return functools.partial(accelerate.hooks.remove_hook_from_submodules, model)


def offloaded_by_diffusers(model):
    hooks = pytest.importorskip("diffusers.hooks")
    hooks.apply_group_offloading(model, torch.device(DEVICE), offload_type="leaf_level")

    def remove():
        for module in model.modules():
            registry = hooks.HookRegistry.check_if_exists_or_initialize(module)
            for name in reversed(list(registry.hooks)):
                registry.remove_hook(name, recurse=False)

    return remove


@pytest.mark.parametrize("fused_first", [True, False])
@pytest.mark.parametrize("offload", [offloaded_by_accelerate, offloaded_by_diffusers])
def test_offloading_layer_by_layer(offload, fused_first):
    model, x = network().eval(), sample()
    with torch.no_grad():
        expected = model(x)
        remove = offload(normops.fuse(model) if fused_first else model)
        normops.fuse(model)
        for _ in range(2):
            y, norms = outcomes(model, x)
            torch.testing.assert_close(y, expected)
            assert [each.startswith("fused") for each in norms] == [True] * 3
        remove()
        assert all_fused(model.to(DEVICE), x)


def test_hooks_on_every_leaf_see_stocks_tensors():
    stock, seen = network(), [[], []]
    ours, x = normops.fuse(copy.deepcopy(stock)), sample()
    for model, calls in zip((stock, ours), seen, strict=True):
        leaves = [each for each in model.modules() if not list(each.children())]
        handles = [
            m.register_forward_hook(lambda _, i, o, c=calls: c.append((i, o))) for m in leaves
        ]
        _, norms = outcomes(model, x)
    torch.testing.assert_close(*seen, check_stride=True)
    assert norms == ["fused: norm"] * 3
    for handle in handles:
        handle.remove()
    assert all_fused(ours, x)


def test_a_wrapped_forward_inside_a_checkpoint():
    stock, x = network(), sample().requires_grad_()
    ours = normops.fuse(copy.deepcopy(stock))
    for block in ours:
        block.inner = block.forward
        block.forward = lambda x, block=block: (print(end=""), block.inner(x))[1]
    gradients = [
        torch.autograd.grad(checkpoint(m, x, use_reentrant=False).sin().sum(), x)
        for m in (ours, stock)
    ]
    torch.testing.assert_close(*gradients)
    assert usage()["group"] == (2, 1, {})
    assert all(block.inner.__self__ is block for block in ours)


def test_a_model_is_fused_again_once_its_code_can_be_traced():
    class Chatty(nn.Sequential):
        def forward(self, x):
            if self.verbose:
                print(end="")
            return F.silu(super().forward(x))

    model = normops.fuse(Chatty(nn.GroupNorm(2, 4)).to(DEVICE, F64))
    for model.verbose, expected in [(True, "fused: norm"), (False, "fused: norm + silu")] * 2:
        assert outcomes(model, sample())[1] == [expected]
    assert len(fuser_of(model).refusals) == 1


def test_a_refusal_that_never_repeats_is_not_traced_on_every_call():
    class Counting(nn.Sequential):
        def forward(self, x, label):
            print(label[:0], end="")
            return super().forward(x)

    model = normops.fuse(Counting(nn.GroupNorm(2, 4)).to(DEVICE, F64))
    latest = [(model(sample(), str(step)), fuser_of(model).refusals[0])[1] for step in range(40)]
    assert len(set(map(id, latest))) == 4 + 6


def test_a_batch_from_monais_loader():
    monai = import_monai()
    items = [{"image": monai.data.MetaTensor(sample()[0], meta={"id": n})} for n in range(2)]
    (batch,) = monai.data.DataLoader(items, batch_size=2)
    stock = network()
    ours = normops.fuse(copy.deepcopy(stock))
    expected, (y, norms) = stock(batch["image"]), outcomes(ours, batch["image"])
    assert [each.endswith("silu") for each in norms] == [True] * 3
    assert (type(y), y.is_batch, repr(y.meta)) == (type(expected), True, repr(expected.meta))
    results = [
        (t.as_tensor(), torch.autograd.grad(t.sin().sum(), [*m.parameters()]))
        for t, m in [(y, ours), (expected, stock)]
    ]
    torch.testing.assert_close(*results)


def test_a_forward_that_reads_a_subclasss_attributes():
    monai = import_monai()

    def function(x):
        y = F.silu(F.group_norm(x, 2))
        return y * (2 if isinstance(y, monai.data.MetaTensor) else 3) + len(y.meta)

    x = monai.data.MetaTensor(sample(), meta={"id": 1})
    torch.testing.assert_close(
        normops.fuse(Program(function))(x).as_tensor(), function(x).as_tensor()
    )


def test_any_other_subclass_sees_stocks_calls_and_gets_the_kernels():
    calls = []

    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, kinds, args=(), kwargs=None):
            calls.append(function)
            result = super().__torch_function__(function, kinds, args, kwargs)
            return result * 2 if function in (F.silu, F.group_norm) else result

    stock, x, results = network()[:2], sample().as_subclass(Doubling), []
    for model in (stock, normops.fuse(copy.deepcopy(stock))):
        model(x)
        calls.clear()
        y = model(x)
        results.append((type(y), list(calls), y.as_subclass(torch.Tensor)))
    assert results[0][:2] == results[1][:2]
    torch.testing.assert_close(results[0][2], results[1][2])
    assert usage() == {"group": (2, 0, {}), "batch": (2, 0, {})}


def test_a_lora_strength_that_keeps_changing():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["0.0", "1.0"], init_lora_weights=False)
    stock = peft.inject_adapter_in_model(config, network())
    ours, x = normops.fuse(copy.deepcopy(stock)), sample()
    for step in range(24):
        for model in (stock, ours):
            for block in model[:2]:
                block[0].set_scale("default", 0.1 * step)
        torch.testing.assert_close(ours(x), stock(x))
    assert len(fuser_of(ours).traces) == 2
    assert usage()["group"][0] == 24


@pytest.mark.parametrize(
    "function",
    [
        lambda y, s: y * (1 - s / 3) + s,
        lambda y, s: y if s > 1 else torch.add(y, y, alpha=-float(s)),
        lambda y, s: y * (1 / s if s else 7.0),
        lambda y, s: (y / abs(s + 0.5), s * 2),
    ],
)
def test_arithmetic_on_a_float_that_changes(function):
    def stock(x, strength):
        return function(F.relu(F.group_norm(x, 2)), strength)

    model, x = normops.fuse(Program(stock)), sample()
    for strength in [step / 8 for step in range(24)] + [0.0, float("nan")]:
        torch.testing.assert_close(model(x, strength), stock(x, strength), equal_nan=True)
    assert len(fuser_of(model).traces) <= 3
    assert usage()["group"][0] == 26


def test_a_float_that_decides_a_shape_is_guarded():
    def stock(x, factor):
        return F.interpolate(F.group_norm(x, 2), scale_factor=factor)

    model, x = normops.fuse(Program(stock)), sample()
    for factor in (1.0, 2.0, 3.0, 2.0):
        torch.testing.assert_close(model(x, factor), stock(x, factor))


@pytest.mark.parametrize("grad", [False, True])
def test_a_norm_of_a_view_in_another_order(grad):
    def stock(x):
        return F.silu(F.normalize(x, dim=1) * 2)

    x = arrange(randn(2, 4, 3, 2, 5, dtype=F64), "video").requires_grad_(grad)
    y, norms = outcomes(normops.fuse(Program(stock)), x)
    torch.testing.assert_close(y, stock(x), check_stride=True)
    assert norms[0].startswith("fused")


def test_a_norm_whose_input_is_overwritten_still_runs_the_kernels():
    def stock(x):
        y = F.instance_norm(h := x * 2)
        return y * h.mul_(3)

    x = arrange(sample(), "last").requires_grad_()
    ours, expected = (
        torch.autograd.grad(f(x).sin().sum(), x) for f in (normops.fuse(Program(stock)), stock)
    )
    torch.testing.assert_close(ours, expected)
    assert usage() == {"instance": (1, 1, {})}


def test_one_switch_turns_everything_off():
    torch.compiler.reset()
    model, x = normops.fuse(network()), sample()
    compiled = torch.compile(network()[0], backend=backend)

    def calls():
        normops.reset_stats()
        (
            model(x),
            compiled(x),
            normops.functional.group_norm(x, 2),
            F.batch_norm(x, None, None, training=True),
        )
        return sum(each.forward for each in normops.stats().values())

    assert calls() == 5
    with normops.disabled():
        assert calls() == 0
        assert torch.equal(model(x), normops.unfuse(copy.deepcopy(model))(x))
        with enabled():
            assert calls() == 6
        assert calls() == 0
    assert calls() == 5
    normops.disable()
    assert calls() == 0
    normops.enable(device=DEVICE)
    assert calls() == 6


def test_the_environment_variable_outlasts_enable():
    code = f"""
import torch, normops
normops.enable(device={DEVICE!r})
x = torch.randn(2, 4, 3, device={DEVICE!r})
normops.fuse(torch.nn.GroupNorm(2, 4).to(x.device))(normops.functional.group_norm(x, 2))
print(normops.stats()["group_norm"].forward)
"""
    with warnings.catch_warnings():
        assert output_of("-c", code, NORMOPS_DISABLE="1") == "0\n"
