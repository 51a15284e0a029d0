"""Training under PyTorch's data-parallel tools follows the whole model on one rank."""

import contextlib
import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from comparisons import assert_near, check_same_weights
from model_pairs import PAIRS, OwnExperts, built, layers_of, logits_of, with_separate_modules
from small_models import loss_of, text_of
from torch.distributed._composable import replicate
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, get_total_norm
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from training_steps import RANKS, backward_on_all_texts, backward_on_own_text, check_logits, train_both

import hmoe_torch as hmoe

pytestmark = pytest.mark.four_ranks

SMALL_NORM = 0.05  # below every gradient's norm here, so that clipping acts


def ddp_ignoring_experts(model):
    names = [name for name, _ in model.named_parameters() if ".experts." in name]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
    return DistributedDataParallel(model)


def fully_shard_each_layer(model, **options):
    for layer in layers_of(model):
        fully_shard(layer, **options)
    return fully_shard(model, **options)


WRAPPERS = {
    "ddp": DistributedDataParallel,
    "ddp_ignoring_experts": ddp_ignoring_experts,
    "replicate": replicate,
    "fully_shard": fully_shard,
    "fully_shard_each_layer": fully_shard_each_layer,
}


class NormedExperts(OwnExperts):
    def __init__(self, gate_up, down):
        super().__init__(gate_up, down)
        self.scale = torch.nn.Parameter(torch.ones(()))

    def forward(self, rows, plan):
        return super().forward(rows, plan) * self.scale


def check_training(whole, split, wrapped, norm_type=2.0, foreach=None):
    optimizers = [torch.optim.SGD(model.parameters(), lr=5, momentum=0.9) for model in (whole, wrapped)]
    for step in range(2):
        backward_on_all_texts(whole, step)
        backward_on_own_text(wrapped, step)
        wanted, norm = (
            clip_grad_norm_(m.parameters(), SMALL_NORM, norm_type, foreach=foreach) for m in (whole, wrapped)
        )
        assert wanted > SMALL_NORM
        assert_near(norm, wanted)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    check_same_weights(whole, split)


@pytest.mark.parametrize(
    ("pair", "wrapper"),
    [
        pytest.param(pair, wrapper, marks=[] if pair == "swapped" or wrapper == "ddp" else pytest.mark.slow)
        for pair in PAIRS
        for wrapper in WRAPPERS
    ],
)
def test_clipped_steps(pair, wrapper):
    whole, split = PAIRS[pair]()
    check_training(whole, split, WRAPPERS[wrapper](split))


@pytest.mark.parametrize(("norm_type", "foreach"), [(1.0, None), (float("inf"), None), (2.0, True)])
def test_other_norms(norm_type, foreach):
    whole, split = PAIRS["moe_with_3_experts"]()
    check_training(whole, split, DistributedDataParallel(split), norm_type, foreach)


@pytest.mark.parametrize("wrapper", ["ddp", "fully_shard"])
@pytest.mark.parametrize("pair", ["moe_with_10_own_experts", "swapped"])
def test_two_copies_of_the_experts_under_one_wrapper(pair, wrapper):
    group, _ = dist.new_subgroups(2)
    whole, split = PAIRS[pair](group=group)
    check_training(whole, split, WRAPPERS[wrapper](split))


def scaling_hook(factors, bucket):
    """Gives the average times a factor, which is another for each backward pass."""
    factor = factors.pop(0) if bucket.is_last() else factors[0]
    dist.all_reduce(bucket.buffer())
    result = torch.futures.Future()
    result.set_result(bucket.buffer() * (factor / RANKS))
    return result


@pytest.mark.parametrize("factors", [[RANKS], [1 / RANKS], [1.1], [-1], [1, 1, RANKS]])
@pytest.mark.parametrize("pair", ["moe", "swapped"])
def test_a_communication_hook_that_does_not_average_is_refused(pair, factors):
    wrapped = DistributedDataParallel(PAIRS[pair]()[1], bucket_cap_mb=1e-3)
    wrapped.register_comm_hook(list(factors), scaling_hook)
    for step in range(len(factors) - 1):
        backward_on_own_text(wrapped, step)
    with pytest.raises(ValueError, match=f"hmoe: .* hook gives {factors[-1]} times .* Make the hook average"):
        backward_on_own_text(wrapped)


def test_a_summing_hook_is_refused_under_replicate_and_allowed_without_experts():
    whole, split = PAIRS["moe"]()
    replicate(split).register_comm_hook([RANKS], scaling_hook)
    with pytest.raises(ValueError, match="hmoe: the communication hook gives 4 times"):
        backward_on_own_text(split)

    expected, wrapped = copy.deepcopy(whole), DistributedDataParallel(whole)
    wrapped.register_comm_hook([RANKS], scaling_hook)
    backward_on_own_text(wrapped)
    backward_on_all_texts(expected)
    assert_near(whole.head.weight.grad, RANKS * expected.head.weight.grad)


