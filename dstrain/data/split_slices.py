"""Parse the split syntax of `datasets`: `train`, `train[:1%]`, `train[100:200]`, `train+test`."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from dstrain.core.errors import UserError

_BOUND = r"(-?\d[\d_]*%?)?"
_SLICED = re.compile(rf"([^\[\]]+?)\s*(?:\[\s*{_BOUND}\s*:\s*{_BOUND}\s*\])?")


@dataclass(frozen=True)
class SplitSlice:
    """This is a split, or a range of its rows. A negative bound counts from the end."""

    split: str
    start: int | None = None
    stop: int | None = None
    is_percent: bool = False

    @property
    def is_whole(self) -> bool:
        return self.start is None and self.stop is None

    def bounds(self, count_rows: Callable[[], int]) -> tuple[int, int | None]:
        """Return the first row and the one after the last. The rows are counted only if need be."""
        start, stop = self.start or 0, self.stop
        if self.is_percent or start < 0 or (stop or 0) < 0:
            total = count_rows()
            if self.is_percent:
                start = round(start * total / 100)
                stop = None if stop is None else round(stop * total / 100)
            start, end, _ = slice(start, stop).indices(total)
            stop = None if end == total else end
        return start, None if stop is None else max(start, stop)


def parse_split(text: str) -> list[SplitSlice]:
    return [_parse_slice(part.strip(), text) for part in text.split("+")]


def _parse_slice(part: str, text: str) -> SplitSlice:
    if match := _SLICED.fullmatch(part):
        split, *written = match.groups()
        start, stop = (int(re.sub("[_%]", "", bound)) if bound else None for bound in written)
        is_percent = "%" in part.partition("[")[2]
        if not is_percent or max(abs(start or 0), abs(stop or 0)) <= 100:
            return SplitSlice(split, start, stop, is_percent)
    raise UserError(
        f"cannot read the split {text}\nWrite a name, a slice in rows or in whole percent such as "
        "train[100:200] or train[:5%], or a sum such as train+test."
    )
