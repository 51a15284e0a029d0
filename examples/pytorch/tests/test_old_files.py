"""The `state_dict`s of earlier releases load on the rank that saved them.

Each file in version_1/ and version_2/ was written by that release on one of 4 ranks. It holds that rank's
`state_dict` of each model below, and the logits that the same weights gave for `text_of(rank)` before they
were split. Those of version 2 were saved after a step of `sgd`, with its state, and have the whole model's
logits after a second step too.
"""

from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from comparisons import assert_near
from model_pairs import PAIRS, logits_of, swapped, with_separate_modules
from small_models import text_of
from torch.nn.parallel import DistributedDataParallel
from training_steps import backward_on_own_text

TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
MODELS = {
    "moe": PAIRS["moe"],
    "moe_with_3_experts": PAIRS["moe_with_3_experts"],
    "mixtral": swapped("mixtral", **TINY),
    "qwen3_moe": swapped("qwen3_moe", **TINY, num_experts=10),
    "deepseek_v3": swapped("deepseek_v3", **TINY),
}


LATER_MODELS = {
    "moe_with_10_own_experts": PAIRS["moe_with_10_own_experts"],
    "moe_with_3_experts": MODELS["moe_with_3_experts"],
    "separate_modules": with_separate_modules,
    "deepseek_v3": MODELS["deepseek_v3"],
}
sgd = partial(torch.optim.SGD, lr=0.5, momentum=0.9)

pytestmark = pytest.mark.four_ranks


def stored_by_this_rank(version, name):
    return torch.load(Path(__file__).parent / f"version_{version}" / f"rank_{dist.get_rank()}.pt")[name]


@pytest.mark.parametrize("keeps_metadata", [True, False])
@pytest.mark.parametrize(("version", "name"), [*((1, n) for n in MODELS), *((2, n) for n in LATER_MODELS)])
def test_a_ranks_own_file_gives_the_whole_models_logits(version, name, keeps_metadata):
    stored = stored_by_this_rank(version, name)
    _, model = (MODELS | LATER_MODELS)[name](seed=1)
    model.load_state_dict(stored["state_dict"] if keeps_metadata else dict(stored["state_dict"]))
    assert_near(logits_of(model, text_of(dist.get_rank())), stored["logits"])


@pytest.mark.parametrize("name", LATER_MODELS)
def test_training_resumes_from_version_2(name):
    stored, (_, model) = stored_by_this_rank(2, name), LATER_MODELS[name](seed=1)
    optimizer = sgd(model.parameters())
    model.load_state_dict(stored["state_dict"])
    optimizer.load_state_dict(stored["optimizer"])
    backward_on_own_text(wrapped := DistributedDataParallel(model), 1)
    optimizer.step()
    assert_near(logits_of(wrapped, text_of(dist.get_rank())), stored["next_logits"])
