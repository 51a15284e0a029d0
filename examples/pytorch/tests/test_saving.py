"""Every way to save gives the whole model back, or an error that names the remedy."""

import copy
import gc
import io
import pickle

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from comparisons import assert_same_state
from model_pairs import HIDDEN, PAIRS, ListOfExperts, logits_of
from small_models import loss_of, text_of
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from training_steps import check_logits

import hmoe_torch as hmoe

pytestmark = pytest.mark.four_ranks
every_pair = pytest.mark.parametrize("pair", PAIRS)
even_and_uneven = pytest.mark.parametrize("pair", ["swapped", "moe_with_10_own_experts"])


def through_a_file(state, saved_by=None):
    file = io.BytesIO()
    torch.save(state, file)
    content = [file.getvalue()]
    if saved_by is not None:
        dist.broadcast_object_list(content, saved_by)
    return torch.load(io.BytesIO(content[0]), weights_only=True)


def train(model, optimizer, steps):
    """On the same text everywhere, so that averaging changes nothing."""
    for step in steps:
        loss_of(logits_of(model, text_of(step))).backward()
        optimizer.step()
        optimizer.zero_grad()


def with_momentum(model):
    return torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)


@every_pair
def test_a_ranks_own_state_and_the_whole_models_both_load(pair):
    whole, split = PAIRS[pair]()
    assert_same_state(hmoe.whole_state_dict(split), whole.state_dict())
    for state in (split.state_dict(), whole.state_dict()):
        _, other = PAIRS[pair](seed=1)
        other.load_state_dict(through_a_file(state))
        check_logits(other, whole)


@every_pair
def test_another_ranks_state_is_refused_even_after_copies(pair):
    _, split = PAIRS[pair]()
    state = {
        name: tensor.cpu().double().clone() for name, tensor in through_a_file(split.state_dict(), 0).items()
    }
    if dist.get_rank() == 0:
        split.load_state_dict(state)
    else:
        with pytest.raises(ValueError, match="hmoe: .* another rank saved it.*whole_state_dict"):
            split.load_state_dict(state)


BARE_STATES = {
    "parameters": lambda model: dict(model.named_parameters()),
    "detached": lambda model: {name: p.detach().cpu() for name, p in model.named_parameters()},
    "keep_vars": lambda model: model.state_dict(keep_vars=True),
}


@pytest.mark.parametrize("bare", BARE_STATES)
@pytest.mark.parametrize("pair", ["moe", "swapped"])
def test_bare_parameters_load_only_on_the_rank_that_saved_them(pair, bare):
    (whole, split), (_, other) = PAIRS[pair](), PAIRS[pair](seed=1)
    if dist.get_rank() != 0:
        with pytest.raises(ValueError, match="hmoe: .* another rank saved it.*whole_state_dict"):
            other.load_state_dict(through_a_file(BARE_STATES[bare](split), saved_by=0))
    else:
        through_a_file(BARE_STATES[bare](split), saved_by=0)
    for state in (
        BARE_STATES[bare](split),
        through_a_file(BARE_STATES[bare](split)),
        BARE_STATES[bare](whole),
    ):
        other.load_state_dict(state)
        check_logits(other, whole)


@pytest.mark.parametrize("pair", ["moe", "swapped"])
def test_rank_0s_unlabelled_experts_give_no_output(pair):
    """Only a swapped block's names tell them from a file of version 1."""
    whole, split = PAIRS[pair]()
    for _ in range(5):  # past the first calls, which check anyway
        check_logits(split, whole)
    state = {
        name: t.to_local() if isinstance(t, hmoe.ExpertShard) else t for name, t in split.state_dict().items()
    }
    with pytest.raises(
        ValueError, match="hmoe: .*(does not say which|hold the same values).*whole_state_dict"
    ):
        split.load_state_dict(through_a_file(state, saved_by=0))
        check_logits(split, whole)


@every_pair
def test_a_distributed_checkpoint_loads_in_place_on_other_ranks_and_into_the_whole_model(pair, shared_folder):
    whole, split = PAIRS[pair]()
    dcp.save(split.state_dict(), checkpoint_id=shared_folder)
    del split
    gc.collect()
    other_whole, on_two_ranks = PAIRS[pair](seed=1, group=dist.new_subgroups(2)[0])
    for model in (other_whole, on_two_ranks):
        dcp.load(model.state_dict(), checkpoint_id=shared_folder)
        check_logits(model, whole)


