"""A table of a model's parameters, by child."""

from torch import nn

from dstrain.messages import say_table


def show_summary(model: nn.Module) -> None:
    def row(name: str, module: nn.Module) -> list[str]:
        # Under ZeRO-3 a parameter is an empty placeholder that carries its real size.
        sizes = {p: getattr(p, "ds_numel", p.numel()) for p in module.parameters()}
        trained = sum(size for parameter, size in sizes.items() if parameter.requires_grad)
        return [name, type(module).__name__, f"{sum(sizes.values()):,}", f"{trained:,}"]

    rows = [row(name, child) for name, child in model.named_children()]
    say_table(["child", "class", "parameters", "trained"], [*rows, row("(all)", model)])
