"""Folders that are already quantised, and bad input."""

import json
import sys

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import dstrain
from dstrain import UserError
from tests.rig import adapters, families, oracle, quantised, tiny
from tests.rig.adapters import CAUSAL, LORA, adapter_outcome
from tests.rig.quantised import FP4, INT8, NF4, rewrite
from tests.rig.runs import DDP1, DDP2, ZERO3, assert_same, on, outcome_of, shipped

pytestmark = pytest.mark.bitsandbytes
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
GPT2 = transformers.GPT2Config(
    vocab_size=101, n_embd=16, n_layer=1, n_head=2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0
)


def save_quantised(base, folder, options, **more):
    return quantised.save_with_tokenizer(
        quantised.load_quantised(base, options, **more), base, folder
    )


@on(DDP1, ZERO3)
@pytest.mark.parametrize(
    ("options", "config", "more"),
    [
        pytest.param(NF4, None, {"llm_int8_skip_modules": ["lm_head", "up_proj"]}, id="nf4"),
        pytest.param(FP4, GPT2, {"bnb_4bit_quant_storage": torch.bfloat16}, id="fp4-gpt2"),
        pytest.param(INT8, None, {}, id="int8"),
    ],
)
def test_a_bitsandbytes_folder_loads_as_it_is(
    train, sgd_job, tmp_path, layout, options, config, more
):
    base = tiny.save_model(tmp_path / "base", config)
    plain = quantised.save_dequantised(base, tmp_path / "plain", options, **more)
    job = (
        sgd_job
        | LORA
        | {"model_name_or_path": save_quantised(base, tmp_path / "q", options, **more)}
    )
    folder = train(layout, job).output_dir
    assert_same(adapter_outcome(folder), adapters.expected(train, job, plain))
    adapters.assert_merges(plain, folder)
    with pytest.raises(UserError, match="holds only quantised weights"):
        dstrain.export(folder, tmp_path / "original", merge=True, merge_into="original")
    dstrain.export(
        folder, tmp_path / "original", merge=True, merge_into="original", base_model=base
    )
    logits = adapters.load_adapter(base, folder).eval()(input_ids=adapters.TOKENS).logits
    merged = CAUSAL.from_pretrained(tmp_path / "original")
    torch.testing.assert_close(merged(adapters.TOKENS).logits, logits)


@pytest.mark.slow
def test_experts_that_were_quantised_one_by_one_keep_their_values(train, sgd_job, tmp_path):
    import bitsandbytes.functional as bnb

    base = families.save("qwen3_moe", tmp_path / "base", hidden_size=64, moe_intermediate_size=64)

    def quantise(key, weight):
        if key.endswith("_proj.weight"):
            codes, state = bnb.quantize_4bit(weight, compress_statistics=True, quant_type="nf4")
            return {key: codes} | {f"{key}.{k}": x for k, x in state.as_dict(packed=True).items()}
        return None

    def dequantise(key, weight):
        return key.endswith("_proj.weight") and {key: quantised.round_trip(weight, NF4)}

    folder = rewrite(base, tmp_path / "q", quantise, quantised.bnb_config(NF4).to_dict())
    plain, job = rewrite(base, tmp_path / "plain", dequantise, None), sgd_job | LORA
    run = train(DDP1, job, model_name_or_path=folder).output_dir
    wanted = train(DDP1, job, model_name_or_path=plain).output_dir
    assert_same(adapter_outcome(run), adapter_outcome(wanted))
    adapters.assert_merges(plain, run)


def test_an_adapter_that_peft_trained_on_such_a_folder_goes_on(train, sgd_job, tmp_path):
    base = tiny.save_model(
        tmp_path / "base", tiny.llama_config(hidden_size=40, intermediate_size=48)
    )
    plain = quantised.save_dequantised(base, tmp_path / "plain", NF4)
    network = CAUSAL.from_pretrained(save_quantised(base, tmp_path / "q", NF4))
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    network = peft.get_peft_model(quantised.in_training_precision(network), config)
    adapters.trained_by_peft(network, sgd_job | {"max_steps": 1})
    network.save_pretrained(adapter := tmp_path / "adapter")
    wanted = adapters.trained_by_peft(
        adapters.load_adapter(plain, adapter, is_trainable=True), sgd_job
    )
    assert_same(
        adapter_outcome(train(DDP2, sgd_job, model_name_or_path=adapter).output_dir), wanted
    )


