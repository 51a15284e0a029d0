"""With shadows, a model has the whole model's outputs and gradients, and its ranks have more even loads."""

import copy
from functools import partial

import peft
import pytest
import torch
import torch.distributed as dist
from comparisons import assert_near, check_same_weights, gradients_of, whole
from model_pairs import HIDDEN, OwnExperts, built, logits_of, with_separate_modules
from small_models import loss_of, text_of
from test_wrappers import CHECKPOINTS, NormedExperts, check_training, fully_shard_each_layer
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel
from training_steps import RANKS, backward_on_all_texts, backward_on_own_text, check_logits, train_both

import hmoe_torch as hmoe
from hmoe_torch.nn import layer as layer_module

pytestmark = pytest.mark.four_ranks

FAST_LINKS = hmoe.Shadows(flops_per_second=1, bytes_per_second=1e9)  # so that any copy pays
REPLICAS = hmoe.Placement(8, [[7, 0, 1], [2, 3], [3, 4, 7], [5, 6]])
SGD = partial(torch.optim.SGD, lr=0.5, momentum=0.9)


@pytest.fixture(autouse=True)
def plans(monkeypatch):
    """Gains the plan of each call of a layer with shadows."""
    made, dispatch = [], layer_module.dispatch_with_shadows

    def recorded(*arguments):
        inbox = dispatch(*arguments)
        made.append(inbox.plan)
        return inbox

    monkeypatch.setattr(layer_module, "dispatch_with_shadows", recorded)
    return made


def skewed(experts_class=hmoe.SwiGLUExperts, experts=8, shadows=FAST_LINKS, common=(), **options):
    """Every token of the first layer chooses the first two experts, and of the second the last one."""
    layer_options = {"shadows": shadows, "common": common}
    models = built(hmoe.MoE, experts_class, experts)(layer_options=layer_options, **options)
    for model in models:
        model.layers[0].router.bias.data[:2] += 6
        model.layers[1].router.bias.data[-1] += 6
    return models


def assert_shadowed(plans):
    assert plans and all(plan.layout.placement != plan.home.placement for plan in plans)


@pytest.mark.parametrize(
    ("experts_class", "experts", "options"),
    [
        (hmoe.SwiGLUExperts, 8, {}),
        (hmoe.SwiGLUExperts, 3, {"weighting": "expert", "row_alignment": 4}),
        (OwnExperts, 10, {"exchange": hmoe.Exchange(nodes=(0, 0, 1, 1), windows=False)}),
    ],
)
def test_outputs_and_gradients_are_the_whole_models(experts_class, experts, options, plans):
    original, split = skewed(experts_class, experts, **options)
    backward_on_all_texts(original)
    backward_on_own_text(DistributedDataParallel(split))
    for (name, wanted), got in zip(gradients_of(original).items(), gradients_of(split).values(), strict=True):
        assert_near(whole(got), wanted, name)
    with torch.inference_mode():
        check_logits(split.eval(), original)
    assert_shadowed(plans)
    assert split.layers[0].dispatcher.placement == hmoe.Placement.even(experts, RANKS)


@pytest.mark.parametrize(("bytes_per_second", "tokens", "most_rows"), [(1e9, 32, 64), (1e-9, 1, 8)])
def test_the_ranks_are_levelled_if_that_pays(bytes_per_second, tokens, most_rows, plans):
    """Rank 0 holds the experts of all choices. On a slow link, a copy costs as much as 12 rows."""
    layer = skewed(shadows=hmoe.Shadows(flops_per_second=1, bytes_per_second=bytes_per_second))[1].layers[0]
    layer(torch.zeros(tokens, HIDDEN))
    rows = torch.tensor(sum(plans[0].host_counts))
    dist.all_reduce(rows, dist.ReduceOp.MAX)
    assert most_rows <= rows <= 1.03 * most_rows


