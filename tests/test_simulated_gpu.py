"""The CUDA branches, on the simulated device. They share a file, since its ranks start slowly."""

import contextlib
import functools
import json
import math
import os
import subprocess
import sys
from unittest import mock

import cloudpickle
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import dstrain
from benchmarks import architectures
from dstrain.loop.loop import Loop
from dstrain.models import kernels
from dstrain.workflows.finetune import prepared
from tests.models import test_paths
from tests.models.families import plain
from tests.models.tasks import test_classification, test_grpo, test_post_training
from tests.rig import adapters, cuda, families, modules, oracle, quantised, tiny, vision
from tests.rig.cuda import counting
from tests.rig.pool import Pool
from tests.rig.runs import (
    DDP1,
    DDP2,
    ZERO1,
    ZERO2,
    ZERO2_OFFLOAD,
    ZERO3,
    ZERO3_OFFLOAD,
    assert_same,
    metrics,
    on,
    outcome_of,
    stop_after,
)

pytestmark = pytest.mark.skipif(
    not cuda.can_simulate(), reason="it needs torch's CPU build for Linux"
)
# DeepSpeed's own optimizers need nvcc.
WITHOUT_NVCC = {"torch_optimizer": True}


@pytest.fixture(scope="module")
def pools(private_cache):
    cuda.build()
    pools = {size: Pool(size, "spawn", cuda.serve) for size in (1, 2)}
    yield pools
    for pool in pools.values():
        pool.close()


@pytest.fixture(scope="module")
def job(language_job):
    return language_job | WITHOUT_NVCC


@pytest.fixture(scope="module")
def lora_job(sgd_job):
    return sgd_job | adapters.LORA | WITHOUT_NVCC


@pytest.fixture(scope="module")
def expected(job):
    return oracle.train(**job)


@pytest.fixture
def on_ranks(pools):
    """Run a function of this module, or a closure, on a number of ranks."""

    def run(count, function, *arguments):
        call = cloudpickle.dumps(functools.partial(function, *arguments))
        return list(map(cloudpickle.loads, pools[count].call(modules.call_pickled, call)))

    return run


def assert_follows(actual, expected):
    assert actual.losses == pytest.approx(expected.losses, rel=2**-8)
    assert actual.grad_norms == pytest.approx(expected.grad_norms, rel=5 * 2**-8)


def test_the_device_refuses_what_cuda_would(on_ranks):
    def mistakes():
        device, found = dstrain.World().device, []
        attempts = [
            lambda: torch.ones(2, device=device) + torch.ones(2),
            lambda: torch.ones(2, device=device).numpy(),
            lambda: torch.distributed.all_reduce(torch.ones(2)),
            lambda: torch.ones(2, device=f"cuda:{1 - device.index}"),
        ]
        for attempt in attempts:
            with pytest.raises((RuntimeError, TypeError, AssertionError)) as caught:
                attempt()
            found.append(str(caught.value))
        torch.manual_seed(0)
        assert not torch.equal(torch.rand(3), torch.rand(3, device=device).cpu())
        return found

    for said in on_ranks(2, mistakes):
        reasons = ("same device", "to numpy", "No backend type", "the rank on cuda")
        assert all(reason in text for reason, text in zip(reasons, said, strict=True))


@on(DDP1, DDP2, ZERO1, ZERO2, ZERO3, ZERO2_OFFLOAD, ZERO3_OFFLOAD)
def test_fp32_matches_the_oracle(train, job, expected, layout):
    run = train(layout, job, per_device_train_batch_size=2, eval_dataset=job["dataset"])
    assert "rank(s) on cuda" in train.output and "Attention  block\n" in train.output
    assert "goes without" not in train.output
    assert_same(outcome_of(run.output_dir), expected)


@on(DDP2, ZERO1, ZERO2, ZERO3)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_takes_flash_attention(train, job, expected, layout, precision):
    run = train(layout, job, precision=precision, gradient_checkpointing=layout.stage == 3)
    assert "packed, chunked loss, fused kernels\nAttention  flash\n" in train.output
    assert_follows(outcome_of(run.output_dir), expected)


