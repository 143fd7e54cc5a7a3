"""How a frozen base model is quantised, as the options and as bitsandbytes' config say it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from dstrain.config.options import RunConfig

BITSANDBYTES = "bitsandbytes"
# An adapter that was trained on a quantised base has this file, a BitsAndBytesConfig.
QUANTISATION_CONFIG = "quantization_config.json"


@dataclass(frozen=True)
class Quantisation:
    kind: Literal["nf4", "fp4", "int8"]
    is_nested: bool = False  # Double quantisation: the 4-bit blocks' scales are in 8 bits.
    block_size: int = 64  # This many 4-bit weights share a scale. In int8, a row does.

    @classmethod
    def of_options(cls, options: RunConfig) -> Self | None:
        if options.load_in_4bit:
            return cls(options.bnb_4bit_quant_type, options.use_bnb_nested_quant)
        return cls("int8") if options.load_in_8bit else None

    @classmethod
    def of_config(cls, config: Mapping[str, Any]) -> Self:
        """Read a BitsAndBytesConfig, with transformers' defaults."""
        if config.get("load_in_8bit"):
            return cls("int8")
        is_nf4 = config.get("bnb_4bit_quant_type") == "nf4"
        return cls("nf4" if is_nf4 else "fp4", bool(config.get("bnb_4bit_use_double_quant")))

    def as_options(self) -> dict[str, Any]:
        if self.kind == "int8":
            return {"load_in_8bit": True}
        details = {"bnb_4bit_quant_type": self.kind, "use_bnb_nested_quant": self.is_nested}
        return {"load_in_4bit": True} | details

    def as_config(self) -> dict[str, Any]:
        """Return the arguments of the BitsAndBytesConfig that quantises in this way."""
        if self.kind == "int8":
            return {"load_in_8bit": True}
        details = {"bnb_4bit_quant_type": self.kind, "bnb_4bit_use_double_quant": self.is_nested}
        return {"load_in_4bit": True} | details

    def __str__(self) -> str:
        if self.kind == "int8":
            return self.kind
        return self.kind.upper() + " with double quantisation" * self.is_nested
