"""The tuned path gives each model's own loss and gradients, or the probe finds that it does not."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import torch
import transformers

from dstrain import UserError
from dstrain.data.examples import Example
from dstrain.models import head
from dstrain.models.packed_sequences import PackedSequences
from dstrain.models.paths import ForwardPath
from dstrain.models.router_loss import has_router_loss
from tests.rig import families, oracle, tiny
from tests.rig.runs import DDP1, DDP2, SGD, ZERO3, assert_same, on, outcome_of

COMMON = {
    "vocab_size": 101,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "initializer_range": 0.1,
    "pad_token_id": None,
}
ATTENTION = COMMON | {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 48}
NO_DROPOUT = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)
PACKED, PADDED, FULL = "packed, chunked loss", "padded, chunked loss", "padded, full logits"
FAMILIES = {
    "gpt2": (COMMON | NO_DROPOUT | {"n_head": 4}, PACKED),
    "qwen3": (ATTENTION | {"head_dim": 8}, PACKED),
    "mistral": (ATTENTION | {"sliding_window": 16}, PACKED),
    "gemma3_text": (
        ATTENTION
        | {
            "head_dim": 8,
            "sliding_window": 16,
            "layer_types": ["sliding_attention", "full_attention"],
        },
        PACKED,
    ),
    "llama": (ATTENTION, PACKED),
    "smollm3": (ATTENTION, PACKED),
    "phi": (ATTENTION, PACKED),
    "phi3": (ATTENTION, PACKED),
    "gpt_neox": (COMMON | {"num_attention_heads": 4, "intermediate_size": 48}, PACKED),
    "olmo2": (ATTENTION, PACKED),
    "opt": (COMMON | {"num_attention_heads": 4, "ffn_dim": 48, "dropout": 0.0}, PACKED),
    "qwen3_moe": (
        ATTENTION | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
        PACKED,
    ),
    "cohere": (ATTENTION, PACKED),
    "granite": (ATTENTION | {"logits_scaling": 4.0}, PACKED),
    "mixtral": (ATTENTION | {"num_local_experts": 3, "router_aux_loss_coef": 0.5}, PACKED),
    "gemma2": (ATTENTION | {"head_dim": 8, "final_logit_softcapping": 2.0}, PACKED),
    "bloom": (COMMON | {"n_head": 4}, PADDED),
    "mamba": (COMMON | {"state_size": 4}, PACKED),
    "lfm2": (ATTENTION | {"layer_types": ["conv", "full_attention"]}, PACKED),
    "hyperclovax": (ATTENTION | {"logits_scaling": 4.0}, FULL),
}


def family_job(job, tmp_path, family):
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family][0])
    changes = SGD | {"max_steps": 2}
    return job | changes | {"model_name_or_path": tiny.save_model(tmp_path / family, config)}


def own_loss(network, examples):
    """The model's own loss on each example alone, with the router auxiliary loss in it."""
    extra = {"output_router_logits": True} if hasattr(network, "num_experts") else {}
    total = 0
    for tokens, start in examples:
        labels = tokens.masked_fill(torch.arange(len(tokens)) < start, -100)
        total += network(tokens[None], labels=labels[None], **extra).loss * (len(tokens) - start)
    return total / sum(len(tokens) - start for tokens, start in examples)


