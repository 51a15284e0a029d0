"""Steps of a whole model on all ranks' texts, and of a split one on its own rank's."""

import torch
import torch.distributed as dist
from comparisons import assert_near
from model_pairs import logits_of
from small_models import loss_of, text_of

RANKS = 4


def backward_on_all_texts(whole, step=0):
    (sum(loss_of(logits_of(whole, text_of(rank, 5 + step))) for rank in range(RANKS)) / RANKS).backward()


def backward_on_own_text(wrapped, step=0):
    loss_of(logits_of(wrapped, text_of(dist.get_rank(), 5 + step))).backward()


def train_both(whole, wrapped, make_optimizer, steps=2, clip=lambda _parameters: None):
    for model, backward in ((whole, backward_on_all_texts), (wrapped, backward_on_own_text)):
        optimizer = make_optimizer([p for p in model.parameters() if p.requires_grad])
        for step in range(steps):
            backward(model, step)
            clip(list(model.parameters()))
            optimizer.step()
            optimizer.zero_grad()


@torch.no_grad()
def check_logits(split, whole):
    assert_near(logits_of(split, text_of(dist.get_rank())), logits_of(whole, text_of(dist.get_rank())))
