import re
import subprocess
import sys

import pytest

from tests.rig.runs import ROOT


@pytest.mark.deepspeed
@pytest.mark.slow
def test_a_run_killed_at_random_moments_ends_as_if_it_never_was():
    command = [sys.executable, "-m", "benchmarks.faults", "--kills", "7"]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert re.search(r"7 kills: .*\d in a save", ended.stdout), ended.stdout
