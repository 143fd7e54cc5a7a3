"""Define what all encoders share: the handling of bad rows, truncation, and a fingerprint."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np

from dstrain.config.options import RunConfig
from dstrain.core import limits
from dstrain.core.errors import UserError
from dstrain.core.files import fingerprint
from dstrain.data.classes import Classes
from dstrain.data.examples import Item, Tokens
from dstrain.data.images.processor import Processor
from dstrain.data.images.rows import RowImages, Stamps
from dstrain.data.rows import BadColumns, BadRow, Fields, Row

_READ_BY_ALL = ("added_tokens", "truncation_mode")
# These count only once they are changed, so that a stream of an earlier release still resumes.
_LATER_OPTIONS = {"alpaca_prompt", "system_prompt", "chat_template_kwargs", "train_after_eos"}
_LATER_OPTIONS |= {"split_long_text", "max_prompt_length"}


@dataclass
class Encoded:
    examples: list[Item] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    first_skipped: str | None = None
    image_files: Stamps = field(default_factory=dict)


@dataclass(frozen=True)
class Encoder(ABC):
    tokenizer: Any
    options: RunConfig
    max_length: int
    vocabulary: int
    is_predicting: bool = False  # If set, every row gives one example, which has no target.
    classes: Classes | None = None  # They are set once a classifier's training rows are read.
    processor: Processor | None = None  # A model that takes images has one.

    row_options: ClassVar[tuple[str, ...]]  # It reads these options, and other encoders may not.
    predicts_for_lines: ClassVar[bool] = False  # If so, each line of a .txt file is a row.
    sequences_per_example: ClassVar[int] = 1  # Each may be `max_length` long.

    @property
    @abstractmethod
    def kind(self) -> type[Item]: ...

    @abstractmethod
    def is_row(self, fields: Any) -> bool:
        """Return whether these columns make a row, which tells a file's header from its title."""

    @abstractmethod
    def _examples(self, fields: Fields, counts: Counter[str]) -> list[Any]: ...

    @abstractmethod
    def _query(self, fields: Fields, counts: Counter[str]) -> Item: ...

    @property
    def longest_possible(self) -> int:
        return self.sequences_per_example * self.max_length

    def knowing(self, labels: Collection[str] | None) -> Self:
        """Return the encoder for further rows, given the training labels if they are known."""
        return self

    def fingerprint(self) -> str:
        """Return a hash of everything that decides the examples, except the rows and this code."""
        return fingerprint(self._fingerprint_inputs())

    def encode(self, rows: Iterable[Row]) -> Encoded:
        encoded = Encoded()
        for row in rows:
            encoded.counts["rows"] += 1
            try:
                encoded.examples += self._read(row, encoded)
            except BadRow as problem:
                if not self.options.skip_bad_rows:
                    may_skip = not (self.is_predicting or isinstance(problem, BadColumns))
                    hint = " Or pass --skip_bad_rows." if may_skip else ""
                    raise UserError(f"{row.place}: {problem}{hint}") from None
                encoded.counts["skipped"] += 1
                encoded.first_skipped = encoded.first_skipped or f"{row.place}: {problem}"
        return encoded

    def _read(self, row: Row, encoded: Encoded) -> list[Item]:
        if isinstance(fields := row.fields, BadRow):
            raise fields
        counts = encoded.counts
        try:
            if self.processor:
                images = RowImages(self.processor, row.folder, encoded.image_files)
                fields = images.taken_from(fields)
            if self.is_predicting:
                return [self._query(fields, counts)]
            examples = self._examples(fields, counts)
        except RecursionError:  # in a cell that holds JSON as text
            raise BadRow("a cell is nested too deeply\nFlatten the row.") from None
        counts["dropped"] += not examples
        return examples

    def _fingerprint_inputs(self) -> list[Any]:
        tokenizer = self.tokenizer
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
        names = {*_READ_BY_ALL, *self.row_options} - {"chat_template_path"}  # Its text is below.
        names -= {name for name in _LATER_OPTIONS if not self.options.is_changed(name)}
        options = {name: getattr(self.options, name) for name in names}
        specials = {name: str(token) for name, token in tokenizer.special_tokens_map.items()}
        return [rules, specials, tokenizer.chat_template, options, self.max_length, self.vocabulary]

    def _check_size(self, *texts: str) -> None:
        size, most = sum(map(len, texts)), limits.text_characters(self.max_length)
        if size > most:
            raise BadRow(
                f"the row has {size:,} characters of text, and the limit is {most:,}\n"
                "Split the row, or put plain text in a .txt file."
            )

    def _ids(self, text: str, add_special_tokens: bool = True) -> list[int]:
        self._check_size(text)
        ids = self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        # Text that was formatted beforehand may bring its own BOS token.
        is_doubled = add_special_tokens and ids[:2] == [self.tokenizer.bos_token_id] * 2
        return list(ids[is_doubled:])

    def _with_eos(self, ids: list[int]) -> list[int]:
        eos = self.tokenizer.eos_token_id
        return ids if eos is None or ids[-1:] == [eos] else [*ids, eos]

    def _encoder_input(self, *texts: str) -> tuple[Any, bool]:
        """Return the tokens, truncated inside their special tokens, and whether any were cut."""
        self._check_size(*texts)
        tokens = self.tokenizer(*texts, verbose=False)
        if len(tokens["input_ids"]) <= self.max_length:
            return tokens, False
        side = self.tokenizer.truncation_side
        keeps_end = self.options.truncation_mode == "keep_end"
        self.tokenizer.truncation_side = "left" if keeps_end else "right"
        try:
            return self.tokenizer(*texts, truncation=True, max_length=self.max_length), True
        finally:
            self.tokenizer.truncation_side = side
            self.tokenizer("")  # Clear the limit that the call left, or it would be exported.

    def _is_kept(self, was_cut: bool, counts: Counter[str], has_target: bool = True) -> bool:
        is_dropped = was_cut and self.options.truncation_mode == "drop" and not self.is_predicting
        is_kept = has_target and not is_dropped
        counts.update(too_long=was_cut, truncated=was_cut and is_kept)
        return is_kept

    @property
    def _kept(self) -> slice:
        keeps_end = self.options.truncation_mode == "keep_end"
        return slice(-self.max_length, None) if keeps_end else slice(self.max_length)

    def _checked(self, ids: Any, column: str = "input_ids") -> Tokens:
        tokens = np.asarray(ids, np.int32)
        if len(outside := tokens[(tokens < 0) | (tokens >= self.vocabulary)]):
            raise BadRow(
                f"{column} holds {outside[0]}, but the model has {self.vocabulary} tokens\n"
                "Use the tokenizer that belongs to the model."
            )
        if self.processor and self.processor.token_id in tokens and self.processor.is_available:
            token = self.tokenizer.convert_ids_to_tokens(self.processor.token_id)
            raise BadRow(f"the text has {token}, but no image for it\nAdd the image to the row.")
        return tokens