def in_fp8(weight, block):
    """Return codes, a scale for each block (the last ones may be partial), and their product."""
    rows, columns = block
    scales = torch.empty(-(-len(weight) // rows), -(-weight.shape[1] // columns))
    codes, values = weight.to(torch.float8_e4m3fn), weight.clone()
    for i, j in torch.cartesian_prod(*map(torch.arange, scales.shape)).tolist():
        part = slice(i * rows, (i + 1) * rows), slice(j * columns, (j + 1) * columns)
        scales[i, j] = weight[part].abs().max() / 448
        codes[part] = (weight[part] / scales[i, j]).to(torch.float8_e4m3fn)
        values[part] = codes[part].float() * scales[i, j]
    return codes, scales, values


def in_mxfp4(*shape):
    """Return random blocks of [..., out, in], their exponents, and what they encode."""
    draw = torch.Generator().manual_seed(shape[-2])
    nibbles = torch.randint(16, shape, generator=draw)
    exponents = torch.randint(120, 123, (*shape[:-1], shape[-1] // 32), generator=draw)
    values = torch.cat([E2M1, -E2M1])[nibbles] * (exponents - 127.0).exp2().repeat_interleave(
        32, -1
    )
    return (nibbles[..., ::2] | nibbles[..., 1::2] << 4).byte(), exponents.byte(), values


def as_blockwise_fp8(key, weight):
    codes, scales, values = in_fp8(weight, (12, 20))
    return {key: codes, f"{key}_scale_inv": scales}, values


def as_rowwise_fp8(key, weight):
    codes, scales, values = in_fp8(weight, (1, weight.shape[1]))
    activations = {key.replace("weight", "input_scale"): torch.ones(1)}
    return {key: codes, f"{key}_scale": scales} | activations, values


def as_gpt_oss(key, weight):
    experts, inputs, outputs = weight.shape
    codes, exponents, values = in_mxfp4(experts, outputs, inputs)
    blocks = codes.view(experts, outputs, -1, 16)
    return {f"{key}_blocks": blocks, f"{key}_scales": exponents}, values.mT


def as_deepseek(key, weight):
    if ".experts." not in key:
        codes, scales, values = in_fp8(weight, (12, 20))
        return {key: codes, key.replace(".weight", ".scale"): scales}, values
    codes, exponents, values = in_mxfp4(*weight.shape)
    scales = exponents.view(torch.float8_e8m0fnu)
    return {key: codes.view(torch.int8), key.replace(".weight", ".scale"): scales}, values


BLOCKS = {"quant_method": "fp8", "weight_block_size": [12, 20]}
ROWS = {"quant_method": "compressed-tensors", "format": "float-quantized"}
WIDE = {"hidden_size": 32, "moe_intermediate_size": 32}
WIDE_GPT_OSS = {"hidden_size": 32, "intermediate_size": 64}
PUBLISHED = {
    "fp8": ("qwen3_moe", {}, "_proj.weight", as_blockwise_fp8, BLOCKS),
    "mxfp4": ("gpt_oss", WIDE_GPT_OSS, "_proj", as_gpt_oss, {"quant_method": "mxfp4"}),
    "fp8-rows": ("llama", {}, "_proj.weight", as_rowwise_fp8, ROWS),
    "fp8-fp4": ("qwen3_moe", WIDE, "_proj.weight", as_deepseek, BLOCKS),
}


def publish(kind, folder):
    """Return a model in this format, and a plain one with the same values."""
    family, sizes, ending, encode, config = PUBLISHED[kind]
    base = families.save(family, folder / "base", **sizes)
    return [
        rewrite(base, folder / "q", lambda k, x: k.endswith(ending) and encode(k, x)[0], config),
        rewrite(base, folder / "p", lambda k, x: k.endswith(ending) and {k: encode(k, x)[1]}, None),
    ]


@on(ZERO3)
@pytest.mark.parametrize(
    "kind",
    ["fp8", "mxfp4", *(pytest.param(one, marks=pytest.mark.slow) for one in list(PUBLISHED)[2:])],
)
def test_a_model_in_fp8_or_mxfp4_trains_dequantised(train, sgd_job, tmp_path, layout, kind):
    published, plain = publish(kind, tmp_path)
    run = train(layout, sgd_job, model_name_or_path=published, max_steps=2).output_dir
    assert train.output.count("dequantised as they load") == 1
    wanted = train(DDP1, sgd_job, model_name_or_path=plain, max_steps=2).output_dir
    assert_same(outcome_of(run), outcome_of(wanted))
    assert "quantization_config" not in json.loads((run / "config.json").read_text())
    keys = [load_file(one / "model.safetensors").keys() for one in (run, wanted)]
    assert keys[0] == keys[1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["fp8", "mxfp4"])
@pytest.mark.parametrize("options", [{}, NF4], ids=["lora", "qlora"])
def test_an_adapter_on_such_a_model_merges_and_checks(train, sgd_job, tmp_path, kind, options):
    published, plain = publish(kind, tmp_path)
    job = sgd_job | LORA | options | {"model_name_or_path": published}
    run = train(DDP2, job).output_dir
    wanted = train(DDP1, job, model_name_or_path=plain).output_dir
    assert_same(adapter_outcome(run), adapter_outcome(wanted))
    base = quantised.save_dequantised(plain, tmp_path / "nf4", NF4) if options else plain
    adapters.assert_merges(base, run)
    assert (result := dstrain.check(**job)).passed, result.failures


@pytest.mark.slow
def test_mxfp4_has_the_values_that_transformers_gives_it(evaluate, sgd_job, tmp_path):
    published, _ = publish("mxfp4", tmp_path)
    config = transformers.Mxfp4Config(dequantize=True)
    theirs = CAUSAL.from_pretrained(published, quantization_config=config, dtype=torch.float32)
    rows = oracle.read_examples(published, sgd_job["dataset"])
    scores = evaluate(
        DDP1, model_name_or_path=published, eval_dataset=sgd_job["dataset"], precision="fp32"
    )
    assert scores["eval_loss"] == pytest.approx(oracle.mean_loss(theirs, rows).item(), abs=1e-5)


@pytest.fixture
def no_weights(model, tmp_path):
    """Make a folder that has no weights, so that an error cannot come from loading them."""

    def make(quantization_config=None):
        folder = rewrite(model, tmp_path / "bare", lambda *_: None, quantization_config)
        (tmp_path / "bare/model.safetensors").unlink()
        return folder

    return make


BNB = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
NVME = {"device": "nvme", "nvme_path": "auto"}


@pytest.mark.parametrize(
    ("stored_as", "options", "message"),
    [
        (None, NF4, r"--load_in_4bit quantises the model.*\nPass --use_peft"),
        (None, INT8, r"--load_in_8bit quantises the model.*\nPass --use_peft"),
        (None, LORA | NF4 | INT8, "both given"),
        (None, LORA | INT8 | {"bnb_4bit_quant_type": "FP4"}, "--bnb_4bit_quant_type is for 4-bit"),
        (None, LORA | {"bnb_4bit_use_double_quant": False}, "--use_bnb_nested_quant is for 4-bit"),
        (BNB, {}, r"bare is quantised.*\nPass --use_peft"),
        (BNB, LORA | INT8, "already quantised to NF4, but --load_in_8bit is true"),
        (BNB, LORA | FP4, "already quantised to NF4, but --bnb_4bit_quant_type is fp4"),
        ({"quant_method": "gptq", "bits": 4}, LORA, r"with GPTQ.*\n.*--use_peft --load_in_4bit"),
        ({"quant_method": "awq"}, LORA | NF4, "quantised with AWQ"),
        (ROWS | {"format": "pack-quantized"}, LORA, "quantised with compressed-tensors"),
        pytest.param(
            None,
            LORA | NF4 | {"ds_config": shipped("zero3", offload_param=NVME)},
            "cannot apply offload_param to nvme to a quantised model",
            marks=pytest.mark.deepspeed,
        ),
    ],
)
def test_bad_input_is_refused_before_weights_load(
    sgd_job, no_weights, tmp_path, stored_as, options, message
):
    job = sgd_job | options | {"model_name_or_path": no_weights(stored_as)}
    with pytest.raises(UserError, match=message):
        dstrain.train(**job, output_dir=tmp_path / "out")


@pytest.mark.parametrize("options", [LORA | NF4, {"optim": "adamw_8bit"}], ids=["base", "optim"])
def test_a_missing_bitsandbytes_is_named(sgd_job, no_weights, tmp_path, monkeypatch, options):
    monkeypatch.setitem(sys.modules, "bitsandbytes.functional", None)
    job = sgd_job | options | {"model_name_or_path": no_weights(), "output_dir": tmp_path / "out"}
    with pytest.raises(
        UserError, match=r"needs bitsandbytes, which is not installed\n.*pip install"
    ):
        dstrain.train(**job)
