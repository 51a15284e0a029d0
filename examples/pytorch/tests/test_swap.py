"""A model in memory, with its experts split over 4 ranks, gives what the whole model gives on one."""

import copy
import runpy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from comparisons import assert_near, assert_same_state, gradients_of, save_on_rank_0
from small_models import (
    TESTED_TYPES,
    USUAL_TYPES,
    logits_of,
    loss_of,
    model_class,
    random_model,
    small_config,
    text_of,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers.distributed import DistributedConfig

import hmoe_torch

on_four_ranks = pytest.mark.four_ranks

OPTIONS = {
    "two_nodes": {"exchange": hmoe_torch.Exchange(algorithm="rail", nodes=(0, 0, 1, 1))},
    "gloo_only": {"exchange": hmoe_torch.Exchange(windows=False)},
    "padded": {"row_alignment": 4},
    "fixed_sizes": {"sizing": "fixed", "max_tokens": 14},
}


def swapped_copy(original, **options):
    ours = copy.deepcopy(original)
    return ours, hmoe_torch.swap_moe_blocks(ours, **options)


def check_gradients_summed_by_hand(original, ours, dispatcher, run=logits_of, loss_of=loss_of):
    expected = [run(original, text_of(rank)) for rank in range(dist.get_world_size())]
    sum(map(loss_of, expected)).backward()
    output = run(ours, text_of(dist.get_rank()))
    loss_of(output).backward()

    gradients, wanted = gradients_of(ours), gradients_of(original)
    assert gradients.keys() == wanted.keys()
    split = {name for name, gradient in gradients.items() if isinstance(gradient, hmoe_torch.SplitTensor)}
    for name in [name for name in wanted if ".experts." not in name and name not in split]:
        dist.all_reduce(gradients[name])
    assert any(wanted[name].any() for name in split)
    for name, gradient in wanted.items():
        if name in split:
            assert_near(gradients[name].to_local(), gradient[dispatcher.local_experts], name)
        else:
            assert_near(gradients[name], gradient, name, floor=1e-2)  # a scalar's terms may nearly cancel
    return output, expected[dist.get_rank()]


@on_four_ranks
@pytest.mark.parametrize("kind", TESTED_TYPES)
def test_model_type(kind, shared_folder):
    original = random_model(kind)
    ours, dispatcher = swapped_copy(original)
    logits, expected = check_gradients_summed_by_hand(original, ours, dispatcher)
    with torch.no_grad():
        inferred = logits_of(ours, text_of(dist.get_rank()))
    assert_near(logits, expected)
    assert_near(inferred, expected)

    save_on_rank_0(original, shared_folder / "whole")
    ours.save_pretrained(shared_folder / "split")
    files = [(shared_folder / name / "model.safetensors").read_bytes() for name in ("whole", "split")]
    assert files[0] == files[1]
    ours.load_state_dict(random_model(kind, seed=1).state_dict())
    ours.load_state_dict(original.state_dict())
    assert_same_state(hmoe_torch.whole_state_dict(ours), original.state_dict())


@on_four_ranks
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("experts", [10, 3])
def test_experts_that_do_not_divide_with_the_routers_loss(experts, options):
    original = random_model("qwen3_moe", num_experts=experts)
    ours, dispatcher = swapped_copy(original, **OPTIONS[options])
    assert len(dispatcher.local_experts) <= -(-experts // dist.get_world_size())

    def loss(model, text):
        return model(text, labels=text, output_router_logits=True).loss

    assert_near(*check_gradients_summed_by_hand(original, ours, dispatcher, loss, lambda value: value))


@on_four_ranks
@pytest.mark.parametrize("wrap", [DistributedDataParallel, fully_shard])
def test_a_norm_that_all_experts_use_gets_the_whole_gradient(wrap):
    original = random_model("muse_spark_text")
    ours, _ = swapped_copy(original)
    texts = [text_of(rank % 2, length=1) for rank in range(dist.get_world_size())]
    (sum(loss_of(logits_of(original, text)) for text in texts) / len(texts)).backward()
    loss_of(logits_of(wrapped := wrap(ours), texts[dist.get_rank()])).backward()
    assert_near(*(m.layers[0].mlp.experts.post_expert_norm.weight.grad for m in (ours, original)))
    assert_near(*(torch.nn.utils.clip_grad_norm_(m.parameters(), 1) for m in (wrapped, original)))


@on_four_ranks
def test_the_swap_keeps_the_mode_and_what_is_frozen():
    model = random_model(router_jitter_noise=0.5)
    model.model.layers[0].mlp.experts.down_proj.requires_grad_(False)
    before = {name: parameter.requires_grad for name, parameter in model.named_parameters()}
    hmoe_torch.swap_moe_blocks(model)
    assert not any(module.training for module in model.modules())
    assert {name: parameter.requires_grad for name, parameter in model.named_parameters()} == before


@on_four_ranks
def test_an_optimizer_from_before_the_swap_goes_on_with_its_state():
    models = random_model(), random_model()
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9) for model in models]
    for step in range(3):
        if step == 1:
            hmoe_torch.swap_moe_blocks(models[1])
            models = models[0], DistributedDataParallel(models[1])
        losses = [loss_of(model(text_of(step)).logits) for model in models]  # alive during the swap
        for loss, optimizer in zip(losses, optimizers, strict=True):
            optimizer.zero_grad(set_to_none=False)
            loss.backward()
            optimizer.step()
    trained = hmoe_torch.whole_state_dict(models[1].module)
    for name, wanted in models[0].state_dict().items():
        assert_near(trained[name], wanted, name)


