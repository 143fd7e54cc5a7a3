"""Tiny models, tokenizers and data sets, built on the spot."""

import json
import random

import tokenizers
import torch
import transformers

WORDS = [f"w{number}" for number in range(94)]
SPECIAL = ["<unk>", "<s>", "</s>", "<|user|>", "<|assistant|>", "<|system|>", "<|end|>"]
TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|> {{ m.content }} <|end|> {% endfor %}"
    "{% if add_generation_prompt %}<|assistant|> {% endif %}"
)


def word_tokenizer(chat_template=TEMPLATE):
    vocabulary = {token: number for number, token in enumerate(SPECIAL + WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, unk_token="<unk>", eos_token="</s>", chat_template=chat_template
    )


def byte_tokenizer(special=(), eos="</s>", chat_template=None):
    """Loses nothing, so decoded labels show exactly which characters are trained."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    model = tokenizers.models.BPE({byte: number for number, byte in enumerate(alphabet)}, [])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([eos, *special])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=eos, chat_template=chat_template
    )


def llama_config(**changes):
    """Tied weights, and sizes that neither two nor three ranks divide."""
    sizes = {
        "vocab_size": 101,
        "hidden_size": 35,
        "intermediate_size": 47,
        "num_hidden_layers": 2,
        "num_attention_heads": 5,
        "num_key_value_heads": 1,
        "head_dim": 8,
        "max_position_embeddings": 128,
        "tie_word_embeddings": True,
        "initializer_range": 0.1,
    }
    return transformers.LlamaConfig(**sizes | changes)


def bert_config(**changes):
    sizes = {"vocab_size": 101, "hidden_size": 35, "intermediate_size": 47, "num_hidden_layers": 2}
    rest = {"num_attention_heads": 5, "max_position_embeddings": 128, "initializer_range": 0.1}
    return transformers.BertConfig(**sizes | rest | changes)


def t5_config():
    sizes = {"vocab_size": 101, "d_model": 35, "d_ff": 47, "d_kv": 8, "num_layers": 2}
    return transformers.T5Config(**sizes, num_heads=3, eos_token_id=2, decoder_start_token_id=0)


def save_model(folder, config=None, tokenizer=None, seed=0, auto=transformers.AutoModelForCausalLM):
    torch.manual_seed(seed)
    auto.from_config(config or llama_config()).save_pretrained(folder)
    (tokenizer or word_tokenizer()).save_pretrained(folder)
    return str(folder)


def pairs(count, seed=0):
    """Rows of very unequal length: from 2 to 61 targets."""
    draw = random.Random(seed)

    def words(length):
        return " ".join(draw.choices(WORDS, k=length))

    return [
        {"prompt": words(draw.randint(1, 9)), "completion": " " + words([1, 29, 4, 60, 12][n % 5])}
        for n in range(count)
    ]


def preferences(count, seed=0):
    others = [row["completion"] for row in pairs(count + 1, seed + 1)][1:]
    return [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": other}
        for row, other in zip(pairs(count, seed), others, strict=True)
    ]


def labelled(count, labels=("no", "yes", "maybe"), seed=0):
    rows = enumerate(pairs(count, seed))
    return [{"text": row["completion"], "label": labels[n % len(labels)]} for n, row in rows]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
