"""Merges the ranks' traces into one Perfetto file, with a process and memory curve per rank."""

import gzip
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from dstrain.core.distributed.ranks import Ranks
from dstrain.core.errors import UserError
from dstrain.workflows.profile.operators import MEMORY, allocations
from dstrain.workflows.profile.timeline import Event

MOST_RANKS = 8  # Perfetto must fit the trace in a browser's memory.
_OPENING = b'{"traceEvents": [\n'
_CURVE_LEVELS = 200
_PROCESSES_PER_RANK = 100


def check_writable(path: Path) -> None:
    """Refuse a path that cannot be written, or that holds anything but an earlier trace."""
    parent = next(filter(Path.exists, path.resolve().parents))
    if path.is_dir() or not parent.is_dir() or not os.access(parent, os.W_OK):
        raise UserError(f"cannot write a trace to {path}\nGive --trace the name of a new file.")
    if path.is_file() and path.stat().st_size and not _is_trace(path):
        raise UserError(f"{path} exists, and is not a trace\nGive --trace another name.")


def write_trace(path: Path, events: Sequence[Event], ranks: Ranks) -> None:
    own = _of_rank(events, ranks) if ranks.rank < MOST_RANKS else ()
    text = ",\n".join(json.dumps(event, separators=(",", ":")) for event in own)
    parts = ranks.gather_objects(gzip.compress(text.encode(), compresslevel=1))[:MOST_RANKS]

    def write() -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with gzip.open(path, "wb", 1) if path.suffix == ".gz" else path.open("wb") as file:
                for rank, part in enumerate(parts):
                    file.write((b",\n" if rank else _OPENING) + gzip.decompress(part))
                file.write(b"\n]}\n")
        except OSError as error:
            raise UserError(
                f"cannot write {path}: {error.strerror}\nFree some space, or give another --trace."
            ) from None

    ranks.on_main(write)


def _is_trace(path: Path) -> bool:
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            return bool(file.read(len(_OPENING)) == _OPENING)
    except (OSError, EOFError):
        return False


def _of_rank(events: Sequence[Event], ranks: Ranks) -> Iterator[Event]:
    """Yield this rank's events, with process and flow ids made unique across machines."""
    host, first = os.getpid(), (ranks.rank + 1) * _PROCESSES_PER_RANK
    processes = {host: first}
    for event in events:
        is_kept = event.get("ph") in ("X", "s", "f") or event.get("name") == "thread_name"
        if is_kept and isinstance(event.get("pid"), int) and event["name"] != MEMORY:
            pid = processes.setdefault(event["pid"], first + len(processes))
            flow = {"id": event["id"] * MOST_RANKS + ranks.rank} if "id" in event else {}
            yield event | {"pid": pid} | flow
    for own, pid in processes.items():
        name = f"rank {ranks.rank}" + ("" if own == host else f", GPU {own}")
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}

    changes = allocations(events, ranks.device.type)
    totals = list(itertools.accumulate(change["args"]["Bytes"] for change in changes))
    shown, grain = 0, max(totals, default=0) / _CURVE_LEVELS
    for change, total in zip(changes, totals, strict=True):
        if abs(total - shown) > grain:
            shown, point = total, {"ts": change["ts"], "args": {"bytes": total}}
            yield {"ph": "C", "name": "memory above the start", "pid": first} | point
