"""A small model with random weights, for the demo on a machine that cannot reach the hub."""

import json
from pathlib import Path

import tokenizers
import torch
import transformers
from filelock import FileLock

from dstrain.core.files import cache_folder, checksum, remove, write_atomically
from dstrain.models.tokenizer import CHATML, CHATML_TOKENS


def make_stand_in(chat_file: Path) -> Path:
    folder = cache_folder() / "demo" / checksum(chat_file) / "from-scratch"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        made = folder.with_suffix(".checksums")
        if not (made.is_file() and made.read_bytes() == _checksums(folder).encode()):
            for file in folder.iterdir():
                remove(file)
            tokenizer = _train_tokenizer(chat_file)
            tokenizer.save_pretrained(folder)
            _random_model(len(tokenizer), tokenizer.eos_token_id).save_pretrained(folder)
            write_atomically(made, _checksums(folder))
    return folder


def _checksums(folder: Path) -> str:
    return json.dumps({file.name: checksum(file) for file in sorted(folder.iterdir())})


def _train_tokenizer(chat_file: Path) -> transformers.PreTrainedTokenizerFast:
    rows = map(json.loads, chat_file.read_text(encoding="utf-8").splitlines())
    texts = [f"{turn['role']}\n{turn['content']}" for row in rows for turn in row["messages"]]
    byte_pairs = tokenizers.ByteLevelBPETokenizer()
    byte_pairs.train_from_iterator(
        texts, vocab_size=800, special_tokens=CHATML_TOKENS, show_progress=False
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(byte_pairs.to_str()),
        eos_token=CHATML_TOKENS[-1],
        chat_template=CHATML,
    )


def _random_model(vocabulary_size: int, eos_token_id: int) -> transformers.PreTrainedModel:
    config = transformers.LlamaConfig(
        vocab_size=vocabulary_size,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=2,
        num_attention_heads=4,
        bos_token_id=None,
        eos_token_id=eos_token_id,
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config)