@on(ZERO3.split(sequence=2), ZERO1.split(tensor=2), ZERO2.split(expert=2))
@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=pytest.mark.slow)])
def test_each_axis_with_offloaded_activations(train, job, tmp_path, layout, precision):
    job = job | {"model_name_or_path": families.save("qwen3_moe", tmp_path / "m"), "max_steps": 2}
    run = train(layout, job, precision=precision, activation_offloading=True)
    assert "rank(s) on cuda" in train.output and "parallel x 2" in train.output
    assert "offloaded" in train.output
    actual, expected = outcome_of(run.output_dir), oracle.train(**job, loss_of=plain.own_loss)
    (assert_same if precision == "fp32" else assert_follows)(actual, expected)


@contextlib.contextmanager
def torch_2_11():
    """That release's `varlen_attn` has no `enable_gqa`."""
    from torch.nn.attention import varlen

    current = varlen.varlen_attn

    def varlen_attn(q, k, v, cu_q, cu_k, max_q, max_k, *, scale=None, window_size=(-1, -1)):
        return current(q, k, v, cu_q, cu_k, max_q, max_k, scale=scale, window_size=window_size)

    with mock.patch.object(varlen, "varlen_attn", varlen_attn):
        yield


def test_torch_2_11_gets_flash_attention(train, job, expected):
    run = train(DDP1, job, [torch_2_11], precision="bf16")
    assert "Attention  flash\n" in train.output
    assert_follows(outcome_of(run.output_dir), expected)


@contextlib.contextmanager
def a_wrong_flash_backward():
    from tests.rig.cuda import kernels as simulated

    like = simulated._like

    def doubles_key_gradients(original, states):  # The tiny model has one key head.
        return like(original, states) * (2 if original.shape[1] == 1 else 1)

    with mock.patch.object(simulated, "_like", doubles_key_gradients):
        yield


def test_the_probe_finds_a_wrong_backward_pass(train, job, expected):
    run = train(DDP1, job, [a_wrong_flash_backward], precision="bf16")
    assert "without flash attention: the gradient of attention would differ" in train.output
    assert "Attention  block\n" in train.output
    assert_follows(outcome_of(run.output_dir), expected)


@contextlib.contextmanager
def triton_that(works):
    """torch traces both passes as it would for Triton, and then runs the graph's own operators."""

    def fails(*_):
        raise OSError("no C compiler")

    compile_ = functools.partial(torch.compile, backend="aot_eager" if works else fails)
    with (
        mock.patch.object(prepared, "is_installed", lambda name: name == "triton"),
        mock.patch.object(torch, "compile", compile_),
    ):
        kernels.compiled.cache_clear()
        torch.compiler.reset()
        yield


@pytest.mark.parametrize(
    ("works", "options", "chosen"),
    [(True, {}, "compiled"), (False, {}, "fused"), (True, {"torch_compile": False}, "fused")],
)
def test_a_gpu_with_triton_compiles_by_default(train, job, expected, works, options, chosen):
    run = train(DDP1, job | options, [functools.partial(triton_that, works)], precision="bf16")
    assert f"chunked loss, {chosen} kernels\n" in train.output
    assert ("for want of a working Triton" in train.output) != works
    assert_follows(outcome_of(run.output_dir), expected)


@contextlib.contextmanager
def no_shape_for_cudnn():
    with counting.shapes_for_cudnn() as shapes:
        yield
    assert not shapes
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    ("family", "changes", "options", "attention"),
    [
        ("gpt2", {"attn_pdrop": 0.1}, {}, "block"),
        ("gpt2", {}, {"eval_samples": 1, "max_new_tokens": 2}, "flash"),
        ("gemma3_text", {}, {}, "flash"),
        ("gemma2", {}, {}, "block"),
        ("llama", {}, {"packing": False}, "transformers' sdpa"),
    ],
)
def test_the_banner_names_the_attention_and_cudnn_gets_none(
    train, job, tmp_path, family, changes, options, attention
):
    config = transformers.AutoConfig.for_model(family, **test_paths.FAMILIES[family][0] | changes)
    job = job | {"model_name_or_path": tiny.save_model(tmp_path / "m", config), "max_steps": 1}
    train(DDP1, job | options, [no_shape_for_cudnn], precision="bf16", eval_dataset=job["dataset"])
    assert f"Attention  {attention}\n" in train.output


