"""The real Hugging Face Trainer, which leaves a checkpoint half way and its own final weights.

Run it as `python -m tests.rig.hf_trainer CASES_JSON`, alone or under torchrun.
"""

import json
import sys

import accelerate.state
import peft
import torch
import transformers

from tests.rig import oracle


def collate(rows):
    def padded(key, fill):
        tensors = [torch.tensor(row[key]) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=fill)

    return {"input_ids": padded("input_ids", 0), "labels": padded("labels", -100)}


def train(model, rows, lora=None, **settings):
    if "deepspeed" in settings:  # On a CPU, accelerate leaves DeepSpeed unaware of the group.
        import deepspeed

        deepspeed.init_distributed("gloo")
    arguments = transformers.TrainingArguments(
        use_cpu=True, logging_steps=1, train_sampling_strategy="sequential", **settings
    )
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    transformers.set_seed(0)
    trainer = transformers.Trainer(
        peft.get_peft_model(loaded, peft.LoraConfig(task_type="CAUSAL_LM", **lora))
        if lora
        else loaded,
        arguments,
        train_dataset=oracle.read_rows(rows),
        data_collator=collate,
        processing_class=transformers.AutoTokenizer.from_pretrained(model),
    )
    trainer.train()
    if trainer.is_deepspeed_enabled and trainer.model_wrapped.zero_optimization_stage() == 3:
        state = trainer.model_wrapped._zero3_consolidated_16bit_state_dict()
    else:
        state = trainer.model.state_dict()
    if trainer.is_world_process_zero():
        trainer.model.save_pretrained(f"{arguments.output_dir}/final", state_dict=state)
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


if __name__ == "__main__":
    for case in json.loads(sys.argv[1]):
        train(**case)
