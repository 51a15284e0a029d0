"""The autograd functions on one rank, against their definitions in plain PyTorch."""

import gc

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hmoe_torch as hmoe

TOKENS, EXPERTS, TOP_K, HIDDEN = 13, 6, 2, 20
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-2, torch.bfloat16: 1e-1}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def make_dispatcher(**options):
    return hmoe.Dispatcher(experts=EXPERTS, top_k=TOP_K, hidden=HIDDEN, max_tokens=TOKENS, **options)


def make_layer(device):
    return hmoe.MoE(
        make_dispatcher(device=device),
        hmoe.MIXTRAL,
        torch.nn.Linear(HIDDEN, EXPERTS),
        hmoe.SwiGLUExperts(torch.randn(EXPERTS, 8, HIDDEN), torch.randn(EXPERTS, HIDDEN, 4)),
    ).to(device)


def random_routing(device="cpu"):
    """Some choices go nowhere, and some tokens choose an expert twice."""
    ids = torch.randint(-1, EXPERTS, (TOKENS, TOP_K), device=device)
    return ids, torch.rand(TOKENS, TOP_K, device=device, requires_grad=True)


def assert_same_gradients(got, wanted, inputs, tolerance):
    direction = torch.randn_like(got)
    results = [(y, *torch.autograd.grad(y, inputs, direction.to(y.dtype))) for y in (got, wanted)]
    assert_close(*results, rtol=tolerance, atol=tolerance, check_dtype=False)


def test_route_is_a_renormalised_top_k(device):
    logits = torch.randn(TOKENS, EXPERTS, device=device, requires_grad=True)
    ids, weights = hmoe.route(logits, TOP_K, hmoe.MIXTRAL)
    best = logits.topk(TOP_K)
    assert ids.tolist() == best.indices.tolist()
    assert_same_gradients(weights, best.values.softmax(1), [logits], 1e-5)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("options", [{}, {"row_alignment": 4}, {"sizing": "fixed"}])
def test_a_layer_matches_its_definition(device, dtype, options):
    ids, weights = random_routing(device)
    wide = torch.randn(TOKENS, 2 * HIDDEN, dtype=dtype, device=device, requires_grad=True)
    tokens, addend = wide.chunk(2, dim=1)  # so that both have a stride

    plan = make_dispatcher(dtype=dtype, device=device, **options).plan(ids, weights)
    rows = hmoe.dispatch(plan, tokens)
    # Expert e multiplies by e + 1.
    factors = torch.searchsorted(plan.offsets, torch.arange(len(rows), device=device).int(), right=True)
    output = hmoe.combine(plan, rows * factors[:, None], addend)

    assert plan.counts.tolist() == [(ids == expert).sum().item() for expert in range(EXPERTS)]
    expected = tokens * (weights * (ids + 1)).sum(1, keepdim=True) + addend
    assert_same_gradients(output, expected, [wide, weights], TOLERANCES[dtype])


def test_live_tokens_makes_the_rest_padding(device):
    live = 5
    ids, weights = random_routing(device)
    count = torch.tensor(live, dtype=torch.int32, device=device)
    plan = make_dispatcher(device=device).plan(ids, weights, count)
    assert plan.inbox_rows == (ids[:live] >= 0).sum()


def test_no_tokens(device):
    layer = make_layer(device)
    tokens = torch.empty(0, HIDDEN, device=device, requires_grad=True)
    layer(tokens).sum().backward()
    assert not layer.experts.down.grad.any()
    with torch.no_grad():
        assert layer(tokens).shape == (0, HIDDEN)