@pytest.mark.parametrize("way", ["ddp", "fully_shard", "two_copies", "replicas", "one_layer", "a_copy"])
def test_training(way, plans):
    original, split = skewed(group=dist.new_subgroups(2)[0] if way == "two_copies" else None, spare_slots=1)
    if way == "replicas":
        hmoe.place_experts(split, REPLICAS)
    if way == "one_layer":
        split.layers[1].shadows = None
    if way == "a_copy":
        split = copy.deepcopy(split)
    train_both(
        original, (fully_shard_each_layer if way == "fully_shard" else DistributedDataParallel)(split), SGD
    )
    assert_shadowed(plans[:1])
    hmoe.place_experts(split, hmoe.Placement.even(8, split.layers[0].dispatcher.size))
    check_same_weights(original, split)


@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
@pytest.mark.parametrize("around", ["layer", "experts"])
def test_checkpointing(around, checkpoint, plans):
    original, split = skewed(OwnExperts if around == "layer" else hmoe.SwiGLUExperts)
    for i, layer in enumerate(split.layers):
        if around == "layer":
            split.layers[i] = checkpoint_wrapper(layer, **CHECKPOINTS[checkpoint])
        else:
            layer.experts = checkpoint_wrapper(layer.experts, **CHECKPOINTS[checkpoint])
    check_training(original, split, DistributedDataParallel(split))
    assert_shadowed(plans[:2])


@pytest.mark.parametrize("checkpointed", [False, True])
def test_micro_batches_in_flight_keep_their_own_tables_as_the_dispatcher_grows(checkpointed, plans):
    original, split = skewed(OwnExperts, max_tokens=None)
    if checkpointed:
        split.layers[0] = checkpoint_wrapper(split.layers[0])
    texts = [[text_of(rank, length) for rank in range(RANKS)] for length in (3, 70)]
    texts.append([text_of(0, 1)[:, : rank == 1] for rank in range(RANKS)])  # which leaves ranks with no rows
    sum(logits_of(original, text).square().sum() for batch in texts for text in batch).backward()
    sum(logits_of(split, batch[dist.get_rank()]).square().sum() for batch in texts).backward()
    for wanted, got in zip(original.parameters(), split.parameters(), strict=True):
        if isinstance(got, hmoe.SplitTensor):
            assert_near(got.grad.full_tensor(), wanted.grad)
    assert len({plan.layout.placement for plan in plans}) > 2


def test_a_frozen_weight_and_one_that_all_experts_share(plans):
    original, split = skewed(NormedExperts, common=["scale"])
    for model in (original, split):
        model.layers[0].experts.down.requires_grad_(False)
    loss_of(logits_of(original, text_of(0))).backward()
    wrapped = DistributedDataParallel(split)
    loss_of(logits_of(wrapped, text_of(0))).backward()
    got, wanted = split.layers[0].experts, original.layers[0].experts
    assert got.down.grad is None
    assert_near(got.gate_up.grad.full_tensor(), wanted.gate_up.grad)
    assert_near(got.scale.grad, (wanted.down * gradient_of_down(original)).sum())
    assert_shadowed(plans)


def gradient_of_down(original):
    """A factor on the experts' output has the gradient of `down` times `down`, summed."""
    down = original.layers[0].experts.down.requires_grad_()
    return torch.autograd.grad(loss_of(logits_of(original, text_of(0))), down)[0]


@pytest.mark.parametrize("table", [None, REPLICAS])
def test_lora(table, plans):
    models = skewed(spare_slots=1)
    if table:
        hmoe.place_experts(models[1], table)
    config = partial(peft.LoraConfig, r=2, target_modules=[], target_parameters=["experts.gate_up"])
    original, split = (torch.manual_seed(0) and peft.get_peft_model(model, config()) for model in models)
    train_both(original, DistributedDataParallel(split), SGD)
    hmoe.place_experts(split, hmoe.Placement.even(8, RANKS))
    got = peft.get_peft_model_state_dict(split)
    for name, wanted in peft.get_peft_model_state_dict(original).items():
        assert wanted.any()
        assert_near(got[name], wanted, name)
    assert_shadowed(plans[:1])


