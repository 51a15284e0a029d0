"""transformers' Trainer on 4 ranks trains, saves and resumes the whole model."""

import types

import pytest
import safetensors.torch
import torch
import transformers
from comparisons import assert_near, save_on_rank_0
from model_pairs import PAIRS, logits_of
from small_models import random_model, text_of
from transformers.distributed import DistributedConfig

import hmoe_torch as hmoe
from hmoe_torch.integrations.transformers.saving import extend_trainer

pytestmark = pytest.mark.four_ranks

STEPS, RATE, LARGEST_NORM = 3, 1e-2, 0.1
EPSILON = 1e-4  # AdamW's usual one would turn rounding noise in tiny gradients into whole steps
TEXTS = torch.cat([text_of(batch, length=9) for batch in range(4)])  # each step takes one on each rank


def trainer_for(model, folder, **changes):
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=STEPS,
        per_device_train_batch_size=1,
        learning_rate=RATE,
        adam_epsilon=EPSILON,
        lr_scheduler_type="constant",
        max_grad_norm=LARGEST_NORM,
        disable_tqdm=True,
        **changes,
    )
    return transformers.Trainer(
        model, arguments, train_dataset=[{"input_ids": t, "labels": t} for t in TEXTS]
    )


def train_whole(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=RATE, eps=EPSILON, weight_decay=0)
    for _ in range(STEPS):
        model.train()(TEXTS, labels=TEXTS)["loss"].backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), LARGEST_NORM) > LARGEST_NORM
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("name", ["moe", "swapped"])
def test_training_saving_and_resuming(name, shared_folder):
    whole, split = PAIRS[name]()
    train_whole(whole)
    trainer_for(split, shared_folder, save_steps=2).train()
    _, resumed = PAIRS[name](seed=1)
    trainer_for(resumed, shared_folder / "resumed").train(str(shared_folder / "checkpoint-2"))

    saved = safetensors.torch.load_file(shared_folder / f"checkpoint-{STEPS}" / "model.safetensors")
    if name == "swapped":
        loaded = type(whole).from_pretrained(shared_folder / f"checkpoint-{STEPS}")
        assert_near(logits_of(loaded, TEXTS), logits_of(whole, TEXTS))
    for state in (hmoe.whole_state_dict(split), hmoe.whole_state_dict(resumed), saved):
        for key, wanted in whole.state_dict().items():
            assert_near(state[key], wanted, key)


def test_a_model_from_the_hook(shared_folder):
    whole = random_model()
    save_on_rank_0(whole, shared_folder)
    config = DistributedConfig(fsdp_size=4, ep_size=4, ep_implementation="hmoe")
    split = type(whole).from_pretrained(shared_folder, distributed_config=config)
    trainer_for(split, shared_folder, save_only_model=True).train()
    train_whole(whole)
    saved = type(whole).from_pretrained(shared_folder / f"checkpoint-{STEPS}")
    assert_near(logits_of(saved, TEXTS), logits_of(whole, TEXTS))


def test_a_trainer_without_a_private_method_refuses_only_split_models():
    class Trainer:
        def __init__(self, model):
            self.model = model

        def train(self):
            return "trained"

        save_model = _save = _save_checkpoint = train

    extend_trainer(types.SimpleNamespace(Trainer=Trainer))
    whole, split = PAIRS["moe"]()
    assert Trainer(whole).train() == "trained"
    with pytest.raises(RuntimeError, match="hmoe: .* needs Trainer._save_optimizer_and_scheduler"):
        Trainer(split).train()
