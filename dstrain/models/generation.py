"""Generating text, greedily and the same whatever else is in the batch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dstrain.data.chat import ChatTemplate
from dstrain.models.attention import BLOCK_ATTENTION, FLASH_ATTENTION


@dataclass(frozen=True)
class Generator:
    tokenizer: Any
    max_new_tokens: int
    longest_prompt: int
    device: torch.device
    own_attention: str
    in_lockstep: bool  # under ZeRO-3, a rank that has finished must go on gathering weights

    def __call__(self, model: Any, examples: Sequence[Any]) -> list[dict[str, Any]]:
        """A prediction for each example. Given none, it keeps the other ranks company."""
        prompts = [example.prompt[-self.longest_prompt :] for example in examples]
        is_seq2seq, stops = model.config.is_encoder_decoder, self._stop_ids(model)
        input_ids, mask = self._padded(prompts or [np.zeros(1)], on_the_left=not is_seq2seq)
        with self._with_own_attention(model):
            rows = model.generate(
                input_ids=input_ids,
                attention_mask=mask,
                max_new_tokens=self.max_new_tokens,
                do_sample=False,
                num_return_sequences=1,
                eos_token_id=stops or None,
                pad_token_id=stops[0] if stops else 0,
                stopping_criteria=[] if prompts else [_at_once],
                synced_gpus=self.in_lockstep,
                use_cache=True,
            )
        replies = rows[: len(prompts), 1 if is_seq2seq else input_ids.shape[1] :].tolist()
        return [{"prediction": self._text(reply, stops)} for reply in replies]

    def _padded(self, prompts: Sequence[Any], on_the_left: bool) -> tuple[torch.Tensor, ...]:
        width = max(map(len, prompts))
        gaps = [(width - len(prompt), 0)[:: 1 if on_the_left else -1] for prompt in prompts]
        # Padded with a token of its own, because a repetition penalty counts masked tokens too.
        ids = [np.pad(prompt, gap, "edge") for prompt, gap in zip(prompts, gaps, strict=True)]
        mask = [
            np.pad(np.ones(len(prompt)), gap) for prompt, gap in zip(prompts, gaps, strict=True)
        ]
        return tuple(
            torch.from_numpy(np.stack(rows)).to(self.device, torch.int64) for rows in (ids, mask)
        )

    def _stop_ids(self, model: Any) -> list[int]:
        own = model.generation_config.eos_token_id
        stops = [self.tokenizer.eos_token_id, *(own if isinstance(own, list) else [own])]
        stops += ChatTemplate(self.tokenizer).stop_ids() if self.tokenizer.chat_template else []
        return [stop for stop in dict.fromkeys(stops) if stop is not None]

    def _text(self, tokens: list[int], stops: list[int]) -> str:
        end = next((place for place, token in enumerate(tokens) if token in stops), None)
        return str(self.tokenizer.decode(tokens[:end], skip_special_tokens=True))

    @contextmanager
    def _with_own_attention(self, model: Any) -> Iterator[None]:
        installed = model.config._attn_implementation
        if is_packed := installed in (BLOCK_ATTENTION, FLASH_ATTENTION):
            model.set_attn_implementation(self.own_attention)
        try:
            yield
        finally:
            if is_packed:
                model.set_attn_implementation(installed)


def _at_once(input_ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return input_ids.new_ones(len(input_ids), dtype=torch.bool)
