import functools
import itertools

import cloudpickle
import pytest

from tests.rig import modules


@pytest.fixture
def script(pools, tmp_path):
    """Run `function(options)` on a layout's ranks, and return rank 0's result."""
    folders = (tmp_path / f"run{number}" for number in itertools.count())

    def run(layout, function, **changes):
        options = modules.OPTIONS | {"output_dir": next(folders)} | layout.options | changes
        pool, call = pools[layout.ranks], cloudpickle.dumps(functools.partial(function, options))
        try:
            run.results = list(map(cloudpickle.loads, pool.call(modules.call_pickled, call)))
        finally:
            run.output = pool.output
        return run.results[0]

    return run
