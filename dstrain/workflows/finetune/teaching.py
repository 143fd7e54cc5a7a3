"""Loading a teacher, which stays beside the trained model and is sharded as that is."""

from typing import Any

from torch import nn

from dstrain.config.planning.run_plan import Plan
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.errors import UserError
from dstrain.core.logs.messages import one_line, say
from dstrain.models.head import LogitRule
from dstrain.models.model_spec import ModelSpec
from dstrain.models.tasks.references import References
from dstrain.models.teacher import Teacher, teacher_of
from dstrain.workflows.build import Backend
from dstrain.workflows.finetune.prepared import PreparedModel


def load_teacher(student: ModelSpec, backend: Backend, plan: Plan, ranks: Ranks) -> Teacher | None:
    if not (spec := ranks.one_first(lambda: teacher_of(student))):
        return None
    name = spec.source.name
    prepared = PreparedModel.for_inference(spec, backend, plan, ranks)
    prepared.build_task(References())
    head = prepared.model.get_output_embeddings()
    if not (prepared.path and prepared.path.chunked_head and isinstance(head, nn.Linear)):
        raise UserError(
            f"the logits of {name} cannot be computed a chunk at a time\n"
            "Name another model. If it is an adapter, merge it first."
        )
    say(f"Beside it  {one_line(name)}: {prepared.path}")

    def whole(weight: Any) -> Any:
        with backend.placement().gather(weight):
            return weight.detach().to(ranks.device, copy=plan.sharding.shards_weights)

    bias = None if head.bias is None else whole(head.bias)
    rule = LogitRule.of(prepared.model.config.get_text_config())
    return Teacher(prepared.model, prepared.engine, prepared.path, whole(head.weight), bias, rule)
