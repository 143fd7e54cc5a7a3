"""What plain transformers and peft do with a family, one example at a time and with no dstrain."""

import functools
from pathlib import Path

import peft
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file

from tests.rig import families, oracle


def load(family, folder):
    """With eager attention, since transformers' SDPA leaves out Gemma 2's cap on the scores."""
    model, report = families.auto_class(family).from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def load_adapter(family, source, folder, **settings):
    """By its keys as they are, where peft would rename them wrongly and only warn."""
    if not loses_experts(family):
        return peft.PeftModel.from_pretrained(load(family, source), folder, **settings)
    config = peft.LoraConfig.from_pretrained(folder)
    config.inference_mode = not settings.get("is_trainable")
    network = peft.get_peft_model(load(family, source), config)
    weights = load_file(Path(folder) / "adapter_model.safetensors")
    named = {key.replace(".weight", ".default.weight"): one for key, one in weights.items()}
    assert not network.load_state_dict(named, strict=False).unexpected_keys
    return network


def loses_experts(family):
    return family == "mistral_large4"


@functools.cache
def fused_experts(family):
    """The endings of the weights that hold a matrix for each routed expert, if there are any."""
    named = families.build(family).named_parameters()
    names = [name for name, weight in named if ".experts." in name and weight.ndim == 3]
    return sorted({name[name.index("experts.") :] for name in names})


def stored_shapes(folder):
    """Each weight's name in the files, which is what a server goes by, and its shape."""
    shapes = {}
    for path in Path(folder).glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            shapes |= {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
    return shapes


def own_loss(network, examples):
    """The loss that the model returns, which includes the router's where the model adds it."""
    config = network.config.get_text_config()
    is_routed = hasattr(config, "output_router_logits") and config.num_experts_per_tok
    routing = {"output_router_logits": True} if is_routed else {}
    total = 0
    for tokens, start in examples:
        labels = tokens.masked_fill(torch.arange(len(tokens)) < start, -100)
        output = network(input_ids=tokens[None], labels=labels[None], use_cache=False, **routing)
        total += output.loss * (len(tokens) - start)
    return total / sum(len(tokens) - start for tokens, start in examples)


def train(network, job):
    return oracle.train(**job, network=network, make_optimizer=torch.optim.SGD, loss_of=own_loss)


@torch.no_grad()
def logits(network):
    return network.eval()(input_ids=torch.arange(7, 47)[None], use_cache=False).logits


def reply(network, folder, prompt, max_new_tokens):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokens = torch.tensor([tokenizer.encode(prompt)])
    stops = tokenizer.convert_tokens_to_ids(["</s>", "<|end|>"])
    row = network.eval().generate(
        input_ids=tokens, max_new_tokens=max_new_tokens, do_sample=False, eos_token_id=stops
    )
    return tokenizer.decode(row[0, tokens.shape[1] :], skip_special_tokens=True)
