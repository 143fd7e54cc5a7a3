"""Prompts that keep their rows' columns, so that what is generated for them can be scored."""

import functools
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from dstrain.config.planning.facts import Position
from dstrain.data.chat import Conversation
from dstrain.data.chat.conversation import IMAGE, in_parts
from dstrain.data.encoders.language import CHAT_OPTIONS, LanguageEncoder
from dstrain.data.examples import Example, Item, Tokens
from dstrain.data.images.rows import RowImages
from dstrain.data.order import WHOLE, Draw, Sampler
from dstrain.data.rows import BadColumns, Fields, Text
from dstrain.data.shapes import Pair, Recogniser


@dataclass(frozen=True)
class Prompt(Example):
    """Nothing in a prompt is trained. Its labels are its tokens, for `check` to compare losses."""

    row: bytes  # JSON of the prompt as it was written, and of the row's columns
    rollout: int = 0  # It counts from 1 in training.

    @property
    def num_targets(self) -> int:
        return 0

    @property
    def prompt(self) -> Tokens:
        return self.input_ids

    @property
    def sequences(self) -> Sequence[Example]:
        return ()

    @functools.cached_property
    def fields(self) -> Fields:
        return dict(json.loads(self.row))

    def segments(self) -> Iterable[tuple[bool | None, Tokens | str]]:
        return [(False, self.input_ids)]

    def to_arrays(self) -> Sequence[Tokens]:
        # The bytes are negative, so that a scan of the cache for token ids skips them.
        return self.input_ids, ~np.frombuffer(self.row, np.uint8).astype(np.int32)

    @classmethod
    def from_arrays(cls, arrays: Sequence[Tokens]) -> Self:
        labels = Example.of(arrays[0], 0).trained_throughout().labels
        return cls(arrays[0], labels, (~arrays[1]).astype(np.uint8).tobytes())

    def as_json(self) -> dict[str, Any]:
        return {key: one for key, one in super().as_json().items() if key != "labels"}


class PromptEncoder(LanguageEncoder):
    row_options: ClassVar[tuple[str, ...]] = (*CHAT_OPTIONS, "completion_column")

    @property
    def kind(self) -> type[Item]:
        return Example if self.is_predicting else Prompt

    def _examples(self, fields: Fields, counts: Counter[str]) -> list[Any]:
        shape = self._recogniser.recognise(fields)
        written: Any
        match shape:
            case Pair():
                written = shape.prompt
            case Text():
                written = shape.text
            case Conversation():
                written = [
                    in_parts(one) if IMAGE in one["content"] else one for one in shape.messages
                ]
                while written and written[-1]["role"] == "assistant":
                    written.pop()
            case _:
                raise BadColumns("rows of tokens have no prompt to score a reply to\nGive text.")
        prompt = self._prompt_of(shape, counts)
        columns = {str(key): one for key, one in fields.items() if not isinstance(one, RowImages)}
        row = json.dumps(columns | {"prompt": written}, default=str).encode()
        return [
            Prompt(prompt.input_ids, prompt.trained_throughout().labels, row, images=prompt.images)
        ]

    @functools.cached_property
    def _recogniser(self) -> Recogniser:
        return Recogniser(self.options, needs_answers=False)


@dataclass(frozen=True)
class Rollouts:
    """This sampler numbers each batch of prompts, and gives it for several steps in a row."""

    prompts: Sampler
    repeats: int

    def draws(self, start: Position, batch_size: int, part: slice = WHOLE) -> Iterator[Draw]:
        before = replace(start, step=start.step // self.repeats)
        for draw in self.prompts.draws(before, batch_size, part):
            last = draw.position.step * self.repeats
            examples = [replace(one, rollout=draw.position.step) for one in draw.examples]
            # Until a batch's last step, the position is the one before it, which a resume needs.
            for step in range(max(start.step, last - self.repeats) + 1, last):
                yield Draw(examples, replace(before, step=step), draw.epoch, ends_epoch=False)
            yield replace(draw, examples=examples, position=replace(draw.position, step=last))
            before = draw.position
