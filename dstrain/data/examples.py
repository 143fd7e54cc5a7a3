"""Define the example of each task. The cache stores every kind as a few arrays."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dstrain.data.images.references import ImageRef, located, outside_images, with_own_tokens

IGNORED = -100
Tokens = NDArray[np.int32]


class Item(ABC):
    """This is the base of all examples. Its length is the number of tokens that a model runs."""

    label = ""  # Only a classifier's example has one.
    shares_prefix = True  # Examples that start with the same tokens have the same states there.

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def num_targets(self) -> int: ...

    @abstractmethod
    def to_arrays(self) -> Sequence[Tokens]:
        """Return what the cache stores. The first array is the model's input."""

    @classmethod
    def from_arrays(cls, arrays: Sequence[Tokens]) -> Self:
        return cls(*arrays)

    @abstractmethod
    def as_json(self) -> dict[str, Any]: ...

    @property
    def sequences(self) -> Sequence["Example"]:
        """Return the sequences that a causal language model runs for it, if it is for one."""
        return ()

    @property
    def images(self) -> Sequence[ImageRef]:
        """Return the images that its tokens may refer to."""
        return max((one.images for one in self.sequences), key=len, default=())

    def with_images(self, images: Sequence[ImageRef]) -> Self:
        raise NotImplementedError(f"{type(self).__name__} holds no images")

    @property
    def replies(self) -> Sequence["Example"]:
        """Return the sequences that teach a model to write text, the preferred one first."""
        return self.sequences

    def segments(self) -> Iterable[tuple[bool | None, Tokens | str]]:
        """Return what `dstrain data` shows, and whether each part is trained; None is a heading."""
        return (segment for sequence in self.sequences for segment in sequence.segments())

    @staticmethod
    def padded_size(batch: Sequence[Any]) -> tuple[int, int]:
        """Return the tokens and the targets of a padded micro-batch of this kind of example."""
        rows = [row for one in batch for row in one.sequences or [one]]
        return len(rows) * max(map(len, rows)), sum(one.num_targets for one in batch)


