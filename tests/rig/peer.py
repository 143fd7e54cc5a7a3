"""TRL's own trainers as an oracle: one process, the rows in order, and plain SGD."""

import importlib
import os
import tempfile
from unittest import mock

import datasets
import transformers

from tests.rig import oracle

_MODULES = {
    "GRPO": "trl",
    "KTO": "trl",
    "Reward": "trl",
    "ORPO": "trl.experimental.orpo",
    "CPO": "trl.experimental.cpo",
}
_AS_GIVEN = ("max_steps", "learning_rate", "weight_decay", "optim")


def train_run_file(path):
    """Do what `trl sft --config PATH` does, and return the losses. It needs its own process too."""
    for variable in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        os.environ.pop(variable, None)
    from trl.scripts import sft

    arguments = sft.make_parser().parse_args_and_config(["--config", str(path)])
    sft.main(*arguments)
    last = transformers.trainer_utils.get_last_checkpoint(arguments[1].output_dir)
    state = transformers.TrainerState.load_from_json(f"{last}/trainer_state.json")
    return [line["loss"] for line in state.log_history if "loss" in line]


def train(name, job, for_trainer=None, **settings):
    """Call this in a process of its own, since accelerate keeps global state."""
    for variable in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        os.environ.pop(variable, None)
    module, folder = importlib.import_module(_MODULES[name]), job["model_name_or_path"]
    kind = "SequenceClassification" if name == "Reward" else "CausalLM"
    load = getattr(transformers, f"AutoModelFor{kind}").from_pretrained
    models = {"model": load(folder)}
    models |= for_trainer or {}
    if job.get("ref_model"):
        models["ref_model"] = load(job["ref_model"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.eos_token
    in_order = mock.patch.object(datasets.Dataset, "shuffle", lambda rows, **_: rows)  # for KTO
    with tempfile.TemporaryDirectory() as scratch, in_order:
        arguments = getattr(module, f"{name}Config")(
            scratch,
            per_device_train_batch_size=job["global_batch_size"] * job.get("num_generations", 1),
            train_sampling_strategy="sequential",
            logging_steps=1,
            save_strategy="no",
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            **{key: job[key] for key in _AS_GIVEN} | settings,
        )
        trainer = getattr(module, f"{name}Trainer")(
            **models,
            args=arguments,
            train_dataset=datasets.Dataset.from_list(oracle.read_rows(job["dataset"])),
            processing_class=tokenizer,
        )
        trainer.train()
    lines = [line for line in trainer.state.log_history if "grad_norm" in line]
    losses, norms = ([line[key] for line in lines] for key in ("loss", "grad_norm"))
    outcome = oracle.Outcome(losses, norms, trainer.model.state_dict())
    outcome.lines = lines
    return outcome
