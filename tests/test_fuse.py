"""`fuse(model)`: the model stays the model, and whatever cannot be fused runs as it did."""

import copy
import gc
import io
import pickle
import random
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import normops
from normops._graph import fuser as fusing
from tools import programs
from tools.memory import arrange

from .common import DEVICE, enabled, layer, needs_gpu, output_of, randn, saved_by, usage

pytestmark = pytest.mark.usefixtures("served")

F64 = torch.float64


class Block(nn.Module):
    def __init__(self, op="batch"):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(4, 4, 1), layer(op), nn.ReLU(True)

    def forward(self, x):
        y = self.norm(self.conv(x))
        y += x
        return self.act(y)


class Net(nn.Module):
    def __init__(self, body=None, dtype=F64):
        super().__init__()
        self.first, self.second, self.body = Block(), Block("group"), body
        self.to(DEVICE, dtype, memory_format=torch.channels_last)

    def forward(self, x):
        return self.body(self, x) if self.body else self.second(self.first(x))

    def decode(self, x):
        return self.second(x.sin())


def pair(*args, **options):
    stock = Net(*args)
    return stock, normops.fuse(copy.deepcopy(stock), **options)


def sample(*shape, dtype=F64):
    return arrange(randn(*(shape or (2, 4, 3, 2)), dtype=dtype), "last").requires_grad_()


def step(model, x, call=None):
    y = (call or model)(x)
    inputs = [t for t in (x, *model.parameters()) if t.requires_grad]
    gradients = torch.autograd.grad(y.sin().sum(), inputs, allow_unused=True)
    return y, y.stride(), gradients, model.state_dict()


def agree(stock, ours, x=None):
    x = sample() if x is None else x
    torch.testing.assert_close(step(ours, x), step(stock, x))


def forward_calls():
    return sum(forward for forward, _, _ in usage().values())


def outcomes(report):
    return [(row.op, row.outcome) for row in report.rows if row.direction == "fuse"]


def traces(module):
    return len(module._compiled_call_impl.traces)


def test_in_place_and_twice():
    stock = Net()
    model = copy.deepcopy(stock)
    assert normops.fuse(model) is model
    agree(stock, model)
    assert normops.fuse(model) is model
    assert traces(model) == 1
    agree(stock, model)
    assert (type(model), str(model)) == (Net, str(stock))
    assert usage() == {"batch": (2, 2, {}), "group": (2, 2, {})}


def test_bad_arguments():
    with pytest.raises(
        TypeError, match=r"takes a torch\.nn\.Module or an object that holds one, not function"
    ):
        normops.fuse(lambda x: x)
    with pytest.raises(TypeError, match="keep_dtype must be True or False"):
        normops.fuse(Net(), keep_dtype="yes")


def test_other_entry_points():
    (stock, ours), x = pair(), sample()
    with normops.explain() as report:
        torch.testing.assert_close(step(ours, x, ours.decode), step(stock, x, stock.decode))
    assert outcomes(report) == [("group_norm", "fused: norm + shift + add + relu")]


def test_explain_after_the_first_call():
    _, ours = pair()
    ours(sample())
    with normops.explain() as report:
        ours(sample())
    assert [op for op, _ in outcomes(report)] == ["batch_norm", "group_norm"]


CHANGES = {
    "eval": lambda m: m.eval(),
    "layout": lambda m: m.to(memory_format=torch.contiguous_format),
    "frozen": lambda m: m.eval().requires_grad_(False),
    "eps": lambda m: setattr(m.first.norm, "eps", 0.5),
    "activation": lambda m: setattr(m.first, "act", nn.SiLU()),
    "parameter": lambda m: setattr(m.first.norm, "weight", nn.Parameter(m.first.norm.weight * 2)),
    "data": lambda m: setattr(m.first.norm.bias, "data", m.first.norm.bias.data + 1),
    "forward": lambda m: setattr(m.first.conv, "forward", torch.cos),
    "sync": lambda m: nn.SyncBatchNorm.convert_sync_batchnorm(m).eval(),
    "weight norm": lambda m: nn.utils.parametrizations.weight_norm(m.first.conv),
}


@pytest.mark.parametrize("change", CHANGES)
def test_later_changes_take_effect(change):
    stock, ours = pair()
    agree(stock, ours)
    for model in (stock, ours):
        CHANGES[change](model)
    agree(stock, ours)
    assert forward_calls() == 4


def test_a_weight_that_is_unfrozen_gets_its_gradient():
    stock, ours = pair()
    for wanted in (False, True):
        agree(*(model.eval().requires_grad_(wanted) for model in (stock, ours)))
    assert forward_calls() == 4


