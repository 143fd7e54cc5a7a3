"""Wrap objects of the `datasets` library as the shards of a source.

A stream is cut into its shards where that gives the same rows, so that an epoch can shuffle them
and a resume reads only one again. That depends on the steps that the stream is made of, which only
its private attributes tell. A stream with an unknown step stays in one shard, which is safe.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dstrain.core.errors import UserError, first_line
from dstrain.core.logs.messages import notice
from dstrain.data.formats.tables import dataset_rows
from dstrain.data.rows import Bookmark, Row, without_columns

_STEPS_THAT_SHARD = {
    f"{kind}Iterable"
    for kind in (
        *("Examples", "ArrowExamples", "RebatchedArrowExamples", "FormattedExamples"),
        *("SelectColumns", "MappedExamples", "FilteredExamples"),
        "VerticallyConcatenatedMultiSourcesExamples",
    )
}
_STEPS_THAT_REORDER = {"BufferShuffledExamplesIterable", "InterleavedShardsExamplesIterable"}
_LARGEST_SEED = 2**64  # Without a seed, NumPy draws 128 bits from the system.


@dataclass(frozen=True)
class DatasetShard:
    name: str
    dataset: Any
    ignored: tuple[str, ...] = ()  # columns
    divergence: str | None = None  # why another process would get other rows

    def rows(self, start: Bookmark) -> Iterator[Row]:
        return without_columns(dataset_rows(self.name, self.dataset, start), self.ignored)

    def fingerprint(self, thorough: bool) -> str | None:
        if not thorough:
            return self.divergence
        content = getattr(self.dataset, "_fingerprint", None)
        return content and ",".join([content, *self.ignored])


def dataset_shards(
    name: str, dataset: Any, ignored: tuple[str, ...], may_reorder: bool
) -> list[DatasetShard]:
    if not is_stream(dataset):
        return [DatasetShard(name, dataset, ignored)]
    steps = list(_steps(getattr(dataset, "_ex_iterable", None)))
    divergence = _divergence(name, dataset, steps)
    known = _STEPS_THAT_SHARD | (_STEPS_THAT_REORDER if may_reorder else set())
    count = dataset.num_shards
    can_shard = (
        count > 1
        and all(type(step).__name__ in known and not _counts_rows(step) for step in steps)
        and not getattr(dataset, "_distributed", None)
        and (may_reorder or not dataset.epoch)
    )
    parts = [dataset.shard(count, index) for index in range(count)] if can_shard else [dataset]
    return [DatasetShard(name, part, ignored, divergence) for part in parts]


def is_stream(dataset: Any) -> bool:
    return not hasattr(dataset, "select")


def slice_dataset(dataset: Any, start: int, stop: int | None) -> Any:
    if not is_stream(dataset):
        rows = range(len(dataset))[start:stop]
        return dataset if len(rows) == len(dataset) else dataset.select(rows or [])
    sliced = dataset.skip(start) if start else dataset
    sliced = sliced if stop is None else sliced.take(stop - start)
    sliced.set_epoch(dataset.epoch)
    return sliced


def join_datasets(name: str, parts: Sequence[Any]) -> Any:
    import datasets

    try:
        return parts[0] if len(parts) == 1 else datasets.concatenate_datasets(list(parts))
    except ValueError as error:
        raise UserError(
            f"cannot join the splits of {name}: {first_line(error)}\nGive each as its own source."
        ) from None


def _steps(step: Any) -> Iterator[Any]:
    yield step
    inner = getattr(step, "ex_iterable", None)
    for one in getattr(step, "ex_iterables", [] if inner is None else [inner]):
        yield from _steps(one)


def _counts_rows(step: Any) -> bool:
    """Tell whether a map or a filter would start counting anew in each shard."""
    return any(getattr(step, name, False) for name in ("with_indices", "drop_last_batch"))


def _divergence(name: str, dataset: Any, steps: Sequence[Any]) -> str | None:
    """Say why another process would get other rows, if so, for the fingerprint to differ too."""
    node = getattr(dataset, "_distributed", None)
    if node and node.world_size > 1:
        notice(
            f"{name} is one rank's part of a stream. dstrain divides every step among the ranks "
            "itself, so leave split_dataset_by_node out."
        )
        return f"part {node.rank} of {node.world_size}"
    generators = [step.generator for step in steps if hasattr(step, "generator")]
    for entropy in (generator.bit_generator.seed_seq.entropy for generator in generators):
        if isinstance(entropy, int) and entropy > _LARGEST_SEED:
            notice(
                f"{name} is shuffled or interleaved without a seed, so the run can neither resume "
                "nor use several ranks. Pass a seed to shuffle or interleave_datasets."
            )
            return f"entropy {entropy}"
    return None
