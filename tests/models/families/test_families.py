"""Each family trains, exports, merges and generates as plain transformers and peft do."""

import functools

import pytest

from tests.models.families.page import page
from tests.models.families.trial import Trial
from tests.rig.families import FAMILIES
from tests.rig.runs import DDP1, ROOT, ZERO3

QUICK = ("qwen3_5_text", "gemma4_text-moe", "gpt_oss")
# Those that read a weight outside its module's forward pass, or leave one without a gradient, or
# pass state from layer to layer, or are stored under other names: all that sharding could break.
SHARDED = (
    *("llama4", "mixtral", "mistral3", "qwen3_next", "qwen3_5_moe", "gemma2", "gemma3n_text"),
    *("gemma4", "gemma4_text-moe", "gpt_oss", "deepseek_v3", "deepseek_v4", "glm_moe_dsa"),
    *("granitemoehybrid", "lfm2_moe", "nemotron_h", "inkling_text", "falcon_h1", "jamba", "mamba"),
)


def case(family, layout):
    marks = [] if family in QUICK and layout == DDP1 else [pytest.mark.slow]
    marks += [pytest.mark.deepspeed] if layout.config else []
    return pytest.param((family, layout), id=f"{family}-{layout}", marks=marks)


def cases(families):
    sharded = [case(family, ZERO3) for family in families if family in SHARDED]
    return [case(family, DDP1) for family in families] + sharded


MIXTURES = [
    name for name, sizes in FAMILIES.items() if "expert" in str(sizes) and "dense" not in name
]


@pytest.fixture(scope="module")
def trial_of(pools, tmp_path_factory):
    @functools.cache
    def make(family, layout):
        return Trial(family, pools, tmp_path_factory.mktemp(family), layout)

    return make


@pytest.fixture(params=cases(FAMILIES))
def trial(request, trial_of):
    return trial_of(*request.param)


def test_a_step_in_full_matches_plain_transformers(trial):
    trial.check_full()


def test_the_export_has_the_weight_names_of_its_source(trial):
    trial.check_export()


def test_lora_at_the_default_targets_matches_plain_peft(trial):
    trial.check_lora()


def test_the_merged_model_has_the_logits_of_the_adapter(trial):
    trial.check_merge()


@pytest.mark.parametrize("trial", cases(MIXTURES), indirect=True)
def test_fused_experts_are_adapted_as_by_plain_peft_and_merged(trial):
    trial.check_experts()


def test_predictions_are_those_of_plain_greedy_generation(trial):
    trial.check_generation()


@pytest.mark.slow
def test_the_page_of_models_is_current(trial_of):
    made = page(lambda family: trial_of(family, DDP1))
    assert (ROOT / "docs/models.md").read_text() == made + "\n", "run `make docs/models.md`"