@pytest.mark.parametrize("where", ["", "first", "first.norm", "first.act"])
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward"])
def test_hooks_added_later(where, kind):
    models, x, seen = pair(), sample(), []
    for model in models:
        model.first.act.inplace = False  # stock's backward hooks allow no write to a result
        model.first.forward = lambda x, m=model.first: m.act(m.norm(m.conv(x)) + x)
    agree(*models)

    def hook(module, first, *rest):
        seen.append((type(module), first[0].detach().clone()))
        return (
            {"forward": rest and rest[0] * 2, "forward_pre": (first[0] + 1,)}.get(kind)
            if kind != "full_backward"
            else None
        )

    modules = [model.get_submodule(where) for model in models]
    handles = [getattr(module, f"register_{kind}_hook")(hook) for module in modules]
    agree(*models, x)
    assert [kind for kind, _ in seen] == [type(modules[0])] * 2
    torch.testing.assert_close(seen[0][1], seen[1][1])
    assert ("forward" in vars(modules[1])) == ("forward" in vars(modules[0]))
    for handle in handles:
        handle.remove()
    normops.reset_stats()
    agree(*models)
    assert (len(seen), forward_calls()) == (2, 2)


def test_a_modules_own_hooks_leave_it_fused():
    _, ours = pair()
    seen = []
    ours.register_forward_hook(lambda *call: seen.append(call[0]))
    ours(sample())
    assert (seen, traces(ours), forward_calls()) == ([ours], 1, 2)


def test_global_hooks():
    models, seen = pair(), []
    agree(*models)
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(type(m))):
        agree(*models)
    assert seen[:9] == seen[9:]


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    assert b"normops" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded]
)
def test_a_deep_copy_is_fused_and_a_pickle_is_stock(duplicate):
    stock, ours = pair()
    agree(stock, ours)
    other = duplicate(ours)
    for parameter in ours.parameters():
        parameter.detach().zero_()
    agree(stock, other)
    assert forward_calls() == (4 if duplicate is copy.deepcopy else 2)


def test_a_replica_runs_its_own_parameters():
    _, ours = pair()
    ours.first(x := sample())
    replica = ours.first._replicate_for_data_parallel()
    replica._modules["norm"] = nn.Identity()
    torch.testing.assert_close(replica(x), (ours.first.conv(x) + x).relu())


def test_the_model_is_freed():
    _, ours = pair()
    ours(sample())
    weight = weakref.ref(ours.first.conv.weight)
    del ours
    gc.collect()
    assert weight() is None


def test_without_a_gpu_it_runs_as_it_did():
    code = """if True:
        import sys, torch, normops
        model = torch.nn.Sequential(torch.nn.GroupNorm(2, 4), torch.nn.SiLU())
        x = torch.randn(2, 4, 3)
        assert torch.equal(model(x), normops.fuse(model)(x))
        print({"torch._dynamo", "triton"} & sys.modules.keys())
    """
    assert output_of("-c", code, CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET=None) == "set()\n"


def prints(m, x):
    print("once")
    return m.second(m.first(x))


def branches(m, x):
    return m.second(m.first(x)) if x.sum() > -1e9 else x


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "area"])
@pytest.mark.parametrize("channels", [3, 4])
def test_interpolation_has_its_real_dtype_and_layout(mode, channels):
    def body(m, x):
        h = F.interpolate(m.second(m.first.conv(x).float())[:, :channels].bfloat16(), None, 2, mode)
        return F.batch_norm(h, None, None, training=True), h

    stock, ours = pair(body, torch.float32)
    with enabled(ops=[]), torch.autocast(DEVICE, torch.bfloat16):
        for size in (2, 3, 5):
            x = sample(2, 4, 3, size, dtype=torch.float32)
            for y, expected in zip(ours(x), stock(x), strict=True):
                assert (y.dtype, y.stride()) == (expected.dtype, expected.stride())
    assert usage() == {"group": (3, 0, {}), "batch": (3, 0, {})}


def switches_autocast(m, x):
    with torch.autocast(DEVICE, enabled=False):
        return m.second(m.first(x))


def checkpoints(m, x):
    return m.second(checkpoint(m.first, x, use_reentrant=False))


@pytest.mark.parametrize("body", [prints, branches, switches_autocast, checkpoints])
def test_children_are_fused_where_their_parent_cannot_be(body, capsys):
    models = pair(body)
    with normops.explain() as report:
        agree(*models)
        agree(*models)
    assert capsys.readouterr().out == "once\n" * 4 * (body is prints)
    rows = [(op, outcome.partition(":")[0]) for op, outcome in outcomes(report)]
    assert rows[0] == ("Net", "runs its own code")
    children = [outcome for op, outcome in outcomes(report) if op != "Net"]
    assert children == ["fused: norm + shift + add + relu"] * 2


