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
