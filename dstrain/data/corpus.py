"""Open and check a run's data. `open_corpus` is the entry point of this package."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dstrain.config.options import RunConfig
from dstrain.config.planning.facts import DataShape, Position
from dstrain.config.source_entry import path_of
from dstrain.core.distributed.hardware import core_count
from dstrain.core.errors import UserError
from dstrain.core.files import fingerprint
from dstrain.core.logs.messages import notice, say
from dstrain.data.cache import CachedExamples, cached_examples
from dstrain.data.counts import (
    count_images,
    describe_counts,
    describe_sizes,
    nothing_to_train_on,
    remarks,
)
from dstrain.data.encoders.base import Encoder
from dstrain.data.examples import Item, Preference, unpacked
from dstrain.data.order import Epochs, Examples, Joined, Sampler, Subset, hold_out
from dstrain.data.parallel import in_chunks
from dstrain.data.rows import BadRow, Row, folded
from dstrain.data.sources import Source, SourceOpener
from dstrain.data.stream import Stream, Streams, sample_checksum

_ROWS_CHECKED_FIRST, _BYTES_CHECKED_FIRST = 100, 2**22
_MOST_BYTES_CHECKSUMMED = 2**31
_ANSWERS = ("completion_column", "label_column", "chosen_column", "rejected_column")
EXAMPLES_READ_AHEAD = 256


@dataclass(frozen=True)
class Corpus:
    training: Sampler
    shape: DataShape
    fingerprint: str  # of what is trained on
    evaluation: dict[str, Examples]  # by the prefix of their metrics
    evaluation_fingerprint: str
    longest_in_evaluation: int
    encoder: Encoder  # It knows a classifier's classes by now.
    stream_fingerprint: str | None = None  # It covers more of a stream than `fingerprint` does.
    image_share: float = 0.0  # of the training tokens
    evaluates_images: bool = False

    def describe(self) -> str:
        """Return how many examples are trained on, held out of them, and given for evaluation."""
        sizes = [len(examples) for examples in self.evaluation.values()]
        held_out = sizes.pop() if self.encoder.options.validation_split else 0
        trained = None if self.encoder.options.streaming else self.shape.examples
        return describe_sizes(trained, held_out, sum(sizes))


def open_corpus(encoder: Encoder) -> Corpus:
    options = encoder.options
    sources = training_sources(encoder)
    test_sources = evaluation_sources(encoder)
    check_options_apply(options, sources, list(test_sources.values()))
    cached = [] if options.streaming else [tokenised(source, encoder) for source in sources]
    labels = {label for part in cached for label in part.summary.labels}
    encoder = encoder.knowing(None if options.streaming else labels)

    tests = {prefix: tokenised(source, encoder) for prefix, source in test_sources.items()}
    evaluation: dict[str, Examples] = dict(tests)
    longest = max((examples.summary.longest for examples in tests.values()), default=0)
    tested = fingerprint({prefix: test.summary.fingerprint for prefix, test in tests.items()})
    evaluates_images = any(test.summary.counts["images"] for test in tests.values())
    seed = options.seed if options.shuffle else None
    if options.streaming:
        first, counts = _first_examples(sources, encoder), Counter[str]()
        for example in first:
            counts["tokens"] += sum(map(len, unpacked([example])))
            count_images(example, counts)
        sampler, content = _streamed(sources, encoder, seed)
        mean_length = counts["tokens"] / len(first) if first else None
        shape = DataShape(0, encoder.longest_possible, mean_length=mean_length)
        identity = _stream_fingerprint(sources, first)
        images = _image_share(counts), evaluates_images
        return Corpus(
            sampler, shape, content, evaluation, tested, longest, encoder, identity, *images
        )

    parts: list[Examples] = list(cached)
    if options.validation_split:
        sizes = _held_out_sizes(options.validation_split, list(map(len, parts)))
        splits = [hold_out(*both, options.seed) for both in zip(parts, sizes, strict=True)]
        parts = [kept for kept, _ in splits]
        evaluation["eval_held_out" if tests else "eval"] = Joined([held for _, held in splits])
    if not all(map(len, parts)):
        raise UserError("--validation_split leaves a source with nothing to train on\nLower it.")
    examples = Joined(parts)
    counts = sum((one.summary.counts for one in cached), Counter[str]())
    shape = DataShape(
        len(examples),
        max(part.summary.longest for part in cached),
        mean_length=counts["tokens"] / counts["examples"],
    )
    content = fingerprint([part.summary.fingerprint for part in cached])
    sampler = Epochs(examples, options.dataset_weights, seed)
    longest = max(longest, shape.longest)
    images = _image_share(counts), evaluates_images
    return Corpus(sampler, shape, content, evaluation, tested, longest, encoder, None, *images)


def _held_out_sizes(asked: float, sizes: list[int]) -> list[int]:
    """Return how many examples to hold out of each source, given a share or a total."""
    if asked < 1:
        return [max(1, round(asked * size)) for size in sizes]
    return np.diff(np.round(np.cumsum([0, *sizes]) * asked / sum(sizes))).astype(int).tolist()


def _image_share(counts: Counter[str]) -> float:
    return min(1.0, counts["image_tokens"] / max(1, counts["tokens"]))


def training_sources(encoder: Encoder) -> list[Source]:
    options = encoder.options
    may_reorder = options.shuffle and not encoder.is_predicting
    opener = replace(_opener(encoder), streaming=options.streaming, may_reorder=may_reorder)
    sources = opener.open_all(by_name(options.dataset).values(), options.dataset_train_split)
    _check_named_columns(sources, encoder)
    return sources


def evaluation_sources(encoder: Encoder) -> dict[str, Source]:
    named = by_name(encoder.options.eval_dataset)
    sources = _opener(encoder).open_all(named.values(), encoder.options.dataset_test_split)
    prefixes = (f"eval_{name}".removesuffix("_") for name in named)
    return dict(zip(prefixes, sources, strict=True))


def _opener(encoder: Encoder) -> SourceOpener:
    options = encoder.options
    classifies_lines = encoder.is_predicting and encoder.predicts_for_lines
    return SourceOpener(
        options.dataset_config,
        streaming=False,
        is_row=encoder.is_row,
        max_rows=options.max_samples,
        ignored=options.ignore_columns,
        line_column=(options.text_column or "text") if classifies_lines else None,
    )


def tokenised(source: Source, encoder: Encoder) -> CachedExamples:
    workers = encoder.options.dataset_num_proc or min(16, core_count())
    examples = cached_examples(source, encoder, workers)
    summary = examples.summary
    if not len(examples):
        raise nothing_to_train_on(source.name, summary.counts, encoder.max_length)
    say(f"{source.name}: {describe_counts(summary.counts)}")
    for remark in remarks(summary.counts, summary.first_skipped, encoder):
        notice(f"{source.name}: {remark}")
    return examples


def _streamed(sources: list[Source], encoder: Encoder, seed: int | None) -> tuple[Sampler, str]:
    weights = encoder.options.dataset_weights
    content = [
        [shard.fingerprint(thorough=False) or source.name for shard in source.shards]
        for source in sources
    ]
    if len(weights) < 2:
        shards = [shard for source in sources for shard in source.shards]
        sources = [Source(", ".join(source.name for source in sources), shards)]
    streams = [Stream(source, encoder, seed) for source in sources]
    return Streams(streams, weights), fingerprint([content, encoder.fingerprint()])


def _first_examples(sources: list[Source], encoder: Encoder) -> list[Item]:
    examples = []
    for source in sources:
        encoded = encoder.encode(_first_rows(source))
        if not encoded.counts["rows"]:
            raise nothing_to_train_on(source.name, encoded.counts, encoder.max_length)
        examples += encoded.examples
    return examples


def _first_rows(source: Source) -> list[Row]:
    return next(in_chunks(source.rows(), _ROWS_CHECKED_FIRST, _BYTES_CHECKED_FIRST), [])


def _stream_fingerprint(sources: list[Source], first: list[Item]) -> str:
    """Hash each source's first rows, and every byte of the files unless they are too large."""
    files = [file for source in sources for file in source.files]
    is_small = sum(file.stamp[0] for file in files) <= _MOST_BYTES_CHECKSUMMED
    contents = [file.fingerprint(thorough=True) for file in files if is_small]
    contents += [image.digest for example in first for image in example.images]
    return fingerprint([contents, [sample_checksum(_first_rows(source)) for source in sources]])