@pytest.mark.parametrize(
    "draw", [lambda m: m.rng.random(), lambda m: random.sample(range(9), 1)[0]]
)
def test_pythons_random_numbers_are_drawn_anew(draw):
    models, x, results = pair(lambda m, x: m.first(x) * draw(m)), sample(), []
    for model in models:
        random.seed(0)
        model.rng = random.Random(0)
        results.append([model(x) for _ in range(4)])
    torch.testing.assert_close(*results)
    assert forward_calls() == 4


def test_python_state_changes_once_a_call():
    def body(m, x):
        m.calls += 1
        m.kept.append(y := m.first(x * random.random()))
        return y

    results, x = [], sample()
    for model in pair(body):
        model.calls, model.kept = 0, []
        random.seed(0)
        model(x), model(x)
        results.append((model.calls, model.kept, random.random(), model.state_dict()))
    torch.testing.assert_close(*results)
    assert forward_calls() == 2


def test_dropout_draws_stocks_numbers():
    results, x = [], sample().contiguous()
    for model in pair(lambda m, x: F.dropout(m.second(x))):
        torch.manual_seed(0)
        results.append(model(x))
    torch.testing.assert_close(*results)
    assert forward_calls() == 1


def test_errors_are_stocks_and_leave_it_fused():
    def body(m, x):
        y = m.first(x)
        with torch.no_grad():
            torch.linalg.cholesky(x[0, 0, :1, :1])
        return y

    _, ours = pair(body)
    with pytest.raises(RuntimeError, match="to have 4 channels"):
        ours(sample(2, 5, 3, 2))
    with pytest.raises(torch.linalg.LinAlgError):
        ours(-sample().exp())
    assert torch.is_grad_enabled()
    assert traces(ours) == 1


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("watched", [None, "forward", "backward"])
def test_checkpointing(reentrant, watched):
    gradients, x = [], sample()
    for model in pair():
        model(x)
        model(sample(2, 4, 5, 4))
        passes = {
            "forward": lambda _, m=model: checkpoint(m, x, use_reentrant=reentrant),
            "backward": lambda y: y.sin().sum().backward(),
        }
        y = None
        for name, function in passes.items():
            with FlopCounterMode(display=False) if name == watched else torch.enable_grad():
                y = function(y)
        gradients.append([p.grad for p in model.parameters()])
    torch.testing.assert_close(*gradients)
    assert watched or usage() == {"batch": (4, 1, {}), "group": (4, 1, {})}


def test_many_resolutions_take_few_traces():
    stock, ours = pair()
    rng = random.Random(0)
    with torch.no_grad():
        for _ in range(200):
            y = ours.second(x := sample(1, 4, rng.randint(2, 14), rng.randint(2, 14)))
    torch.testing.assert_close(y, stock.second(x))
    assert traces(ours.second) <= 4
    assert forward_calls() == 200


def test_the_limit_on_traces_warns(monkeypatch):
    monkeypatch.setattr(fusing, "MAX_TRACES", 2)
    stock, ours = pair(lambda m, x: m.first(x) * len(m.gain))
    with pytest.warns(UserWarning, match="traced 2 times") as caught:  # noqa: PT031
        for gain in ("a", "ab", "abc", "abcd"):
            stock.gain = ours.gain = gain
            agree(stock, ours)
    assert (len(caught), forward_calls()) == (1, 4)


def test_dynamos_settings_and_caches_are_left_alone():
    graphs, x = [], sample()
    theirs = torch.compile(lambda x: x.sin(), backend=lambda g, _: graphs.append(g) or g)
    theirs(x)
    before, models = torch._dynamo.config.get_config_copy(), pair()
    agree(*models)
    theirs(x)
    assert (len(graphs), torch._dynamo.config.get_config_copy()) == (1, before)
    assert not torch._C._dynamo.eval_frame._debug_get_cache_entry_list(Net.forward.__code__)
    assert (traces(models[1]), forward_calls()) == (1, 2)


TOOLS = {
    "compile": lambda m, x: torch.compile(m, backend="aot_eager", fullgraph=True),
    "compile a caller": lambda m, x: torch.compile(lambda x: m(x), backend="eager", fullgraph=True),
    "compile in place": lambda m, x: m.compile(backend="eager") or m,
    "export": lambda m, x: torch.export.export(m, (x,)).module(),
    "strict export": lambda m, x: torch.export.export(m, (x,), strict=True).module(),
    "fx": lambda m, x: torch.fx.symbolic_trace(m),
    "script": lambda m, x: torch.jit.script(m),
    "trace": lambda m, x: torch.jit.trace(m, x, check_trace=False),
    "vmap": lambda m, x: lambda x: torch.vmap(m)(x[None])[0],
}


