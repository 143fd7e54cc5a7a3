"""Deciding how a base model is quantised, from its config, its adapter and the options."""

import json
from collections.abc import Mapping
from typing import Any

from dstrain.config.options import RunConfig, given_options, options_in
from dstrain.config.quantisation import BITSANDBYTES, QUANTISATION_CONFIG, Quantisation
from dstrain.core.errors import UserError
from dstrain.models.adapters import Adapter

_DEQUANTISED = {"fp8": "FP8", "fbgemm_fp8": "FP8", "mxfp8": "MXFP8", "mxfp4": "MXFP4"}
_SWITCHES = ("load_in_4bit", "load_in_8bit")


def take_quantization_config(config: Any, name: str, is_read: bool) -> dict[str, Any] | None:
    """Remove the config's description of its files, which transformers would act on."""
    found = [
        vars(one).pop("quantization_config", None) for one in (config, config.get_text_config())
    ]
    stored_as = next(filter(None, found), None)
    if stored_as is None or not is_read:
        return None
    # Folders from before transformers 4.32 name no method.
    is_bnb = any(map(stored_as.get, _SWITCHES))
    stored_as = {
        **stored_as,
        "quant_method": BITSANDBYTES if is_bnb else stored_as.get("quant_method"),
    }
    if not (is_bnb or dequantised_format(stored_as)):
        method = str(stored_as.get("quant_method") or "an unknown method")
        raise UserError(
            f"{name} is quantised with {method.upper() if len(method) <= 4 else method}, whose "
            "weights dstrain cannot train on\n"
            "Name the model that it was made from, with --use_peft --load_in_4bit for QLoRA."
        )
    return stored_as


def dequantised_format(stored_as: Mapping[str, Any]) -> str | None:
    """Return the name of the files' number format, if it is one that is dequantised on loading."""
    is_fp8 = stored_as.get("format") == "float-quantized" or stored_as.get("quant_algo") == "FP8"
    return "FP8" if is_fp8 else _DEQUANTISED.get(str(stored_as.get("quant_method")).lower())


def quantisation_of(
    options: RunConfig, stored_as: Mapping[str, Any] | None, adapter: Adapter | None, base: str
) -> Quantisation | None:
    if options.load_in_4bit and options.load_in_8bit:
        raise UserError("--load_in_4bit and --load_in_8bit are both given\nKeep one.")
    if stored_as and stored_as["quant_method"] == BITSANDBYTES:
        own = Quantisation.of_config(stored_as)
        _check_agrees(options, own, base)
        return own
    if adapter and (file := adapter.folder / QUANTISATION_CONFIG).exists():
        trained_on = Quantisation.of_config(json.loads(file.read_bytes())).as_options()
        given = given_options(options, options_in("Quantisation"))
        # The adapter's settings are the defaults, unless the options ask for another width.
        if all(given[name] == (name in trained_on) for name in given.keys() & _SWITCHES):
            options = options.with_options(trained_on | given)
    if not options.load_in_4bit:
        for name in filter(options.is_changed, set(options_in("Quantisation")) - {*_SWITCHES}):
            raise UserError(f"--{name} is for 4-bit weights\nPass --load_in_4bit, or leave it out.")
    return Quantisation.of_options(options)


def _check_agrees(options: RunConfig, own: Quantisation, base: str) -> None:
    implied = RunConfig(**own.as_options())
    for name in filter(options.is_given, options_in("Quantisation")):
        if getattr(options, name) != getattr(implied, name):
            raise UserError(
                f"{base} is already quantised to {own}, but --{name} is "
                f"{str(getattr(options, name)).lower()}\n"
                "Leave it out, or name the model that this one was made from."
            )
