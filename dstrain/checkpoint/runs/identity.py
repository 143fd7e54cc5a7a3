"""Records and compares a run's identity, which is everything that decides its result."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from dstrain.config.consistency import FILTERS
from dstrain.config.options import RunConfig, options_in, options_with
from dstrain.config.planning.run_plan import Plan
from dstrain.config.spellings import usual_name
from dstrain.config.traits import Trait
from dstrain.core.errors import UserError, suggest
from dstrain.core.files import fingerprint
from dstrain.core.logs.redaction import may_be_same, redacted

_LENGTH = ("max_steps", "num_train_epochs")


def result_options(options: RunConfig) -> dict[str, Any]:
    everything = options.as_json()
    # Sampling decides what is learnt only where its completions are trained on.
    sampling = FILTERS if options.reward_funcs else ()
    return {name: everything[name] for name in (*options_with(Trait.RESULT), *sampling)}


def default_output_dir(options: RunConfig, module: str | None = None, more: Any = None) -> str:
    """Return a folder name that ignores the layout and run length, so a rerun finds its run."""
    defaults = RunConfig().as_json()
    # Defaults are left out, so that an option added by a later version moves no run.
    deciding = {
        name: value
        for name, value in result_options(options).items()
        if value != defaults[name] and name not in _LENGTH
    }
    micro, accumulation = options.per_device_train_batch_size, options.gradient_accumulation_steps
    if micro and accumulation and not options.global_batch_size:
        deciding["examples_per_rank"] = micro * accumulation
    if module:
        deciding[module] = more
    model = re.sub(r"[^\w.-]", "_", module or Path(str(options.model_name_or_path)).resolve().name)
    return f"runs/{model}-{fingerprint(deciding)[:8]}"


def identify(plan: Plan) -> dict[str, Any]:
    """Return what a checkpoint records of the plan. The job adds the fingerprints."""
    options = redacted(result_options(plan.options))
    return {
        "options": options | {"global_batch_size": plan.batch.global_size},
        "classes": [],
        "total_steps": plan.total_steps,
        "precision": plan.precision,
        "resume_from_checkpoint": redacted(plan.options.resume_from_checkpoint),
    }


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """Return a message for each option that makes this run learn differently from `before`."""
    old, new = RunConfig().as_json() | redacted(before["options"]), now["options"]
    changed = {
        name: f"--{name} was {old[name]}, and is now {new[name]}"
        for name in new
        if not may_be_same(old[name], new[name])
    }
    compared_below = (*options_with(Trait.PATH), *_LENGTH)
    found = {name: text for name, text in changed.items() if name not in compared_below}
    if before["model_fingerprint"] != now["model_fingerprint"]:
        altered = "the model has other parameters than it had"
        if model := new["model_name_or_path"]:
            altered = f"--model_name_or_path {model} holds another model than it did"
        found["model_name_or_path"] = changed.get("model_name_or_path", altered)
    explained = found.keys() & {*options_in("Examples"), "model_name_or_path"}
    # An older run has no stream fingerprint.
    keys = {"data_fingerprint", "stream_fingerprint"} & before.keys() & now.keys()
    if any(before[key] != now[key] for key in keys) and ("dataset" in changed or not explained):
        altered = f"--dataset {new['dataset'] or '(train_data)'} gives other examples than it did"
        found["dataset"] = changed.get("dataset", altered)
    if before.get("classes", []) != now["classes"]:
        found.setdefault("class_names", "the rows have other classes than they had")
    if now["total_steps"] < before["total_steps"]:
        for name in changed.keys() & _LENGTH:
            found[name] = f"{changed[name]}, which shortens the run"
    return found


def check_resumable(
    before: Mapping[str, Any], now: Mapping[str, Any], options: RunConfig, source: Path
) -> Iterator[str]:
    """Refuse to resume with changes that the user has not allowed. Yield a notice of the rest."""
    changes, allowed = differences(before, now), allowed_changes(options)
    if refused := [name for name in changes if name not in allowed]:
        ways = [
            "To start a new run, give another --output_dir.",
            f"To start one from these weights, also pass --load_weights_from {source}.",
        ]
        if not set(changes) & set(_unchangeable(options)):
            ways.append(f"To go on all the same, pass --allow_changed {','.join(changes)}.")
        heading = f"{source} belongs to a run with other options"
        raise UserError.listing(heading, (changes[name] for name in refused), "\n".join(ways))
    yield from changes.values()
    if before["precision"] != now["precision"]:
        yield f"the precision changes from {before['precision']} to {now['precision']}"
    if now["total_steps"] > before["total_steps"]:
        yield (
            f"the run grows from {before['total_steps']} to {now['total_steps']} steps, and its "
            "schedule with it"
        )


def allowed_changes(options: RunConfig) -> set[str]:
    allowed = set(map(usual_name, options.allow_changed))
    known = list(result_options(options))
    for name in allowed:
        if name not in known:
            raise UserError(
                f"--allow_changed {name} is not a result option; {suggest(name, known)}"
            )
        if name in _unchangeable(options):
            raise UserError(
                f"a run cannot go on with --{name} changed\n"
                "Start a new one from its weights with --load_weights_from."
            )
    return allowed


def _unchangeable(options: RunConfig) -> list[str]:
    return options_with(Trait.FIXED) + options_with(Trait.STREAM) * options.streaming
