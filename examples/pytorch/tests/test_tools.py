"""Tools that know nothing of hmoe give the whole model's result, or an error that names the remedy."""

import copy
import importlib.util
import weakref
from functools import partial

import dadaptation
import prodigyopt
import pytest
import torch
import torch.distributed as dist
from comparisons import check_same_weights
from model_pairs import PAIRS, with_separate_modules
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from training_steps import RANKS, backward_on_all_texts, backward_on_own_text, check_logits, train_both

import hmoe_torch as hmoe

pytestmark = pytest.mark.four_ranks

REMEDY = "hmoe: .*expert_parameters"
SGD = partial(torch.optim.SGD, lr=1, momentum=0.9)


class ByTensor(torch.optim.Optimizer):
    def __init__(self, parameters, update):
        super().__init__(parameters, {})
        self.update = update

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.sub_(self.update(parameter), alpha=0.05)


def lamb(parameter):
    direction = parameter.grad / (parameter.grad.abs() + 1e-3)
    return direction * (parameter.norm() / direction.norm()).item()


def muon(parameter, flatten=False):
    if parameter.dim() < 2:
        return parameter.grad
    x = parameter.grad.flatten(1) if flatten else parameter.grad
    x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-3)
    for _ in range(3):
        x = 1.5 * x - 0.5 * x @ x.mT @ x
    return x.view_as(parameter)


def gathering(parameter):
    """As a distributed Muon: each rank computes some updates, and all take them."""
    dist.broadcast(parameter.data, 0)
    return parameter.grad


def clip_by_torch_norm(parameters):
    norm = sum(torch.norm(p.grad).item() ** 2 for p in parameters) ** 0.5
    for parameter in parameters:
        parameter.grad.data.mul_(0.05 / norm)


RIGHT = {
    "prodigy": partial(prodigyopt.Prodigy, d0=1e-2, eps=1e-2),
    "d_adapt": partial(dadaptation.DAdaptAdam, d0=1e-2, eps=1e-3),
    "lamb": partial(ByTensor, update=lamb),
    "muon_for_each_expert": partial(ByTensor, update=muon),
    "adafactor": partial(torch.optim.Adafactor, eps=(1e-3, 1e-3)),
    "foreach_adamw": partial(torch.optim.AdamW, eps=1e-4, foreach=True),
    "fused_adamw": partial(torch.optim.AdamW, eps=1e-4, fused=True),
}
REFUSED = {
    "muon_over_all_experts": partial(ByTensor, update=partial(muon, flatten=True)),
    "gathering": partial(ByTensor, update=gathering),
    "zero": partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.SGD, lr=1),
}


@pytest.mark.parametrize("name", RIGHT)
def test_an_optimizer_gives_the_whole_models_weights(name):
    whole, split = PAIRS["moe_with_10_own_experts"]()
    train_both(whole, DistributedDataParallel(split), RIGHT[name], steps=3)
    check_same_weights(whole, split)


def test_clipping_by_torch_norm_gives_the_whole_models_weights():
    whole, split = PAIRS["swapped"]()
    train_both(whole, DistributedDataParallel(split), SGD, clip=clip_by_torch_norm)
    check_same_weights(whole, split)


def test_an_average_of_the_weights_and_a_cast_after_training():
    models = PAIRS["moe"]()
    averages = [AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5)) for model in models]
    for _ in range(2):
        train_both(models[0], DistributedDataParallel(models[1]), SGD, steps=1)
        for average, model in zip(averages, models, strict=True):
            average.update_parameters(model)
    check_same_weights(*averages)
    watched = weakref.ref(models[1].layers[0].experts.down)  # as a compiled graph's guards do
    check_same_weights(*(model.double() for model in models))
    assert watched().dtype == watched().to_local().dtype == torch.float64


@pytest.mark.parametrize("name", [*REFUSED, "lbfgs"])
def test_an_optimizer_that_mixes_experts_is_refused(name):
    _, split = PAIRS["moe"]()
    backward_on_own_text(DistributedDataParallel(split))
    experts = hmoe.expert_parameters(split)
    with pytest.raises(ValueError, match=REMEDY):
        torch.optim.LBFGS(experts).step(lambda: 0.0) if name == "lbfgs" else REFUSED[name](experts).step()