def test_an_encoder_is_packed_for_flash_attention(train, sgd_job, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.labelled(23))
    job = test_classification.family_job(sgd_job | {"dataset": rows}, tmp_path, "modernbert")
    run = train(DDP2, job, precision="bf16")
    assert "Forward    packed" in train.output and "Attention  flash\n" in train.output
    actual = outcome_of(run.output_dir, test_classification.AUTO)
    assert_follows(actual, test_classification.expected(train, job))


@contextlib.contextmanager
def experts_in_bf16():
    dtypes, grouped_mm = set(), F.grouped_mm

    def record(left, right, **keywords):
        dtypes.add(right.dtype if type(right) is torch.Tensor else torch.bfloat16)
        return grouped_mm(left, right, **keywords)

    with mock.patch.object(F, "grouped_mm", record):
        yield
    assert dtypes == {torch.bfloat16}


def test_ddp_multiplies_experts_in_the_compute_precision(train, job, tmp_path):
    job = test_paths.family_job(job, tmp_path, "qwen3_moe") | {"max_steps": 1}
    run = train(DDP1, job, [experts_in_bf16], precision="bf16")
    reference = oracle.train(**job, make_optimizer=torch.optim.SGD, loss_of=test_paths.own_loss)
    assert_follows(outcome_of(run.output_dir), reference)


@contextlib.contextmanager
def a_frozen_base_in_bf16():
    update = Loop._update

    def check(loop, name, *arguments):
        engine = loop.modules[name].engine
        assert {weight.dtype for weight in engine.frozen.values()} == {torch.bfloat16}
        assert {own.values.dtype for _, own in engine._owned(False)} == {torch.float32}
        return update(loop, name, *arguments)

    with mock.patch.object(Loop, "_update", check):
        yield


@on(DDP2, ZERO2, ZERO3)
def test_lora_follows_peft(train, lora_job, layout):
    reference = adapters.expected(train, lora_job)
    assert_same(adapters.adapter_outcome(train(layout, lora_job).output_dir), reference)
    run = train(layout, lora_job, [a_frozen_base_in_bf16], precision="bf16")
    assert_follows(adapters.adapter_outcome(run.output_dir), reference)


@pytest.mark.bitsandbytes
@on(DDP1, ZERO3, ZERO3_OFFLOAD)
@pytest.mark.parametrize("options", [quantised.NF4, quantised.INT8], ids=["nf4", "int8"])
def test_qlora_follows_peft_on_the_dequantised_base(train, lora_job, tmp_path, layout, options):
    job = lora_job | options
    plain = quantised.save_dequantised(job["model_name_or_path"], tmp_path / "plain", options)
    folder = train(layout, job).output_dir
    assert_same(adapters.adapter_outcome(folder), adapters.expected(train, job, plain))
    adapters.assert_merges(plain, folder)


@pytest.mark.bitsandbytes
@on(ZERO2)
def test_8_bit_adamw_resumes_exactly(train, job, tmp_path, layout):
    job = job | {"optim": "adamw_8bit", "max_steps": 3}
    train(layout, job, stop_after(2), output_dir=tmp_path / "out")
    resumed = outcome_of(train(layout, job, output_dir=tmp_path / "out").output_dir)
    assert_same(resumed, outcome_of(train(layout, job).output_dir), 0)


