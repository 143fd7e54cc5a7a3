"""Finds each weight and its moments in the rank files of a ZeRO checkpoint, without DeepSpeed."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dstrain.checkpoint.hf_trainer.pickles import load_pickle
from dstrain.checkpoint.hf_trainer.tensors import Piece, Pieced, moments_of
from dstrain.checkpoint.manifest import Damaged
from dstrain.core.errors import UserError

# A parameter's name, the flat buffer of this rank that holds some of it, and where in that.
_Fragment = tuple[str, int, int, int]
_WEIGHT = "weight"


@dataclass(frozen=True)
class ZeroState:
    weights: dict[str, Pieced]  # The trained ones are the fp32 master weights.
    moments: dict[str, dict[str, Any]]
    buffers: dict[str, Pieced]
    aliases: dict[str, str]
    groups: list[dict[str, Any]]  # the optimizer's
    config: dict[str, Any]  # DeepSpeed's


def read_zero(folder: Path) -> ZeroState:
    """Read a `global_stepN` folder."""
    is_stage3 = any(folder.glob("*zero_pp_rank_*_model_states.pt"))
    prefix = "bf16_" * any(folder.glob("bf16_*_optim_states.pt"))
    sharded = "zero_pp_rank_{}_" * is_stage3 + "mp_rank_00_model_states.pt"
    model = load_pickle(folder / sharded.format(0))
    if model["mp_world_size"] > 1 or any(folder.glob("*expert*")):
        raise UserError(
            f"{folder} is from a run with tensor or expert parallelism, which dstrain cannot read\n"
            "Name its saved model as --model_name_or_path."
        )
    ranks = range(model["dp_world_size"])
    files = (folder / f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in ranks)
    partitions = [load_pickle(file)["optimizer_state_dict"] for file in files]
    models = [load_pickle(folder / sharded.format(rank)) for rank in ranks] if is_stage3 else []

    shapes = {
        name: tuple(shape) for group in model["param_shapes"] for name, shape in group.items()
    }
    moments = _gathered(partitions, shapes, is_stage3)
    weights = {name: own.pop(_WEIGHT) for name, own in moments.items()}
    for name, shape in (model.get("frozen_param_shapes") or {}).items():
        parts = [one["frozen_param_fragments"][name].reshape(-1) for one in models or [model]]
        pieces = [Piece(part, 0, len(part)) for part in parts]
        weights[name] = Pieced(tuple(shape), parts[0].dtype, (), pieces)
    buffers = {name: Pieced.of(model["module"][name]) for name in model["buffer_names"]}
    groups = _inner(partitions[0])["param_groups"]
    aliases, config = dict(model["shared_params"]), model["ds_config"]
    return ZeroState(weights, moments, buffers, aliases, groups, config)


def _gathered(
    partitions: Sequence[Any], shapes: dict[str, tuple[int, ...]], is_stage3: bool
) -> dict[str, dict[str, Any]]:
    """Return each trained parameter's weight and state, as its pieces in the order of the ranks."""
    found: dict[str, dict[str, Any]] = defaultdict(dict)
    for rank, partition in enumerate(partitions):
        flats = partition["fp32_flat_groups" if is_stage3 else "single_partition_of_fp32_groups"]
        states = {index: moments_of(one) for index, one in _inner(partition)["state"].items()}
        fragments = _by_address(partition)
        if is_stage3:
            fragments = _in_equal_shards(flats, shapes, rank, len(partitions))
        for name, index, start, length in fragments:
            for key, flat in {_WEIGHT: flats[index].detach(), **states.get(index, {})}.items():
                if isinstance(flat, int):
                    found[name][key] = flat
                else:
                    empty = Pieced(shapes[name], torch.float32, (), [])
                    found[name].setdefault(key, empty).pieces.append(Piece(flat, start, length))
    for name, shape in shapes.items():
        tensors = [one for one in found[name].values() if isinstance(one, Pieced)]
        if {sum(piece.length for piece in one.pieces) for one in tensors} != {math.prod(shape)}:
            raise Damaged(f"its rank files do not hold all of {name}")
    return dict(found)


def _inner(partition: Any) -> Any:
    return partition.get("base_optimizer_state") or partition["optimizer_state_dict"]


def _by_address(partition: Any) -> Iterator[_Fragment]:
    """Stages 1 and 2 cut a whole group into partitions, and record what each holds."""
    for index, addresses in enumerate(partition["param_slice_mappings"]):
        for name, address in addresses.items():
            yield name, index, address.start, address.numel


def _in_equal_shards(
    flats: Sequence[Any], shapes: dict[str, tuple[int, ...]], rank: int, size: int
) -> Iterator[_Fragment]:
    """Stage 3 pads each parameter to divide by the ranks, and lays its shards end to end."""
    index, start = 0, 0
    for name, shape in shapes.items():
        shard = math.ceil(math.prod(shape) / size)
        if start == len(flats[index]):
            index, start = index + 1, 0
        if start + shard > len(flats[index]):
            raise Damaged(f"the file of rank {rank} does not hold its shard of {name}")
        yield name, index, start, min(shard, max(0, math.prod(shape) - rank * shard))
        start += shard
