"""The real wandb client, kept on this machine, and reading back what it recorded."""

import contextlib
import json
import os
import socket
from unittest import mock

import pytest


def with_time_to_close():
    """An interrupted run hurries its trackers, which a busy machine cannot keep up with."""
    return mock.patch("dstrain.loop.trackers.relay._SECONDS_TO_CLOSE_IN_A_HURRY", 300)


@contextlib.contextmanager
def private_wandb(home, **variables):
    """No credentials, and for a server a socket of the test's, which nothing may connect to."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        kept = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
        address = f"http://127.0.0.1:{server.getsockname()[1]}"
        private = {
            "NETRC": f"{home}/none",
            "WANDB_BASE_URL": address,
            "WANDB_ERROR_REPORTING": "false",
            # Its look at the machine asks the cloud's metadata service.
            "WANDB__DISABLE_STATS": "true",
            "WANDB__DISABLE_MACHINE_INFO": "true",
            "WANDB__STATS_COREWEAVE_METADATA_BASE_URL": address,
            **{f"WANDB_{kind}_DIR": str(home) for kind in ("CONFIG", "CACHE", "DATA")},
        }
        with mock.patch.dict(os.environ, kept | private | variables, clear=True):
            import wandb

            try:
                yield
            finally:
                wandb.teardown()  # it reads its variables once
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def wandb_records(folder, kind):
    """Those of one kind, such as "run" or "history", from all offline runs in their order."""
    from wandb.proto.wandb_internal_pb2 import Record

    files = sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime)
    records = (Record.FromString(entry) for file in files for entry in _entries(file.read_bytes()))
    return [getattr(record, kind) for record in records if record.HasField(kind)]


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _entries(content):
    # A .wandb file is a LevelDB log: blocks of 32 KB, in which each part has a 7-byte header.
    position, pending = 7, b""
    while position + 7 <= len(content):
        if (left := -position % 2**15) and left < 7:
            position += left
            continue
        length = int.from_bytes(content[position + 4 : position + 6], "little")
        pending += content[position + 7 : position + 7 + length]
        if content[position + 6] in (1, 4):  # a whole entry, or the last part of one
            yield pending
            pending = b""
        position += 7 + length
