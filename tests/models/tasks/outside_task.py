"""A whole task in one file, outside the package: next-token prediction with PaLM's z-loss."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from dstrain.core.protocols import CollatingTask, Sums
from dstrain.data.examples import IGNORED
from dstrain.models.tasks.causal_lm import DecoderSpec
from dstrain.models.tasks.task_spec import register_task

WEIGHT = 0.1


@dataclass
class ZLoss(CollatingTask):
    path: object
    device: torch.device

    def denominators(self, examples):
        return {"tokens": sum(example.num_targets for example in examples)}

    def collate(self, examples):
        return self.path.collate(examples, self.device)

    def sums(self, model, batch):
        logits = model(**batch.inputs).logits.flatten(0, 1)[batch.predictors].float()
        z_loss = logits.logsumexp(1).square().sum()
        loss = F.cross_entropy(logits, batch.targets, reduction="sum") + WEIGHT * z_loss
        return Sums({"tokens": loss}, {"z_loss": torch.stack([z_loss, batch.counts.sum()])})


@register_task
class ZLossSpec(DecoderSpec):
    name = "z_loss"
    defaults = {"learning_rate": 3e-3}  # noqa: RUF012

    def metrics(self, spec):
        return ["z_loss"]

    def build(self, context):
        return ZLoss(context.path, context.device)

    def plain_share(self, plain, example, step):
        labels = plain.row(example.labels)[0, 1:]
        logits = plain.forward(input_ids=plain.row(example.input_ids)).logits[0, :-1].float()
        logits, labels = logits[labels != IGNORED], labels[labels != IGNORED]
        losses = F.cross_entropy(logits, labels, reduction="none")
        total = (losses + WEIGHT * logits.logsumexp(1) ** 2).sum()
        return total / sum(one.num_targets for one in step)
