"""Recover the rows that `--validation_split` held out of a run."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dstrain.config.options import RunConfig, given_options, options_in
from dstrain.core.errors import UserError
from dstrain.core.logs import messages
from dstrain.data.corpus import open_corpus, training_sources
from dstrain.data.encoders.base import Encoder
from dstrain.data.order import Examples, Subset
from dstrain.data.rows import Bookmark, Row
from dstrain.data.sources import Source
from dstrain.workflows.finetune.inputs import open_model

# These options decide a run's examples, and which of them are held out.
_DECIDING = {"seed", "use_peft", "image_max_pixels"}
_DECIDING |= {*options_in("Model", "Data", "Examples", "Classification")}
_DECIDING -= {"eval_dataset", "dataset_test_split"}


@dataclass(frozen=True)
class Split:
    """The settings with which a run drew its held-out examples."""

    options: RunConfig
    has_runs_tokenizer: bool  # Whether the model to score uses the run's tokenizer.
    data_fingerprint: str | None = None  # It is None if the run has not happened.
    with_export: RunConfig | None = None  # It names the export, in case the base model is gone.

    def open(self) -> "HeldOut":
        """Open the data as training did, and check that it gives the same examples."""
        with messages.muted():
            corpus = open_corpus(self._encoder())
            sources = training_sources(corpus.encoder)
        names = ", ".join(source.name for source in sources)
        if self.data_fingerprint not in (None, corpus.fingerprint):
            raise UserError(
                f"{names} gives other examples than the run had, so those that it held out cannot "
                "be found\nRestore the data, or name rows with --eval_dataset."
            )
        size = self.options.validation_split or 0
        name = f"the held-out {f'{100 * size:g}%' if size < 1 else size} of {names}"
        longest = corpus.longest_in_evaluation
        return HeldOut(name, corpus.evaluation["eval"], longest, sources, corpus.encoder)

    def _encoder(self) -> Encoder:
        try:
            return _encoder_of(self.options)
        except UserError:
            if self.with_export is None:
                raise
            return _encoder_of(self.with_export)


def _encoder_of(options: RunConfig) -> Encoder:
    return open_model(RunConfig(**given_options(options, _DECIDING)))[1]


@dataclass(frozen=True)
class HeldOut:
    name: str
    examples: Any  # It joins one Subset of each source's examples.
    longest: int
    sources: Sequence[Source]
    encoder: Encoder  # It is the one that the run trained with.

    def examples_for(self, options: RunConfig) -> Examples | None:
        """Return the run's own examples, unless these options would make others of the rows."""
        own, names = self.encoder.options, options_in("Examples")
        asked = (name for name in options.model_fields_set & set(names) if name != "packing")
        if any(getattr(options, name) != getattr(own, name) for name in asked):
            return None
        return Subset(self.examples, range(len(self.examples))[: self._limit(options)])

    def source_for(self, options: RunConfig) -> Source:
        """Return the rows that the held-out examples were made of, in the order of the data."""
        shards, divided = [], 0
        for source, held in zip(self.sources, self.examples.parts, strict=True):
            rows = self._row_of_each_example(source, held.examples.summary.counts)
            numbers = rows[held.indices]
            divided += len(np.intersect1d(numbers, np.delete(rows, held.indices)))
            kept = np.unique(numbers)[: self._limit(options)]
            shards.append(_ChosenRows(source, frozenset(kept.tolist())))
        if divided:
            messages.notice(
                f"{self.name}: {divided} row(s) made several examples, of which the run trained on "
                "some. They are used whole."
            )
        return Source(self.name, list(shards))

    def _limit(self, options: RunConfig) -> int | None:
        """Return the cap on rows, unless it is the run's own, which applied before the split."""
        is_runs = options.max_samples == self.encoder.options.max_samples
        return None if is_runs else options.max_samples

    def _row_of_each_example(self, source: Source, counts: Any) -> NDArray[np.int64]:
        if counts["rows"] == counts["examples"] and not (counts["dropped"] or counts["skipped"]):
            return np.arange(counts["rows"])
        sizes = [len(self.encoder.encode([row]).examples) for row in source.rows()]
        return np.repeat(np.arange(len(sizes)), sizes)


@dataclass(frozen=True)
class _ChosenRows:
    """A shard with some rows of a source. It is only ever read from its start."""

    source: Source
    numbers: frozenset[int]

    def rows(self, start: Bookmark) -> Iterator[Row]:
        is_chosen = map(self.numbers.__contains__, itertools.count())
        return itertools.compress(self.source.rows(), is_chosen)

    def fingerprint(self, thorough: bool) -> None:
        """Return None, so that these few rows are tokenised each time and never cached."""
