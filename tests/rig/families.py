"""A tiny model of each family that people fine-tune, for the word tokenizer of `tiny`.

The rows of `tiny.pairs` have up to 70 tokens. Windows and chunks are shorter than that, caps are
low enough to bite, a hybrid has every kind of layer, and a mixture has more experts than it picks.
"""

import copy

import torch
import transformers

from tests.rig import tiny

COMMON = {
    "vocab_size": 101,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "initializer_range": 0.1,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
HEADS = COMMON | {"num_attention_heads": 4}
DENSE = HEADS | {"num_key_value_heads": 2, "intermediate_size": 48, "max_position_embeddings": 128}
WIDE = DENSE | {"head_dim": 16}  # heads that are together wider than the hidden state
WINDOW = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
CAPPED = {"final_logit_softcapping": 2.0}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
CONVOLUTION = {"layer_types": ["conv", "full_attention"]}

TOP_2 = {"num_experts_per_tok": 2}
BALANCED = TOP_2 | {"router_aux_loss_coef": 0.5}
LOCAL_EXPERTS = BALANCED | {"num_local_experts": 4}
EXPERTS = BALANCED | {"num_experts": 4, "moe_intermediate_size": 16}
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 24}
ROUTED = TOP_2 | {"n_routed_experts": 4, "moe_intermediate_size": 16, "n_group": 1, "topk_group": 1}
FIRST_DENSE = ROUTED | {"first_k_dense_replace": 1}
THEN_SPARSE = {"mlp_layer_types": ["dense", "sparse"]}

LATENT = DENSE | {"num_key_value_heads": 4, "kv_lora_rank": 12, "q_lora_rank": 20}
LATENT |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6}
INDEXER = {"index_topk": 12, "index_n_heads": 16, "index_head_dim": 8}
DELTA_NET = HYBRID | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA_NET |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
MAMBA_2 = {"mamba_n_heads": 8, "mamba_d_state": 4, "mamba_chunk_size": 16}
GRANITE = DENSE | {"logits_scaling": 4.0, "embedding_multiplier": 3.0, "residual_multiplier": 0.5}
GRANITE |= {"attention_multiplier": 0.2, "initializer_range": 0.3}
GRANITE_4 = GRANITE | {"shared_intermediate_size": 24}

GEMMA_3 = WIDE | WINDOW | {"query_pre_attn_scalar": 12}
SHARED_KEYS = {"num_hidden_layers": 4, "num_kv_shared_layers": 2}
SHARED_KEYS |= {"layer_types": WINDOW["layer_types"] * 2}
SHARED_KEYS |= {"vocab_size_per_layer_input": 101, "hidden_size_per_layer_input": 8}
# Larger weights would magnify rounding, since these normalise nearly every product.
GEMMA_3N = DENSE | WINDOW | {"head_dim": 8, "initializer_range": 0.02}
GEMMA_3N |= {"final_logit_softcapping": 0.3}
GEMMA_4 = GEMMA_3N | {"global_head_dim": 16}
GEMMA_4_SMALL = GEMMA_4 | SHARED_KEYS | {"use_double_wide_mlp": True}
GEMMA_4_LARGE = GEMMA_4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
LLAMA_4 = WIDE | LOCAL_EXPERTS | {"intermediate_size_mlp": 40, "interleave_moe_layer_step": 2}
LLAMA_4 |= {"attention_chunk_size": 12, "no_rope_layer_interval": 2, "floor_scale": 8}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
QWEN_3_5 = WIDE | DELTA_NET | {"rope_parameters": MROPE | {"partial_rotary_factor": 0.5}}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
LONG_ROPE |= {"factor": 128 / 24, "short_factor": [1.0] * 3, "long_factor": [9.0] * 3}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0}
YARN |= {"original_max_position_embeddings": 16}
MINISTRAL = WIDE | {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.5}}
MUSE = WIDE | WINDOW | CAPPED

VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
QWEN_VISION = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1}
QWEN_VISION |= {"patch_size": 4, "out_hidden_size": 32, "num_position_embeddings": 4}
LLAMA_VISION = VISION | {"vision_output_dim": 8, "intermediate_size": 32}
LLAMA_VISION |= {"projector_input_dim": 8, "projector_output_dim": 8}
MUSE_VISION = VISION | {"pos_emb_height": 2, "pos_emb_width": 2}
MUSE_PROJECTOR = {"out_hidden_size": 32, "projector_hidden_size": 8}


def multimodal(text, vision, **rest):
    return {"text_config": text, "vision_config": vision, **rest}


