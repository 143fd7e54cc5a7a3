"""Encode rows on several cores, in order, with a bounded number of them in memory."""

import itertools
import multiprocessing
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor

from dstrain.data.encoders.base import Encoded, Encoder
from dstrain.data.rows import Row

_CHUNK_ROWS = 500
_CHUNKS_WORTH_A_POOL = 8
_CHUNK_BYTES = 2**20
_worker_encoder: Encoder


def encode_in_parallel(rows: Iterable[Row], encoder: Encoder, workers: int) -> Iterator[Encoded]:
    chunks = in_chunks(rows, _CHUNK_ROWS, _CHUNK_BYTES)
    yield from map(encoder.encode, itertools.islice(chunks, _CHUNKS_WORTH_A_POOL))
    # Only a fork starts a worker without running the user's script again.
    if workers == 1 or sys.platform != "linux":
        yield from map(encoder.encode, chunks)
        return
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(workers, context, _start_worker, (encoder, os.getpid())) as pool:
        pending: deque[Future[Encoded]] = deque()
        for chunk in chunks:
            pending.append(pool.submit(_encode, chunk))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def in_chunks(rows: Iterable[Row], most_rows: int, most_bytes: int) -> Iterator[list[Row]]:
    """Yield the rows in chunks. The byte limit applies only to formats that bookmark bytes."""
    chunk: list[Row] = []
    for row in rows:
        chunk.append(row)
        if len(chunk) == most_rows or abs(row.after.byte - chunk[0].after.byte) >= most_bytes:
            yield chunk
            chunk = []
    if chunk:
        yield chunk


def _start_worker(encoder: Encoder, parent: int) -> None:
    global _worker_encoder
    _worker_encoder = encoder
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if torch := sys.modules.get("torch"):  # An image processor would hang on a forked thread pool.
        torch.set_num_threads(1)
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()


def _exit_with(parent: int) -> None:
    """Exit when the parent dies. An orphan would hold the parent's locks and sockets for ever."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _encode(rows: list[Row]) -> Encoded:
    return _worker_encoder.encode(rows)
