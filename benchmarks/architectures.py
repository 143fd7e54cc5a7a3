"""The configs of published models, written out so that no download is needed."""

import transformers

_LLAMA_3 = {"vocab_size": 128_256, "num_attention_heads": 32, "num_key_value_heads": 8}


def qwen_half_b() -> transformers.PreTrainedConfig:
    """Return the architecture of Qwen2.5-0.5B."""
    sizes = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24}
    heads = {"num_attention_heads": 14, "num_key_value_heads": 2}
    return transformers.Qwen2Config(vocab_size=151_936, **sizes, **heads, tie_word_embeddings=True)


def llama_1b() -> transformers.PreTrainedConfig:
    """Return the architecture of Llama-3.2-1B."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    return transformers.LlamaConfig(**_LLAMA_3, **sizes, tie_word_embeddings=True)


def llama_8b() -> transformers.PreTrainedConfig:
    """Return the architecture of Llama-3.1-8B."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32}
    return transformers.LlamaConfig(**_LLAMA_3, **sizes, max_position_embeddings=131_072)


def llama_70b() -> transformers.PreTrainedConfig:
    """Return the architecture of Llama-3.1-70B."""
    sizes = {"hidden_size": 8192, "intermediate_size": 28_672, "num_hidden_layers": 80}
    heads = _LLAMA_3 | {"num_attention_heads": 64}
    return transformers.LlamaConfig(**heads, **sizes, max_position_embeddings=131_072)


def qwen_235b() -> transformers.PreTrainedConfig:
    """Return the architecture of Qwen3-235B-A22B."""
    sizes = {"hidden_size": 4096, "num_hidden_layers": 94, "max_position_embeddings": 40_960}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128}
    experts = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536}
    return transformers.Qwen3MoeConfig(vocab_size=151_936, **sizes, **heads, **experts)


def small_moe(vocab_size: int) -> transformers.PreTrainedConfig:
    """Return a Qwen3 with 64 experts that a CPU can train. No such model is published."""
    sizes = {"hidden_size": 256, "num_hidden_layers": 4, "tie_word_embeddings": True}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    experts = {"num_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
    return transformers.Qwen3MoeConfig(vocab_size=vocab_size, **sizes, **heads, **experts)