# A name is transformers' `model_type`, and after a hyphen the variant where a type has several.
FAMILIES = {
    "llama": DENSE,
    "llama4_text": LLAMA_4,
    "llama4": multimodal(LLAMA_4, LLAMA_VISION),
    "mistral": DENSE | {"sliding_window": 12},
    "mixtral": DENSE | LOCAL_EXPERTS,
    "ministral3": MINISTRAL,
    "mistral3": multimodal(MINISTRAL | {"model_type": "ministral3"}, VISION | {"head_dim": 8}),
    "mistral_large4": multimodal(
        LATENT | FIRST_DENSE | INDEXER | CAPPED | {"rope_parameters": YARN},
        VISION | {"head_dim": 8},
    ),
    "qwen2": DENSE | WINDOW | {"use_sliding_window": True},
    "qwen2_moe": DENSE | SHARED_EXPERT,
    "qwen3": WIDE | {"tie_word_embeddings": True},
    "qwen3_moe": WIDE | EXPERTS,
    "qwen3_next": WIDE | DELTA_NET | SHARED_EXPERT,
    "qwen3_5_text": QWEN_3_5,
    "qwen3_5": multimodal(QWEN_3_5, QWEN_VISION),
    "qwen3_5_moe_text": QWEN_3_5 | SHARED_EXPERT,
    "qwen3_5_moe": multimodal(QWEN_3_5 | SHARED_EXPERT, QWEN_VISION),
    "gemma": WIDE,
    "gemma2": GEMMA_3 | CAPPED | {"attn_logit_softcapping": 0.5},
    "gemma3_text": GEMMA_3,
    "gemma3": multimodal(GEMMA_3, VISION, mm_tokens_per_image=4),
    "gemma3n_text": GEMMA_3N
    | SHARED_KEYS
    | {"laurel_rank": 4, "activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0]},
    "gemma4_text-shared_keys": GEMMA_4_SMALL,
    "gemma4_text-moe": GEMMA_4_LARGE
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2}
    | {"moe_intermediate_size": 16, "hidden_size_per_layer_input": 0},
    "gemma4": multimodal(
        GEMMA_4_SMALL | {"pad_token_id": 0},
        VISION | {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 4},
        initializer_range=0.02,
    ),
    "gemma4_unified_text": GEMMA_4_LARGE,
    "gpt_oss": WIDE | WINDOW | LOCAL_EXPERTS | {"swiglu_limit": 0.5, "rope_parameters": YARN},
    "deepseek_v2": LATENT | FIRST_DENSE,
    "deepseek_v3": LATENT | FIRST_DENSE | {"n_routed_experts": 8, "n_group": 2},
    "deepseek_v32": LATENT | FIRST_DENSE | INDEXER,
    "deepseek_v4": HEADS
    | BALANCED
    | INDEXER
    | {"n_routed_experts": 4, "moe_intermediate_size": 16, "mlp_layer_types": ["hash_moe", "moe"]}
    | {"head_dim": 16, "partial_rotary_factor": 0.25, "q_lora_rank": 20, "sliding_window": 12}
    | {"o_groups": 2, "o_lora_rank": 8, "hc_mult": 2, "hc_sinkhorn_iters": 3, "index_topk": 4}
    | {"layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"]}
    | {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16}},
    "glm4": WIDE,
    "glm4_moe": WIDE | FIRST_DENSE | {"use_qk_norm": True},
    "glm4_moe_lite": LATENT | ROUTED | THEN_SPARSE,
    "glm_moe_dsa": LATENT | FIRST_DENSE | INDEXER,
    "glm5_next": multimodal(
        LATENT
        | ROUTED
        | THEN_SPARSE
        | INDEXER
        | HYBRID
        | {"qk_rope_head_dim": 0, "linear_head_dim": 8, "linear_num_heads": 4, "index_kpool": 4}
        | {"hc_mult": 2, "hc_sinkhorn_iters": 3, "router_aux_loss_coef": 0.5},
        QWEN_VISION | {"projection_intermediate_size": 8},
    ),
    "phi": DENSE,
    "phi3": DENSE | {"sliding_window": 12},
    "phi3-longrope": DENSE  # as Phi-4-mini
    | {"original_max_position_embeddings": 24, "rope_parameters": LONG_ROPE}
    | {"tie_word_embeddings": True},
    "olmo2": DENSE,
    "olmo3": DENSE | WINDOW,
    "olmoe": DENSE | BALANCED | {"num_experts": 4},
    "olmo_hybrid": DENSE | DELTA_NET,
    "granite": GRANITE,
    "granitemoe": GRANITE | LOCAL_EXPERTS,
    "granitemoehybrid-dense": GRANITE_4
    | MAMBA_2
    | {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope"}
    | {"layer_types": ["full_attention"] * 2},
    "granitemoehybrid": GRANITE_4 | MAMBA_2 | HYBRID | LOCAL_EXPERTS,
    "cohere": DENSE | {"logit_scale": 0.5},
    "cohere2": DENSE | WINDOW | {"logit_scale": 0.5},
    "smollm3": DENSE | {"no_rope_layer_interval": 2},
    "lfm2": DENSE | CONVOLUTION | {"block_auto_adjust_ff_dim": False},
    "lfm2_moe": DENSE
    | CONVOLUTION
    | TOP_2
    | {"num_experts": 4, "moe_intermediate_size": 16, "num_dense_layers": 1},
    "nemotron_h": {name: size for name, size in WIDE.items() if name != "num_hidden_layers"}
    | ROUTED
    | {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"]}
    | {"mamba_num_heads": 8, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 4}
    | {"chunk_size": 16, "moe_shared_expert_intermediate_size": 24},
    "minimax_m2": WIDE | LOCAL_EXPERTS,
    "laguna": WIDE | WINDOW | SHARED_EXPERT | {"num_attention_heads_per_layer": [6, 4]},
    "inkling_text": WIDE
    | THEN_SPARSE
    | TOP_2
    | {"n_routed_experts": 4, "moe_intermediate_size": 16, "logits_mup_width_multiplier": 2.0}
    | {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 4, "swa_head_dim": 8}
    | {"sliding_window_size": 12, "local_layer_ids": [0], "d_rel": 4, "rel_extent": 20}
    | {"initializer_range": 0.2},
    "muse_glimmer": multimodal(MUSE, MUSE_VISION, **MUSE_PROJECTOR),
    "muse_spark": multimodal(
        MUSE
        | THEN_SPARSE
        | TOP_2
        | {"num_local_experts": 4, "moe_intermediate_size": 16, "moe_hidden_size": 24},
        MUSE_VISION,
        audio_config={"hidden_sizes": [4] * 4, "depths": [1] * 4, "out_hidden_size": 32},
        **MUSE_PROJECTOR,
    ),
    "falcon": HEADS,
    "falcon_h1": WIDE | MAMBA_2 | {"mamba_d_ssm": 32, "lm_head_multiplier": 0.5},
    "jamba": DENSE
    | BALANCED
    | {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 4},
    "bamba": DENSE | MAMBA_2 | {"attn_layer_indices": [1]},
    "mamba": COMMON | {"state_size": 4},
    "mamba2": COMMON
    | {"num_heads": 8, "head_dim": 8, "n_groups": 2, "state_size": 4, "chunk_size": 16},
    "gpt2": HEADS | {"n_positions": 128, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "gpt_neox": HEADS | {"intermediate_size": 48},
    "opt": HEADS | {"ffn_dim": 48, "dropout": 0.0, "init_std": 0.1, "max_position_embeddings": 128},
    "bloom": HEADS,
    "starcoder2": DENSE | {"sliding_window": 12},
}


def config(family, **changes):
    settings = copy.deepcopy(FAMILIES[family] | changes)  # configs change what they are given
    return transformers.AutoConfig.for_model(family.partition("-")[0], **settings)


def auto_class(family):
    """The class that holds all of a family's weights."""
    if "text_config" in FAMILIES[family]:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def build(family, **changes):
    """A random model, in which no norm, bias, sink or router is left at a neutral constant."""
    torch.manual_seed(0)
    model = auto_class(family).from_config(config(family, **changes))
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):  # DeepSeek V4's table of each token's experts
            tensor.copy_(torch.rand(len(tensor), 4).argsort()[:, :2])
        elif tensor.is_floating_point() and tensor.min() == tensor.max():
            tensor.add_(torch.randn_like(tensor), alpha=0.1)
        if "q_norm" in name and family.startswith(("gemma3n", "gemma4")):
            tensor.mul_(0.3)  # these do not scale their scores, and a sharp softmax is unstable
    return model


def save(family, folder, **changes):
    build(family, **changes).save_pretrained(folder)
    tokenizer = tiny.word_tokenizer()
    if family.startswith(("qwen2", "qwen3_5")):
        # transformers loads these with Qwen's own tokenizer class, which keeps only added tokens.
        tokenizer.add_tokens(tiny.WORDS)
        tokenizer.pad_token = tokenizer.unk_token
    tokenizer.save_pretrained(folder)
    return str(folder)
