"""Small random models of the transformers types that have an expert-parallel plan."""

import importlib
import os

import torch
import transformers

VOCABULARY = 64
EXPERTS = 8

# A configuration takes those of these that it has.
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,  # large enough that the experts matter to the logits
    "n_group": 2,
    "num_expert_group": 2,
    "topk_group": 1,
    "n_shared_experts": 1,
    "first_k_dense_replace": 0,
    "num_dense_layers": 0,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
    "index_head_dim": 16,
    "index_n_heads": 4,
    "linear_head_dim": 8,
    "linear_num_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 4,
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 4,
    "swa_head_dim": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), EXPERTS),
    **dict.fromkeys(
        ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_k", "top_k_experts"), 2
    ),
    **dict.fromkeys(("moe_intermediate_size", "moe_hidden_size", "expert_ffn_hidden_size"), 16),
    **dict.fromkeys(
        (
            "intermediate_size",
            "ffn_hidden_size",
            "dense_intermediate_size",
            "first_dense_intermediate_size",
            "mlp_only_intermediate_size",
            "share_expert_dim",
            "shared_intermediate_size",
            "shared_expert_intermediate_size",
            "shared_experts_intermediate_size",
            "moe_shared_expert_intermediate_size",
        ),
        24,
    ),
}

# Each type, and what it needs beyond SMALL.
TYPES = {
    "afmoe": {},
    "aria_text": {},
    "axk1": {},
    "axk2": {},
    "bailing_hybrid": {},
    "beam": {"mlp_layer_types": ["sparse", "sparse"]},
    "cohere2_moe": {},
    "deepseek_ocr2_text": {"mlp_layer_types": ["sparse", "sparse"]},
    "deepseek_v2": {},
    "deepseek_v3": {},
    "deepseek_v32": {},
    "deepseek_v4": {"o_groups": 2, "o_lora_rank": 16, "head_dim": 16},
    "diffusion_gemma_text": {"global_head_dim": 8},
    "dots1": {},
    "dots3_note_text": {},
    "ergo": {},
    "ernie4_5_moe": {"moe_layer_start_index": 0, "moe_layer_end_index": 1},
    "ernie4_5_vl_moe_text": {
        "moe_intermediate_size": [16, 8],
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [1, 1, 2]},
    },
    "exaone_moe": {},
    "flex_olmo": {},
    "flint": {"mlp_only_layers": []},
    "gemma4_text": {
        "enable_moe_block": True,
        "vocab_size_per_layer_input": 64,
        "hidden_size_per_layer_input": 8,
        "global_head_dim": 8,
    },
    "glm4_moe": {},
    "glm4_moe_lite": {},
    "glm4v_moe_text": {
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000.0,
            "mrope_section": [2, 1, 1],
            "partial_rotary_factor": 1.0,
        }
    },
    "glm5_next_text": {"qk_rope_head_dim": 0, "mlp_layer_types": ["sparse", "sparse"]},
    "glm_moe_dsa": {},
    "gpt_oss": {},
    "granitemoe": {"tie_word_embeddings": True},
    "granitemoe_swa": {},
    "granitemoehybrid": {
        "mamba_n_heads": 4,
        "mamba_d_state": 8,
        "mamba_d_head": 16,
        "mamba_chunk_size": 8,
        "layer_types": ["mamba", "attention"],
    },
    "granitemoeshared": {},
    "hunyuan_v1_moe": {},
    "hy_v3": {},
    "hy_v4": {},
    "hy_v4_vl_text": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 1, 1]}
    },
    "inkling_text": {"rel_extent": 16},
    "inkling2_text": {"unpadded_vocab_size": 64, "rel_extent": 16},
    "inkling2_loop_text": {
        "unpadded_vocab_size": 64,
        "rel_extent": 16,
        "num_hidden_layers": 3,
        "n_layers_per_attn_res_block": 1,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 2,
        "loop_gate_rank": 8,
    },
    "jamba": {
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "expert_layer_period": 1,
        "expert_layer_offset": 0,
        "mamba_dt_rank": 4,
        "use_mamba_kernels": False,
    },
    "kimi_linear": {},
    "kolibri1": {},
    "kolibri1_1": {"index_num_heads": 1, "head_dim": 16, "mlp_only_layers": []},
    "laguna": {},
    "lara_mini": {},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"num_layers": 2, "zero_expert_num": 4},
    "mellum": {},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 24},
    "minicpm5_moe": {},
    "minimax": {},
    "minimax_m2": {},
    "minimax_m3_vl_text": {"rotary_dim": 4},
    "mistral4": {},
    "mistral_large4_text": {},
    "mixtral": {},
    "muse_spark_text": {},
    "nemotron_h": {
        "ssm_state_size": 8,
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "n_groups": 2,
        "chunk_size": 8,
    },
    "olmoe": {},
    "openai_privacy_filter": {},
    "param2moe": {},
    "phimoe": {},
    "qwen2_moe": {},
    "qwen3_5_moe_text": {},
    "qwen3_moe": {},
    "qwen3_next": {},
    "qwen3_omni_moe_text": {},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 24},
    "qwen3_vl_moe_text": {},
    "qwen4_exp_text": {"hc_lowrank": 8, "ple_embed_dim": 32, "ngram_vocab_size_base": 128},
    "qwen4_moe_text": {},
    "sarvam_mla": {},
    "sarvam_moe": {},
    "solar_open": {},
    "step3p5": {
        "sliding_window": 8,
        "num_sliding_attention_heads": 4,
        "mlp_layer_types": ["sparse", "sparse"],
    },
    "unlimited_ocr_text": {"mlp_layer_types": ["sparse", "sparse"]},
    "zaya": {"num_experts_per_tok": 1, "router_hidden_size": 16},
}
# The bare models that are not named after their configuration.
MODEL_NAMES = {
    "diffusion_gemma_text": "DiffusionGemmaEncoderTextModel",
    "qwen3_omni_moe_text": "Qwen3OmniMoeThinkerTextModel",
    "qwen3_omni_moe_talker_text": "Qwen3OmniMoeTalkerModel",
}
# Between them: plain blocks, shared experts, a routing bias, experts with biases, and tied embeddings.
USUAL_TYPES = ("mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss", "granitemoe")
TESTED_TYPES = tuple(TYPES) if os.environ.get("HMOE_ALL_MODEL_TYPES") else USUAL_TYPES


