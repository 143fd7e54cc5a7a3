"""A table of a model's parameters, by child."""

from torch import nn

from dstrain.messages import say_table
from dstrain.parameters import whole_shape


def show_summary(model: nn.Module) -> None:
    def row(name: str, module: nn.Module) -> list[str]:
        sizes = {p: whole_shape(p).numel() for p in module.parameters()}
        trained = sum(size for parameter, size in sizes.items() if parameter.requires_grad)
        return [name, type(module).__name__, f"{sum(sizes.values()):,}", f"{trained:,}"]

    rows = [row(name, child) for name, child in model.named_children()]
    say_table(["child", "class", "parameters", "trained"], [*rows, row("(all)", model)])
