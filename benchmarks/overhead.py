"""What a step costs beyond its arithmetic: dstrain's Trainer beside its peers and a bare loop.

python -m benchmarks.overhead
"""

import argparse
import contextlib
import io
import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

import lightning
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.utils.data import DataLoader

import dstrain
from benchmarks.harness import describe_machine

BATCH, RATE, WARMUP, LOGGING_STEPS = 32, 1e-3, 100, 50
Rows = list[dict[str, Tensor]]


class Network(nn.Module):
    """It notes when each step begins, so that every trainer is timed by the same clock."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))
        self.times: list[float] = []

    def forward(self, x: Tensor, labels: Tensor) -> dict[str, Tensor]:
        self.times.append(time.perf_counter())
        return {"loss": F.cross_entropy(self.layers(x), labels)}


def adamw(network: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(network.parameters(), RATE, weight_decay=0, fused=True)


def bare_loop(network: Network, rows: Rows, folder: str) -> None:
    optimizer = adamw(network)
    for batch in DataLoader(rows, BATCH, shuffle=True):
        network(**batch)["loss"].backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def with_dstrain(network: Network, rows: Rows, folder: str) -> None:
    config = dstrain.RunConfig(
        output_dir=folder,
        global_batch_size=BATCH,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        logging_steps=LOGGING_STEPS,
        precision="fp32",
    )
    dstrain.Trainer(network, None, rows, config=config).train()


def with_transformers(network: Network, rows: Rows, folder: str) -> None:
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=BATCH,
        num_train_epochs=1,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        logging_steps=LOGGING_STEPS,
        save_strategy="no",
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    transformers.Trainer(network, arguments, train_dataset=rows).train()


def with_lightning(network: Network, rows: Rows, folder: str) -> None:
    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def training_step(self, batch: dict[str, Tensor]) -> Tensor:
            self.log("loss", loss := self.network(**batch)["loss"])
            return loss

        def configure_optimizers(self) -> Any:
            return adamw(self)

    lightning.Trainer(
        default_root_dir=folder,
        max_epochs=1,
        gradient_clip_val=1.0,
        log_every_n_steps=LOGGING_STEPS,
        enable_progress_bar=False,
        enable_checkpointing=False,
    ).fit(Module(), DataLoader(rows, BATCH, shuffle=True))


def milliseconds_a_step(train: Callable[[Network, Rows, str], None], rows: Rows) -> float:
    network = Network()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        train(network, rows, folder)
    times = network.times[WARMUP:]
    return 1000 * (times[-1] - times[0]) / (len(times) - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    count = BATCH * (WARMUP + args.steps)
    rows = [
        {"x": x, "labels": y}
        for x, y in zip(torch.randn(count, 16), torch.randint(4, (count,)), strict=True)
    ]
    contenders = {
        "A bare loop": bare_loop,
        "dstrain": with_dstrain,
        "Hugging Face Trainer": with_transformers,
        "Lightning": with_lightning,
    }
    rounds = [
        [milliseconds_a_step(one, rows) for one in contenders.values()] for _ in range(args.repeats)
    ]
    medians = list(map(statistics.median, zip(*rounds, strict=True)))
    print(describe_machine("torch", "transformers", "lightning"))
    print("\n| Trainer | Milliseconds a step | Beyond the bare loop |\n|---|---|---|")
    for name, median in zip(contenders, medians, strict=True):
        print(f"| {name} | {median:.2f} | {median - medians[0]:.2f} |")


if __name__ == "__main__":
    main()
