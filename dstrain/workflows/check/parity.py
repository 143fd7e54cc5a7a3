"""Compare the run's first steps with the reference, which lives on rank 0."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dstrain.core.errors import UserError
from dstrain.core.files import fingerprint
from dstrain.core.protocols import Callback, Metrics, Progress, TrainModule
from dstrain.core.tensors import DTYPES
from dstrain.engines.base import BaseEngine
from dstrain.engines.optim.optimizers import parameter_groups
from dstrain.models.model_spec import ModelSpec
from dstrain.models.quantised.weight import with_dequantised
from dstrain.workflows.check.agreement import Comparison, Difference
from dstrain.workflows.check.findings import Finding, within
from dstrain.workflows.check.packing import LEAK, Neighbours
from dstrain.workflows.check.reference import Reference
from dstrain.workflows.check.updates import PlainOptimizer, Sample, sample
from dstrain.workflows.finetune.reference_pass import open_reference
from dstrain.workflows.job import Job

SPLIT_STEP = 2  # It has one example in each micro-batch. Step 1 is batched as in training.
_SUSPECTS = "Check again with --backend ddp, then --fused_kernels false, to find the part at fault."


@dataclass
class ParityCallback(Callback):
    job: Job
    spec: ModelSpec
    module: TrainModule[BaseEngine]
    steps: Sequence[Sequence[Any]]  # It holds the examples of each step.
    found: dict[str, Finding] = field(default_factory=dict)
    reference: Reference = field(init=False)
    _optimizer: PlainOptimizer = field(init=False)
    _comparison: Comparison = field(init=False)
    _gradient: Sample = field(default_factory=dict)
    _losses: dict[int, tuple[str, str | None]] = field(default_factory=dict)

    def on_start(self, progress: Progress) -> None:
        task, engine, ranks = self.module.task, self.module.engine, self.job.ranks
        neighbours = Neighbours.measure(task, engine, self.steps[0], ranks.device)
        weights = self._weights()
        ranks.on_main(lambda: self._begin(weights, neighbours))

    def on_backward_start(self, progress: Progress) -> None:
        if progress.step < SPLIT_STEP:
            self.job.ranks.on_main(lambda: self._expect(self.steps[progress.step]))

    def on_backward(self, progress: Progress) -> None:
        if progress.step >= SPLIT_STEP:
            return
        is_main = self.job.ranks.is_main
        if is_main:  # Start anew, since fp16 runs a step again after an overflow.
            self._comparison.difference = Difference(self._comparison.expected.gradient)
        for name in self.module.engine.trained:
            try:
                gradient = progress.gradient(name)
            except UserError:  # Some DeepSpeed configs give only the norm.
                return
            if is_main:
                self._comparison.difference.add(name, gradient)
                self._gradient[name] = sample(gradient)

    def on_log(self, progress: Progress, metrics: Metrics) -> None:
        if progress.step > SPLIT_STEP:
            return
        ranks, engine = self.job.ranks, self.module.engine
        weights = self._weights()
        after = {name: sample(weights[name]) for name in engine.trained}
        are_alike = len(set(ranks.gather(fingerprint([x.tolist() for x in after.values()])))) == 1
        ranks.on_main(lambda: self._judge(progress.step, metrics, after, are_alike))
        ranks.on_main(lambda: self.reference.adopt(weights))

    def on_save(self, progress: Progress) -> None:
        """Give the reference the EMA weights, which an export of the checkpoint should have."""
        if self.job.plan.options.ema_decay and progress.step == SPLIT_STEP:
            with self.module.engine.averaged():
                weights = self._weights()
            self.job.ranks.on_main(lambda: self.reference.adopt(weights))

    def findings(self) -> list[Finding]:
        order = ("weights", "packing", "loss", "gradient", "accumulation", "update")
        rows = self.job.ranks.on_main(lambda: [astuple(self.found[name]) for name in order])
        return [Finding(*row) for row in rows]

    def _weights(self) -> dict[str, Tensor]:
        return with_dequantised(self.module.engine.model, self.module.engine.weights())

    def _begin(self, weights: Mapping[str, Tensor], neighbours: Neighbours) -> None:
        options, device = self.job.plan.options, self.job.ranks.device
        steps = self.steps[:SPLIT_STEP] if self.spec.task.uses_reference else []
        scores = None
        # The reference model comes first, so that the two never share the memory.
        if steps and (name := options.ref_model):
            other = Reference(open_reference({"model_name_or_path": name}, self.spec), device, 0)
            scores = other.scores(steps, self.spec)
            del other
        router_loss_weight = getattr(self.module.task, "router_loss_weight", 0.0)
        self.reference = reference = Reference(self.spec, device, router_loss_weight)
        self.found["weights"] = self._judge_weights(weights)
        reference.adopt(weights)
        reference.ref_log_probs = scores or reference.scores(steps, self.spec)
        self.found["packing"] = neighbours.judge(reference, is_rounded(self.job))
        groups = parameter_groups(reference.model, 1.0)
        exempt = {p for group in groups if not group["weight_decay"] for p in group["params"]}
        self._optimizer = PlainOptimizer(
            options,
            {name: sample(weights[name]) for name in self.module.engine.trained},
            {name for name, parameter in reference.parameters.items() if parameter in exempt},
        )

    def _judge_weights(self, weights: Mapping[str, Tensor]) -> Finding:
        reference, dtype = self.reference, DTYPES[self.job.plan.precision]
        is_new_adapter = self.spec.source.adapter is None
        stored = {
            name: parameter.detach()
            for name, parameter in reference.parameters.items()
            if name not in reference.randomly_initialised
            if not (is_new_adapter and (".lora_" in name or ".modules_to_save" in name))
        }
        if not stored or self.job.plan.options.load_weights_from:
            return Finding("weights", "n/a", "the run does not start from the model's files")
        wrong = [
            name
            for name, own in stored.items()
            if not torch.equal(own.to("cpu", dtype), weights[name].to(dtype))
        ]
        files = "as the model's files have them"
        if not wrong:
            return Finding("weights", "pass", f"{len(stored)} tensors start {files}")
        fault = f"{len(wrong)} tensors, such as {wrong[0]}, are not {files}"
        return Finding("weights", "FAIL", f"{fault}. Check again with --backend ddp.")

    def _expect(self, examples: Sequence[Any]) -> None:
        expected = self.reference.step(examples)
        in_bf16 = partial(self.reference.step, examples, rounded=True)
        rounded = in_bf16 if is_rounded(self.job) else None
        difference = Difference(expected.gradient)
        self._comparison = Comparison(expected, rounded, difference, self.job.ranks.mesh.data.size)

    def _judge(self, step: int, metrics: Metrics, after: Sample, are_ranks_alike: bool) -> None:
        comparison, loss, norm = self._comparison, metrics["loss"], metrics["grad_norm"]
        del self._comparison  # This frees a full copy of the gradient.
        if not self._gradient:  # Assume the reference's, so that only the norm is judged.
            for name, own in comparison.expected.gradient.items():
                comparison.difference.add(name, own)
        difference, count = comparison.difference, len(self.steps[step - 1])
        error = difference.error if self._gradient else abs(norm / difference.norm - 1)
        name, batch = "gradient", f"{count} examples on {self.job.ranks.size} rank(s)"
        if step == SPLIT_STEP:
            name, batch = "accumulation", f"{count} examples in a micro-batch each"
        fault = comparison.gradient_fault(norm)
        self.found[name] = Finding.of(
            name,
            f"the {'gradient' if self._gradient else 'norm'} of {batch} is the reference's, "
            f"{within(error)}{comparison.remark}",
            fault and f"{fault} ({batch}). {_SUSPECTS}",
        )
        expected = float(comparison.expected.shares.sum())
        self._losses[step] = (f"{loss:.5f} against {expected:.5f}", comparison.loss_fault(loss))
        self._judge_losses()
        if math.isfinite(norm):
            self._optimizer.follow(self._gradient, norm, self.module.schedule(step - 1), after)
        self.found["update"] = self._optimizer.judge(are_ranks_alike)

    def _judge_losses(self) -> None:
        measured, faults = zip(*self._losses.values(), strict=True)
        fault = next(filter(None, faults), None)
        self.found["loss"] = Finding.of("loss", ", then ".join(measured), fault and f"{fault}.")
        is_only_when_shared = len(faults) == SPLIT_STEP and faults[0] and not faults[1]
        if is_only_when_shared and self.found["packing"].verdict == "pass":
            fault = "in training the loss is right only with one example in a micro-batch"
            detail = f"{fault}, as when {LEAK}. Pass --packing false."
            self.found["packing"] = Finding("packing", "FAIL", detail)


def is_rounded(job: Job) -> bool:
    """Return whether any of the run's arithmetic is coarser than fp32."""
    plan = job.plan
    comm_dtype = plan.ds.literal("communication_data_type") if plan.ds else None
    uses_tf32 = plan.options.tf32 and job.ranks.device.type == "cuda"
    return plan.precision != "fp32" or uses_tf32 or comm_dtype not in (None, "fp32")