@on_four_ranks
def test_a_swap_inside_a_wrapper_is_refused():
    wrapped = DistributedDataParallel(random_model())
    hmoe_torch.swap_moe_blocks(wrapped.module)
    with pytest.raises(ValueError, match="hmoe: .* wrap the model afterwards"):
        wrapped(text_of(0))


@on_four_ranks
@torch.no_grad()
def test_a_cast_leaves_the_routing_bias_in_float32():
    model = random_model("deepseek_v3")
    bias = torch.linspace(6.8, 7.1, model.config.n_routed_experts)
    model.model.layers[0].mlp.gate.e_score_correction_bias.copy_(bias)
    hmoe_torch.swap_moe_blocks(model)
    for cast in (copy.deepcopy(model).half(), model.bfloat16()):
        assert torch.equal(cast.model.layers[0].mlp.gate.e_score_correction_bias, bias)
        assert logits_of(cast, text_of(0)).dtype == cast.lm_head.weight.dtype != torch.float32


@on_four_ranks
def test_save_pretrained_on_rank_0_alone_is_refused_and_writes_nothing(shared_folder):
    model = random_model()
    hmoe_torch.swap_moe_blocks(model, group=dist.new_group(), exchange=hmoe_torch.Exchange(timeout=3))
    dist.barrier()
    if dist.get_rank() == 0:
        with pytest.raises(TimeoutError, match="hmoe: .* call it on every rank"):
            model.save_pretrained(shared_folder)
    dist.barrier()
    assert not any(shared_folder.iterdir())


def swapped_on_meta(kind, **changes):
    with torch.device("meta"):
        model = model_class(kind)._from_config(small_config(kind, **changes), dtype=torch.float32)
        hmoe_torch.swap_moe_blocks(model)
    assert all(parameter.is_meta for parameter in model.parameters())
    return model.eval()


@on_four_ranks
@pytest.mark.parametrize(("kind", "changes"), [("qwen3_moe", {"num_experts": 10}), ("granitemoe", {})])
def test_a_meta_model_is_initialised_as_the_whole_model_is(kind, changes):
    with torch.device("meta"):
        whole = model_class(kind)._from_config(small_config(kind, **changes), dtype=torch.float32).eval()
    ours = swapped_on_meta(kind, **changes)
    for model in (whole, ours):
        torch.manual_seed(0)
        model.to_empty(device="cpu").init_weights()
    assert_same_state(hmoe_torch.whole_state_dict(ours), whole.state_dict())
    assert_near(*(logits_of(model, text_of(dist.get_rank())) for model in (ours, whole)))


@on_four_ranks
@pytest.mark.parametrize("source", ["whole_tensors", "assigned", "distributed_checkpoint", "transformers"])
def test_a_meta_model_loads(source, shared_folder, monkeypatch):
    whole, ours = random_model(), swapped_on_meta("mixtral")
    ours.to_empty(device="cpu")
    assert ours.model.layers[0].mlp.experts.down_proj.isnan().all()
    ours.init_weights()
    if source == "distributed_checkpoint":
        dcp.save(whole.state_dict(), checkpoint_id=shared_folder)
        dcp.load(ours.state_dict(), checkpoint_id=shared_folder)
    elif source == "transformers":
        save_on_rank_0(whole, shared_folder)
        config = DistributedConfig(tp_size=4, ep_size=4, tp_plan={})
        sharded = type(whole).from_pretrained(shared_folder, distributed_config=config)
        monkeypatch.setattr(DTensor, "full_tensor", None)
        ours.load_state_dict(sharded.state_dict())
    else:
        ours.load_state_dict(whole.state_dict(), assign=source == "assigned")
    assert_near(*(logits_of(model, text_of(dist.get_rank())) for model in (ours, whole)))
    assert all(len(p.to_local()) == 2 for p in hmoe_torch.expert_parameters(ours))


@pytest.mark.skipif(TESTED_TYPES is USUAL_TYPES, reason="it imports every configuration")
def test_model_types_that_the_command_prints_are_those_tested(capsys):
    runpy.run_module("hmoe_torch.integrations.transformers", run_name="__main__")
    assert set(capsys.readouterr().out.split()) - {"dots3_note_vision_encoder"} == set(TESTED_TYPES)


def test_a_model_without_experts_is_refused():
    with pytest.raises(ValueError, match="Linear has no experts"):
        hmoe_torch.swap_moe_blocks(torch.nn.Linear(1, 1), 1)


def test_a_second_swap_is_refused():
    model = random_model()
    hmoe_torch.swap_moe_blocks(model)
    with pytest.raises(ValueError, match="already split"):
        hmoe_torch.swap_moe_blocks(model)
