"""Sequence, tensor and expert parallelism: which degrees a model allows, and which are tried."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from dstrain.config.options import RunConfig
from dstrain.config.planning.facts import Machine
from dstrain.config.planning.footprint import Activations, Weights
from dstrain.core.distributed.mesh import AXES, Mesh
from dstrain.core.errors import UserError

_NOT_EXAMINED = dict.fromkeys(AXES, "dstrain splits only the Hugging Face models that it loads")


@dataclass(frozen=True)
class Splitting:
    """This says how a model can be split. Weights are counted in elements."""

    refusals: Mapping[str, str] = field(default_factory=_NOT_EXAMINED.copy)  # Why not, by axis.
    heads: int = 1
    kv_heads: int = 1
    tensor_rules: Mapping[str, str] = field(default_factory=dict)  # regex: column, row or summed
    tensor_weights: int = 0
    experts: int = 0
    experts_per_token: int = 0
    expert_blocks: str = ""  # a regular expression for the names of the MoE blocks
    expert_weights: int = 0
    trained_expert_weights: int = 0
    largest_dense: int = 0  # the largest tensor that is no expert's

    def problem(self, mesh: Mesh) -> tuple[str, str] | None:
        """Return an axis along which the model cannot be split like this, and why."""
        for axis in mesh.degrees.keys() & self.refusals.keys():
            return axis, self.refusals[axis]
        if mesh.tensor.size > self.kv_heads:
            return "tensor", f"it has only {self.kv_heads} key-value head(s) to share out"
        if self.experts % mesh.expert.size:
            return "expert", f"its {self.experts} experts do not divide evenly"
        if mesh.tensor.size > 1 and mesh.expert.size > 1:
            return "tensor", "it cannot be combined with expert parallelism"
        return None

    def needs_stage_3(self, mesh: Mesh) -> bool:
        """ZeRO-1 and ZeRO-2 refuse split experts of which none is trained."""
        return mesh.expert.size > 1 and not self.trained_expert_weights

    def held(self, weights: Weights, mesh: Mesh) -> Weights:
        """Return the weights that a rank has in its model, before ZeRO shards them."""
        of_layers = self.tensor_weights - self.tensor_weights // mesh.tensor.size
        elsewhere = 1 - 1 / mesh.expert.size
        largest = max(self.largest_dense, weights.largest // mesh.expert.size)
        largest = largest if mesh.expert.size > 1 else weights.largest
        trained = (
            of_layers * weights.trained / weights.total + elsewhere * self.trained_expert_weights
        )
        return replace(
            weights,
            total=round(weights.total - of_layers - elsewhere * self.expert_weights),
            trained=round(weights.trained - trained),
            largest=largest,
            largest_trained=min(largest, weights.largest_trained),
        )

    def activations(self, traced: Activations, mesh: Mesh, device: str) -> Activations:
        """Return the bytes that a rank has for each of its tokens."""
        if not (mesh.degrees and traced.layers):
            return traced
        vector = (
            traced.layer_inputs / traced.layers
        )  # a hidden state, as a share of a layer's bytes
        # Norms are not split. They keep their inputs, and on a GPU their outputs.
        whole = min(1.0, vector * (2 if device == "cpu" else 4))
        factor = whole + (1 - whole) / mesh.tensor.size
        # Attention's output is kept both before and after its all-to-all.
        factor += vector / mesh.tensor.size * (mesh.sequence.size > 1)
        exchanged = (mesh.sequence.size > 1) + self.experts_per_token * (mesh.expert.size > 1)
        return replace(
            traced,
            layers=traced.layers * factor,
            one_layer=traced.one_layer * factor,
            mlp=traced.mlp / mesh.tensor.size,
            working=traced.working * factor + 2 * exchanged * vector * traced.one_layer,
        )


def option_of(axis: str) -> str:
    return f"{axis}_parallel_size"


def degrees_of(options: RunConfig) -> dict[str, int]:
    return {axis: size for axis in AXES if (size := getattr(options, option_of(axis)) or 1) > 1}


def mesh_for(options: RunConfig, machine: Machine, splitting: Splitting) -> Mesh:
    """Return the mesh that the options ask for, or raise an error that says what would work."""
    degrees, world = degrees_of(options), machine.world_size
    flags = " with ".join(f"--{option_of(axis)} {size}" for axis, size in degrees.items())
    sequence, tensor, expert = (degrees.get(axis, 1) for axis in AXES)
    if world % (sequence * tensor) or world % (expert * tensor):
        sizes = ", ".join(map(str, _divisors(world)))
        raise UserError(
            f"{flags} does not divide the {world} rank(s) into equal groups\n"
            f"Start a multiple of that many ranks, or choose a group size from {sizes}."
        )
    mesh = Mesh.of(world, **degrees)
    if problem := splitting.problem(mesh):
        axis, reason = problem
        others = {
            one: size for one, size in _single_axes(world, splitting) if size <= degrees[axis]
        }
        ways = [f"--{option_of(one)} {size}" for one, size in others.items()]
        raise UserError(
            f"this model cannot run with --{option_of(axis)} {degrees[axis]}: {reason}\n"
            f"Leave that out. It can be split with {' or '.join([*ways, '--ds_config zero3'])}."
        )
    return mesh


def degrees_to_try(machine: Machine, splitting: Splitting, must_fit: bool) -> list[dict[str, int]]:
    """Return the degrees that "auto" may stand for.

    Activations cross these axes in every layer, so each stays inside a machine. Only a sequence
    that fits in no other way is spread over several.
    """
    local = machine.world_size // machine.nodes
    found = [{axis: size} for axis, size in _single_axes(local, splitting)]
    if machine.device == "cpu" and not must_fit:  # AutoEP's loop over the experts is slow there.
        found = [one for one in found if "expert" not in one]
    sequences = [
        one for one in found if one.get("sequence", splitting.heads + 1) <= splitting.heads
    ]
    found = [one for one in found if "sequence" not in one] + sequences
    if must_fit and "sequence" not in splitting.refusals:
        sizes = _divisors(machine.world_size)
        sequences += [{"sequence": size} for size in sizes if local < size <= splitting.heads]
        experts = [one for one in found if "expert" in one][-1:]
        found += [one for one in sequences if one not in found]
        found += [one | expert for one in sequences for expert in experts]
    return [one for one in found if not machine.world_size % max(one.values())]


def _single_axes(ranks: int, splitting: Splitting) -> Iterator[tuple[str, int]]:
    for axis in AXES:
        for size in _divisors(ranks)[1:]:
            if not splitting.problem(Mesh.of(ranks, **{axis: size})):
                yield axis, size


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]