def check_family(train, job, layout, path):
    run = train(layout, job)
    assert f"Forward    {path}" in train.output
    assert train.output.count("takes a slower path") == (path != PACKED)
    assert "goes without" not in train.output
    expected = oracle.train(**job, make_optimizer=torch.optim.SGD, loss_of=own_loss)
    assert_same(outcome_of(run.output_dir), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_the_oracle_on_the_path_that_it_announces(train, job, tmp_path, family):
    check_family(train, family_job(job, tmp_path, family), DDP1, FAMILIES[family][1])


@on(ZERO3)
@pytest.mark.parametrize("family", ["gpt2", "mixtral", "bloom", "hyperclovax"])
def test_zero3_goes_on_after_a_path_has_failed(train, job, tmp_path, layout, family):
    check_family(train, family_job(job, tmp_path, family), layout, FAMILIES[family][1])


@on(DDP1, ZERO3)
@pytest.mark.parametrize("family", ["mistral", "gpt2"])
def test_a_shared_prefix_gives_the_same_gradients(train, job, tmp_path, layout, family):
    """The prefix runs into the completions, so some of its tokens are targets of every row."""
    rows = [
        {"prompt": "w1 w2 w3 w4 w5", "completion": " w6 w7" + row["completion"]}
        for row in tiny.pairs(23)
    ]
    job = job | {"dataset": tiny.write_rows(tmp_path / "rows.jsonl", rows)}
    check_family(train, family_job(job, tmp_path, family), layout, PACKED)


def test_a_long_example_leaves_its_neighbours_their_rotary_frequencies(train, job, tmp_path):
    factors = {"short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    config = transformers.Phi3Config(
        **ATTENTION,
        max_position_embeddings=128,
        original_max_position_embeddings=24,
        rope_parameters={"rope_type": "longrope", "rope_theta": 1e4, **factors},
    )
    job = family_job(job, tmp_path, "phi3")
    job |= {"model_name_or_path": tiny.save_model(tmp_path / "long", config)}
    check_family(train, job, DDP1, PACKED)


@on(DDP2, ZERO3)
def test_a_multimodal_model_trains_its_text_model_and_exports_it_all(train, job, tmp_path, layout):
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    config = transformers.Gemma3Config(
        text_config=FAMILIES["gemma3_text"][0],
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
    )
    job = job | {"model_name_or_path": tiny.save_model(tmp_path / "m", config), "max_steps": 2}
    actual = outcome_of(train(layout, job, optim="sgd", adam_epsilon=None).output_dir)
    assert_same(actual, oracle.train(**job, make_optimizer=torch.optim.SGD))


def test_a_shared_prefix_is_laid_out_once():
    path = ForwardPath(packed=True, chunked_head=True, own_attention="sdpa")
    batch = path.collate([example(1, 2, 3, 4, 5), example(1, 2, 3, 4, 6, 7)], torch.device("cpu"))
    assert batch.inputs["input_ids"].tolist() == [[1, 2, 3, 4, 5, 6, 7]]
    assert batch.inputs["position_ids"].tolist() == [[0, 1, 2, 3, 4, 4, 5]]
    assert batch.predictors.tolist() == [0, 1, 2, 3, 0, 1, 2, 3, 5]


def test_each_group_of_examples_shares_its_own_prefix():
    path = ForwardPath(packed=True, chunked_head=True, own_attention="sdpa")
    rows = [(1, 1, 1, 1, 5), (2, 2, 2, 2, 6), (1, 1, 1, 1, 7), (2, 2, 2, 2, 8)]
    batch = path.collate([example(*row) for row in rows], torch.device("cpu"))
    assert batch.inputs["input_ids"].tolist() == [[1, 1, 1, 1, 5, 7, 2, 2, 2, 2, 6, 8]]
    assert [tuple(batch.inputs["input_ids"][0, own].tolist()) for own in batch.places] == rows


@contextlib.contextmanager
def one_mask_for_the_whole_pack():
    collate = ForwardPath.collate

    def leaky(self, examples, device):
        batch = collate(self, examples, device)
        if self.packed:
            batch.inputs["documents"] = PackedSequences(
                [sum(batch.inputs["documents"].lengths)], [0]
            )
        return batch

    with mock.patch.object(ForwardPath, "collate", leaky):
        yield


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_probe_catches_attention_that_leaks(train, job, precision):
    train(DDP1, job, [one_mask_for_the_whole_pack], precision=precision, max_steps=1)
    assert f"slower path ({PADDED}): packed examples would see each other" in train.output


@contextlib.contextmanager
def packing_that_raises():
    with mock.patch.object(PackedSequences, "blocks", side_effect=TypeError("an internal detail")):
        yield


def test_an_exception_in_the_probe_goes_to_the_log_and_not_to_the_user(train, job):
    folder = train(DDP1, job, [packing_that_raises], max_steps=1).output_dir
    assert f"({PADDED}): its code in transformers cannot run packed examples" in train.output
    assert "internal detail" not in train.output
    assert any("TypeError: an internal detail" in log.read_text() for log in folder.rglob("*.log"))


@pytest.mark.parametrize(
    ("family", "changes", "expected"),
    [
        ("granitemoehybrid-dense", {}, False),
        ("jamba", {"num_experts": 1, "num_experts_per_tok": 1}, False),
        ("qwen3_moe", {"mlp_only_layers": [0, 1]}, False),
        ("qwen3_next", {"num_experts": 0}, False),
        ("qwen3_moe", {"mlp_only_layers": [0]}, True),
        ("granitemoehybrid", {}, True),
    ],
)
def test_only_a_model_with_experts_has_a_router_loss(family, changes, expected):
    assert has_router_loss(families.build(family, **changes)) == expected


def test_a_model_that_sees_the_future_is_refused(train, job, tmp_path):
    config = transformers.BertConfig(**COMMON, num_attention_heads=4, intermediate_size=48)
    with pytest.raises(UserError, match="not a causal language model"):
        train(DDP1, job, model_name_or_path=tiny.save_model(tmp_path / "bert", config))


def example(*tokens):
    return Example(np.array(tokens, np.int32), np.array(tokens, np.int32))


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_packed_example_has_the_losses_that_it_has_alone(attention):
    model = transformers.AutoModelForCausalLM.from_config(
        tiny.llama_config(), attn_implementation=attention
    )
    second = example(5, 6, 7, 8)
    logits = model(torch.tensor([[5, 6, 7, 8]])).logits[0, :-1]
    alone = torch.nn.functional.cross_entropy(logits, torch.tensor([6, 7, 8]), reduction="none")
    path = ForwardPath(packed=True, chunked_head=True, own_attention=attention)
    path.install(model)
    for first in (example(1, 2, 3), example(4, 4, 4)):
        batch = path.collate([first, second], torch.device("cpu"))
        assert batch.predictors.tolist() == [0, 1, 3, 4, 5]  # the first never predicts the second
        torch.testing.assert_close(path.losses(model, batch).cross_entropy[2:], alone)


@pytest.mark.parametrize("rule", [head.LogitRule(), head.LogitRule(0.5, 2.0)], ids=str)
@pytest.mark.parametrize("targets", [0, 1, 11])
def test_the_chunked_loss_has_the_plain_gradients(monkeypatch, rule, targets):
    monkeypatch.setitem(head.CHUNK_ELEMENTS, "cpu", 4 * 13)
    monkeypatch.setattr(head, "_CACHED_WORDS", 5)
    torch.manual_seed(0)
    linear, hidden = torch.nn.Linear(6, 13), torch.randn(targets, 6, requires_grad=True)
    labels, inputs = torch.randint(13, (targets,)), (hidden, linear.weight, linear.bias)
    head.install_chunked_cross_entropy(linear, rule)
    logits = linear(hidden) * rule.scale
    capped = rule.soft_cap * torch.tanh(logits / rule.soft_cap) if rule.soft_cap else logits
    expected = torch.nn.functional.cross_entropy(capped, labels, reduction="sum")
    actual, hits = linear(hidden, labels)
    assert hits == (logits.argmax(1) == labels).sum()
    torch.testing.assert_close(actual, expected)
    # A factor applied after the forward pass, as every loss scale is, must reach the weight too.
    torch.testing.assert_close(
        *(torch.autograd.grad(loss * 0.37, inputs) for loss in (actual, expected))
    )


def test_a_heads_gradient_may_be_beyond_fp16():
    linear = torch.nn.Linear(1, 2, bias=False)
    linear.weight.data.zero_()
    head.install_chunked_cross_entropy(linear, head.LogitRule())
    with torch.autocast("cpu", torch.float16):
        linear(torch.full((600, 1), 256.0), torch.zeros(600, dtype=torch.int64))[0].backward()
    assert linear.weight.grad.flatten().tolist() == [-300 * 256, 300 * 256]


@pytest.mark.parametrize("is_frozen", [False, True])
def test_each_tokens_loss_can_have_a_weight_of_its_own(monkeypatch, is_frozen):
    monkeypatch.setitem(head.CHUNK_ELEMENTS, "cpu", 4 * 13)
    monkeypatch.setattr(head, "_CACHED_WORDS", 5)
    torch.manual_seed(0)
    linear = torch.nn.Linear(6, 13).requires_grad_(not is_frozen)
    hidden, labels, weights = (
        torch.randn(11, 6, requires_grad=True),
        torch.arange(11),
        torch.randn(11),
    )
    head.install_chunked_cross_entropy(linear, head.LogitRule())
    inputs = [hidden] if is_frozen else [hidden, *linear.parameters()]
    expected = torch.nn.functional.cross_entropy(linear(hidden), labels, reduction="none")
    actual, _ = linear(hidden, labels, False)
    torch.testing.assert_close(
        *(torch.autograd.grad(losses @ weights, inputs) for losses in (actual, expected))
    )


@pytest.mark.parametrize("margin", [-12.0, 0.0, 12.0])
def test_bf16_keeps_the_loss_and_gradient_of_a_sure_prediction(margin):
    """With a margin of 12 the target's probability is 0.9999, which bf16 would round to 1."""
    linear = torch.nn.Linear(16, 16, bias=False, dtype=torch.bfloat16)
    linear.weight.data.copy_(torch.eye(16))
    head.install_chunked_cross_entropy(linear, head.LogitRule())
    logits, target = torch.linspace(-1, 1, 16).bfloat16()[None], torch.tensor([3])
    logits[0, 3] = margin
    exact = logits.double().requires_grad_()
    (expected := torch.nn.functional.cross_entropy(exact, target)).backward()
    (actual := linear(logits.requires_grad_(), target)[0]).backward()
    assert actual.item() == pytest.approx(expected.item(), rel=2**-8)
    torch.testing.assert_close(logits.grad.double(), exact.grad, rtol=5 * 2**-8, atol=0)
