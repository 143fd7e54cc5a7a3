"""Tells which trainer a run file was written for, by its keys."""

from collections.abc import Collection

from dstrain.config.dialects.axolotl import AXOLOTL
from dstrain.config.dialects.llamafactory import LLAMAFACTORY
from dstrain.config.dialects.llamafactory_v1 import LLAMAFACTORY_V1
from dstrain.config.dialects.table import Dialect, look_up
from dstrain.config.dialects.trl import TRL
from dstrain.config.options import RunConfig
from dstrain.config.spellings import MASK_SWITCHES, PRECISION_SWITCHES, usual_name
from dstrain.core.errors import UserError, suggest

DIALECTS = {"trl": TRL, "axolotl": AXOLOTL, "llamafactory": LLAMAFACTORY}
DIALECTS |= {"llamafactoryv1": LLAMAFACTORY_V1}
_OF_LLAMAFACTORY = {"stage", "finetuning_type", "template", "cutoff_len", "dataset_dir"}
_OF_V1 = {"template", "cutoff_len", "model_class", "peft_config", "dist_config", "kernel_config"}


def is_option(name: str) -> bool:
    return usual_name(name) in (*RunConfig.model_fields, *PRECISION_SWITCHES, *MASK_SWITCHES)


def dialect_named(name: str) -> Dialect | None:
    if (word := name.lower().replace("-", "")) not in (known := [*DIALECTS, "dstrain"]):
        raise UserError(f"--dialect {name} is not known; {suggest(name, known)}")
    return DIALECTS.get(word)


def recognise(keys: Collection[str]) -> Dialect | None:
    """Return the dialect, or None for dstrain's own. A file of only options is always that."""
    if "base_model" in keys:
        return AXOLOTL
    if "model" in keys and "stage" not in keys and _OF_V1.intersection(keys):
        return LLAMAFACTORY_V1
    if _OF_LLAMAFACTORY.intersection(keys):
        return LLAMAFACTORY
    is_foreign = any(look_up(TRL.keys, key) and not is_option(key) for key in keys)
    has_own = any(is_option(key) and not look_up(TRL.keys, key) for key in keys)
    names_data = any(key in keys for key in TRL.data_keys)
    return TRL if is_foreign and (names_data or not has_own) else None


def may_be_trls(keys: Collection[str]) -> bool:
    """Return whether a file that dstrain reads as its own would be a whole file for TRL too."""
    return "dataset_name" in keys and all(look_up(TRL.keys, key) for key in keys)
