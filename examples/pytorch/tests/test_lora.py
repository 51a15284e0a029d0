"""peft's LoRA on split experts trains, saves and merges as on the whole model."""

from functools import partial

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from comparisons import assert_near
from model_pairs import PAIRS, logits_of, swapped
from small_models import loss_of, text_of
from test_trainer import STEPS, TEXTS, train_whole, trainer_for
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from training_steps import check_logits, train_both

import hmoe_torch as hmoe

pytestmark = pytest.mark.four_ranks

ON_EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
TARGETS = {
    "all_linear": {"target_modules": "all-linear"},
    "usual_names": {"target_modules": ["q_proj", "v_proj", "gate_proj", "up_proj", "down_proj"]},
    "parameters": ON_EXPERTS,
}
SGD = partial(torch.optim.SGD, lr=0.5)


def adapted(model, targets, seed=0):
    torch.manual_seed(seed)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, **targets))
    assert any(".experts." in name and p.requires_grad for name, p in model.named_parameters())
    return model


def check_same_adapters(got, wanted):
    assert got.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert tensor.any()
        assert_near(got[name], tensor, name)


@pytest.mark.parametrize("targets", TARGETS)
def test_an_adapter_trains_under_ddp_and_merges(targets):
    whole, split = (adapted(model, TARGETS[targets]) for model in swapped("qwen3_moe", num_experts=10)())
    train_both(
        whole, DistributedDataParallel(split), SGD, clip=partial(torch.nn.utils.clip_grad_norm_, max_norm=0.1)
    )
    check_same_adapters(*map(peft.get_peft_model_state_dict, (split, whole)))
    with torch.inference_mode():
        check_logits(split, whole)
    check_logits(split.merge_and_unload(), whole)


@pytest.mark.parametrize("way", ["fully_shard", "two_copies", "replicas", "weights_too", "checkpointed"])
def test_other_ways_to_train_an_adapter(way):
    whole, split = PAIRS["swapped"](
        spare_slots=1, group=dist.new_subgroups(2)[0] if way == "two_copies" else None
    )
    if way == "replicas":
        hmoe.place_experts(split, hmoe.Placement(8, [[7, 0, 2], [1, 0], [3, 4, 0], [5, 6, 7]]))
    if way == "checkpointed":
        split.train().gradient_checkpointing_enable({"use_reentrant": False})
    whole, split = (adapted(model, ON_EXPERTS) for model in (whole, split))
    if way == "weights_too":
        whole.requires_grad_(), split.requires_grad_()
    train_both(whole, (fully_shard if way == "fully_shard" else DistributedDataParallel)(split), SGD)
    check_logits(split, whole)


def test_an_adapter_on_the_experts_of_an_moe_when_some_ranks_get_no_rows():
    targets = {"target_modules": [], "target_parameters": ["experts.gate_up", "experts.down"]}
    whole, split = (adapted(model, targets) for model in PAIRS["moe"]())
    for model in (whole, DistributedDataParallel(split)):
        optimizer = SGD(model.parameters())
        for _ in range(2):
            loss_of(logits_of(model, text_of(0, length=1))).backward()
            optimizer.step()
    check_same_adapters(*map(peft.get_peft_model_state_dict, (split, whole)))


def test_the_trainer_saves_and_resumes_an_adapter_and_gathers_no_expert(shared_folder, monkeypatch):
    monkeypatch.delattr(hmoe.ExpertShard, "full_tensor")
    monkeypatch.setattr(torch.distributed.tensor.DTensor, "full_tensor", None)
    whole, split = (adapted(model, TARGETS["all_linear"]) for model in PAIRS["swapped"]())
    train_whole(whole)
    trainer_for(split, shared_folder, save_steps=2).train()
    resumed = adapted(PAIRS["swapped"]()[1], TARGETS["all_linear"], seed=1)
    trainer_for(resumed, shared_folder / "resumed").train(str(shared_folder / "checkpoint-2"))

    last = shared_folder / f"checkpoint-{STEPS}"
    wanted = peft.get_peft_model_state_dict(whole)
    check_same_adapters(safetensors.torch.load_file(last / "adapter_model.safetensors"), wanted)
    check_same_adapters(peft.get_peft_model_state_dict(resumed), wanted)
    for model in PAIRS["swapped"]():
        assert_near(logits_of(peft.PeftModel.from_pretrained(model, last), TEXTS), logits_of(whole, TEXTS))