def by_name(sources: Any) -> dict[str, Any]:
    """Return the sources by name: "" for a single one, and its file's stem for one of a list."""
    if type(sources) is dict:
        return sources
    if not isinstance(sources, list):
        return {} if sources is None else {"": sources}
    paths = map(path_of, sources)
    stems = [Path(one).name.partition(".")[0] if isinstance(one, str) else "" for one in paths]
    names = [re.sub(r"\W", "_", stem) for stem in stems]
    are_distinct = len(set(names)) == len(names) and all(names)
    return dict(zip(names if are_distinct else map(str, itertools.count(1)), sources, strict=False))


def check_options_apply(options: RunConfig, training: list[Source], tests: list[Source]) -> None:
    applies = {
        "dataset_config": any(source.has_configs for source in training + tests),
        "dataset_train_split": any(source.has_splits for source in training),
        "dataset_test_split": any(source.has_splits for source in tests),
    }
    for name, has_effect in applies.items():
        if not has_effect and getattr(options, name) != RunConfig.model_fields[name].default:
            raise UserError(
                f"--{name} is for a hub data set or a folder that has {getattr(options, name)}, "
                "and none is given\nLeave it out."
            )


def _check_named_columns(sources: Iterable[Source], encoder: Encoder) -> None:
    """Refuse a column option that matches no column. Auto-detection would hide the misspelling."""
    named = {
        option: column
        for option, column in encoder.options
        if option.endswith("_column") and column
        if not (encoder.is_predicting and option in _ANSWERS)
    }
    if not named:
        return
    found: dict[str, None] = {}
    for source in sources:
        for row in _first_rows(source):
            if not isinstance(row.fields, BadRow):
                found |= dict.fromkeys(row.fields)
    for option, column in named.items():
        if found and column.strip().lower() not in folded(dict.fromkeys(found, "")):
            raise UserError(
                f"the data has no column {column}; its columns are {', '.join(found)}\n"
                f"Fix --{option}."
            )


def tokens_in(corpus: Corpus) -> frozenset[int]:
    """Return the token ids in the training data, whatever the batch size and the parallel layout.

    A stream is not known ahead, so its first examples stand in for it, together with the EOS token
    and every marker that the chat template can write.
    """
    inputs = (0, 2) if corpus.encoder.kind is Preference else (0,)  # among an example's arrays
    if isinstance(corpus.training, Epochs):
        files = map(_cache_entry, corpus.training.examples.parts)
        return frozenset().union(*(file.distinct_values(inputs) for file in files))
    first = next(corpus.training.draws(Position(), EXAMPLES_READ_AHEAD)).examples
    ids = np.concatenate([example.to_arrays()[index] for example in first for index in inputs])
    tokenizer = corpus.encoder.tokenizer
    template, added = str(tokenizer.chat_template or ""), tokenizer.added_tokens_decoder
    markers = {index for index, token in added.items() if token.content in template}
    return (
        frozenset(np.unique(ids[ids >= 0]).tolist()) | markers | ({tokenizer.eos_token_id} - {None})
    )


def _cache_entry(examples: Any) -> Any:
    while isinstance(examples, Subset):  # Held-out rows count too, since all the entry is scanned.
        examples = examples.examples
    return examples
