"""One family taken through dstrain from training to generation, and checked at each stage."""

import functools
import tempfile
from pathlib import Path
from typing import NamedTuple

import peft
import torch
from safetensors.torch import load_file

import dstrain
from tests.models.families import plain
from tests.rig import families, oracle, tiny
from tests.rig.runs import DDP1, assert_same, metrics

# Two rows of every step start alike, so that a packed micro-batch shares their prefix.
ROWS = [
    row | {"prompt": "w1 w2 w3 w4 w5 w6 " + row["prompt"]} if number % 5 in (0, 2) else row
    for number, row in enumerate(tiny.pairs(10))
]
PROMPTS = [" ".join(tiny.WORDS[length : 2 * length]) for length in (3, 30, 10)]
NEW_TOKENS = 6
# At a rate of 1, SGD moves each weight by its gradient, so the weights show a small error in it.
FULL = {"optim": "sgd", "learning_rate": 1.0, "weight_decay": 0.0, "max_steps": 1}
FULL |= {"global_batch_size": 5, "shuffle": False, "precision": "fp32"}
# An adapter's B starts at zero, so only a second step has a gradient for A.
LORA = FULL | {"use_peft": True, "lora_r": 3, "lora_alpha": 6, "max_steps": 2, "learning_rate": 0.1}


class Run(NamedTuple):
    folder: Path
    output: str


class Trial:
    """A stage runs once, however many tests and pages need what it made."""

    def __init__(self, family, pools, folder, layout=DDP1):
        self.family, self._pools, self._folder, self._layout = family, pools, folder, layout
        self.source = families.save(family, folder / "source")
        self._data = {
            "model_name_or_path": self.source,
            "dataset": tiny.write_rows(folder / "rows.jsonl", ROWS),
        }

    @functools.cached_property
    def full(self):
        # Activation checkpointing goes with full training on one layout, and LoRA on the other.
        return self._train(self._layout, FULL, gradient_checkpointing=self._layout != DDP1)

    @functools.cached_property
    def lora(self):
        return self._train(self._layout, LORA, gradient_checkpointing=self._layout == DDP1)

    @functools.cached_property
    def lora_on_experts(self):
        return self._train(self._layout, LORA | self._experts_option)

    def check_full(self):
        expected = plain.train(plain.load(self.family, self.source), self._data | FULL)
        weights = plain.load(self.family, self.full.folder).state_dict()
        assert_same(_outcome(self.full.folder, weights), expected)

    def check_export(self):
        assert plain.stored_shapes(self.full.folder) == plain.stored_shapes(self.source)

    def check_lora(self):
        assert "as it loads an adapter" not in self.lora.output
        self._check_adapter(self.lora.folder, LORA)

    def check_merge(self):
        self._check_merge(self.lora.folder)

    def check_experts(self):
        """LoRA on the fused experts, besides the default targets, and its merge."""
        folder = self.lora_on_experts.folder
        is_told = "as it loads an adapter, and so loses it" in self.lora_on_experts.output
        assert is_told == plain.loses_experts(self.family)
        self._check_adapter(folder, LORA | self._experts_option)
        weights = load_file(folder / "adapter_model.safetensors")
        on_experts = [weight for name, weight in weights.items() if ".experts." in name]
        assert on_experts and all(weight.any() for weight in on_experts)
        self._check_merge(folder)

    def check_generation(self):
        """Prompts of unequal length share a batch, and the window fills during one's reply."""
        folder, output = self.full.folder, self._new_folder() / "replies.jsonl"
        self._pools[self._layout.ranks].call(
            dstrain.predict,
            model_name_or_path=folder,
            dataset=tiny.write_rows(output.with_stem("prompts"), [{"prompt": p} for p in PROMPTS]),
            output=output,
            max_new_tokens=NEW_TOKENS,
            precision="fp32",
            **self._layout.options,
        )
        network = plain.load(self.family, folder)
        expected = [plain.reply(network, folder, prompt, NEW_TOKENS) for prompt in PROMPTS]
        assert any(expected)
        assert [row["prediction"] for row in oracle.read_rows(output)] == expected

    def _check_adapter(self, folder, job):
        """Plain peft starts from the adapter that dstrain draws, as saved before it has moved."""
        start = self._train(DDP1, job, learning_rate=0.0, max_steps=1).folder
        network = plain.load_adapter(self.family, self.source, start, is_trainable=True)
        expected = plain.train(network, self._data | job)
        expected.weights = peft.get_peft_model_state_dict(network, save_embedding_layers=False)
        assert_same(_outcome(folder, load_file(folder / "adapter_model.safetensors")), expected)

    def _check_merge(self, folder):
        merged = self._new_folder()
        dstrain.export(folder, merged, merge=True)
        adapted = plain.logits(plain.load_adapter(self.family, self.source, folder))
        assert (adapted - plain.logits(plain.load(self.family, self.source))).abs().max() > 1e-3
        logits = plain.logits(plain.load(self.family, merged))
        torch.testing.assert_close(logits, adapted, atol=1e-5, rtol=0)
        assert plain.stored_shapes(merged) == plain.stored_shapes(self.source)

    @property
    def _experts_option(self):
        return {"lora_target_parameters": ",".join(plain.fused_experts(self.family))}

    def _train(self, layout, job, **changes):
        pool, folder = self._pools[layout.ranks], self._new_folder()
        pool.call(dstrain.train, **self._data | job | layout.options | changes, output_dir=folder)
        return Run(folder, pool.output)

    def _new_folder(self):
        return Path(tempfile.mkdtemp(dir=self._folder))


def _outcome(folder, weights):
    losses, norms = ([line[key] for line in metrics(folder)] for key in ("loss", "grad_norm"))
    return oracle.Outcome(losses, norms, weights)
