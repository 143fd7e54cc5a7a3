"""Fits a Trainer's checkpoint to the run that goes on from it: to its model, and to its data."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from dstrain.checkpoint.adapter import KEY_PREFIX, plain_name
from dstrain.checkpoint.hf_trainer.pickles import load_pickle
from dstrain.checkpoint.hf_trainer.reader import TrainerCheckpoint
from dstrain.checkpoint.hf_trainer.tensors import Piece, Pieced, moments_of
from dstrain.checkpoint.naming import as_loaded
from dstrain.config.options import RunConfig
from dstrain.core.errors import UserError

# The Trainer puts the parameters with such names, and those of LayerNorms, in a second group.
_NOT_DECAYED = re.compile(r"bias|layernorm|rmsnorm|(^|\.|_)norm($|\.)")
_MOMENTS = {
    **dict.fromkeys(("adamw", "adam", "adamw_8bit"), (("exp_avg", "exp_avg_sq"),)),
    "sgd": ((), ("momentum_buffer",)),
}
_MOST_ACCUMULATION = 4096


def fit(checkpoint: TrainerCheckpoint, model: Any, options: RunConfig, examples: int) -> None:
    """Complete the checkpoint for a model, which may be on the meta device, or refuse it."""
    named = {plain_name(name): one for name, one in model.named_parameters()}
    trained = {name: one for name, one in named.items() if one.requires_grad}
    stored = checkpoint.model()["parameters"] | checkpoint.model()["buffers"]
    if not (checkpoint.zero or checkpoint.lora):
        stored = as_loaded(model, stored)
    for name in (*trained, *stored.keys() & named.keys()):
        if (shape := stored[name].shape if name in stored else None) != tuple(named[name].shape):
            problem = f"{name} is {shape or 'absent'} there and {tuple(named[name].shape)} here"
            raise _misfit(checkpoint, problem)
    moments, groups = _optimizer_state(checkpoint, model, trained)
    kinds = tuple(sorted({key for own in moments.values() for key in own} - {"step"}))
    if kinds not in _MOMENTS.get(options.optim, ()):
        raise UserError(
            f"{checkpoint.folder} has the optimizer state {', '.join(kinds) or 'of SGD'}, "
            f"and --optim is {options.optim}\ndstrain goes on from Adam, AdamW and SGD. "
            "For another, run `dstrain export` on the checkpoint, and start from that model."
        )
    readable = {
        name: one if type(one) is Pieced else Pieced.of(one) for name, one in stored.items()
    }
    weights = {name: readable[name] for name in readable.keys() & named.keys()}
    buffers = {name: readable[name] for name in readable.keys() - named.keys()}
    # These runs count their batch in something else than examples.
    counts_examples = not (options.tokens_per_step or options.reward_funcs)
    size = _global_batch(checkpoint, examples, options) if counts_examples else None
    position = _position(checkpoint, examples, size)
    checkpoint.complete({"parameters": weights, "buffers": buffers}, moments, position)
    checkpoint.run["options"] = _hyperparameters(checkpoint, groups) | {"global_batch_size": size}
    checkpoint.run["next_rate"] = groups[0]["lr"]


def _misfit(checkpoint: TrainerCheckpoint, problem: str) -> UserError:
    return UserError(
        f"{checkpoint.folder} does not fit this model: {problem}\n"
        "Name the model that it was trained from, with the same tokens, LoRA options and --freeze."
    )


def _optimizer_state(
    checkpoint: TrainerCheckpoint, model: Any, trained: Mapping[str, nn.Parameter]
) -> tuple[dict[str, Any], Sequence[Any]]:
    if zero := checkpoint.zero:
        moments = {name.removeprefix(KEY_PREFIX): own for name, own in zero.moments.items()}
        if others := moments.keys() ^ trained.keys():
            raise _misfit(checkpoint, f"only one of the two runs trains {min(others)}")
        return moments, zero.groups
    if not (file := checkpoint.folder / "optimizer.pt").is_file():
        raise UserError(
            f"{checkpoint.folder} has no optimizer.pt, as after save_only_model or FSDP\n"
            "Start a run from its weights, by naming it as --model_name_or_path."
        )
    saved = load_pickle(file)
    if not (isinstance(saved, dict) and saved.keys() >= {"state", "param_groups"}):
        raise UserError(f"{file} does not hold an optimizer's state\nName another checkpoint.")
    # The file numbers the parameters in the order of the Trainer's groups, and has no names.
    norms = {
        p for one in model.modules() if isinstance(one, nn.LayerNorm) for p in one.parameters()
    }
    exempt = [n for n, one in trained.items() if one in norms or _NOT_DECAYED.search(n.lower())]
    groups = [group for group in saved["param_groups"] if group["params"]]
    sizes = [len(group["params"]) for group in groups]
    names = list(trained) if len(groups) == 1 else [n for n in trained if n not in exempt] + exempt
    if sizes not in ([len(names)], [len(names) - len(exempt), len(exempt)]):
        problem = (
            f"its optimizer has groups of {sizes} parameters, and this run trains {len(names)}"
        )
        raise _misfit(checkpoint, problem)
    moments = {}
    for name, index in zip(names, (i for group in groups for i in group["params"]), strict=True):
        shape, state = tuple(trained[name].shape), saved["state"].get(index, {})
        if tuple(state.get("exp_avg", trained[name]).shape) != shape:
            raise _misfit(checkpoint, f"the optimizer's state for {name} has another shape")
        moments[name] = {
            key: one
            if isinstance(one, int)
            else Pieced(shape, torch.float32, (), [Piece(one, 0, math.prod(shape))])
            for key, one in moments_of(state).items()
        }
    return moments, groups


def _hyperparameters(checkpoint: TrainerCheckpoint, groups: Sequence[Any]) -> dict[str, Any]:
    """Return the options that the checkpoint shows. Its training_args.bin is never opened."""
    first, file = groups[0], checkpoint.folder / "scheduler.pt"
    schedule = load_pickle(file) if file.exists() else {}
    peaks = schedule.get("base_lrs") if isinstance(schedule, dict) else None
    beta1, beta2, *_ = first.get("betas") or (None, None)
    options = {
        "learning_rate": peaks[0] if peaks else first.get("initial_lr"),
        "weight_decay": max(group.get("weight_decay", 0) for group in groups),
        "adam_beta1": beta1,
        "adam_beta2": beta2,
        "adam_epsilon": first.get("eps"),
        "max_grad_norm": checkpoint.zero and checkpoint.zero.config.get("gradient_clipping"),
    }
    lora = checkpoint.lora or {}
    options |= {key: lora.get(key) for key in ("lora_alpha", "lora_dropout", "use_rslora")}
    return {name: value for name, value in options.items() if value is not None}


def _global_batch(checkpoint: TrainerCheckpoint, examples: int, options: RunConfig) -> int | None:
    """DeepSpeed records it. Otherwise only the right accumulation gives the epoch of this step."""
    if checkpoint.zero:
        return int(checkpoint.zero.config["train_batch_size"])
    progress, ranks = checkpoint.progress, len(list(checkpoint.folder.glob("rng_state*.pth"))) or 1
    if not progress.train_batch_size:
        return None
    batches = math.ceil(math.ceil(examples / progress.train_batch_size) / ranks)

    def epoch_with(accumulation: int) -> float:
        epochs, steps = divmod(progress.global_step, math.ceil(batches / accumulation))
        return epochs + steps * accumulation / batches

    tried = range(1, min(batches, _MOST_ACCUMULATION) + 1)
    fitting = [n for n in tried if math.isclose(epoch_with(n), progress.epoch, abs_tol=1e-9)]
    if len(fitting) > 1:  # At the end of an epoch, several may fit.
        fitting = [n for n in fitting if n == options.gradient_accumulation_steps]
    return fitting[0] * progress.train_batch_size * ranks if fitting else None


def _position(checkpoint: TrainerCheckpoint, examples: int, size: int | None) -> dict[str, int]:
    step, epoch = checkpoint.step, checkpoint.progress.epoch
    if size:
        epochs, steps = divmod(step, math.ceil(examples / size))
        if abs(epochs + steps * size / examples - epoch) < size / examples:
            return {"step": step, "epoch": epochs, "offset": steps * size}
    epochs, offset = divmod(round(epoch * examples), examples)
    return {"step": step, "epoch": epochs, "offset": offset}