@even_and_uneven
@pytest.mark.parametrize("wrap", [DistributedDataParallel, fully_shard])
def test_training_resumes_from_a_distributed_checkpoint(pair, wrap, shared_folder):
    whole, split = PAIRS[pair]()
    train(whole, with_momentum(whole), range(3))
    first, second = wrap(split), wrap(resumed := PAIRS[pair](seed=1)[1])
    optimizer = with_momentum(first)
    train(first, optimizer, range(2))
    names = "model", "optimizer"
    dcp.async_save(
        dict(zip(names, get_state_dict(first, optimizer), strict=True)), checkpoint_id=shared_folder
    ).result()

    optimizer = with_momentum(second)
    state = dict(zip(names, get_state_dict(second, optimizer), strict=True))
    dcp.load(state, checkpoint_id=shared_folder)
    set_state_dict(second, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    train(second, optimizer, [2])
    check_logits(resumed, whole)


@even_and_uneven
def test_an_optimizers_state_resumes_if_it_is_the_ranks_own_or_whole(pair):
    whole, split = PAIRS[pair]()
    train(whole, with_momentum(whole), range(3))
    wrapped, optimizer = DistributedDataParallel(split), with_momentum(split)
    train(wrapped, optimizer, [0])
    for step, state_of in [(1, torch.optim.SGD.state_dict), (2, hmoe.whole_state_dict)]:
        state, optimizer = through_a_file(state_of(optimizer)), with_momentum(split)
        optimizer.load_state_dict(state)
        train(wrapped, optimizer, [step])
    check_logits(split, whole)

    optimizer.load_state_dict(through_a_file(optimizer.state_dict(), saved_by=0))
    if dist.get_rank() != 0:
        with pytest.raises(
            ValueError, match="hmoe: the optimizer's momentum_buffer .* another rank saved it"
        ):
            optimizer.step()


@even_and_uneven
def test_pytorchs_full_state_dict_both_ways(pair):
    whole, split = PAIRS[pair]()
    state = get_model_state_dict(
        fully_shard(split), options=StateDictOptions(full_state_dict=True, cpu_offload=True)
    )
    other = fully_shard(PAIRS[pair](seed=1)[1])
    copied = dict(state)
    set_model_state_dict(
        other, state, options=StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    )
    check_logits(other, whole)
    if dist.get_rank() == 0:
        assert_same_state(copied, whole.state_dict())


def test_pytorchs_own_shards_load_only_on_the_rank_that_saved_them():
    whole, split = PAIRS["moe_with_10_own_experts"]()
    _, other = PAIRS["moe_with_10_own_experts"](seed=1)
    state = {
        name: tensor
        for name, tensor in fully_shard(copy.deepcopy(whole)).state_dict().items()
        if ".experts." in name
    }
    other.load_state_dict(whole.state_dict() | through_a_file(state))
    check_logits(other, whole)
    state = through_a_file(state, saved_by=3)
    if dist.get_rank() != 3:
        with pytest.raises(ValueError, match="hmoe: .* is rank 3's part"):
            split.load_state_dict(state, strict=False)


def test_experts_outside_a_layer_find_their_dispatcher_or_ask_for_it():
    alike = [PAIRS["swiglu_alone"]() for _ in range(3)]
    for whole, split in alike:
        assert_same_state(hmoe.whole_state_dict(split), whole.state_dict())
    other = hmoe.Dispatcher(experts=4, top_k=1, hidden=HIDDEN, group=dist.new_subgroups(2)[0])
    weights = torch.ones(2, 2, HIDDEN), torch.ones(2, HIDDEN, 1)
    with pytest.raises(ValueError, match="hmoe: several dispatchers .* Give it dispatcher="):
        hmoe.SwiGLUExperts(*weights).state_dict()
    assert len(hmoe.SwiGLUExperts(*weights, dispatcher=other).state_dict()["down"]) == other.experts


def test_what_needs_whole_tensors_names_the_remedy(shared_folder):
    whole, split = PAIRS["moe_with_3_experts"]()
    state = split.state_dict()
    with pytest.raises(ValueError, match="hmoe: .*whole_state_dict"):
        safetensors.torch.save_file(state, shared_folder / "model.safetensors")
    with pytest.raises(RuntimeError, match="hmoe: .*whole_state_dict"):
        whole.load_state_dict(state)
    with pytest.raises(TypeError, match="hmoe: .*whole_state_dict"):
        pickle.dumps(split)
    assert not any(shared_folder.iterdir())


def test_experts_that_are_separate_modules_stay_with_their_rank(shared_folder):
    dispatcher = hmoe.Dispatcher(experts=8, top_k=2, hidden=HIDDEN)

    def layer(seed):
        torch.manual_seed(seed)
        router = nn.Linear(HIDDEN, 8)
        everyone = [nn.Linear(HIDDEN, HIDDEN) for _ in range(8)]
        return hmoe.MoE(
            dispatcher, hmoe.MIXTRAL, router, ListOfExperts(everyone[e] for e in dispatcher.local_experts)
        )

    first, second, third = layer(0), layer(1), layer(2)
    DistributedDataParallel(first)
    dcp.save({"layer": first}, checkpoint_id=shared_folder)
    dcp.load({"layer": second}, checkpoint_id=shared_folder)
    third.load_state_dict(hmoe.whole_state_dict(first))
    for model in (first, second, third):
        assert_same_state(dict(model.named_parameters()), dict(layer(0).named_parameters()))
    with pytest.raises(ValueError, match="hmoe: .* does not say which"):
        first.load_state_dict(dict(first.named_parameters()))
