"""Damaging a run's files and running it again. This runs on a pool's rank."""

import contextlib
import os
import random
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import dstrain
from dstrain import UserError, cli
from tests.rig import damage, modules
from tests.rig.runs import stop_after, train_with

STOP = 4


def train(kind, options, is_stopped=False):
    if kind != "module":
        return train_with(options, stop_after(STOP) if is_stopped else ())
    callbacks = [modules.At(STOP if is_stopped else 0, interruption="the test")]
    with modules.trainer(options, tests=(modules.X, modules.Y), callbacks=callbacks) as trainer:
        return trainer.train()


def model_in(folder):
    """Every file that decides what the model does."""
    patterns = ("*.safetensors", "config.json", "*tokenizer*", "adapter*", "gener*", "*.jinja")
    return {file.name: file.read_bytes() for pattern in patterns for file in folder.glob(pattern)}


@dataclass
class Scene:
    """A run's folder and its cache, which can be put back as they were."""

    kind: str
    options: dict
    live: Path

    @property
    def out(self):
        return self.options["output_dir"]

    @contextlib.contextmanager
    def own_cache(self):
        with mock.patch.dict(os.environ, DSTRAIN_CACHE=str(self.live / "cache")):
            yield

    def prepare(self, is_finished):
        with self.own_cache():
            train(self.kind, self.options, is_stopped=not is_finished)
            shutil.copytree(self.live, self.live.with_suffix(".kept"))
            self.score = self.evaluate()
            train(self.kind, self.options)
        self.model = model_in(self.out)
        assert any(name.endswith(".safetensors") for name in self.model)
        return self

    def evaluate(self):
        return None if self.kind == "module" else dstrain.evaluate(self.out)

    def try_case(self, seed):
        draw = random.Random(seed)
        shutil.rmtree(self.live)
        shutil.copytree(self.live.with_suffix(".kept"), self.live)
        file = draw.choice(sorted(filter(Path.is_file, self.live.rglob("*"))))
        damage.inflict(kind := draw.choice(damage.KINDS), file, draw)
        print(f"case {seed}: {file} is {kind}")
        with self.own_cache():
            if draw.random() < 0.2:
                assert cli.main(["report", str(self.out), "--output", f"{self.live}.html"]) == 0
            # Without its newest checkpoint, an unfinished run's result is an earlier one.
            if draw.random() < 0.2 and f"checkpoint-{STOP}" not in file.parts:
                with contextlib.suppress(UserError):
                    assert self.evaluate() == self.score
            try:
                train(self.kind, self.options)
            except UserError as error:
                return f"refused: {str(error).splitlines()[-1]}"
        assert model_in(self.out) == self.model
        return "the same model"


def try_cases(scene, is_finished, seeds):
    scene.prepare(is_finished)
    return Counter(map(scene.try_case, seeds))