@on(ZERO3)
@pytest.mark.parametrize("task", ["grpo", *test_post_training.TASKS])
@pytest.mark.slow
def test_post_training_learns_what_it_does_on_a_cpu(train, sgd_job, tmp_path, layout, task):
    job = sgd_job | WITHOUT_NVCC | {"task": task, "max_steps": 2, "learning_rate": 0.03}
    if task == "grpo":
        prompts = [{"prompt": row["prompt"], "level": 50} for row in tiny.pairs(8)]
        job |= test_grpo.SHARED | {"reward_funcs": test_grpo.low_tokens, "reward_weights": None}
        job |= {"dataset": tiny.write_rows(tmp_path / "rows.jsonl", prompts), "beta": 0.1}
        job |= {"global_batch_size": 4, "num_iterations": 2, "top_k": 50}
    elif task == "distillation":
        job |= {"teacher_model_name_or_path": tiny.save_model(tmp_path / "teacher", seed=1)}
    else:
        job |= {"dataset": tiny.write_rows(tmp_path / "rows.jsonl", tiny.preferences(14))}
    with contextlib.closing(Pool(1)) as cpu:
        (wanted,) = cpu.call(dstrain.train, **job, output_dir=tmp_path / "cpu")
    folders = train(layout, job).output_dir, wanted.output_dir
    assert "rank(s) on cuda" in train.output
    actual, expected = (test_post_training.outcome(task, folder) for folder in folders)
    assert_same(actual, expected)
    in_bf16 = test_post_training.outcome(task, train(layout, job, precision="bf16").output_dir)
    assert all(0 < norm < math.inf for norm in in_bf16.grad_norms)


@pytest.mark.slow
@on(ZERO3)
@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_images_beside_flash_attention(train, sgd_job, tmp_path, layout, family):
    inputs = {"model_name_or_path": vision.save(family, tmp_path / "m"), "max_steps": 2}
    job = sgd_job | WITHOUT_NVCC | inputs | {"dataset": vision.write_rows(tmp_path)}
    samples = {"eval_dataset": job["dataset"], "eval_samples": 2, "max_new_tokens": 2}
    run = train(layout, job | samples, precision="bf16")
    assert f"Attention  {'block' if family == 'gemma3' else 'flash'}\n" in train.output
    assert_follows(outcome_of(run.output_dir, vision.AUTO), vision.train(job))


@on(DDP2, ZERO3, name="first")
@on(DDP1, ZERO2_OFFLOAD, name="second")
def test_a_run_resumes_on_another_layout(train, job, expected, tmp_path, first, second):
    job = job | {"output_dir": tmp_path / "run"}
    train(first, job, stop_after(2))
    assert_same(outcome_of(train(second, job).output_dir), expected)


@contextlib.contextmanager
def no_synchronisation_in_micro_batches(at_the_end=0):
    from tests.rig.cuda.runtime import synchronize

    accumulate = Loop._accumulate

    def counted(loop, name, step):
        if step.number < 4:  # DeepSpeed sets itself up in the first steps.
            return accumulate(loop, name, step)
        synchronize.reset_mock()
        with counting.Counting() as counts:
            result = accumulate(loop, name, step)
        assert len(step.micro_batches) > 1
        assert not counts.synchronisations, counts.synchronisations
        # With overlap_comm, ZeRO-2 waits for its reduction, which is once a step.
        assert synchronize.call_count == at_the_end
        return result

    with mock.patch.object(Loop, "_accumulate", counted):
        yield


@on(DDP2, ZERO1, ZERO2, ZERO3)
def test_no_engine_waits_for_the_gpu_in_a_micro_batch(train, job, layout):
    options = {"precision": "bf16", "per_device_train_batch_size": 1, "max_steps": 4}
    check = functools.partial(no_synchronisation_in_micro_batches, int(layout.stage == 2))
    run = train(layout, job | options, [check])
    assert len(metrics(run.output_dir)) == 4


@pytest.mark.parametrize(("lora", "flash"), [(True, True), (False, False)])
def test_llama_8b_has_no_synchronisation_and_no_shape_for_cudnn(on_ranks, lora, flash):
    def count():
        from dstrain.core.process import library_call

        config = architectures.llama_8b()
        with library_call(dstrain.RunConfig()), counting.shapes_for_cudnn() as shapes:
            counts = counting.count_micro_batch(config, lora, flash, examples=32 if flash else 2)
        return counts.synchronisations, shapes, counts.products.total() > 0

    assert on_ranks(1, count) == [([], set(), True)]


