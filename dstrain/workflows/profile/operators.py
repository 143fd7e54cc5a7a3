"""Computes each operator's self time and memory from a trace, excluding the operators it calls."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from dstrain.workflows.profile.timeline import ON_DEVICE, Event, is_collective

MEMORY = "[memory]"
_DEVICE_TYPES = {"cpu": 0, "cuda": 1}
# These allocate on behalf of their caller, so the memory is attributed to the caller.
_ALLOCATORS = ("aten::empty", "aten::new_empty", "aten::resize_")
_UNNAMED = "(outside any operator)"


@dataclass(frozen=True)
class Operator:
    """Holds one operator's cost in one step."""

    name: str
    calls: float
    seconds: float
    allocated_bytes: int
    bytes_at_peak: int  # how much of its allocations was still live at the step's peak


def allocations(events: Sequence[Event], device_type: str) -> list[Event]:
    """Return the device's allocation and free events in time order."""
    changes = (event for event in events if event.get("name") == MEMORY)
    own = (event for event in changes if event["args"]["Device Type"] == _DEVICE_TYPES[device_type])
    return sorted(own, key=lambda event: event["ts"])


def operators(events: Sequence[Event], device_type: str, steps: int) -> list[Operator]:
    """Return each operator's cost per step, slowest first."""
    calls = [event for event in events if event.get("cat") == "cpu_op"]
    changes = allocations(events, device_type)
    microseconds, owners = _unnest(calls, changes)
    if device_type == "cuda":
        microseconds = _kernel_times(events, calls)
    allocated, held = _memory(changes, owners)
    counts = Counter(call["name"] for call in calls)
    seconds = defaultdict(float, {name: us / steps / 1e6 for name, us in microseconds.items()})
    found = [
        Operator(name, counts[name] / steps, seconds[name], allocated[name] // steps, held[name])
        for name in sorted({*counts, *microseconds, *allocated})
        if not name.startswith("c10d::")  # Communication is reported separately.
    ]
    return sorted(found, key=lambda operator: -operator.seconds)


def _unnest(calls: list[Event], changes: list[Event]) -> tuple[dict[str, float], dict[int, str]]:
    """Return each operator's self time, and the operator behind each allocation, by its id."""
    own: dict[str, float] = defaultdict(float)
    owners: dict[int, str] = {}
    stacks: dict[object, list[Event]] = defaultdict(list)
    for event in sorted(calls + changes, key=lambda event: (event["ts"], -event.get("dur", 0))):
        stack = stacks[event["tid"]]
        while stack and stack[-1]["ts"] + stack[-1]["dur"] <= event["ts"]:
            stack.pop()
        if event["name"] == MEMORY:
            names = (call["name"] for call in reversed(stack))
            owners[id(event)] = next((n for n in names if not n.startswith(_ALLOCATORS)), _UNNAMED)
            continue
        own[event["name"]] += event["dur"]
        if stack:
            own[stack[-1]["name"]] -= event["dur"]
        stack.append(event)
    return own, owners


def _kernel_times(events: Sequence[Event], calls: list[Event]) -> dict[str, float]:
    """Return kernel time by launching operator, or by the kernel's name if it has none."""
    launchers = {call["args"].get("External id"): call["name"] for call in calls}
    launchers.pop(None, None)
    times: dict[str, float] = defaultdict(float)
    for event in events:
        if event.get("cat") in ON_DEVICE and not is_collective(event):
            name = launchers.get(event["args"].get("External id")) or event["name"]
            times[name] += event["dur"]
    return times


def _memory(changes: list[Event], owners: dict[int, str]) -> tuple[Counter[str], Counter[str]]:
    totals = list(itertools.accumulate(change["args"]["Bytes"] for change in changes))
    peak = max(range(len(totals)), key=totals.__getitem__, default=-1)
    allocated: Counter[str] = Counter()
    held: Counter[str] = Counter()
    live: dict[int, Event] = {}
    for index, change in enumerate(changes):
        address, size = change["args"]["Addr"], change["args"]["Bytes"]
        if size > 0:
            allocated[owners[id(change)]] += size
            live[address] = change
        else:
            live.pop(address, None)
        if index == peak:
            for block in live.values():
                held[owners[id(block)]] += block["args"]["Bytes"]
    return allocated, held
