"""The configs of twenty public projects."""

import pytest

from dstrain import UserError
from tests.rig import families, oracle
from tests.rig.plans import parse_with_deepspeed, plan
from tests.rig.runs import DDP2, SHARED, assert_same, fp16_allowed, metrics, outcome_of

pytestmark = [pytest.mark.shared, pytest.mark.deepspeed]

REFUSED = {
    "deepspeedai__DeepSpeed__deepspeed_bsz24_fp16_eigenvalue_quantize_config": (
        "eigenvalue is switched on"
    ),
    "microsoft__DeepSpeedExamples__ds_config_TEMPLATE": (
        "train_micro_batch_size_per_gpu is .BATCH_SIZE"
    ),
    "microsoft__DeepSpeedExamples__ds_zero_stage_infinity_config": (
        "did you mean zero_optimization.stage3_param_persistence_threshold"
    ),
}
NEED_ANOTHER_MACHINE = {
    "LLaVA-VL__LLaVA-NeXT__zero3pp": "zero_quantized_weights .* only on CUDA",
    "microsoft__DeepSpeedExamples__ds_config_nvme": "/mnt/nvme0 does not exist",
}
SPLITS_LAYERS = "hiyouga__LLaMA-Factory__ds_z2_autotp_config"
FILES = {file.stem: file for file in sorted(SHARED.glob("ds_configs/*.json"))}


def test_seventeen_are_left():
    assert len(FILES.keys() - REFUSED.keys()) == 17


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_key(name):
    with pytest.raises(UserError, match=REFUSED[name]):
        plan(FILES[name])


@pytest.mark.parametrize("name", sorted(FILES.keys() - {*REFUSED, SPLITS_LAYERS}))
def test_the_rest_resolve_and_train(train, pools, job, name):
    resolved = plan(FILES[name])
    assert pools[2].call(parse_with_deepspeed, resolved.ds_config) == [resolved.batch.capacity] * 2
    options = {key: job[key] for key in ("model_name_or_path", "dataset")}
    options |= {"ds_config": FILES[name], "max_steps": 2}
    if name in NEED_ANOTHER_MACHINE:
        with pytest.raises(UserError, match=NEED_ANOTHER_MACHINE[name]):
            train(DDP2, options, [fp16_allowed])
    else:
        lines = metrics(train(DDP2, options, [fp16_allowed]).output_dir)
        assert [(line["step"], line["grad_norm"] > 0) for line in lines] == [(1, True), (2, True)]


def test_a_config_may_ask_for_tensor_parallelism(train, job, tmp_path):
    job = job | {"model_name_or_path": families.save("llama", tmp_path / "model"), "max_steps": 2}
    run = train(DDP2, job, ds_config=FILES[SPLITS_LAYERS])
    assert "tensor parallel x 2" in train.output
    assert_same(outcome_of(run.output_dir), oracle.train(**job))