def test_shadows_change_no_output_of_a_layer_with_quantised_rows_and_a_capacity(plans):
    layer = skewed(summation="by_choice")[1].layers[0]
    layer.dispatch_format, layer.whole_batch = "int8", True
    layer.capacity = hmoe.Capacity(experts=8, factor=2)
    tokens = torch.randn(RANKS, 9, HIDDEN)[dist.get_rank()]
    output, routing = layer(tokens, return_routing=True)
    layer.shadows = None
    assert_near(output, layer(tokens))
    assert (routing.ids < 0).any() == (dist.get_rank() > 1)  # experts 0 and 1 have room for 18 tokens each
    assert_shadowed(plans)


def test_experts_may_ask_the_dispatcher_for_their_slots(plans):
    seen = []

    class Asking(OwnExperts):
        def forward(self, rows, plan):
            seen.append(layer.dispatcher.local_experts)
            return super().forward(rows, plan)

    layer = skewed(Asking)[1].layers[0]
    layer(torch.zeros(8, HIDDEN))
    assert seen == [plans[0].local_experts]
    assert layer.dispatcher.local_experts == [2 * dist.get_rank(), 2 * dist.get_rank() + 1]
    assert_shadowed(plans)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_experts_that_update_a_buffer_are_refused(mode):
    class Counting(OwnExperts):
        def __init__(self, gate_up, down):
            super().__init__(gate_up, down)
            self.register_buffer("seen", torch.zeros(len(down)))

        def forward(self, rows, plan):
            self.seen += plan.counts
            return super().forward(rows, plan)

    layer = skewed(Counting)[1].layers[0]
    with pytest.raises(ValueError, match="changed their seen"), mode():
        layer(torch.zeros(8, HIDDEN))


def test_ranks_with_different_speeds_are_refused():
    layer = skewed(shadows=hmoe.Shadows(flops_per_second=1 + dist.get_rank(), bytes_per_second=1))[1].layers[
        0
    ]
    with pytest.raises(ValueError, match="must give the same shadows"):
        layer(torch.zeros(8, HIDDEN))


def test_the_compiler_goes_around_the_layer(plans):
    original, split = skewed()
    check_logits(torch.compile(split, backend="eager"), original)
    assert_shadowed(plans)
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match="hmoe: a layer with shadows chooses them on the host"):
        check_logits(torch.compile(split, backend="eager", fullgraph=True), original)


def test_one_ranks_bad_id_raises_on_all_and_leaves_the_layer_usable():
    original, split = skewed()
    layer, bad = split.layers[0], 77 * (dist.get_rank() == 2)
    layer.gate = lambda logits: (logits.topk(2).indices + bad, logits[:, :2])
    with pytest.raises(ValueError, match="on rank 2 .*is 7[78]"):
        logits_of(split, text_of(0))
    layer.gate = hmoe.MIXTRAL
    check_logits(split, original)


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda: skewed(sizing="fixed"), "need exact sizes"),
        (lambda: skewed(path="direct"), 'path cannot be "direct"'),
        (lambda: skewed(NormedExperts), "no row for each expert.* common="),
        (lambda: with_separate_modules(shadows=FAST_LINKS), "0.weight has no row for each expert"),
        (lambda: skewed(lambda *_: torch.nn.Identity()), "no parameters or buffers"),
        (lambda: skewed(shadows=True), "it must be a Shadows"),
        (lambda: hmoe.Shadows(flops_per_second=0, bytes_per_second=1), "flops_per_second is 0"),
        (
            lambda: backward_on_own_text(skewed(lambda *own: checkpoint_wrapper(OwnExperts(*own)), 4)[1]),
            "again without their shadows",
        ),
    ],
)
def test_a_mix_that_cannot_work_is_refused(misuse, cause):
    with pytest.raises(ValueError, match=cause):
        misuse()