def small_config(kind, **changes):
    config_class = transformers.CONFIG_MAPPING[kind]
    known = config_class.__dataclass_fields__
    return config_class(
        **{name: value for name, value in SMALL.items() if name in known} | TYPES[kind] | changes
    )


def model_class(kind):
    """The causal language model where there is one, and otherwise the bare text model."""
    config_class = transformers.CONFIG_MAPPING[kind]
    for mapping in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING):
        if config_class in mapping:
            return mapping[config_class]
    module = importlib.import_module(config_class.__module__.replace(".configuration_", ".modeling_"))
    return getattr(module, MODEL_NAMES.get(kind, config_class.__name__.replace("Config", "Model")))


def random_model(kind="mixtral", seed=0, **changes):
    torch.manual_seed(seed)
    model = model_class(kind)._from_config(small_config(kind, **changes), dtype=torch.float32)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            # Some routers and biases start as zeros, which would tie every choice and hide a lost bias.
            if (
                tensor.is_floating_point()
                and not tensor.any()
                and any(w in name for w in ("gate", "router", "expert"))
            ):
                tensor.normal_(std=0.1)
            if name.endswith(("experts.gate_up_proj", "experts.down_proj", "mlp.gate.weight")):
                tensor.normal_(std=SMALL["initializer_range"])  # which one type leaves uninitialised
            if name.endswith("tid2eid"):  # DeepSeek-V4's table from tokens to experts
                tensor.random_(EXPERTS)
    return model.eval()


def text_of(batch, length=None):
    """Each batch has another length."""
    shape = (1, length or 14 - 3 * batch)
    return torch.randint(3, VOCABULARY, shape, generator=torch.Generator().manual_seed(batch))


def logits_of(model, text):
    if type(model).__name__.endswith("Qwen3OmniMoeTalkerModel"):  # it has no embedding for text
        width = model.config.hidden_size
        return model(inputs_embeds=(text[..., None] * torch.arange(width)).sin(), use_cache=False)[0]
    output = model(input_ids=text, use_cache=False)
    return output.logits if "logits" in output else output.last_hidden_state


def loss_of(logits):
    """One that bare models have too, and that no final norm makes constant."""
    return logits.log_softmax(-1)[..., ::3].mean()
