"""Ranks that stay alive from test to test, since starting them costs more than most tests do."""

import contextlib
import functools
import gc
import io
import multiprocessing
import os
import traceback
from dataclasses import dataclass

import torch

from dstrain.core.errors import UserError
from tests.rig.launch import free_port

TIMEOUT_SECONDS = 1400  # the first use of a kernel compiles it, beside another worker's tests


@dataclass
class Reply:
    value: object = None
    mistake: str | None = None  # the message of a UserError
    crash: str | None = None
    output: str = ""


# Ranks are forked from a process that has done these imports, which take longer than most tests.
multiprocessing.set_forkserver_preload(
    [
        *(
            "dstrain.workflows.finetune.run",
            "dstrain.workflows.trainer.trainer",
            "datasets",
            "peft",
            "pytest",
        ),
        *("torch._inductor.compile_fx", "transformers.models.llama.modeling_llama"),
    ]
)


class Pool:
    def __init__(self, size, start_method="forkserver", target=None):
        self.size, self._start_method, self._target = size, start_method, target or serve
        self.output = ""  # what all ranks printed during the last call
        self._workers = []

    def call(self, function, *args, **kwargs):
        """Each rank's result. A UserError must reach every rank alike, and is raised here."""
        if not self._workers:
            self._start()
        for _, pipe in self._workers:
            pipe.send((function, args, kwargs))
        replies = []
        for _, pipe in self._workers:
            reply = pipe.recv() if pipe.poll(TIMEOUT_SECONDS) else Reply(crash="a rank hangs")
            if reply.crash:
                self.close()
                raise AssertionError(f"{reply.output}\n{reply.crash}")
            replies.append(reply)
        self.output = "".join(reply.output for reply in replies)
        assert len({reply.mistake for reply in replies}) == 1, replies
        if replies[0].mistake:
            raise UserError(replies[0].mistake)
        return [reply.value for reply in replies]

    def close(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers = []

    def _start(self):
        context, port = multiprocessing.get_context(self._start_method), free_port()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(target=self._target, args=(rank, self.size, port, theirs))
            process.start()
            theirs.close()
            self._workers.append((process, ours))


def serve(rank, size, port, pipe):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    os.environ.update({name: str(value) for name, value in place.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    multiprocessing.set_start_method(None, force=True)  # as in a script that a launcher started
    with contextlib.suppress(ImportError):
        import cpuinfo

        # Each of DeepSpeed's CPU optimizers asks again, and an answer takes over a second.
        cpuinfo.get_cpu_info = functools.cache(cpuinfo.get_cpu_info)
    with contextlib.suppress(EOFError):
        while True:
            function, args, kwargs = pipe.recv()
            # DeepSpeed collects garbage many times as it starts; spare it the imported libraries.
            gc.collect()
            gc.freeze()
            reply, output = Reply(), io.StringIO()
            with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
                try:
                    reply.value = function(*args, **kwargs)
                except UserError as error:
                    reply.mistake = str(error)
                except Exception:
                    reply.crash = traceback.format_exc()
            reply.output = output.getvalue()
            pipe.send(reply)
