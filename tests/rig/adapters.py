"""What plain peft makes of a LoRA run."""

import warnings

import peft
import torch
import transformers
from safetensors.torch import load_file

import dstrain
from tests.rig import oracle
from tests.rig.runs import DDP1, metrics

CAUSAL = transformers.AutoModelForCausalLM
TOKENS = torch.arange(3, 20)[None]
LORA = {"use_peft": True, "lora_r": 3, "lora_alpha": 6}


def adapter_outcome(folder):
    lines = metrics(folder)
    losses, norms = ([line[key] for line in lines] for key in ("loss", "grad_norm"))
    return oracle.Outcome(losses, norms, load_file(folder / "adapter_model.safetensors"))


def load_adapter(base, folder, **settings):
    """peft only warns of weights that it expected in the file, so that is made an error."""
    with warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", "Found missing adapter keys")
        return peft.PeftModel.from_pretrained(CAUSAL.from_pretrained(base), folder, **settings)


def trained_by_peft(network, job, **changes):
    outcome = oracle.train(**job, network=network, make_optimizer=torch.optim.SGD, **changes)
    outcome.weights = peft.get_peft_model_state_dict(network, save_embedding_layers=False)
    return outcome


def expected(train, job, base=None):
    """Plain peft, from the adapter that dstrain starts with on one plain process."""
    start = train(DDP1, job, learning_rate=0, max_steps=1).output_dir
    network = load_adapter(base or job["model_name_or_path"], start, is_trainable=True)
    return trained_by_peft(network, job)


def assert_merges(base, folder):
    """The merged model is complete, and gives the logits of the adapter in plain peft."""
    dstrain.export(folder, target := folder.with_name(f"{folder.name}-merged"), merge=True)
    merged, report = CAUSAL.from_pretrained(target, output_loading_info=True)
    assert not any(report.values()), report
    logits = load_adapter(base, folder).eval()(input_ids=TOKENS).logits
    torch.testing.assert_close(merged(TOKENS).logits, logits)
    return merged