class Drawn(nn.Module):
    """It draws weights in each usual way, and makes buffers with several kinds of function."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(5, 7), nn.Linear(7, 3)
        self.gain = nn.Parameter(torch.randn(7))
        nn.init.normal_(self.first.weight)
        self.second.apply(lambda layer: nn.init.uniform_(layer.weight))
        self.register_buffer("steps", torch.linspace(0, 1, 5) * torch.ones(5), persistent=False)
        self.register_buffer("noise", torch.rand(7))

    def forward(self, x):
        return self.second(torch.tanh(self.first(x + self.steps)) * self.gain + self.noise)


@on(DDP2, ZERO2, ZERO3)
def test_a_users_module_learns_what_it_does_on_a_cpu(on_ranks, tmp_path, layout):
    options = modules.OPTIONS | layout.options | WITHOUT_NVCC | {"output_dir": tmp_path}
    actual, *_ = on_ranks(2, lambda: modules.outcome(modules.trainer(options, Drawn)))
    torch.manual_seed(42)
    assert_same(actual, modules.plain(Drawn()))


class Noisy(dstrain.Task):
    def train_step(self, model, batch, context):
        logits = model(batch[0])
        loss = F.cross_entropy(logits + torch.randn_like(logits), batch[1])
        return {"loss": loss, "mean": logits.mean(), "constant": 0.5, "ratio": (logits.sum(), 3)}


def test_a_trainers_metrics_cost_no_synchronisation_and_its_evaluation_repeats(on_ranks, tmp_path):
    options = modules.OPTIONS | {"output_dir": tmp_path, "per_device_train_batch_size": 2}

    def run():
        trainer = modules.trainer(options, loss=Noisy(), tests=(modules.X, modules.Y))
        with no_synchronisation_in_micro_batches():
            trainer.train()
        first = trainer.evaluate()
        torch.rand(5, device="cuda")
        return first, trainer.evaluate()

    ((first, second),) = on_ranks(1, run)
    assert first == second and first["eval_constant"] == 0.5


class Rows(torch.utils.data.Dataset):
    def __init__(self, device, log):
        self.device, self.log = device, log

    def __len__(self):
        return len(modules.X)

    def __getitem__(self, index):
        if index == 7:
            self.log.write_text(str(os.getpid()))
        return modules.X[index].to(self.device), modules.Y[index]


@pytest.mark.parametrize(
    ("device", "options", "has_worker"),
    [("cpu", {}, True), ("cpu", {"dataloader_num_workers": 0}, False), ("cuda", {}, False)],
)
def test_a_trainer_loads_in_a_worker_where_it_can(on_ranks, tmp_path, device, options, has_worker):
    options, log = modules.OPTIONS | options | {"output_dir": tmp_path / "run"}, tmp_path / "pid"

    def run():
        return modules.outcome(modules.trainer(options, data=Rows(device, log))), os.getpid()

    ((actual, rank),) = on_ranks(1, run)
    assert (int(log.read_text()) != rank) == has_worker
    assert_same(actual, modules.plain())


@contextlib.contextmanager
def in_a_new_process_group():
    dstrain.shutdown()
    yield
    dstrain.shutdown()


@on(ZERO3)
def test_zero_runs_on_gloo_with_gpus(train, job, expected, layout):
    run = train(layout, job, [in_a_new_process_group], ddp_backend="gloo")
    assert_same(outcome_of(run.output_dir), expected)


@pytest.mark.slow
def test_gpu_check_passes_at_its_small_size(on_ranks, tmp_path):
    def run():
        from benchmarks.gpu_check.__main__ import main

        return main(["--small", "--output", str(tmp_path / "results.jsonl")])

    status = on_ranks(1, run)
    lines = (tmp_path / "results.jsonl").read_text().splitlines()
    results = {one["name"]: one for one in map(json.loads, lines)}
    assert status == [0], results
    for name in ("full fine-tune", "LoRA"):
        ours, theirs = results[f"{name}, dstrain"], results[f"{name}, Trainer"]
        assert ours["first_loss"] == pytest.approx(theirs["first_loss"], rel=2**-8)
        assert ours["estimate_bytes"] and ours["peak_bytes"] and ours["mfu"] > 0


@pytest.mark.slow
def test_gpu_check_needs_none_of_the_wheels_that_it_leaves_out():
    script = (
        "import sys; sys.modules.update(pyarrow=None, datasets=None, wandb=None); "
        "import benchmarks.gpu_check.__main__, dstrain.workflows.finetune.run"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
