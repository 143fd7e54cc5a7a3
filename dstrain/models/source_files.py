"""What a checkpoint keeps of the source model's files, so that an export needs no source."""

import fnmatch
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub as hub
from huggingface_hub.hf_api import RepoFile
from transformers.modeling_utils import load_state_dict

from dstrain.checkpoint.adapter import ADAPTED_CONFIG, ADAPTER_CONFIG
from dstrain.checkpoint.base.files import weights_in
from dstrain.checkpoint.card import CARD
from dstrain.checkpoint.exporter import TOKENIZER_FILES
from dstrain.checkpoint.hub_weights import refer_to_hub
from dstrain.checkpoint.naming import SourceNames
from dstrain.checkpoint.stored import StoredTensor
from dstrain.core import run_files
from dstrain.core.errors import first_line
from dstrain.core.files import first_unsafe_path
from dstrain.core.logs.messages import notice
from dstrain.models.model_spec import ModelSpec
from dstrain.models.source import ModelSource

_OTHER_FILES = ("*.json", "*.txt", "*.md", "*.py", "*.jinja", "LICEN[CS]E*", "NOTICE*", "COPYING*")
# These describe the source's own weights or training, and would be false of the export.
_STALE = (
    *("*.index.json", "params.json", "modules.json", "*quant*config.json", CARD),
    *(ADAPTER_CONFIG, ADAPTED_CONFIG, "trainer_state.json", "*_results.json", "*args.json"),
    *(run_files.RECORD, run_files.DS_CONFIG, run_files.EPOCHS),
)
_PROCESSOR_FOLDERS = ("*tokenizer", "*processor")
_LARGEST_OTHER_FILE = 10 * 2**20  # Anything larger is data, and would be in every checkpoint.


def source_files(source: ModelSource) -> dict[str, bytes]:
    """Return the tokenizer's files and the model's files other than weights, by name."""
    tokenizer = str(source.tokenizer.name_or_path)
    if source.from_scratch:  # Its config may be in any folder, among unrelated files.
        return _read(tokenizer, source.commit if tokenizer == source.base else None, _of_tokenizer)
    if tokenizer == source.base:
        files = _read(source.base, source.commit, _of_either)
    else:
        files = _read(source.base, source.commit, _of_model) | _read(tokenizer, None, _of_tokenizer)
    has_code = any(b'"auto_map"' in files[name] for name in fnmatch.filter(files, "*config.json"))
    return {name: files[name] for name in files if has_code or not name.endswith(".py")}


def _of_tokenizer(name: str, size: int) -> bool:
    return "/" not in name and _matches(name, TOKENIZER_FILES)


def _of_model(name: str, size: int) -> bool:
    path = PurePosixPath(name)
    if path.name.startswith(".") or _matches(path.name, _STALE):
        return False
    if len(path.parts) > 1:
        is_processors = len(path.parts) == 2 and _matches(path.parts[0], _PROCESSOR_FOLDERS)
        return is_processors and _of_either(path.name, size)
    is_small = size <= _LARGEST_OTHER_FILE
    return is_small and _matches(name, _OTHER_FILES) and not _of_tokenizer(name, size)


def _of_either(name: str, size: int) -> bool:
    return _of_tokenizer(name, size) or _of_model(name, size)


def _matches(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _read(model: str, revision: str | None, wanted: Callable[[str, int], bool]) -> dict[str, bytes]:
    folder = Path(model) if Path(model).is_dir() else _download(model, revision, wanted)
    inner = (file for pattern in _PROCESSOR_FOLDERS for file in folder.glob(f"{pattern}/*"))
    files = {file.relative_to(folder).as_posix(): file for file in (*folder.glob("*"), *inner)}
    return {
        name: file.read_bytes()
        for name, file in sorted(files.items())
        if file.is_file() and wanted(name, file.stat().st_size)
    }


def _download(name: str, revision: str | None, wanted: Callable[[str, int], bool]) -> Path:
    """Return the model's folder in the hub's cache, which loading alone leaves incomplete."""
    try:
        for file in hub.list_repo_tree(name, revision=revision, recursive=True):
            is_file = isinstance(file, RepoFile) and not first_unsafe_path([file.path])
            if is_file and wanted(file.path, getattr(file, "size", 0)):
                hub.hf_hub_download(name, file.path, revision=revision)
    except Exception as error:  # The hub's errors have no common base class.
        if not hub.constants.HF_HUB_OFFLINE:
            notice(
                f"the export gets only those files of {name} that are in the cache, because the "
                f"hub did not give the rest: {first_line(error)}"
            )
    known = ("config.json", "tokenizer_config.json", "tokenizer.json")
    cached = (hub.try_to_load_from_cache(name, file, revision=revision) for file in known)
    return next(Path(file).parent for file in cached if isinstance(file, str))


def describe_source(spec: ModelSpec) -> dict[str, Any]:
    """Return the names and shapes in the source's files, and the weights that are never loaded.

    Multi-token prediction layers are the usual example of the latter. A model of another class
    than its source, such as a new classifier, has no use for the source's names or its head.
    """
    # `dstrain check` may have cut the model, and the layers that it dropped are not meant here.
    source = replace(spec.source, config=spec.source.published_config)
    model = replace(spec, source=source).meta_model()
    record: dict[str, Any] = {
        "is_remote_code": bool(model.is_remote_code()),
        "vocab_size": getattr(source.config.get_text_config(), "vocab_size", None),
    }
    if model.is_remote_code():  # An export does not run remote code, so it cannot ask for these.
        record["parameters"] = list(dict(model.named_parameters(remove_duplicate=False)))
    classes = source.config.architectures or [type(model).__name__] * (not spec.classes)
    if source.from_scratch or type(model).__name__ not in classes:
        return record
    files = source.weight_files()
    weights = weights_in(files, source.stored_as)
    shapes = {key: list(one.shape) for key, one in weights.items()}
    unloaded = set(SourceNames.match(model, shapes).unloaded)
    # A pickle lists a tied weight under each of its names, whether or not a reader needs them.
    record |= {"shapes": shapes, "is_pickled": files[0].suffix != ".safetensors"}
    plain = {key: one for key in unloaded if isinstance(one := weights[key], StoredTensor)}
    record["unloaded"] = {key: weights[key].read_full() for key in unloaded - plain.keys()}
    if source.commit:
        record["pinned"] = refer_to_hub(source.base, source.commit, files, sorted(plain), "")
        plain = {key: one for key, one in plain.items() if key not in record["pinned"]["keys"]}
    for file in {one.slices[0].file for one in plain.values()}:
        mapped = load_state_dict(file)  # These stay memory-mapped until a save.
        record["unloaded"] |= {key: mapped[key] for key in plain.keys() & mapped.keys()}
    return record