@pytest.mark.parametrize(
    ("optimizer", "clip", "error"),
    [
        (RIGHT["prodigy"], None, "Prodigy's .* should be the same on all ranks.* clip_grad_norm_"),
        (SGD, clip_by_torch_norm, "router.* should be the same on all ranks.* clip_grad_norm_"),
        (REFUSED["gathering"], None, "hold the same values.*expert_parameters"),
        (REFUSED["zero"], None, "hold the same values.*expert_parameters"),
    ],
)
def test_with_separate_modules_the_checks_catch_those_tools(optimizer, clip, error):
    whole, split = with_separate_modules()
    wrapped, optimizer = DistributedDataParallel(split), optimizer(list(split.parameters()))
    with pytest.raises(ValueError, match=error):
        for _ in range(9):
            backward_on_own_text(wrapped)
            if clip:
                clip(list(split.parameters()))
            optimizer.step()
            optimizer.zero_grad()
    with pytest.raises(ValueError, match=error):
        hmoe.whole_state_dict(split)


@pytest.mark.parametrize("name", ["prodigy", "d_adapt"])
def test_an_optimizer_of_separate_modules_alone_that_sums_over_them_is_caught(name):
    _, split = with_separate_modules()
    optimizer = RIGHT[name](hmoe.expert_parameters(split.requires_grad_(False)))
    for parameter in hmoe.expert_parameters(split):
        parameter.requires_grad_()
    with pytest.raises(ValueError, match="'s .* for the experts' 0.weight should be the same on all ranks"):
        for _ in range(3):
            backward_on_own_text(split)
            optimizer.step()


@pytest.mark.parametrize("experts", [8, 4])
def test_separate_modules_that_a_broadcast_has_overwritten_give_no_output(experts):
    whole, split = with_separate_modules(experts=experts)
    for parameter in split.parameters():
        dist.broadcast(parameter.data, 0)
    for _ in range(2):
        with pytest.raises(ValueError, match="hold the same values"):
            check_logits(split, whole)


@pytest.mark.skipif(
    importlib.util.find_spec("deepspeed") is None, reason="the stage pytorch-tools installs it"
)
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize("make", [PAIRS["swapped"], with_separate_modules])
def test_deepspeed_is_refused(make, stage):
    import deepspeed

    whole, split = make()
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}}
    with pytest.raises(ValueError, match=REMEDY):
        optimizer = torch.optim.AdamW(split.parameters())
        check_logits(deepspeed.initialize(model=split, optimizer=optimizer, config=config)[0], whole)


@pytest.mark.parametrize("pair", ["moe_with_10_own_experts", "swapped"])
def test_a_loader_that_replaces_parameters(pair):
    (whole, _), (_, split) = PAIRS[pair](), PAIRS[pair](seed=1)
    split.load_state_dict(copy.deepcopy(whole.state_dict()), assign=True)
    check_logits(split, whole)
    for path, module in split.named_modules():
        for name, parameter in whole.get_submodule(path).named_parameters(recurse=False):
            setattr(module, name, parameter)
    with pytest.raises(ValueError, match="replaced by a plain tensor.* load_state_dict"):
        check_logits(split, whole)


TABLE = hmoe.Placement(8, [[7, 0, 2], [1, 0], [3, 4, 0], [5, 6, 7]])


@pytest.mark.parametrize("pair", ["moe", "swapped"])
def test_training_goes_on_in_another_placement_with_replicas(pair):
    whole, split = PAIRS[pair](spare_slots=1)
    wrapped = DistributedDataParallel(split)
    optimizers = SGD(whole.parameters()), SGD(split.parameters())
    for step, table in enumerate([None, TABLE, None, hmoe.Placement.even(8, RANKS)]):
        backward_on_all_texts(whole, step)
        backward_on_own_text(wrapped, step)
        if table is not None:
            hmoe.place_experts(split, table)
        for model, optimizer in zip((whole, split), optimizers, strict=True):
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.05)
            optimizer.step()
            optimizer.zero_grad()
        check_logits(split, whole)
    check_same_weights(whole, split)


@pytest.mark.parametrize("pair", ["moe", "swapped"])
@pytest.mark.parametrize("table", [TABLE, hmoe.Placement(8, [[2, 3], [0, 1], [4, 5], [6, 7]])])
def test_a_placement_needs_the_moved_weights(pair, table, monkeypatch):
    made, initialize = [], hmoe.Dispatcher.__post_init__
    monkeypatch.setattr(hmoe.Dispatcher, "__post_init__", lambda new: made.append(new) or initialize(new))
    (whole, split), (dispatcher,) = PAIRS[pair](spare_slots=1), made
    before = dispatcher.placement
    dispatcher.set_placement(table)
    with pytest.raises(ValueError, match="hmoe: .* another placement.*place_experts"):
        check_logits(split, whole)
    for parameter in hmoe.expert_parameters(split):
        parameter.data = hmoe.move_experts(dispatcher, before, parameter, table)
    check_logits(split, whole)
    other, _ = PAIRS[pair](seed=1)
    split.load_state_dict(other.state_dict())
    check_logits(split, other)