@dataclass(frozen=True)
class Example(Item):
    """This is one sequence for a causal language model."""

    input_ids: Tokens  # [tokens], negative within an image
    labels: Tokens  # [tokens], not shifted; IGNORED where the token is not trained
    images: Sequence[ImageRef] = field(default=(), kw_only=True)

    @classmethod
    def of(cls, ids: Sequence[int] | Tokens, untrained: int) -> Self:
        input_ids = np.array(ids, np.int32)
        labels = input_ids.copy()
        labels[:untrained] = IGNORED
        return cls(input_ids, labels)

    def __len__(self) -> int:
        return len(self.input_ids)

    def __getitem__(self, part: slice) -> "Example":
        """Return these tokens, without any image that would be cut in two."""
        if self.images:
            (start, stop, _), ids = part.indices(len(self)), self.input_ids
            part = slice(outside_images(ids, start, 1), outside_images(ids, stop, -1))
        return Example(self.input_ids[part], self.labels[part], images=self.images)

    def with_images(self, images: Sequence[ImageRef]) -> Self:
        return replace(self, images=images)

    def trained_throughout(self) -> "Example":
        """Return it with every token of text as a target."""
        labels = np.where(self.input_ids < 0, IGNORED, self.input_ids).astype(np.int32)
        return Example(self.input_ids, labels, images=self.images)

    @property
    def model_ids(self) -> Tokens:
        """Return the tokens as the model has them."""
        return with_own_tokens(self.input_ids, self.images)

    @property
    def num_targets(self) -> int:
        """Count the trained tokens, except the first, which nothing predicts."""
        return int(np.count_nonzero(self.labels[1:] != IGNORED))

    @property
    def prompt(self) -> Tokens:
        """Return the tokens before the last run of targets, or the first half of plain text."""
        is_target = self.labels != IGNORED
        starts = np.flatnonzero(is_target[1:] & ~is_target[:-1]) + 1
        if len(starts):
            return self.input_ids[: starts[-1]]
        return self.input_ids[: len(self) // 2] if is_target.any() else self.input_ids

    @property
    def sequences(self) -> Sequence["Example"]:
        return [self]

    def segments(self) -> Iterable[tuple[bool | None, Tokens | str]]:
        is_trained = np.append(False, self.labels[1:] != IGNORED)
        # A label can be a stop token where the history goes on with something else.
        tokens = np.where(is_trained, self.labels, self.input_ids)
        starts = np.flatnonzero(np.diff(is_trained)) + 1
        return zip(is_trained[[0, *starts]].tolist(), np.split(tokens, starts), strict=True)

    def to_arrays(self) -> Sequence[Tokens]:
        return self.input_ids, self.labels

    def as_json(self) -> dict[str, Any]:
        shown = {"input_ids": self.model_ids.tolist(), "labels": self.labels.tolist()}
        images = [
            {"start": start, "tokens": len(one.tokens), "size": one.size}
            | ({"path": one.source} if isinstance(one.source, str) else {})
            for start, one in located(self.input_ids, self.images)
        ]
        return shown | ({"images": images} if images else {})


@dataclass(frozen=True)
class Turns(Item):
    """This holds one conversation's examples, each turn in the context that it is served in.

    They are shuffled, held out and counted in a batch as one. `unpacked` splits them within the
    step, where the prefix that they share is computed once.
    """

    examples: tuple[Example, ...]

    def __len__(self) -> int:
        """Return the longest example's length, since a micro-batch need hold only one of them."""
        return max(map(len, self.examples))

    @property
    def num_targets(self) -> int:
        return sum(example.num_targets for example in self.examples)

    @property
    def sequences(self) -> Sequence[Example]:
        return self.examples

    def with_images(self, images: Sequence[ImageRef]) -> Self:
        return replace(self, examples=tuple(one.with_images(images) for one in self.examples))

    def to_arrays(self) -> Sequence[Tokens]:
        input_ids, labels = zip(*(example.to_arrays() for example in self.examples), strict=True)
        ends = np.cumsum(list(map(len, self.examples)), dtype=np.int32)
        # The ends are negated, so that a scan of the cache for token ids skips them like IGNORED.
        return np.concatenate(input_ids), np.concatenate(labels), -ends

    @classmethod
    def from_arrays(cls, arrays: Sequence[Tokens]) -> Self:
        input_ids, labels = (np.split(array, -arrays[2][:-1]) for array in arrays[:2])
        return cls(tuple(map(Example, input_ids, labels)))

    def as_json(self) -> dict[str, Any]:
        return {"turns": [example.as_json() for example in self.examples]}


def unpacked(items: Iterable[Any]) -> list[Any]:
    """Return the examples that a model runs for these items, with every `Turns` split up."""
    return [one for item in items for one in (item.examples if isinstance(item, Turns) else [item])]


@dataclass(frozen=True)
class Preference(Item):
    """This is a preference pair: two answers, each after its own copy of the prompt."""

    chosen: Example
    rejected: Example

    def __len__(self) -> int:
        return len(self.chosen) + len(self.rejected)

    @property
    def num_targets(self) -> int:
        return self.chosen.num_targets + self.rejected.num_targets

    @property
    def prompt(self) -> Tokens:
        return self.chosen.prompt

    @property
    def sequences(self) -> Sequence[Example]:
        return self.chosen, self.rejected

    def with_images(self, images: Sequence[ImageRef]) -> Self:
        chosen, rejected = (one.with_images(images) for one in self.sequences)
        return replace(self, chosen=chosen, rejected=rejected)

    def segments(self) -> Iterable[tuple[bool | None, Tokens | str]]:
        chosen, rejected = self.chosen.segments(), self.rejected.segments()
        return (None, "Chosen:\n"), *chosen, (None, "\nRejected:\n"), *rejected

    def to_arrays(self) -> Sequence[Tokens]:
        return *self.chosen.to_arrays(), *self.rejected.to_arrays()

    @classmethod
    def from_arrays(cls, arrays: Sequence[Tokens]) -> Self:
        return cls(Example(*arrays[:2]), Example(*arrays[2:]))

    def as_json(self) -> dict[str, Any]:
        return {"chosen": self.chosen.as_json(), "rejected": self.rejected.as_json()}


@dataclass(frozen=True)
class Ranked(Preference):
    """This is a reward model's pair, whose scores should differ by at least the margin."""

    margin: float = 0.0

    @property
    def num_targets(self) -> int:
        return 1

    @property
    def replies(self) -> Sequence[Example]:
        return ()

    def to_arrays(self) -> Sequence[Tokens]:
        return *super().to_arrays(), np.array([self.margin], np.float32).view(np.int32)

    @classmethod
    def from_arrays(cls, arrays: Sequence[Tokens]) -> Self:
        return cls(Example(*arrays[:2]), Example(*arrays[2:4]), arrays[4].view(np.float32).item())

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {"margin": self.margin}


@dataclass(frozen=True)
class Judged(Example):
    """This is a reply that is known to be good or bad, for KTO."""

    is_desirable: bool = True
    baseline: float = 0.0  # The KL baseline of its step, once that has been estimated.

    def segments(self) -> Iterable[tuple[bool | None, Tokens | str]]:
        return (
            None,
            "Desirable:\n" if self.is_desirable else "Undesirable:\n",
        ), *super().segments()

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {"label": self.is_desirable}


@dataclass(frozen=True)
class Judgements(Turns):
    """This holds a row's judged replies: one, or both of a pair."""

    examples: tuple[Judged, ...]

    @property
    def label(self) -> str:  # type: ignore[override]
        return ",".join(str(one.is_desirable).lower() for one in self.examples)

    def to_arrays(self) -> Sequence[Tokens]:
        verdicts = [-1 - one.is_desirable for one in self.examples]  # They are negative, as above.
        return *super().to_arrays(), np.array(verdicts, np.int32)

    @classmethod
    def from_arrays(cls, arrays: Sequence[Tokens]) -> Self:
        replies = zip(Turns.from_arrays(arrays).examples, arrays[3].tolist(), strict=True)
        return cls(tuple(Judged(one.input_ids, one.labels, code < -1) for one, code in replies))


@dataclass(frozen=True)
class Labelled(Item):
    """This is a classifier's example. The label stays text, since its index depends on all rows."""

    input_ids: Tokens
    token_type_ids: Tokens  # empty if the tokenizer gives none
    label: str = ""  # empty in a row to predict

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def num_targets(self) -> int:
        return int(bool(self.label))

    def segments(self) -> Iterable[tuple[bool | None, Tokens | str]]:
        return (False, self.input_ids), (None, "\n"), (True, self.label)

    def to_arrays(self) -> Sequence[Tokens]:
        return self.input_ids, self.token_type_ids, np.fromiter(map(ord, self.label), np.int32)

    @classmethod
    def from_arrays(cls, arrays: Sequence[Tokens]) -> Self:
        return cls(arrays[0], arrays[1], "".join(map(chr, arrays[2])))

    def as_json(self) -> dict[str, Any]:
        return {"input_ids": self.input_ids.tolist(), "label": self.label}


@dataclass(frozen=True)
class Seq2SeqExample(Item):
    """This is an example for an encoder-decoder model."""

    prompt: Tokens
    target: Tokens

    def __len__(self) -> int:
        return len(self.prompt) + len(self.target)

    @property
    def num_targets(self) -> int:
        return len(self.target)

    @property
    def replies(self) -> Sequence[Example]:
        return [Example(self.target, self.target)]

    def segments(self) -> Iterable[tuple[bool | None, Tokens | str]]:
        return (False, self.prompt), (None, "\n"), (True, self.target)

    @staticmethod
    def padded_size(batch: Sequence[Any]) -> tuple[int, int]:
        targets = len(batch) * max(len(one.target) for one in batch)
        return len(batch) * max(len(one.prompt) for one in batch) + targets, targets

    def to_arrays(self) -> Sequence[Tokens]:
        return self.prompt, self.target

    def as_json(self) -> dict[str, Any]:
        return {"input_ids": self.prompt.tolist(), "labels": self.target.tolist()}
