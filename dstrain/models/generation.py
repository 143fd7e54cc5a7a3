"""Generating text so that a reply does not depend on the other prompts in its batch."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np
import torch

from dstrain.core.tensors import to_device
from dstrain.data.chat import ChatTemplate
from dstrain.data.examples import Example, Tokens
from dstrain.data.images.references import ImageRef
from dstrain.models.attention import BLOCK_ATTENTION, FLASH_ATTENTION
from dstrain.models.decoding import Decoded, Decoder, cache_argument
from dstrain.models.layers import set_attention
from dstrain.models.rope import length_threshold
from dstrain.models.sampling import Sampling
from dstrain.models.vision.inputs import Vision, has_images, refuse_images

# Padding enters the recurrent state of these families, whatever the attention mask says.
_READ_THEIR_PADDING = ("rwkv", "recurrent_gemma", "xlstm")
# A generation config with only these settings needs nothing that our own decoding loop lacks.
_PLAIN_SETTINGS = {
    *("bos_token_id", "eos_token_id", "pad_token_id", "max_length", "max_new_tokens"),
    *("do_sample", "temperature", "top_k", "top_p", "repetition_penalty"),
    *("use_cache", "cache_implementation", "output_attentions", "output_hidden_states"),
    *("_from_model_config", "transformers_version"),
}


@dataclass(frozen=True)
class Request:
    """A prompt to complete."""

    prompt: Tokens
    row: int  # The row and the seed determine the sampling noise.
    images: Sequence[ImageRef] = ()

    def __len__(self) -> int:
        return len(self.prompt)

    @property
    def example(self) -> Example:
        return Example.of(self.prompt, untrained=len(self)).with_images(self.images)


_DUMMY = Request(np.zeros(1, np.int32), 0)


@dataclass(frozen=True)
class Generator:
    tokenizer: Any
    max_new_tokens: int
    longest_prompt: int
    device: torch.device
    own_attention: str
    in_lockstep: bool  # Under ZeRO-3, a rank that has finished must keep gathering weights.
    sampling: Sampling | None = None  # None means greedy decoding.
    vision: Vision | None = None

    def __call__(self, model: Any, examples: Sequence[Request]) -> list[dict[str, Any]]:
        """Return a prediction for each request. Given none, it only joins the collectives."""
        return [{"prediction": self._text(reply)} for reply in self._replies(model, examples)]

    def stream(self, model: Any, request: Request, write: Callable[[str], None]) -> bool:
        """Pass the reply to `write` piece by piece. Return whether it ended before the limit."""
        streamer = _Streamer(self._text, self._stop_ids(model), write)
        (reply,) = self._replies(model, [request], streamer)
        streamer.end()
        return len(reply) < self.max_new_tokens

    def roll_out(self, model: Any, requests: Sequence[Request], **more: Any) -> list[Decoded]:
        """Complete each request from the model's own distribution, whatever its generation config.

        Given no request, it only joins the collectives.
        """
        distinct = {one.prompt.tobytes(): one for one in requests or [_DUMMY]}
        places = {key: place for place, key in enumerate(distinct)}
        inputs = self._inputs(list(distinct.values()), on_the_left=True)
        limits = self._stop_ids(model), self.max_new_tokens, self.in_lockstep
        decoder = Decoder(model, str(cache_argument(model)), self.sampling, *limits, **more)
        with self._with_own_attention(model):
            sources = [places[one.prompt.tobytes()] for one in requests]
            return decoder(inputs, sources, [one.row for one in requests])

    def describe(self) -> str:
        return f"{self.sampling or 'without sampling'}, up to {self.max_new_tokens:,} tokens"

    def can_batch(self, model: Any, requests: Sequence[Request]) -> bool:
        """Return whether each request gets the same reply in a padded batch as it does alone."""
        longest = max(map(len, requests), default=0) + self.max_new_tokens
        return longest <= _longest_in_a_batch(model.config.get_text_config())

    def _replies(
        self, model: Any, requests: Sequence[Request], streamer: "_Streamer | None" = None
    ) -> list[list[int]]:
        """Return the tokens of each reply, without its EOS token."""
        kept = slice(-self.longest_prompt, None)
        requests = [replace(one, prompt=one.example[kept].input_ids) for one in requests]
        more: dict[str, Any]
        if _needs_transformers(model):
            more = {"streamer": streamer, "num_beams": 1} if streamer else {}
            more |= {} if requests else {"stopping_criteria": [_stop_at_once]}
            return self._by_transformers(model, requests or [_DUMMY], **more)[: len(requests)]
        more = {"repetition_penalty": model.generation_config.repetition_penalty or 1.0}
        more |= {"on_tokens": streamer.put} if streamer else {}
        replies = self.roll_out(model, requests, **more)
        return [one.tokens[: len(one.tokens) - one.has_stopped] for one in replies]

    def _by_transformers(
        self, model: Any, requests: Sequence[Request], **more: Any
    ) -> list[list[int]]:
        is_seq2seq, stops = model.config.is_encoder_decoder, self._stop_ids(model)
        inputs = self._inputs(requests, on_the_left=not is_seq2seq)
        inputs.pop("position_ids", None)  # transformers keeps track of its own.
        count, width = inputs["input_ids"].shape  # A dummy image has a row too.
        if self.sampling:
            processors = self.sampling.processors([*(one.row for one in requests), 0][:count])
            more |= {"logits_processor": processors, "num_beams": 1}
        with self._with_own_attention(model):
            rows = model.generate(
                **inputs,
                max_new_tokens=self.max_new_tokens,
                do_sample=False,  # transformers would use one random stream for the whole batch.
                num_return_sequences=1,
                eos_token_id=stops or None,
                pad_token_id=stops[0] if stops else 0,
                synced_gpus=self.in_lockstep,
                use_cache=True,
                **more,
            )
        replies = rows[: len(requests), 1 if is_seq2seq else width :].tolist()
        return [list(takewhile(lambda token: token not in stops, reply)) for reply in replies]

    @contextmanager
    def _with_own_attention(self, model: Any) -> Iterator[None]:
        installed = model.config._attn_implementation
        with ExitStack() as restore:
            if installed in (BLOCK_ATTENTION, FLASH_ATTENTION):
                set_attention(model, self.own_attention)
                restore.callback(set_attention, model, installed)
            yield

    def _inputs(self, requests: Sequence[Request], on_the_left: bool) -> dict[str, torch.Tensor]:
        prompts: Sequence[Example] = [request.example for request in requests]
        vision, pixels = self.vision, {}
        if not vision:
            refuse_images(prompts)
        elif self.in_lockstep:
            vision, prompts = vision.with_an_image(prompts)
        width = max(map(len, prompts))
        pads = [(width - len(prompt), 0)[:: 1 if on_the_left else -1] for prompt in prompts]
        mask = np.stack([np.pad(np.ones(width - sum(pad), bool), pad) for pad in pads])
        # Pad with a prompt's own token, because a repetition penalty counts masked tokens too.
        ids = np.array([[one.input_ids.max(initial=0)] for one in prompts]).repeat(width, 1)
        ids[mask] = np.concatenate([prompt.input_ids for prompt in prompts])
        arrays = {"input_ids": ids, "attention_mask": mask}  # each [prompts, width]
        if vision and has_images(prompts):
            places = [row * width + np.flatnonzero(own) for row, own in enumerate(mask)]
            batch = vision.batch(ids, prompts, places, self.device)
            arrays, pixels = (
                arrays | {"input_ids": batch.input_ids} | batch.token_types,
                batch.pixels,
            )
            arrays |= {} if batch.positions is None else {"position_ids": batch.positions}
        return {k: to_device(one, self.device, torch.int64) for k, one in arrays.items()} | pixels

    def _stop_ids(self, model: Any) -> list[int]:
        own = model.generation_config.eos_token_id
        stops = [self.tokenizer.eos_token_id, *(own if isinstance(own, list) else [own])]
        stops += ChatTemplate(self.tokenizer).stop_ids() if self.tokenizer.chat_template else []
        return [stop for stop in dict.fromkeys(stops) if stop is not None]

    def _text(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))


class _Streamer:
    """A streamer that decodes the whole reply after each token, and writes only the new text.

    transformers' TextStreamer decodes line by line, which loses SentencePiece's indentation.
    """

    def __init__(
        self, decode: Callable[[list[int]], str], stops: list[int], write: Callable[[str], None]
    ) -> None:
        self._decode, self._stops, self._write = decode, stops, write
        self._tokens: list[int] = []
        self._written = 0

    def put(self, tokens: torch.Tensor) -> None:
        if tokens.ndim == 1 and int(tokens) not in self._stops:  # The prompt comes as [1, tokens].
            self._tokens.append(int(tokens))
            # A character can take several tokens, and decodes to U+FFFD until it is complete.
            self._catch_up(self._decode(self._tokens).rstrip("\ufffd"))

    def end(self) -> None:
        self._catch_up(self._decode(self._tokens))

    def _catch_up(self, text: str) -> None:
        self._write(text[self._written :])
        self._written = max(self._written, len(text))


def _needs_transformers(model: Any) -> bool:
    """Return whether the model or its generation config asks for more than `Decoder` does."""
    has_limit = _longest_in_a_batch(model.config.get_text_config()) < math.inf
    is_plain = model.generation_config.to_diff_dict().keys() <= _PLAIN_SETTINGS
    return has_limit or not (is_plain and cache_argument(model))


def _longest_in_a_batch(config: Any) -> float:
    """Return the most tokens, prompt and reply, that a row can have without affecting others."""
    # A projection's bias puts padding into Mamba's state, where it is otherwise masked out.
    is_biased_mamba = "mamba" in config.model_type and getattr(config, "use_bias", False)
    if config.model_type in _READ_THEIR_PADDING or is_biased_mamba:
        return 0
    if getattr(config, "attn_temperature_tuning", False):
        return int(config.floor_scale) - 1  # Llama 4 counts padding when it scales later queries.
    return length_threshold(config)


def _stop_at_once(input_ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return input_ids.new_ones(len(input_ids), dtype=torch.bool)
