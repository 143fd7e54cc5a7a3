"""Operations are counted as torch counts them, less what the result does not need."""

import numpy as np
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from dstrain.core.distributed.peak_flops import listed_flops
from dstrain.data.examples import Example, Labelled, Seq2SeqExample
from dstrain.models.flops import ClassifierFlops, DecoderFlops, Seq2SeqFlops
from tests.models.test_paths import FAMILIES
from tests.rig import families, tiny
from tests.rig.runs import DDP1, DDP2, metrics

TOKENS = np.arange(1, 13, dtype=np.int32)
ROW = torch.from_numpy(TOKENS).long()[None]


def build(auto, config):
    return getattr(transformers, f"AutoModelFor{auto}").from_config(
        config, attn_implementation="eager"
    )


def torchs_count(model, **inputs):
    with FlopCounterMode(display=False) as counter:
        model(**inputs).logits.sum().backward()
    return counter.get_total_flops()


def test_a_decoder_leaves_out_masked_scores_and_the_position_with_no_target():
    model = build("CausalLM", tiny.llama_config())
    masked = 2 * 12 * (5 * 8) * (12 * 11 // 2)
    last_position = 6 * (101 * 35 + 3 * 35 * 47)
    expected = torchs_count(model, input_ids=ROW) - masked - last_position
    assert DecoderFlops(model)([Example.of(TOKENS, 0)]) == pytest.approx(expected, rel=1e-3)


def test_a_frozen_weight_takes_two_thirds():
    model = build("CausalLM", tiny.llama_config())
    attention, example = 2 * 12 * (5 * 8) * (12 * 13 // 2), Example.of(TOKENS, 0)
    trained = DecoderFlops(model)([example]) - attention
    assert DecoderFlops(model.requires_grad_(False))([example]) - attention == trained * 2 / 3


def test_a_shared_prefix_counts_once():
    count = DecoderFlops(build("CausalLM", tiny.llama_config()))
    prefix, full = Example.of(TOKENS[:8], 8), Example.of(TOKENS, 9)
    other = Example.of([*TOKENS[:8], 50, 51, 52, 53], 9)
    assert count([full, other]) == 2 * count([full]) - count([prefix])


def test_only_the_chosen_experts_count():
    def count(experts):
        sizes = FAMILIES["mixtral"][0] | {"num_local_experts": experts}
        model = build("CausalLM", transformers.MixtralConfig(**sizes))
        return DecoderFlops(model)([Example.of(TOKENS, 0)])

    wider_routers = 2 * 12 * 6 * (6 - 3) * 32
    assert count(6) - count(3) == pytest.approx(wider_routers)


def test_a_chunked_layer_sees_only_its_own_chunk():
    def count(chunk):
        model = families.build("llama4_text", attention_chunk_size=chunk)
        return DecoderFlops(model)([Example.of(TOKENS, 0)])

    assert count(12) - count(6) == 12 * (4 * 16) * (6 * 6)


def test_layers_may_differ_in_their_heads():
    def count(width):
        model = families.build("gemma4_unified_text", global_head_dim=width)
        return DecoderFlops(model)([Example.of(TOKENS, 0)])

    in_matrices, in_attention = 12 * 6 * 32 * (4 + 1 + 4), 12 * 4 * (12 * 13 // 2)
    assert count(24) - count(16) == 8 * (in_matrices + in_attention)


def test_an_encoder():
    model = build("SequenceClassification", tiny.bert_config())
    head = 6 * (35 * 35 + 35 * 2)
    counted = ClassifierFlops(model, is_causal=False)([Labelled(TOKENS, TOKENS[:0], "")])
    assert counted == torchs_count(model, input_ids=ROW) - head


def test_an_encoder_and_a_decoder():
    model = build("Seq2SeqLM", tiny.t5_config())
    masked = 2 * 12 * (3 * 8) * (5 * 4 // 2)
    expected = torchs_count(model, input_ids=ROW, decoder_input_ids=ROW[:, :5]) - masked
    assert Seq2SeqFlops(model)([Seq2SeqExample(TOKENS, TOKENS[:5])]) == expected


def test_a_run_logs_the_operations_of_all_ranks(train, job):
    def flops_a_token(layout):
        lines = metrics(train(layout, job, max_steps=2).output_dir)
        assert all(line["utilisation"] > 0 for line in lines)
        return [line["model_flops_per_second"] / line["tokens_per_second"] for line in lines]

    assert flops_a_token(DDP2) == pytest.approx(flops_a_token(DDP1))


@pytest.mark.parametrize(
    ("name", "precision", "tf32", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", "bf16", False, 989),
        ("NVIDIA H100 PCIe", "fp32", True, 378),
        ("NVIDIA A100-SXM4-80GB", "fp32", False, 19.5),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", "bf16", False, None),
        ("NVIDIA RTX A1000", "bf16", False, None),
    ],
)
def test_a_known_gpu_has_its_listed_peak(name, precision, tf32, teraflops):
    assert listed_flops(name, precision, tf32) == (teraflops and teraflops * 1e12)
