import functools
import itertools
import os
import shutil
from pathlib import Path

import hypothesis
import pytest
import torch
import transformers

import dstrain
from dstrain.core.files import cache_folder
from dstrain.workflows.preflight import is_installed
from tests.rig import oracle, pairwise, tiny
from tests.rig.pool import Pool
from tests.rig.runs import SGD, SHARED, train_with

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
transformers.logging.disable_progress_bar()
torch.set_num_threads(1)  # more would spin beside the pools' ranks, and slow both
# Tests that need a GPU ask for it; the oracle's tolerances are those of the CPU.
_HAS_GPU = torch.cuda.device_count() > 0
_FIRST_GPU = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
os.environ["CUDA_VISIBLE_DEVICES"] = ""


@functools.cache
def _is_hub_reachable():
    from dstrain.workflows.finetune import demo

    return demo.is_model_available()


_NEEDS = {
    "bitsandbytes": (lambda: is_installed("bitsandbytes"), "bitsandbytes is not installed"),
    "chromium": (lambda: shutil.which("chromium"), "Chromium is not installed"),
    "deepspeed": (lambda: is_installed("deepspeed"), "DeepSpeed is not installed"),
    "gpu": (lambda: _HAS_GPU, "there is no CUDA device"),
    "hub": (_is_hub_reachable, "the Hugging Face hub cannot be reached"),
    "libaio": (Path("/usr/include/libaio.h").exists, "libaio-dev is not installed"),
    "xla": (lambda: is_installed("torch_xla"), "torch_xla is not installed"),
    "shared": (SHARED.is_dir, "../shared is not there"),
}


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, help="How many each damage test and each fuzzer tries.")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in pairwise.redundant(items):
        item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    for marker, (is_met, reason) in _NEEDS.items():
        if item.get_closest_marker(marker) and not is_met():
            pytest.skip(reason)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tokenised data is the test run's own. Compiled kernels are kept: they take minutes."""
    kernels = cache_folder() / "kernels"
    kernels.mkdir(parents=True, exist_ok=True)
    folder = tmp_path_factory.mktemp("cache")
    (folder / "kernels").symlink_to(kernels)
    os.environ["DSTRAIN_CACHE"] = str(folder)


@pytest.fixture
def with_gpus():
    """Variables for a process that is to see the first GPU."""
    return {"CUDA_VISIBLE_DEVICES": _FIRST_GPU}


@pytest.fixture(scope="session")
def pools(private_cache):
    pools = {size: Pool(size) for size in (1, 2, 3, 4)}
    yield pools
    for pool in pools.values():
        pool.close()


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def job(language_job):
    return language_job


@pytest.fixture(scope="session")
def language_job(model, tmp_path_factory):
    """Five steps over 23 rows: they cross an epoch's end, where a step has three examples.

    Adam divides by a gradient's size, so with its usual epsilon it would magnify the rounding in a
    gradient near 0 until that reached the tolerance.
    """
    rows = tiny.write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", tiny.pairs(23))
    return {
        "model_name_or_path": model,
        "dataset": rows,
        "shuffle": False,
        "precision": "fp32",
        "global_batch_size": 10,
        "max_steps": 5,
        "learning_rate": 1e-3,
        "weight_decay": 0.1,
        "adam_epsilon": 1e-4,
    }


@pytest.fixture(scope="session")
def sgd_job(language_job):
    """SGD shows every gradient as it is, where Adam would magnify the noise in those that are 0."""
    return language_job | SGD | {"max_steps": 4}


@pytest.fixture
def evaluate(pools):
    def run(layout, **options):
        first, *others = pools[layout.ranks].call(dstrain.evaluate, **options | layout.options)
        assert all(other == first for other in others)
        return first

    return run


@pytest.fixture
def predict(pools, tmp_path):
    def run(layout, **options):
        output = tmp_path / "predictions.jsonl"
        pools[layout.ranks].call(dstrain.predict, output=output, **options | layout.options)
        return oracle.read_rows(output)

    return run


@pytest.fixture
def train(pools, tmp_path):
    """Train on a layout's ranks, by default into a new folder. `train.output` is what they said."""
    folders = (tmp_path / f"run{number}" for number in itertools.count())

    def run(layout, options, faults=(), **changes):
        options = {"output_dir": next(folders)} | options | layout.options | changes
        pool = pools[layout.ranks]
        try:
            first, *others = pool.call(train_with, options, faults)
        finally:
            run.output = pool.output
        assert all(other == first for other in others)
        return first

    return run
