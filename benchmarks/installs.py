"""Install dstrain in new environments, and train outside the checkout with what was installed.

python -m benchmarks.installs [with-deepspeed] [without-deepspeed]
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
_PINNED = ("--constraint", ROOT / "constraints.txt")
_PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


class Environment:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        venv.create(folder / "venv", with_pip=True)

    def run(self, tool: str, *arguments: object) -> str:
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        variables["DSTRAIN_CACHE"] = str(self.folder / "cache")
        command = [self.folder / "venv/bin" / tool, *map(str, arguments)]
        ended = subprocess.run(
            command, cwd=self.folder, env=variables, capture_output=True, text=True
        )
        if ended.returncode:
            sys.exit(f"{ended.stdout[-3000:]}{ended.stderr[-3000:]}\n{tool} failed")
        return ended.stdout

    def install(self, *what: object) -> None:
        self.run("pip", "install", "--no-compile", *what)

    def build_wheel(self) -> Path:
        self.run("pip", "wheel", "--no-deps", "--wheel-dir", "dist", ROOT)
        return next(self.folder.glob("dist/*.whl"))

    def train(self, source: str, backend: str) -> None:
        version = self.run("dstrain", "--version").strip()
        self.run("dstrain", "train", "--ds_config", "zero3")
        (record,) = (json.loads(file.read_text()) for file in self.folder.glob("runs/*/run.json"))
        shutil.rmtree(self.folder / "runs")
        model = Path(record["options"]["model_name_or_path"]).name
        print(f"{version} from {source}: {record['status']} on {record['backend']}, with {model}")
        if (record["status"], record["backend"]) != ("finished", backend):
            sys.exit(f"it should have finished on {backend}")


def lower_bounds() -> list[str]:
    """Each dependency but DeepSpeed at the oldest release that pyproject.toml allows."""
    bounds = (re.match(r"([\w-]+)>=([\d.]+)", one) for one in _PROJECT["dependencies"])
    return [f"{bound[1]}=={bound[2]}" for bound in bounds if bound and bound[1] != "deepspeed"]


def with_deepspeed(environment: Environment) -> None:
    """The two have the same dependencies, so they take turns in one environment."""
    environment.install(*_PINNED, environment.build_wheel())
    environment.train("a wheel", "deepspeed")
    environment.run("pip", "uninstall", "--yes", "dstrain")
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()
    environment.install(*_PINNED, f"git+{ROOT.as_uri()}@{commit}")
    environment.train("a git URL", "deepspeed")


def without_deepspeed(environment: Environment) -> None:
    """This also tries the lower bounds, apart from torch's, which is pinned."""
    oldest = ["torch" if one.startswith("torch==") else one for one in lower_bounds()]
    environment.install("--no-deps", environment.build_wheel())
    environment.install(*_PINNED, *oldest)
    environment.train("a wheel, on the oldest dependencies", "ddp")


WAYS = {"with-deepspeed": with_deepspeed, "without-deepspeed": without_deepspeed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ways", nargs="*", metavar="WAY", help=f"Of {', '.join(WAYS)}.")
    ways = parser.parse_args().ways or WAYS
    if not set(ways) <= set(WAYS):
        parser.error(f"choose from {', '.join(WAYS)}")
    for way in ways:
        with tempfile.TemporaryDirectory() as folder:
            WAYS[way](Environment(Path(folder)))


if __name__ == "__main__":
    main()