@pytest.mark.parametrize("tool", TOOLS)
def test_tools_see_the_stock_model(tool):
    if tool in ("script", "trace") and not hasattr(torch.jit, tool):
        pytest.skip("this torch has no TorchScript")
    model, x = normops.fuse(Block("group").to(DEVICE, F64)), randn(2, 4, 3, 2, dtype=F64)
    expected = model(x)
    torch.testing.assert_close(TOOLS[tool](model, x)(x), expected)
    assert forward_calls() == 1 + (tool == "fx")  # which still calls the norm's module


def test_functional_call():
    (stock, ours), x = pair(), sample()
    values = {name: randn(*p.shape, dtype=F64) for name, p in stock.named_parameters()}
    agree(stock, ours)
    torch.testing.assert_close(*(torch.func.functional_call(m, values, x) for m in (ours, stock)))
    assert forward_calls() == 4


def test_threads():
    (stock, ours), x, results = pair(), sample(), []
    threads = [threading.Thread(target=lambda: results.append(ours.second(x))) for _ in range(2)]
    for thread in threads:
        thread.start()
        thread.join()  # the interpreter cannot run two kernels at once
    torch.testing.assert_close(results, [stock.second(x)] * 2)
    assert (traces(ours.second), forward_calls()) == (1, 2)


def test_subclasses_keep_their_type():
    class Tagged(torch.Tensor):
        pass

    (stock, ours), x = pair(), sample()
    agree(stock, ours)
    y = ours(x.as_subclass(Tagged))
    assert type(y) is Tagged
    torch.testing.assert_close(y.as_subclass(torch.Tensor), stock(x))


def test_lora_adapters():
    peft = pytest.importorskip("peft")
    models = pair()
    agree(*models)
    config = peft.LoraConfig(r=2, target_modules=["conv"], init_lora_weights=False)
    wrapped = []
    for model in models:
        torch.manual_seed(0)
        wrapped.append(peft.get_peft_model(model, config))
    agree(*wrapped)
    with wrapped[0].disable_adapter(), wrapped[1].disable_adapter():
        agree(*wrapped)
    assert forward_calls() == 6


def bytes_saved(model, x):
    _, saved = saved_by(model, x)
    return sum({t.untyped_storage().data_ptr(): t.nbytes for t in saved if t.dim() == 4}.values())


def test_it_saves_no_more_than_stock():
    stock, ours = pair(lambda m, x: m.second.conv(F.relu(m.first.norm(x.exp()) + x * 2)))
    assert bytes_saved(ours, x := sample()) == bytes_saved(stock, x)
    assert forward_calls() == 1


@pytest.mark.parametrize(("grad", "parts"), [(False, "add + relu"), (True, "add")])
def test_a_relu_before_a_global_mean_stays_stocks_in_training(grad, parts):
    stock, ours = pair(lambda m, x: F.relu(F.batch_norm(x, None, None, training=True) + x).mean(2))
    x = sample().requires_grad_(grad)
    with normops.explain() as report:
        torch.testing.assert_close(ours(x), stock(x))
    assert outcomes(report) == [("batch_norm", f"fused: norm + {parts}")]


def test_a_norm_that_copies_its_input_gets_stocks_layout():
    """The caller could write to y, so the second norm saves a copy."""

    def body(m, x):
        y = F.silu(F.layer_norm(x.permute(0, 2, 3, 1), (4,)).permute(0, 3, 1, 2))
        return y, y * (y.square().mean(1, True) + 0.1).rsqrt()

    (stock, ours), x = pair(body), sample().contiguous()
    torch.testing.assert_close(ours(x), stock(x), check_stride=True)
    assert forward_calls() == 2


def test_double_backward():
    results, x = [], sample()
    for model in pair():
        (dx,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(dx.square().sum(), [x, model.first.norm.weight]))
    torch.testing.assert_close(*results)
    assert forward_calls() == 2


@needs_gpu
def test_cuda_graphs():
    (stock, ours), x = pair(), sample().detach()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.no_grad(), torch.cuda.stream(stream):
        ours.eval()(x)
        with torch.cuda.graph(graph):
            y = ours(x)
    torch.cuda.synchronize()
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, stock.eval()(x))
    assert forward_calls() == 4


@pytest.mark.parametrize("first", [0, 24])
def test_random_programs_agree_with_eager(first):
    fused = [programs.check(seed, DEVICE, "fuse") for seed in range(first, first + 24)]
    assert sum(fused) > 0.4 * len(fused)  # The others switch autocast, or have a subgraph.
