"""Divides one rank's traced time among the parts of a step.

A collective costs time only while nothing is computed beside it. It ends on all ranks together,
so the rank on which it was shortest came last, and the others were idle for the difference.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

Event = dict[str, Any]  # in Chrome's trace format, which counts microseconds
Span = tuple[float, float]
MARK = "dstrain: "
PARTS = ("data", "forward", "backward", "communication", "optimizer", "idle", "other")
ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")
_MARKED = ("data", "forward", "backward", "optimizer")
_OPEN_UNTIL_AWAITED = ("gloo:send", "gloo:recv")  # Their wait is recorded separately.


def is_collective(event: Event) -> bool:
    if event.get("cat") == "kernel":
        return bool(event["name"].startswith("nccl"))
    is_gloos = event.get("cat") == "user_annotation" and event["name"].startswith("gloo:")
    return is_gloos and event["name"] not in _OPEN_UNTIL_AWAITED


class Timeline:
    def __init__(self, events: Iterable[Event]) -> None:
        self._marks: dict[str, list[Span]] = defaultdict(list)
        self._collectives: dict[str, list[Span]] = defaultdict(list)
        on_host, on_device = [], []
        for event in (event for event in events if event.get("ph") == "X"):
            name, kind = event["name"], event.get("cat")
            span = (event["ts"], event["ts"] + event["dur"])
            if is_collective(event):
                self._collectives[name].append(span)
            elif kind == "user_annotation" and name.startswith(MARK):
                self._marks[name.removeprefix(MARK)].append(span)
            elif kind in ON_DEVICE:
                on_device.append(span)
            elif name.startswith("aten::"):
                on_host.append(span)
        self._computing = _union(on_device or on_host)
        (self._traced,) = self._marks["steps"]
        for spans in self._collectives.values():
            spans.sort()

    @property
    def micro_batches(self) -> int:
        return len(self._marks["forward"])

    def collective_lengths(self) -> dict[str, list[float]]:
        return {name: [b - a for a, b in spans] for name, spans in self._collectives.items()}

    def seconds(self, lengths_by_rank: Sequence[Mapping[str, Sequence[float]]]) -> dict[str, float]:
        """Split the traced time into parts, given every rank's `collective_lengths`."""
        waits = []
        for name, spans in self._collectives.items():
            lengths = [theirs.get(name, ()) for theirs in lengths_by_rank]
            if all(len(theirs) == len(spans) for theirs in lengths):
                shortest = map(min, zip(*lengths, strict=True))
                waits += [(a, b - least) for (a, b), least in zip(spans, shortest, strict=True)]
        exposed = self._stalls(span for spans in self._collectives.values() for span in spans)
        parts = {part: _length(_without(_union(self._marks[part]), exposed)) for part in _MARKED}
        parts["idle"] = _length(self._stalls(waits))
        parts["communication"] = _length(exposed) - parts["idle"]
        parts["other"] = _length([self._traced]) - sum(parts.values())
        return {part: max(0.0, parts[part]) / 1e6 for part in PARTS}

    def seconds_between_operators(self) -> float:
        """Return the forward and backward time in which no operator or collective runs."""
        busy = _union(self._computing + [s for spans in self._collectives.values() for s in spans])
        passes = _union(self._marks["forward"] + self._marks["backward"])
        return _length(_without(passes, busy)) / 1e6

    def _stalls(self, spans: Iterable[Span]) -> list[Span]:
        first, last = self._traced
        within = _union((max(start, first), min(end, last)) for start, end in spans)
        return _without(within, self._computing)


def _union(spans: Iterable[Span]) -> list[Span]:
    joined: list[Span] = []
    for start, end in sorted(span for span in spans if span[0] < span[1]):
        if joined and start <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
        else:
            joined.append((start, end))
    return joined


def _without(spans: Sequence[Span], holes: Sequence[Span]) -> list[Span]:
    """Subtract `holes` from `spans`. Both must be sorted and free of overlaps."""
    left, first = [], 0
    for start, end in spans:
        while first < len(holes) and holes[first][1] <= start:
            first += 1
        while first < len(holes) and holes[first][0] < end:
            left.append((start, holes[first][0]))
            start = holes[first][1]
            if start > end:  # This hole may reach into the next span too.
                break
            first += 1
        left.append((start, end))
    return [(start, end) for start, end in left if start < end]


def _length(spans: Iterable[Span]) -> float:
    return sum(end - start for start, end in spans)
