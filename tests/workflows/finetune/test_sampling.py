"""Sampling, and replies that are the same whatever else is in the batch."""

import pytest
import torch
import transformers

from dstrain import RunConfig, UserError
from dstrain.config.run_file import overlay
from dstrain.models.generation import Generator, Request
from dstrain.models.sampling import Sampling
from tests.rig import families, oracle, tiny
from tests.rig.runs import DDP1, DDP2, DDP3, ZERO3, assert_same, on, outcome_of


def replies(lines):
    return [line["prediction"] for line in lines]


@pytest.fixture
def options(model, tmp_path):
    rows = [{"prompt": "w1"}] * 2 + tiny.pairs(9)
    file = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    return {"model_name_or_path": model, "dataset": file, "precision": "fp32", "max_new_tokens": 5}


@on(DDP3, ZERO3)
def test_samples_depend_on_the_seed_and_row_but_not_the_layout(predict, options, layout):
    options |= {"temperature": 0.9, "top_p": 0.95}
    alone = replies(predict(DDP1, **options, per_device_eval_batch_size=1))
    assert replies(predict(layout, **options, per_device_eval_batch_size=3)) == alone
    assert alone[0] != alone[1]
    assert not set(replies(predict(DDP1, **options, seed=1))) & set(alone)


def test_predict_is_greedy_whatever_the_model_asks(predict, options, tmp_path):
    greedy = replies(predict(DDP1, **options))
    options["model_name_or_path"] = tiny.save_model(tmp_path / "asking")
    asks = transformers.GenerationConfig(do_sample=True, top_k=1, eos_token_id=2)
    asks.save_pretrained(tmp_path / "asking")
    for sampling in ({}, {"temperature": 0}, {"do_sample": True}):
        assert replies(predict(DDP1, **options, **sampling)) == greedy
    assert replies(predict(DDP1, **options, top_k=0)) != greedy


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [1, 8, 2, 0, 4, 16, 1]),
        ({"temperature": 0.5}, [1, 64, 4, 0, 16, 256, 1]),
        ({"top_k": 2}, [0, 8, 0, 0, 0, 16, 0]),
        ({"top_p": 0.8}, [0, 8, 0, 0, 4, 16, 0]),
    ],
)
def test_tokens_are_drawn_with_their_probabilities(settings, weights):
    rows, steps = 100, 100
    logits = torch.tensor([1, 8, 2, 0, 4, 16, 1.0]).log().expand(rows, -1)
    processors = transformers.LogitsProcessorList(Sampling(0, **settings).processors(range(rows)))
    tokens = torch.cat([processors(None, logits).argmax(1) for _ in range(steps)])
    shares, wanted = (
        tokens.bincount(minlength=7) / len(tokens),
        torch.tensor(weights) / sum(weights),
    )
    assert ((shares - wanted).abs() <= 4 * (wanted * (1 - wanted) / len(tokens)).sqrt()).all()


def test_a_run_logs_the_samples_that_predict_gives(train, predict, sgd_job):
    sampling = {"eval_samples": 3, "max_new_tokens": 4, "temperature": 1.5}
    folder = train(DDP2, sgd_job, eval_dataset=sgd_job["dataset"], **sampling).output_dir
    assert_same(outcome_of(folder), oracle.train(**sgd_job, make_optimizer=torch.optim.SGD))
    logged = oracle.read_rows(folder / "samples.jsonl")
    assert f"  reference: {logged[0]['reference']}\n" in train.output
    assert replies(predict(DDP1, output_dir=folder))[:3] == replies(logged)
    assert replies(predict(DDP1, output_dir=folder, do_sample=False))[:3] != replies(logged)


def test_a_conversation_is_sampled_at_its_last_turn(train, evaluate, sgd_job, tmp_path):
    roles = ["user", "assistant"] * 2
    turns = [{"role": role, "content": f"w{number}"} for number, role in enumerate(roles)]
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"messages": turns}] * 2)
    options = {"dataset": rows, "validation_split": 0.5, "train_on": "each_turn", "max_steps": 1}
    run = train(DDP1, sgd_job | options, eval_samples=1, max_new_tokens=1)
    (sample,) = oracle.read_rows(run.output_dir / "samples.jsonl")
    assert sample["prompt"].endswith("w2 <|end|> <|assistant|>")
    assert sample["reference"] == "w3"
    scored = evaluate(DDP1, output_dir=run.output_dir)
    assert scored == {"eval_loss": pytest.approx(run.metrics["eval_loss"], abs=1e-5)}


