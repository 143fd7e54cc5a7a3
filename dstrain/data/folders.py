"""Find the files of a split in a folder, from its dataset card or else by their names."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from glob import glob
from pathlib import Path
from typing import Any

import yaml

from dstrain.config.bounded_yaml import load_yaml
from dstrain.core.errors import UserError, first_line, suggest
from dstrain.core.logs.messages import notice
from dstrain.data.file_shards import FORMATS, TEXT_FORMATS, format_of
from dstrain.data.rows import listed

_HELD_OUT = "test|validation|valid|val|dev|eval"
_NOT_DATA = re.compile(r"(readme|license|licence|notice|dataset_infos?)\b", re.IGNORECASE)
_FRONT_MATTER = re.compile(r"\s*---\n(.*?)\n---", re.DOTALL)
# A config with any other key, such as column_names, says how `datasets` is to parse its files.
_ONLY_LOCATE_FILES = {
    *("config_name", "data_files", "data_dir", "default"),
    *("description", "version", "sep", "delimiter"),
}


@dataclass(frozen=True)
class Config:
    """This is one of the `configs` in the card of a data set downloaded from the hub."""

    folder: Path
    entry: dict[str, Any]

    @property
    def name(self) -> str:
        return str(self.entry["config_name"])

    @property
    def needs_datasets(self) -> bool:
        return not self.entry.keys() <= _ONLY_LOCATE_FILES

    @property
    def is_downloaded(self) -> bool:
        patterns = [pattern for split in self._patterns.values() for pattern in split]
        return bool(self._matches(patterns or ["**"]))

    def files(self, split: str) -> list[Path]:
        patterns = self._patterns
        if not patterns:
            return files_of_split(self._root, split)
        if split == "test" and len(patterns) == 1 and "train" not in patterns:
            (split,) = patterns  # The data set is only for evaluation.
        if split not in patterns:
            raise no_such_split(f"{self.folder} ({self.name})", split, patterns)
        if files := self._matches(patterns[split]):
            return files
        raise UserError(
            f"{self.folder} has no data file of the split {split} of {self.name}, which its card "
            f"puts at {', '.join(patterns[split])}\nDownload those files."
        )

    @property
    def _root(self) -> Path:
        return self.folder / str(self.entry.get("data_dir") or "")

    @property
    def _patterns(self) -> dict[str, list[str]]:
        by_split: dict[str, list[str]] = {}
        for entry in listed(self.entry.get("data_files") or []):
            named = entry if isinstance(entry, dict) else {"path": entry}
            paths = map(str, listed(named.get("path", [])))
            by_split.setdefault(str(named.get("split", "train")), []).extend(paths)
        return by_split

    def _matches(self, patterns: Iterable[str]) -> list[Path]:
        root = self._root
        found = (glob(pattern, root_dir=root, recursive=True) for pattern in patterns)  # noqa: PTH207
        return [file for names in found for file in data_among(root / name for name in names)]


def choose_config(folder: Path, name: str | None) -> Config | None:
    """Return the named config, the default, or the only one; None if the folder has none."""
    configs = {config.name: config for config in _configs_in_card(folder)}
    if name in configs:
        return configs[name]
    if not configs:
        has_subfolder = name and (folder / name).is_dir()
        return Config(folder, {"config_name": name, "data_dir": name}) if has_subfolder else None
    if len(configs) == 1:  # A name that was given may be meant for another source.
        return next(iter(configs.values()))
    if name:
        raise UserError(
            f"{folder} has no config {name}; {suggest(name, configs)}\nFix --dataset_config."
        )
    downloaded = [config for config in configs.values() if config.is_downloaded]
    defaults = [one for one in downloaded if one.name == "default" or one.entry.get("default")]
    if len(chosen := defaults or downloaded) != 1:
        raise UserError(
            f"{folder} has the configs {', '.join(configs)}\nChoose one with --dataset_config."
        )
    notice(f"{folder}: of its configs {', '.join(configs)}, only {chosen[0].name} is read")
    return chosen[0]


def _configs_in_card(folder: Path) -> list[Config]:
    card = folder / "README.md"
    try:
        text = card.read_text("utf-8-sig", errors="replace") if card.is_file() else ""
        match = _FRONT_MATTER.match(text)
        metadata = match and load_yaml(match[1], yaml.SafeLoader)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(
            f"cannot read the dataset card {card}: {first_line(error)}\n"
            "Fix it, or name the data files with a glob."
        ) from None
    entries = listed(metadata.get("configs", [])) if isinstance(metadata, dict) else []
    entries = [entry for entry in entries if isinstance(entry, dict)]
    return [Config(folder, entry) for entry in entries if "config_name" in entry]


def no_such_split(source: str, split: str, known: Iterable[str]) -> UserError:
    return UserError(
        f"{source} has no split {split}; it has {', '.join(known)}\n"
        "Set --dataset_train_split or --dataset_test_split."
    )


def data_among(paths: Iterable[Path]) -> list[Path]:
    """Return the data files among the paths. Beside files of rows, Markdown is taken for notes."""
    files = [path for path in sorted(paths) if path.is_file() and format_of(path) in FORMATS]
    files = [file for file in files if not _NOT_DATA.match(file.name)]
    has_rows = any(format_of(file) not in TEXT_FORMATS for file in files)
    return [file for file in files if not (has_rows and format_of(file) == ".md")]


def files_of_split(folder: Path, split: str) -> list[Path]:
    """Return the files named after the split, or failing that, those not named after another."""
    names = [file.relative_to(folder).as_posix() for file in data_among(folder.rglob("*"))]
    names = [name for name in names if "/." not in f"/{name}"]

    def named_after(words: str) -> list[str]:
        return [name for name in names if re.search(rf"(^|[/_.-])({words})[/_.\d-]", name, re.I)]

    chosen = named_after(re.escape(split))
    if not chosen and split == "train":
        held_out = named_after(_HELD_OUT)
        chosen = [name for name in names if name not in held_out]
    elif not chosen and split == "test" and not named_after("train"):
        chosen = named_after(_HELD_OUT) or names
    if names and not chosen:
        raise UserError(
            f"{folder} has data files, but none of {split}\n"
            "Name the files, or set --dataset_train_split or --dataset_test_split."
        )
    if len(chosen) < len(names):
        notice(f"{folder}: {len(chosen)} of {len(names)} files are read as the {split} split")
    return [folder / name for name in chosen]