def test_the_layer_works_under_autocast_and_checkpointing(device):
    layer = make_layer(device)
    tokens = torch.randn(TOKENS, HIDDEN, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        plain, recomputed = layer(tokens), checkpoint(layer, tokens, use_reentrant=False)
    assert plain.dtype == torch.bfloat16
    assert_same_gradients(recomputed, plain, [tokens], 0)


@torch.no_grad()
def test_without_gradients_rows_are_an_inbox_which_outlives_its_dispatcher():
    ids, weights = random_routing()
    tokens = torch.randn(TOKENS, HIDDEN)
    plan = make_dispatcher(inboxes=1).plan(ids, weights)
    rows = hmoe.dispatch(plan, tokens)
    with pytest.raises(ValueError, match="inboxes are in use"):
        hmoe.dispatch(plan, tokens)
    address = rows.data_ptr()
    del rows
    rows = hmoe.dispatch(plan, tokens)
    assert rows.data_ptr() == address

    del plan
    gc.collect()
    assert torch.equal(rows, torch.cat([tokens[(ids == e).nonzero()[:, 0]] for e in range(EXPERTS)]))


def test_an_overflow_with_fixed_sizes_stops_the_next_plan_and_the_optimizer():
    dispatcher = make_dispatcher(sizing="fixed", max_inbox_rows=1)
    ids, weights = random_routing()
    optimizer = torch.optim.SGD([weights], lr=1)
    for next_call in (lambda: dispatcher.plan(ids, weights), optimizer.step):
        plan = dispatcher.plan(ids, weights)
        hmoe.combine(plan, hmoe.dispatch(plan, torch.ones(TOKENS, HIDDEN))).sum().backward()
        with pytest.raises(RuntimeError, match="max_inbox_rows is 1"):
            next_call()
    optimizer.step()


def test_without_max_tokens_a_dispatcher_grows_and_earlier_plans_stay_valid():
    dispatcher = hmoe.Dispatcher(experts=EXPERTS, top_k=1, hidden=HIDDEN)
    batches = [torch.randn(count, HIDDEN) for count in (3, 1000, 65)]
    plans = [dispatcher.plan(torch.randint(EXPERTS, (len(x), 1)), torch.ones(len(x), 1)) for x in batches]
    for plan, tokens in zip(plans, batches, strict=True):
        assert torch.equal(hmoe.combine(plan, hmoe.dispatch(plan, tokens)), tokens)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cast_leaves_the_bias_in_float32(dtype):
    bias = torch.linspace(6.8, 7.1, EXPERTS)
    plain = make_layer("cpu")
    layer = hmoe.MoE(plain.dispatcher, hmoe.MIXTRAL, plain.router, plain.experts, bias=bias.clone())
    model = torch.nn.Sequential(layer).to(dtype)
    assert torch.equal(layer.bias, bias)
    assert model(torch.randn(TOKENS, HIDDEN, dtype=dtype)).dtype == dtype


@torch.no_grad()
def test_experts_with_no_rows_do_not_run():
    layer, tokens = make_layer("cpu"), torch.randn(1, HIDDEN)
    with torch.profiler.profile() as run:
        layer(tokens)
    assert sum(event.name == "aten::mm" for event in run.events()) == 2 * TOP_K


def test_an_exhausted_allocator_is_a_memory_error():
    with pytest.raises(MemoryError):
        make_dispatcher().engine.built.place.allocate(2**60)


def test_memory_comes_from_pytorch():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        dispatcher = make_dispatcher(exchange=hmoe.Exchange(windows=False))
    inbox_bytes = dispatcher.inboxes * TOKENS * TOP_K * HIDDEN * torch.float32.itemsize
    assert max(event.cpu_memory_usage for event in run.events()) >= inbox_bytes


def test_a_bad_id_with_fixed_sizes_is_reported_later(device):
    dispatcher = make_dispatcher(device=device, sizing="fixed")
    ids, weights = random_routing(device)
    ids[3, 1] = 77
    dispatcher.plan(ids, weights)
    with pytest.raises(ValueError, match="77"):
        dispatcher.synchronize()


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda _: make_dispatcher(dtype=torch.float64), "float32, bfloat16 or float16"),
        (lambda _: make_dispatcher(sizing="loose"), "one of exact, fixed"),
        (lambda _: make_dispatcher(inboxes="two"), "inboxes cannot be 'two'"),
        (lambda _: hmoe.Dispatcher(experts=1, top_k=1, hidden=1, sizing="fixed"), "give max_tokens"),
        (lambda _: make_dispatcher().plan(*random_routing(), tag=-1), "tag is -1"),
        (lambda _: make_layer("cpu")(torch.ones(TOKENS + 1, HIDDEN)), "max_tokens is 13"),
        (lambda _: hmoe.register_ep_implementation(hidden=3), "hidden is not an option"),
        (lambda _: make_dispatcher(device="meta"), "CPU or a CUDA GPU"),
        (lambda _: hmoe.route(torch.ones(2, 3), 4, hmoe.MIXTRAL), "top_k is 4"),
        (lambda _: hmoe.route(torch.ones(3), 1, hmoe.MIXTRAL), "2 dimensions"),
        (lambda plan: hmoe.dispatch(plan, torch.ones(TOKENS, HIDDEN).half()), "tokens .* must be float32"),
        (lambda plan: hmoe.dispatch(plan, torch.ones(TOKENS + 1, HIDDEN)), "tokens"),
        (lambda plan: hmoe.dispatch(plan, torch.ones(TOKENS, HIDDEN, device="meta")), "tokens is on meta"),
        (lambda plan: hmoe.combine(plan, torch.ones(1, HIDDEN)), "rows"),
    ],
)
def test_misuse_names_its_cause(misuse, cause):
    with pytest.raises(ValueError, match=cause):
        misuse(make_dispatcher().plan(*random_routing()))
