import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from dstrain.checkpoint.base import packing as packing_module
from dstrain.checkpoint.base.packing import Packing
from dstrain.config.options import RunConfig
from dstrain.config.quantisation import Quantisation
from dstrain.models.quantised import weight as quantised
from tests.rig.quantised import FP4, INT8, NF4, round_trip

pytestmark = pytest.mark.bitsandbytes


def packing_for(weight, options):
    return Packing(Quantisation.of_options(RunConfig(**options)), tuple(weight.shape))


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@settings(max_examples=40)
@given(st.sampled_from([NF4, FP4, INT8]), st.integers(1, 300), st.integers(1, 200), st.floats(0, 1))
def test_any_range_has_the_values_of_bitsandbytes(options, rows, columns, share):
    weight = random(rows, columns)
    packing, expected = packing_for(weight, options), round_trip(weight, options).flatten()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing_module, "_CHUNK", 1000)
        packed = packing.quantise(weight)
    start = int(share * (weight.numel() - 1))
    stop = start + 1 + (weight.numel() - start - 1) // 2
    assert packed.shape == (packing.nbytes,)
    torch.testing.assert_close(packing.dequantise(packed, torch.float32), expected)
    part = packing.dequantise(packed, torch.float32, start, stop)
    torch.testing.assert_close(part, expected[start:stop])


def test_neither_the_dtype_nor_the_threads_change_the_bytes():
    weight = random(4096, 1024).bfloat16()
    packing = packing_for(weight, NF4)
    alone = packing.quantise(weight.float())
    torch.set_num_threads(3)
    try:
        assert torch.equal(packing.quantise(weight), alone)
    finally:
        torch.set_num_threads(1)
    assert packing.nbytes * 8 / weight.numel() == pytest.approx(4.13, abs=0.01)


@pytest.mark.parametrize("autocast", [False, True])
def test_autograd_keeps_no_dequantised_weight(monkeypatch, autocast):
    layer, made = nn.Linear(70, 50).requires_grad_(False), []
    packing, values = packing_for(layer.weight, NF4), round_trip(layer.weight, NF4)
    packed = nn.Parameter(packing.quantise(layer.weight), requires_grad=False)
    quantised.install(layer, "weight", packing, packed, layer.weight)
    quantised.unregister(layer.requires_grad_(False))
    dequantise = Packing.dequantise

    def recording(*arguments):
        made.append(weakref.ref((result := dequantise(*arguments)).untyped_storage()))
        return result

    monkeypatch.setattr(Packing, "dequantise", recording)
    inputs = random(3, 70).requires_grad_()
    with torch.autocast("cpu", enabled=autocast):
        output = layer(inputs)
    assert [one() for one in made] == [None]
    output.sum().backward()
    assert len(made) == 2
    tolerance = {"atol": 0.02, "rtol": 0} if autocast else {}
    torch.testing.assert_close(inputs.grad, values.sum(0).expand(3, -1), **tolerance)
    assert [name for name, _ in layer.named_parameters()] == ["bias", "weight_quantised"]
