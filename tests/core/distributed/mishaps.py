"""A rank of a job in which something happens to one rank: `mishaps.py MISHAP VICTIM`."""

import os
import signal
import sys
import time

import torch.distributed as dist

from dstrain import RunConfig, UserError
from dstrain.core.distributed.failure import propagate_errors
from dstrain.core.distributed.ranks import join, join_as_asked

TIMEOUT = 10
MISHAPS = {
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "frozen": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "stuck": lambda: time.sleep(3600),
    "slow": lambda: time.sleep(TIMEOUT + 4),
    "exits": sys.exit,
    "raises": lambda: 1 / 0,
}


def main(mishap, victim, wait):
    join()  # with the default time-out, since a busy machine starts ranks far apart
    ranks = join_as_asked(RunConfig(ddp_timeout=TIMEOUT))
    group = dist.new_group()  # as DeepSpeed makes one, with torch's default time-out
    happen = MISHAPS[mishap] if ranks.rank == int(victim) else lambda: None
    with propagate_errors(ranks):
        ranks.barrier()  # The watchdog ends only ranks that have entered this block.
        if wait == "untimed":
            with ranks.sync_errors():
                happen()
        else:
            happen()
        if wait == "deaf":  # as in a collective of nccl, which closing connections does not end
            time.sleep(3600)
        dist.barrier(group)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except UserError as error:
        sys.exit(f"raised: {error}")
