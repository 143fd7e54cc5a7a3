"""Check that the exported folder, read by transformers and peft alone, is the trained model."""

import warnings
from pathlib import Path
from typing import Any

import torch
import transformers

from dstrain.checkpoint.adapter import ADAPTED_CONFIG, ADAPTER_CONFIG, plain_name
from dstrain.checkpoint.exporter import open_verified, write_model
from dstrain.core.errors import first_line
from dstrain.models.model_spec import ModelSpec
from dstrain.workflows.check.findings import Finding
from dstrain.workflows.check.reference import Reference

_TOLERANCE = 1e-3


@torch.no_grad()
def judge_export(
    checkpoint: Path, spec: ModelSpec, reference: Reference, example: Any, dtype: torch.dtype
) -> Finding:
    """Compare an export with `reference`, which has the saved weights, both rounded to `dtype`."""
    folder = checkpoint.parent / "export"
    try:
        write_model(open_verified(checkpoint), folder)
        reloaded = _reload(folder, spec, reference).to(reference.model.device).eval()
    except Exception as problem:  # Whatever keeps it from loading is the finding.
        return Finding("export", "FAIL", f"the export does not load: {first_line(problem)}")
    for parameter in (*reloaded.parameters(), *reference.parameters.values()):
        parameter.copy_(parameter.to(dtype))
    theirs = {plain_name(name): p for name, p in reloaded.named_parameters(remove_duplicate=False)}
    trained = {name: p for name, p in reference.parameters.items() if p.requires_grad}
    wrong = [name for name, p in trained.items() if not torch.equal(theirs.get(name, p[:0]), p)]
    if wrong:
        which = f"{len(wrong)} exported tensors, such as {wrong[0]},"
        return Finding("export", "FAIL", f"{which} are not those that were trained.")
    example = next(iter(example.sequences), example)
    error = float((reference.losses(example, reloaded) - reference.losses(example)).abs().mean())
    kind = "adapter reloads in peft" if (folder / ADAPTER_CONFIG).exists() else "model reloads"
    if error <= _TOLERANCE:
        loads = f"the {kind} with all {len(trained)} trained tensors"
        return Finding("export", "pass", f"{loads}, and gives the same losses")
    fault = f"the export has the trained weights, but its losses are off by {error:.2g}"
    return Finding("export", "FAIL", f"{fault}: its config or its frozen weights differ.")


def _reload(folder: Path, spec: ModelSpec, reference: Reference) -> Any:
    source = spec.source
    trust = {"trust_remote_code": source.trust_remote_code}
    if not (folder / ADAPTER_CONFIG).exists():
        return spec.auto_class.from_pretrained(folder, dtype=torch.float32, **trust)
    import peft  # It is slow to import.

    config = transformers.AutoConfig.from_pretrained(folder / ADAPTED_CONFIG, **trust)
    # A new head or a larger vocabulary is in the adapter.
    settings = {"config": config, "dtype": torch.float32, "ignore_mismatched_sizes": True}
    if source.is_streamed:  # transformers would not quantise experts, nor dequantise every format.
        frozen = {
            name: p.cpu().clone() for name, p in reference.parameters.items() if not p.requires_grad
        }
        weights = frozen | {plain_name(name): b for name, b in reference.model.named_buffers()}
        base = type(reference.model).from_pretrained(None, state_dict=weights, **settings)
    else:
        where = {"revision": source.commit, **trust}
        base = spec.auto_class.from_pretrained(source.base, **where, **settings)
    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(base, folder).get_base_model()
