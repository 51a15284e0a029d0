"""A `state_dict` of version 1 loads on the rank that saved it.

Each file in version_1/ was written by the first release on one of 4 ranks. It holds that rank's
`state_dict` of each model below, and the logits that the same weights gave for `text_of(rank)` before
they were split.
"""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from comparisons import assert_near
from model_pairs import PAIRS, logits_of, swapped
from small_models import text_of

TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
MODELS = {
    "moe": PAIRS["moe"],
    "moe_with_3_experts": PAIRS["moe_with_3_experts"],
    "mixtral": swapped("mixtral", **TINY),
    "qwen3_moe": swapped("qwen3_moe", **TINY, num_experts=10),
    "deepseek_v3": swapped("deepseek_v3", **TINY),
}


@pytest.mark.four_ranks
@pytest.mark.parametrize("keeps_metadata", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_a_ranks_own_file_gives_the_whole_models_logits(name, keeps_metadata):
    stored = torch.load(Path(__file__).parent / "version_1" / f"rank_{dist.get_rank()}.pt")[name]
    _, model = MODELS[name](seed=1)
    model.load_state_dict(stored["state_dict"] if keeps_metadata else dict(stored["state_dict"]))
    assert_near(logits_of(model, text_of(dist.get_rank())), stored["logits"])
