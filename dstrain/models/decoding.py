"""The decoding loop: equal prompts are computed once, and finished sequences leave the batch."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import Tensor

from dstrain.core.tensors import to_device
from dstrain.models.sampling import DrawToken, Sampling

_CACHE_ARGUMENTS = ("cache", "past_key_values")  # Older versions of transformers have the second.


class Decoded(NamedTuple):
    tokens: list[int]  # with the stop token, if it came
    has_stopped: bool
    entropy: float  # summed over the tokens


def cache_argument(model: Any) -> str | None:
    """Return the name under which the model takes its cache, or None if `Decoder` cannot run it."""
    takes = inspect.signature(type(model).forward).parameters
    if model.config.is_encoder_decoder or not takes.keys() >= {"position_ids", "logits_to_keep"}:
        return None
    return next((name for name in _CACHE_ARGUMENTS if name in takes), None)


@dataclass(frozen=True)
class Decoder:
    model: Any
    cache_argument: str
    sampling: Sampling | None  # None means greedy decoding.
    stops: Sequence[int]
    max_new_tokens: int
    in_lockstep: bool  # A rank that has finished keeps running one row until all have.
    repetition_penalty: float = 1.0
    banned: int | None = None  # a token that is never chosen
    on_tokens: Callable[[Tensor], None] = lambda _: None

    def __call__(
        self, inputs: dict[str, Tensor], sources: Sequence[int], keys: Sequence[int]
    ) -> list[Decoded]:
        """Complete the left-padded prompt `sources[i]`, with the noise of `keys[i]`."""
        replies: list[list[int]] = [[] for _ in keys]
        entropies, alive = [0.0] * len(keys), list(range(len(keys)))
        draw = DrawToken(self.sampling.seed, keys) if self.sampling else None
        prompts, mask = inputs["input_ids"], inputs["attention_mask"]
        inputs = {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)} | inputs
        logits, cache = self._forward(inputs, None)
        # With multimodal rotary positions, an image takes fewer positions than it has tokens.
        last = inputs["position_ids"].view(-1, *mask.shape).amax((0, 2))[:, None]

        def keep(places: Sequence[int], *states: Tensor) -> list[Tensor]:
            """Keep these rows of the cache and of each state. With none, one stays for lockstep."""
            if list(places) == list(range(len(states[0]))):
                return list(states)
            cache.reorder_cache(rows := to_device(places or [0], mask.device, torch.int64))
            return [state[rows] for state in states]

        ids, mask, last, logits = keep(sources, prompts, mask, last, logits)
        for count in range(1, self.max_new_tokens + 1):
            tokens, entropy = self._choose(ids, logits, draw, alive)
            self.on_tokens(tokens)
            for place, token, own in zip(alive, tokens.tolist(), entropy.tolist(), strict=False):
                replies[place].append(token)
                entropies[place] += own
            going = [row for row, place in enumerate(alive) if replies[place][-1] not in self.stops]
            if count == self.max_new_tokens or not self._is_any(bool(going), mask.device):
                break
            alive = [alive[row] for row in going]
            ids, mask, last = keep(
                going, torch.cat([ids, tokens[:, None]], 1), F.pad(mask, (0, 1), value=1), last + 1
            )
            inputs = {"input_ids": ids[:, -1:], "attention_mask": mask, "position_ids": last}
            logits, cache = self._forward(inputs, cache)
        stopped = (reply[-1] in self.stops for reply in replies)
        return list(map(Decoded, replies, stopped, entropies))

    def _forward(self, inputs: dict[str, Tensor], cache: Any) -> tuple[Tensor, Any]:
        output = self.model(
            **inputs | {self.cache_argument: cache}, use_cache=True, logits_to_keep=1
        )
        return output.logits[:, -1].float(), getattr(output, self.cache_argument)

    def _choose(
        self, ids: Tensor, logits: Tensor, draw: Any, alive: list[int]
    ) -> tuple[Tensor, Tensor]:
        """Return each row's next token, and the entropy of what it was drawn from."""
        if self.banned is not None:
            logits[:, self.banned] = -torch.inf
        if self.repetition_penalty != 1:
            penalise = transformers.RepetitionPenaltyLogitsProcessor(float(self.repetition_penalty))
            logits = penalise(ids, logits)
        if not (self.sampling and alive):
            return logits.argmax(1), logits.new_zeros(len(logits))
        for process in self.sampling.filters():
            logits = process(ids, logits)
        entropy = -(logits.softmax(1) * logits.log_softmax(1)).nansum(1)
        return draw.tokens(logits, alive), entropy

    def _is_any(self, is_going: bool, device: torch.device) -> bool:
        if not self.in_lockstep:
            return is_going
        dist.all_reduce(count := to_device([int(is_going)], device))
        return bool(count)
