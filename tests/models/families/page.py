"""Writes docs/models.md from the sweeps of families and templates. Run `make docs/models.md`."""

import functools
import re
import tempfile
from pathlib import Path

from tests.models.families import plain
from tests.models.families.trial import Trial
from tests.rig import templates
from tests.rig.families import FAMILIES
from tests.rig.pool import Pool
from tests.rig.runs import ROOT

INTRODUCTION = """\
# Supported models

<!-- Made by `make docs/models.md`; edit tests/models/families/page.py instead. -->

`make test-all` takes a tiny random model of each family below through a step in full, two steps
with LoRA, the export, the merge and generation. Each stage must agree with plain transformers and
peft, in fp32 on a CPU. No published weights of these families were run, other than SmolLM2's. A
family that is not listed takes whichever path the [start-up probe](speed.md#less-work) finds exact;
[`dstrain check`](troubleshooting.md#dstrain-check) tries your own model.

A family is transformers' `model_type`, with a variant after a hyphen. Of a multimodal model, this
table covers the text; see [Images](images.md).
[LoRA](lora.md) adapts linear layers by default, and fused experts if asked.\
"""

ON_TEMPLATES = """\
## Chat templates

These are the published templates that ship with TRL, under the names of its files. Each is checked
on plain, multi-turn, system, reasoning and tool conversations, and listed by what it can train.
[Chat templates](chat-templates.md) explains `each_turn`, and what happens to the rest."""

# The template of a well-known model of each family, where TRL has one.
_TEMPLATES = {
    "llama3_2": "llama",
    "mistral_v3": "mistral",
    "mistral_medium_3_5": "mistral3",
    "mistral_large_4": "mistral_large4",
    "qwen2_5": "qwen2",
    "qwen3": "qwen3 qwen3_moe",
    "qwen3_coder_next": "qwen3_next",
    "qwen3_5_think": "qwen3_5 qwen3_5_text qwen3_5_moe qwen3_5_moe_text",
    "gemma": "gemma gemma2",
    "gemma3": "gemma3 gemma3_text",
    "gemma4_v10": "gemma4 gemma4_text gemma4_unified_text",
    "gptoss": "gpt_oss",
    "deepseekv3": "deepseek_v3",
    "glm4moe": "glm4_moe",
    "glm4_7": "glm4_moe_lite",
    "glm5": "glm_moe_dsa",
    "phi3": "phi3",
    "olmo3_instruct": "olmo3",
    "cohere": "cohere",
    "cohere2": "cohere2",
    "lfm2": "lfm2",
    "nemotron_3_nano": "nemotron_h",
    "laguna": "laguna",
    "inkling": "inkling_text",
    "muse_glimmer": "muse_glimmer",
    "muse_spark": "muse_spark",
}


def page(trial_of):
    """`trial_of(family)` gives that family's trial on one process."""
    statuses = {name: templates.status(name) for name in templates.original_templates()}
    trials = [trial_of(family) for family in sorted(FAMILIES)]
    lines = [
        INTRODUCTION,
        "",
        "| Family | Forward pass | LoRA | Chat template |",
        "|---|---|---|---|",
    ]
    lines += [
        f"| `{one.family}` | {_path(one)} | {_lora(one)} | {_template(one.family, statuses)} |"
        for one in trials
    ]
    lines += ["", "## Slower paths", "", "| Why | Families |", "|---|---|"]
    lines += _grouped({one.family: why for one in trials if (why := _why_slower(one))})
    lines += ["", ON_TEMPLATES, "", "| Trains | Templates |", "|---|---|", *_grouped(statuses)]
    return "\n".join(lines)


def _path(trial):
    layout, head = re.search(r"Forward +(\w+), (\w+ \w+)", trial.full.output).groups()
    return layout if head == "chunked loss" else f"{layout}, {head}"


def _why_slower(trial):
    notice = re.search(r"takes a slower path \(.*?\): (.*)", trial.full.output)
    return notice and notice[1]


def _lora(trial):
    assert (trial.lora.folder / "adapter_model.safetensors").exists()
    if not plain.fused_experts(trial.family):
        return "yes"
    assert (trial.lora_on_experts.folder / "adapter_model.safetensors").exists()
    return (
        "yes; experts must be merged" if plain.loses_experts(trial.family) else "yes, experts too"
    )


def _template(family, statuses):
    model_type = family.partition("-")[0]
    names = [name for name, families in _TEMPLATES.items() if model_type in families.split()]
    return f"`{names[0]}`: {statuses[names[0]]}" if names else "not tested"


def _grouped(labels):
    """Table rows, each with a label and the names that have it."""
    names = {label: [] for label in sorted(labels.values())}
    for name, label in labels.items():
        names[label].append(f"`{name}`")
    return [
        f"| {label[0].upper()}{label[1:]} | {', '.join(some)} |" for label, some in names.items()
    ]


def _new_trial(pools, root, family):
    return Trial(family, pools, Path(tempfile.mkdtemp(dir=root)))


if __name__ == "__main__":
    pool = Pool(1)
    try:
        with tempfile.TemporaryDirectory() as root:
            made = page(functools.partial(_new_trial, {1: pool}, root))
        (ROOT / "docs/models.md").write_text(made + "\n")
    finally:
        pool.close()