@pytest.mark.parametrize("options", [{}, {"static_graph": True}, {"gradient_as_bucket_view": True}])
def test_a_communication_hook_that_averages(options):
    whole, split = PAIRS["moe"]()
    wrapped = DistributedDataParallel(split, **options)
    wrapped.register_comm_hook(None, default_hooks.allreduce_hook)
    check_training(whole, split, wrapped)


@pytest.mark.parametrize("compression", ["fp16", "bf16", "low_rank"])
def test_a_communication_hook_that_compresses(compression):
    whole, split = PAIRS["moe"]()
    wrapped = DistributedDataParallel(split)
    if compression == "low_rank":
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
        wrapped.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    else:
        wrapped.register_comm_hook(None, getattr(default_hooks, f"{compression}_compress_hook"))
    for step in range(12):
        split.zero_grad()
        backward_on_own_text(wrapped, step % 2)
    backward_on_all_texts(whole, 1)
    layer = split.layers[0]
    assert_near(
        layer.experts.down.grad.to_local(), whole.layers[0].experts.down.grad[layer.dispatcher.local_experts]
    )


def test_accumulation_and_a_penalty_on_the_weights():
    whole, split = PAIRS["moe"]()
    wrapped = DistributedDataParallel(split)
    for step, context in enumerate([wrapped.no_sync(), contextlib.nullcontext()]):
        backward_on_all_texts(whole, step)
        with context:
            backward_on_own_text(wrapped, step)
    for model in (whole, split):
        model.layers[0].experts.down.square().sum().mul(1e-3).backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
    check_same_weights(whole, split)


def test_calls_around_a_wrapper_in_use_are_averaged_too():
    whole, split = PAIRS["moe"]()
    split.layers[0] = checkpoint_wrapper(split.layers[0], CheckpointImpl.NO_REENTRANT)
    wrapped, text = DistributedDataParallel(split), text_of(dist.get_rank(), 5)
    loss = sum(loss_of(logits_of(model, text)) for model in (split, wrapped, split)) / 3
    with torch.no_grad():
        split(text)
    loss.backward()
    backward_on_all_texts(whole)
    for model in (whole, split):
        torch.optim.SGD(model.parameters(), lr=5).step()
    check_same_weights(whole, split)


def test_a_norm_that_all_experts_use_must_be_named():
    whole, split = PAIRS["moe"]()

    def layer(**options):
        experts = NormedExperts(
            *(p.detach().to_local().clone() for p in split.layers[0].experts.parameters())
        )
        return hmoe.MoE(split.layers[0].dispatcher, hmoe.MIXTRAL, split.layers[0].router, experts, **options)

    unnamed = layer()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
        unnamed, ["experts.gate_up", "experts.down"]
    )
    with pytest.raises(ValueError, match=r"hmoe: .*experts.scale.*common=\.\.\."):
        DistributedDataParallel(unnamed)

    named, scale = layer(common=["scale"]), torch.ones((), requires_grad=True)
    tokens = [whole.embedding(text_of(rank)).detach().requires_grad_() for rank in range(RANKS)]
    (sum(loss_of(whole.layers[0](each) * scale) for each in tokens) / RANKS).backward()
    wrapped = DistributedDataParallel(named)
    loss_of(wrapped(tokens[dist.get_rank()])).backward()
    assert_near(named.experts.scale.grad, scale.grad)
    assert hmoe.whole_state_dict(named)["experts.scale"].shape == ()


def test_gradients_summed_by_hand_are_not_scaled_but_have_the_whole_norm():
    whole, split = PAIRS["moe"]()
    unused = DistributedDataParallel(split)
    sum(loss_of(logits_of(whole, text_of(rank, 5))) for rank in range(RANKS)).backward()
    backward_on_own_text(unused.module)
    experts = set(hmoe.expert_parameters(split))
    for parameter in split.parameters():
        if parameter not in experts:
            dist.all_reduce(parameter.grad)
    for parameter in (*split.parameters(), *whole.parameters()):
        parameter.grad = parameter.grad / RANKS
    assert_near(*(get_total_norm([p.grad for p in model.parameters()]) for model in (split, whole)))
    own = whole.layers[0].experts.down.grad[split.layers[0].dispatcher.local_experts]
    if dist.get_rank() == 1:  # so it may not communicate
        assert_near(split.layers[0].experts.down.grad.to_local().norm(), own.norm())


def test_one_ranks_overflow_skips_the_step_on_all():
    whole, split = PAIRS["moe"]()
    optimizer, scaler = torch.optim.SGD(split.parameters(), lr=1), torch.amp.GradScaler("cpu")
    scaler.scale(loss_of(logits_of(DistributedDataParallel(split), text_of(0)))).backward()
    if dist.get_rank() == 2:
        split.layers[0].experts.down.grad.to_local()[0, 0, 0] = torch.inf
    scaler.step(optimizer)
    check_same_weights(whole, split)


