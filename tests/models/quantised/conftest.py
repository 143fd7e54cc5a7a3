import pytest

from tests.rig import quantised
from tests.rig.adapters import LORA


@pytest.fixture(scope="session")
def job(sgd_job):
    return sgd_job | LORA | quantised.NF4


@pytest.fixture(scope="session")
def plain(model, tmp_path_factory):
    """The model, with the values that NF4 gives its weights."""
    return quantised.save_dequantised(model, tmp_path_factory.mktemp("plain"), quantised.NF4)
