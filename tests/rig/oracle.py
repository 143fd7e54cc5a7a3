"""The reference: one process, plain PyTorch, one example at a time, and no code of dstrain's."""

import functools
import json
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers


@dataclass
class Outcome:
    losses: list = field(default_factory=list)
    grad_norms: list = field(default_factory=list)
    weights: dict = field(default_factory=dict)


def read_rows(dataset):
    return list(map(json.loads, Path(dataset).read_text().splitlines()))


def read_examples(model, dataset):
    """Each row's tokens, and where its completion starts."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    examples = []
    for row in read_rows(dataset):
        prompt, completion = tokenizer.encode(row["prompt"]), tokenizer.encode(row["completion"])
        examples.append((torch.tensor([*prompt, *completion, tokenizer.eos_token_id]), len(prompt)))
    return examples


def mean_loss(network, examples):
    total = targets = 0
    for tokens, start in examples:
        logits = network(tokens[None]).logits[0, start - 1 : -1]
        total += torch.nn.functional.cross_entropy(logits, tokens[start:], reduction="sum")
        targets += len(tokens) - start
    return total / targets


def eval_loss(model, dataset):
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        return float(mean_loss(network.eval(), read_examples(model, dataset)))


def train(
    model_name_or_path,
    dataset,
    global_batch_size,
    max_steps,
    learning_rate,
    weight_decay=0.0,
    max_grad_norm=1.0,
    max_grad_value=None,
    adam_epsilon=1e-8,
    make_optimizer=None,
    rate_at=None,
    frozen=lambda name: False,
    network=None,
    examples=None,
    loss_of=mean_loss,
    **_layout_and_output,
):
    """Rows in the order of the file; by default the rate falls linearly to 0."""
    network = network or transformers.AutoModelForCausalLM.from_pretrained(model_name_or_path)
    network.train()
    examples = examples or read_examples(model_name_or_path, dataset)
    trained = [p for name, p in network.named_parameters() if p.requires_grad and not frozen(name)]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0.0},
    ]
    make_optimizer = make_optimizer or functools.partial(torch.optim.AdamW, eps=adam_epsilon)
    optimizer = make_optimizer(groups, lr=learning_rate)
    starts = range(0, len(examples), global_batch_size)
    outcome = Outcome()
    for step in range(max_steps):
        start = starts[step % len(starts)]
        network.zero_grad()
        loss = loss_of(network, examples[start : start + global_batch_size])
        loss.backward()
        # In fp64, since torch's fp32 norm of a large tensor is off by more than the tolerance.
        norm = torch.cat([p.grad.flatten() for p in trained if p.grad is not None]).double().norm()
        torch.nn.utils.clip_grads_with_norm_(trained, max_grad_norm or torch.inf, norm.float())
        if max_grad_value:
            torch.nn.utils.clip_grad_value_(trained, max_grad_value)
        for group in optimizer.param_groups:
            group["lr"] = rate_at(step) if rate_at else learning_rate * (1 - step / max_steps)
        optimizer.step()
        outcome.losses.append(loss.item())
        outcome.grad_norms.append(norm.item())
    outcome.weights = network.state_dict()
    return outcome
