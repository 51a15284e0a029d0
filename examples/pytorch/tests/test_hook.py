"""`ep_implementation="hmoe"` on 4 ranks gives what the whole model gives on one."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import transformers
from comparisons import assert_near, assert_same_state, gradients_of, save_on_rank_0, whole
from safetensors.torch import load_file
from small_models import EXPERTS, TESTED_TYPES, VOCABULARY, logits_of, loss_of, random_model, text_of
from transformers.distributed import DistributedConfig

import hmoe_torch

pytestmark = pytest.mark.four_ranks

LAYOUTS = {
    "fsdp": {"fsdp_size": 4, "ep_size": 4},
    "fsdp_with_two_copies": {"fsdp_size": 4, "ep_size": 2},
    "tp": {"tp_size": 4, "ep_size": 4},
    "tp_for_experts_alone": {"tp_size": 4, "ep_size": 4, "tp_plan": {}},
    "tp_and_fsdp": {"tp_size": 2, "fsdp_size": 2, "ep_size": 4},
    "tp_and_fsdp_with_two_copies": {"tp_size": 2, "fsdp_size": 2, "ep_size": 2},
}
# With fsdp_size, transformers 5.27 fails on these with its own "all_to_all" too.
NOT_WITH_FSDP = {
    "bailing_hybrid",
    "diffusion_gemma_text",
    "ergo",
    "gemma4_text",
    "glm5_next_text",
    "inkling2_loop_text",
    "kimi_linear",
    "lara_mini",
    "param2moe",
    "sarvam_moe",
}
LOADED_WRONGLY = {"bailing_hybrid", "glm5_next_text", "kimi_linear"}  # the others raise
# Once loaded and saved again, these do not load in transformers 5.27, even without hmoe.
NOT_LOADED_TWICE = {"param2moe", "sarvam_moe"}


make_mesh_once = functools.cache(dist.init_device_mesh)


@pytest.fixture(autouse=True)
def meshes_made_once(monkeypatch):
    """Each model would otherwise add Gloo groups, whose idle threads slow the job."""
    monkeypatch.setattr(dist, "init_device_mesh", make_mesh_once)


def load_split(original, folder, layout, name="hmoe"):
    """Returns the whole model as it loads, and the split one."""
    save_on_rank_0(original, folder)
    config = DistributedConfig(**LAYOUTS[layout], ep_implementation=name)
    load = type(original).from_pretrained
    return load(folder), load(folder, distributed_config=config)


def own_batch(layout):
    return dist.get_rank() // LAYOUTS[layout].get("tp_size", 1)


def check_training_step(original, split, layout, text_of=text_of):
    batches = LAYOUTS[layout].get("fsdp_size", 1)
    expected = [logits_of(original, text_of(batch)) for batch in range(batches)]
    (sum(map(loss_of, expected)) / batches).backward()

    logits = logits_of(split, text_of(own_batch(layout)))
    loss_of(logits).backward()
    gradients = {name: whole(gradient) for name, gradient in gradients_of(split).items()}
    with torch.no_grad():
        inferred = logits_of(split, text_of(own_batch(layout)))

    for got in (logits, inferred):
        assert_near(got, expected[own_batch(layout)])
    wanted = gradients_of(original)
    assert gradients.keys() == wanted.keys()
    assert any(gradient.any() for name, gradient in wanted.items() if ".experts." in name)
    for name, gradient in wanted.items():
        assert_near(gradients[name], gradient, name)


def check_saving(original, split, folder):
    split.save_pretrained(folder)
    if original.config.model_type in NOT_LOADED_TWICE:
        save_on_rank_0(original, folder / "whole")
        assert_same_state(*(load_file(each / "model.safetensors") for each in (folder, folder / "whole")))
    else:
        assert_same_state(type(original).from_pretrained(folder).state_dict(), original.state_dict())


def experts_of(model):
    return [module for module in model.modules() if getattr(module, "_is_expert_parallel", False)]


@pytest.mark.parametrize("kind", TESTED_TYPES)
def test_model_type(kind, shared_folder):
    layout = "tp_for_experts_alone" if kind in NOT_WITH_FSDP else "fsdp"
    original, split = load_split(random_model(kind), shared_folder, layout)
    assert {experts.num_experts for experts in experts_of(split)} == {EXPERTS // 4}
    check_training_step(original, split, layout)
    check_saving(original, split, shared_folder / "again")


@pytest.mark.parametrize("kind", sorted(LOADED_WRONGLY & {*TESTED_TYPES, "kimi_linear"}))
def test_model_type_that_transformers_loads_wrongly_is_refused(kind, shared_folder):
    original = random_model(kind)
    with pytest.raises(
        ValueError, match="hmoe: with fsdp_size, transformers loads .* wrongly.*swap_moe_blocks"
    ):
        load_split(original, shared_folder, "fsdp")
    original, theirs = load_split(original, shared_folder, "fsdp", "all_to_all")
    loaded = {name: whole(tensor) for name, tensor in theirs.state_dict().items()}
    wrong = [name for name, tensor in original.state_dict().items() if not torch.equal(loaded[name], tensor)]
    assert wrong, f"transformers now loads {kind} rightly, so take it out of the hook's LOADED_WRONGLY"


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "fsdp"])
def test_layout(layout, shared_folder):
    original, split = load_split(random_model("qwen3_moe"), shared_folder, layout)
    check_training_step(original, split, layout)
    check_saving(original, split, shared_folder / "again")


@pytest.mark.parametrize("layout", ["fsdp", "fsdp_with_two_copies", "tp", "tp_and_fsdp"])
def test_one_token_leaves_ranks_with_no_rows(layout, shared_folder):
    original, split = load_split(random_model(), shared_folder, layout)
    # All batches are one and the same token, whose two choices cannot reach all four ranks.
    check_training_step(original, split, layout, lambda _: text_of(0, length=1))


def test_a_norm_inside_the_experts_with_ranks_that_get_no_rows(shared_folder):
    original, split = load_split(random_model("muse_spark_text"), shared_folder, "tp_for_experts_alone")
    check_training_step(original, split, "tp_for_experts_alone", lambda _: text_of(0, length=1))


def test_a_shared_batch_is_computed_once(shared_folder, monkeypatch):
    rows = []
    experts_class = transformers.models.mixtral.modeling_mixtral.MixtralExperts
    forward = experts_class.forward
    monkeypatch.setattr(
        experts_class, "forward", lambda *args: rows.append(args[2].numel()) or forward(*args)
    )
    original, split = load_split(random_model(), shared_folder, "tp")
    logits_of(split, text_of(0, length=7))
    everyone = torch.tensor(sum(rows))
    dist.all_reduce(everyone)
    assert everyone == 7 * original.config.num_experts_per_tok * original.config.num_hidden_layers


def test_one_ranks_long_batch_grows_the_dispatcher_between_forward_and_backward(shared_folder):
    original, split = load_split(random_model(), shared_folder, "fsdp")
    texts = [[text_of(rank), text_of(rank, length=300 if rank == 2 else 5)] for rank in range(4)]
    (sum(loss_of(logits_of(original, text)) for both in texts for text in both) / 4).backward()
    sum(loss_of(logits_of(split, text)) for text in texts[dist.get_rank()]).backward()
    gradients = {name: whole(gradient) for name, gradient in gradients_of(split).items()}
    for name, gradient in gradients_of(original).items():
        assert_near(gradients[name], gradient, name)


@torch.no_grad()
def test_layers_share_one_dispatcher_which_follows_the_dtype(shared_folder, monkeypatch):
    built = []
    initialize = hmoe_torch.Dispatcher.__post_init__
    monkeypatch.setattr(
        hmoe_torch.Dispatcher, "__post_init__", lambda new: built.append(new) or initialize(new)
    )
    original, split = load_split(
        random_model(num_experts_per_tok=EXPERTS), shared_folder, "tp_for_experts_alone"
    )
    assert_near(logits_of(split, text_of(0)), logits_of(original, text_of(0)))
    got, wanted = (logits_of(model.half(), text_of(0)) for model in (split, copy.deepcopy(original)))
    assert_near(got, wanted, tolerance=2e-2)
    assert [(each.dtype, each.why_no_windows) for each in built] == [(torch.float16, "")]


@torch.no_grad()
def test_a_deep_copy_has_its_own_experts(shared_folder):
    original, split = load_split(random_model(), shared_folder, "tp_for_experts_alone")
    twin = copy.deepcopy(copy.deepcopy(split))
    for experts in experts_of(split):
        experts.down_proj.zero_()
    assert_near(logits_of(twin, text_of(0)), logits_of(original, text_of(0)))


def test_a_name_of_ones_own_takes_options(shared_folder):
    exchange = hmoe_torch.Exchange(algorithm="rail", nodes=(0, 0, 1, 1))
    hmoe_torch.register_ep_implementation("two_nodes", exchange=exchange, row_alignment=4, max_tokens=14)
    original, split = load_split(random_model(), shared_folder, "tp_and_fsdp", "two_nodes")
    check_training_step(original, split, "tp_and_fsdp")
    with pytest.raises(ValueError, match="max_tokens is 14"):
        logits_of(split, text_of(0, length=40))


def test_generation_with_unequal_lengths(shared_folder):
    original, split = load_split(random_model(), shared_folder, "fsdp")
    text, options = text_of(dist.get_rank()), {"max_new_tokens": 2 + dist.get_rank(), "do_sample": False}
    assert torch.equal(split.generate(text, synced_gpus=True, **options), original.generate(text, **options))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("layout", ["tp_for_experts_alone", "tp_and_fsdp"])
def test_one_different_token_in_a_shared_batch_raises_on_all(layout, training, shared_folder):
    original, split = load_split(random_model(), shared_folder, layout)
    text = text_of(0, length=40)
    other = text.clone()
    other[0, -1] = (text[0, -1] + dist.get_rank() % 2) % VOCABULARY
    # A split embedding sums the ranks' lookups, which would make their tokens equal again.
    embedded = original.get_input_embeddings()(other).detach()
    with torch.set_grad_enabled(training):
        with pytest.raises(ValueError, match="hmoe: .* hold different tokens.* same input.* fsdp_size"):
            split(inputs_embeds=embedded)
        assert_near(logits_of(split, text), logits_of(original, text))


@pytest.mark.parametrize(("gradients", "longer"), [(True, 6), (False, 6), (False, 100)])
def test_a_shared_batch_of_unequal_lengths_raises_on_all(gradients, longer, shared_folder):
    _, split = load_split(random_model(), shared_folder, "tp_for_experts_alone")
    raising = pytest.raises(RuntimeError, match="hmoe: .* may differ in length.* same input")
    with torch.set_grad_enabled(gradients), raising:
        logits_of(split, text_of(0, length=longer if dist.get_rank() == 1 else 5))  # 5 and 6 have slices of 2


@torch.no_grad()
def test_a_shared_batch_may_differ_by_rounding(shared_folder, calls_made):
    original, split = load_split(random_model(), shared_folder, "tp_for_experts_alone")
    split.get_input_embeddings().weight.mul_(1 + dist.get_rank() * 2**-22)
    assert_near(logits_of(split, text_of(0)), logits_of(original, text_of(0)))
    calls_made.clear()
    logits_of(split, text_of(0))
    assert calls_made == ["direct"] * 2  # it does not try the shared path again


@torch.no_grad()
def test_a_shared_batch_takes_the_shared_path_if_it_is_short(shared_folder, calls_made):
    original, split = load_split(random_model(), shared_folder, "tp_for_experts_alone")
    logits_of(split, text_of(0))
    for length, training, expected in ((1, False, "shared"), (65, False, "direct"), (1, True, "shared")):
        calls_made.clear()
        text = text_of(0, length)
        assert_near(logits_of(split.train(training), text), logits_of(original, text))
        assert calls_made == [expected] * 2


@torch.no_grad()
def test_one_ranks_bad_call_on_the_shared_path_raises_on_all(shared_folder, calls_made):
    _, split = load_split(random_model(), shared_folder, "tp_for_experts_alone")
    first, second = experts_of(split)
    tokens, ids, weights = torch.ones(4, 32), torch.arange(8).view(4, 2), torch.ones(4, 2)
    expected, odd = first(tokens, ids, weights), dist.get_rank() == 1
    second(tokens, ids, weights)
    for mistake, cause in (
        (lambda: first(tokens, ids.float(), weights), "on rank 1 .*ids has the wrong dtype"),
        (lambda: first(tokens, ids * 0 + 77, weights), "on rank 1 .*is 77"),
        (lambda: first(tokens.half(), ids, weights), "ranks disagree on their tokens"),
        (lambda: first(tokens * 2, ids, weights), "hold different tokens"),
        (lambda: second(tokens, ids, weights), "different layers"),
    ):
        with pytest.raises(ValueError, match=cause):
            mistake() if odd else first(tokens, ids, weights)
    calls_made.clear()
    assert torch.equal(first(tokens, ids, weights), expected)
    assert calls_made == ["shared"]


def test_the_shared_path_can_be_forced_on_training_and_long_batches(shared_folder, calls_made):
    hmoe_torch.register_ep_implementation("always_shared", path="shared")
    original, split = load_split(random_model(), shared_folder, "tp_for_experts_alone", "always_shared")
    check_training_step(original, split.train(), "tp_for_experts_alone", lambda _: text_of(0, length=70))
    calls_made.clear()  # of those that allocated
    logits_of(split, text_of(0, length=70))
    assert calls_made == ["shared"] * 2
    with torch.no_grad():
        split.get_input_embeddings().weight.mul_(1 + dist.get_rank() * 2**-18)
        with pytest.raises(ValueError, match="needs the same bits on all ranks"):
            logits_of(split, text_of(0))
    with pytest.raises(ValueError, match="needs one batch on all ranks"):
        load_split(original, shared_folder / "again", "fsdp", "always_shared")


@pytest.mark.parametrize("path", ["planned", "direct", "shared"])
def test_in_bfloat16_the_experts_round_as_in_the_whole_model(path, shared_folder):
    """Granite's router gives 16-bit weights. One token leaves some ranks with no rows."""
    hmoe_torch.register_ep_implementation(path, path=path)
    models = load_split(random_model("granitemoe").bfloat16(), shared_folder, "tp_for_experts_alone", path)
    for length in (1, 9):
        wanted, got = (logits_of(model, text_of(0, length)) for model in models)
        with torch.no_grad():
            inferred = logits_of(models[1], text_of(0, length))
        assert torch.equal(got, wanted) and torch.equal(inferred, wanted)
        (loss_of(got) + loss_of(wanted)).backward()
    expected, gradients = map(gradients_of, models)
    for name, gradient in expected.items():
        assert_near(whole(gradients[name]), gradient, name, tolerance=5e-2)