@pytest.mark.parametrize(
    ("sampling", "cause"),
    [
        ({"do_sample": False, "top_k": 5}, "--top_k is for sampling, which --do_sample false"),
        ({"temperature": 0, "top_p": 0.5}, "--top_p is for sampling, which --temperature 0"),
        ({"temperature": 0, "do_sample": True}, "--temperature 0 .* and --do_sample samples"),
    ],
)
def test_contradictions_are_refused_by_name(train, predict, job, options, sampling, cause):
    with pytest.raises(UserError, match=cause):
        predict(DDP1, **options, **sampling)
    with pytest.raises(UserError, match=cause):
        train(DDP1, job, eval_dataset=job["dataset"], eval_samples=1, **sampling)


def test_a_flag_displaces_a_run_files_opposite_choice():
    file = {"temperature": "0.7", "top_k": "5"}
    assert overlay(file, {"do_sample": "false"}) == RunConfig(do_sample=False)
    assert overlay(file, {"temperature": "1"}) == RunConfig(temperature=1, top_k=5)
    assert overlay({"do_sample": "false"}, {"top_p": "0.5"}) == RunConfig(top_p=0.5)


SMALL = {"vocab_size": 101, "hidden_size": 32, "num_hidden_layers": 3, "initializer_range": 0.3}
RECURRENT = {
    "rwkv": lambda: transformers.RwkvConfig(**SMALL),
    "recurrent_gemma": lambda: transformers.RecurrentGemmaConfig(
        **SMALL, num_attention_heads=4, intermediate_size=32, w_init_variance_scale=1.0
    ),
}


@pytest.mark.parametrize(
    "family",
    [
        *("llama4_text", "phi3-longrope", "lfm2", "rwkv"),
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("mamba", "mamba2", "jamba", "qwen3_next", "nemotron_h", "recurrent_gemma")
        ),
    ],
)
def test_a_reply_is_the_same_in_any_batch(predict, options, tmp_path, family):
    """The longest prompt passes LongRoPE's switch of frequencies only while it is answered."""
    folder = tmp_path / family
    if family in RECURRENT:
        tiny.save_model(folder, RECURRENT[family]())
    else:
        families.save(family, folder)
    rows = [{"prompt": " ".join(tiny.WORDS[n : 2 * n])} for n in (2, 23, 5, 9)]
    options |= {"model_name_or_path": folder, "max_new_tokens": 16, "temperature": 0.3}
    options["dataset"] = tiny.write_rows(tmp_path / "prompts.jsonl", rows)
    alone, together = (predict(DDP1, **options, per_device_eval_batch_size=n) for n in (1, 4))
    assert alone == together


@pytest.mark.parametrize(
    "family",
    [
        name if name in ("llama", "gemma3") else pytest.param(name, marks=pytest.mark.slow)
        for name in families.FAMILIES
    ],
)
@torch.no_grad()
def test_a_batch_gets_the_replies_that_transformers_gives_alone(family):
    """Two prompts are equal, and the replies end at different times."""
    model = families.build(family).eval()
    model.generation_config.update(repetition_penalty=1.3, eos_token_id=list(range(2, 101, 9)))
    prompts = [torch.arange(start, 2 * start, dtype=torch.int32) for start in (3, 17, 3, 6, 9)]
    requests = [Request(one.numpy(), row) for row, one in enumerate(prompts)]
    tokenizer, own = tiny.word_tokenizer(None), model.config._attn_implementation
    generator = Generator(tokenizer, 6, 99, torch.device("cpu"), own, in_lockstep=False)
    batches = [requests] if generator.can_batch(model, requests) else [[one] for one in requests]
    ours = [line["prediction"] for batch in batches for line in generator(model, batch)]
    stops = model.generation_config.eos_token_id
    for prompt, reply in zip(prompts, ours, strict=True):
        ids = prompt[None].long()
        alone = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=6)
        tokens = [token for token in alone[0, len(prompt) :].tolist() if token not in stops]
        assert reply == tokenizer.decode(tokens, skip_special_tokens=True)
