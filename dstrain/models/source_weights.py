"""What a checkpoint records of the source's weight files, so that an export needs no source."""

from dataclasses import replace
from typing import Any

from transformers.modeling_utils import load_state_dict

from dstrain.checkpoint.hub_weights import pin
from dstrain.checkpoint.naming import SourceNames
from dstrain.models.model_spec import ModelSpec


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
    if model.is_remote_code():  # which an export does not run, so it cannot ask for these
        record["parameters"] = list(dict(model.named_parameters(remove_duplicate=False)))
    classes = source.config.architectures or [type(model).__name__] * (not spec.classes)
    if source.from_scratch or type(model).__name__ not in classes:
        return record
    files = source.weight_files()
    contents = {file: load_state_dict(file, map_location="meta") for file in files}
    shapes = {key: list(one.shape) for tensors in contents.values() for key, one in tensors.items()}
    unloaded = set(SourceNames.match(model, shapes).unloaded)
    # A pickle lists a tied weight under each of its names, whether or not a reader needs them.
    record |= {"shapes": shapes, "is_pickled": files[0].suffix != ".safetensors"}
    if source.commit:
        record["pinned"] = pin(source.base, source.commit, files, sorted(unloaded), "")
        unloaded -= record["pinned"]["keys"].keys()
    record["unloaded"] = {
        key: tensor
        for file in files
        if not unloaded.isdisjoint(contents[file])
        for key, tensor in load_state_dict(file).items()  # mapped, and read at the first save
        if key in unloaded
    }
    return record