@pytest.mark.parametrize("pair", ["moe", "swapped"])
def test_fully_shard_with_mixed_precision(pair):
    whole, split = PAIRS[pair]()
    fully_shard_each_layer(split, mp_policy=MixedPrecisionPolicy(param_dtype=torch.float16))
    logits = logits_of(split, text_of(0))
    loss_of(logits).backward()
    assert_near(logits.float(), logits_of(whole, text_of(0)), tolerance=2e-2)


CHECKPOINTS = {
    "whole": {},
    "reentrant": {"checkpoint_impl": CheckpointImpl.REENTRANT},
    "products_kept": {
        "context_fn": partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    },
}


@pytest.mark.parametrize("windows", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
@pytest.mark.parametrize("pair", ["moe_with_3_experts", "swapped"])
def test_activation_checkpointing(pair, checkpoint, windows):
    whole, split = PAIRS[pair](exchange=hmoe.Exchange(windows=windows))
    for i, layer in enumerate(layers_of(split)):
        if pair == "swapped":
            layer.mlp = checkpoint_wrapper(layer.mlp, **CHECKPOINTS[checkpoint])
        else:
            split.layers[i] = checkpoint_wrapper(layer, **CHECKPOINTS[checkpoint])
    check_training(whole, split, DistributedDataParallel(split))


@pytest.mark.parametrize("weighting", ["input", "expert"])
def test_a_rank_whose_experts_did_not_run_repeats_a_checkpoints_exchange_with_the_others(weighting):
    class Weighing(OwnExperts):
        def forward(self, rows, plan):
            output = super().forward(rows, plan)
            return output * plan.row_weights[:, None] if weighting == "expert" and len(rows) else output

    gradients = []
    for wrap in (lambda layer: layer, checkpoint_wrapper):
        _, split = built(hmoe.MoE, Weighing)(weighting=weighting, exchange=hmoe.Exchange(timeout=20))
        split.layers[0] = wrap(split.layers[0])
        loss_of(logits_of(split, text_of(0, 1))).backward()
        gradients.append(split.embedding.weight.grad)
    assert_near(*gradients)


@pytest.mark.parametrize("pair", PAIRS)
def test_a_deep_copy_trains_apart_from_its_original(pair):
    whole, split = PAIRS[pair]()
    untrained, twin = copy.deepcopy(whole), copy.deepcopy(split)
    check_training(whole, twin, DistributedDataParallel(twin))
    check_same_weights(untrained, split)


@pytest.mark.parametrize("pair", ["moe", "moe_with_10_own_experts", "swapped"])
@torch.no_grad()
def test_a_cast_model_and_its_original_take_turns(pair):
    whole, split = PAIRS[pair]()
    half = copy.deepcopy(split).to(torch.float16)
    for model, tolerance in [(half, 2e-2), (split, 1e-4)] * 2:
        assert_near(logits_of(model, text_of(0)).float(), logits_of(whole, text_of(0)), tolerance=tolerance)


def test_experts_that_fully_shard_has_split_are_refused():
    whole, split = PAIRS["moe"]()
    experts = torch.nn.Sequential(fully_shard(torch.nn.Linear(4, 4)))
    layer = hmoe.MoE(split.layers[0].dispatcher, hmoe.MIXTRAL, whole.layers[0].router, experts)
    with pytest.raises(ValueError, match="hmoe: fully_shard has split a rank's experts"):
        layer(whole.embedding(text_of(0)))


@pytest.mark.parametrize("wrapper", ["ddp", "fully_shard"])
def test_experts_that_are_separate_modules_train_and_clip(wrapper):
    whole, split = with_separate_modules(experts=10)
    sgd = partial(torch.optim.SGD, lr=5, momentum=0.9)
    train_both(whole, WRAPPERS[wrapper](split), sgd, clip=partial(clip_grad_norm_, max_norm=SMALL_NORM))
    check_logits(split, whole)


@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
def test_a_checkpoint_inside_the_experts(checkpoint):
    def wrapped_experts(gate_up, down):
        return checkpoint_wrapper(OwnExperts(gate_up, down), **CHECKPOINTS[checkpoint])

    whole, split = built(hmoe.MoE, wrapped_experts)()
    check_training(whole, split, DistributedDataParallel(split))


@pytest.mark.parametrize("name", ["_fsdp_param_group", "_fsdp_param_groups"])
def test_a_pytorch_without_a_private_name_trains_rightly_or_says_so(name, monkeypatch):
    whole, split = PAIRS["moe"]()
    wrapped = fully_shard(split)
    if name == "_fsdp_param_group":
        monkeypatch.delattr(type(wrapped._get_fsdp_state()), name)
        check_training(whole, split, wrapped)
    else:
        monkeypatch.setattr(wrapped, "_get_fsdp_state", object)
        with pytest.raises(RuntimeError, match=f"hmoe: training under fully_shard needs object.{name}"):
            wrapped(text_of(0))
