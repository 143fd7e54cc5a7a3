"""A check takes two steps beside the reference, saves, takes a third, and resumes to repeat it."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import astuple, replace
from typing import Any

from dstrain.checkpoint.runs.resume import find_start
from dstrain.config.planning.advice import refusal
from dstrain.config.planning.facts import Position
from dstrain.config.run_file import Described, as_config
from dstrain.core.distributed.malloc import release_cached_memory
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.errors import UserError, first_line
from dstrain.core.logs.messages import muted, say
from dstrain.core.process import library_call
from dstrain.core.protocols import MODEL
from dstrain.core.tensors import DTYPES
from dstrain.workflows.check import shrinking
from dstrain.workflows.check.exporting import judge_export
from dstrain.workflows.check.findings import CheckResult, Finding
from dstrain.workflows.check.machines import survey
from dstrain.workflows.check.parity import SPLIT_STEP, ParityCallback, is_rounded
from dstrain.workflows.check.resuming import LastStep, judge_resume
from dstrain.workflows.check.tokens import judge_tokens
from dstrain.workflows.dry_run import DryRun, open_dry_run

_STEPS = SPLIT_STEP + 1
_FEWEST_EXAMPLES = 4


def check(config: Described = None, /, *, layers: int | None = None, **options: Any) -> CheckResult:
    """Compare a few steps of a run with a plain fp32 PyTorch reference, and keep nothing.

    It checks the tokens, loss, gradient, update, export and resume. Under a launcher, call it on
    every rank.

    Args:
        config: The path of a run file, or a RunConfig.
        layers: How many of the model's layers to keep. By default, as many as the reference has
            memory and time for.
        **options: Options of RunConfig, which win over `config`.

    Example:
        >>> result = dstrain.check("run.yaml", layers=2)
        >>> assert result.passed, result.failures
    """
    given = as_config(config, options)
    if layers is not None and layers < 1:
        raise UserError(f"layers is {layers}\nGive 1 or more.")
    with library_call(given) as ranks:
        environment, findings = survey(ranks)
        for title in ("Versions", "Compilers"):  # The run's banner names the devices.
            say(f"{title:11}{environment[title]}")
        with open_dry_run("check", given, ranks, must_fit=False) as dry_run:
            # This gives every rank several examples, and leaves one with a dummy batch.
            size = max(_FEWEST_EXAMPLES, 2 * dry_run.job.plan.mesh.data.size + 1)
            batch = replace(dry_run.job.plan.batch, global_size=size)
            dry_run = dry_run.shortened(_STEPS, batch=batch)
            with ranks.sync_errors():
                draws = dry_run.inputs.corpus.training.draws(Position(), size)
                steps = [draw.examples for draw in itertools.islice(draws, _STEPS)]
            dry_run, notes = _shrunk_to_fit(dry_run, steps, layers)
            say("\n".join(f"Check      {note}" for note in notes))
            compared, original = _compare_with_reference(dry_run, steps)
            release_cached_memory()
            findings += [*compared, _resume(dry_run, original)] if original else compared
    return CheckResult(findings, notes, environment)


def _shrunk_to_fit(
    dry_run: DryRun, steps: Sequence[Sequence[Any]], layers: int | None
) -> tuple[DryRun, list[str]]:
    changes: dict[str, Any] = {"disable_dropout": True, "lora_dropout": 0.0}
    inputs, job, spec = dry_run.inputs, dry_run.job, dry_run.inputs.spec
    notes = [f"{_STEPS} steps of {len(steps[0])} examples, with no dropout and no warm-up"]
    lengths = max(([len(example) for example in step] for step in steps), key=sum)
    facts = (spec, inputs.machine, job.plan.precision, lengths)
    kept = layers or job.ranks.on_main(lambda: shrinking.layers_that_fit(*facts))
    too_large = refusal(job.plan, job.plan_inputs)
    if kept < (depth := shrinking.depth_of(spec)):
        scratch = job.folder.path / f"adapter-{job.ranks.rank}"
        with job.ranks.sync_errors():
            spec = shrinking.with_first_layers(spec, kept, scratch)
        why = "" if layers else ": the whole is too large for a plain reference here (see --layers)"
        notes.append(f"the model is cut to the first {kept} of its {depth} layers{why}")
        notes += [f"uncut, {first_line(too_large)}"] if too_large else []
        for name in filter(inputs.options.is_changed, ("ref_model", "load_weights_from")):
            notes.append(f"--{name} would not match it, and is left out")
            changes[name] = None
    elif too_large:
        raise too_large
    return replace(dry_run, inputs=replace(inputs, spec=spec)).with_options(**changes), notes


def _recording_stage(loader: Any, prompts: Sequence[Sequence[Any]]) -> list[Sequence[Any]]:
    steps, stage, numbers = list(prompts), loader.stage, itertools.count()

    def recording(examples: list[Any]) -> Any:
        steps[next(numbers)] = staged = stage(examples)
        return staged

    loader.stage = recording
    return steps


def _compare_with_reference(
    dry_run: DryRun, steps: Sequence[Sequence[Any]]
) -> tuple[list[Finding], LastStep | None]:
    """Return the findings, and the last step if there is a checkpoint from before it."""
    job, spec, corpus = dry_run.job, dry_run.inputs.spec, dry_run.inputs.corpus
    work = dry_run.workload(unpacked_step=SPLIT_STEP)
    module = work.modules[MODEL]
    first = steps[0][0]
    if spec.task.samples:  # The reference takes the completions that the run has sampled.
        steps = _recording_stage(work.loader, steps)
    parity, original = ParityCallback(job, spec, module, steps), LastStep(module.engine)
    saver = dry_run.run(work, [parity, original], save_steps=SPLIT_STEP)
    module.engine.close()
    trust, served = spec.source.trust_remote_code, job.folder.path / "served"
    findings = _on_main(job.ranks, lambda: judge_tokens(corpus, work.assets, served, trust))
    findings += parity.findings()
    try:
        saver.wait()
    except UserError as error:
        no_export = Finding("export", "n/a", "there is no checkpoint")
        return [*findings, no_export, _failed_resume(error)], None
    saved, dtype = job.folder.store.path(SPLIT_STEP), DTYPES[job.plan.precision]
    findings += _on_main(  # Only rank 0 has a reference.
        job.ranks, lambda: [judge_export(saved, spec, parity.reference, first, dtype)]
    )
    return findings, original


def _resume(dry_run: DryRun, original: LastStep) -> Finding:
    job = dry_run.job
    say(f"Resuming   from step {SPLIT_STEP}")
    try:
        start = find_start(job.folder.store, None, job.ranks)
        dry_run = replace(dry_run, job=replace(job, start=start))
        with muted():
            work = dry_run.workload()
    except UserError as error:
        return _failed_resume(error)
    engine = work.modules[MODEL].engine
    resumed = LastStep(engine)
    dry_run.run(work, [resumed])
    engine.close()
    return judge_resume(original, resumed, is_rounded(job), job.ranks)


def _failed_resume(error: UserError) -> Finding:
    return Finding("resume", "FAIL", str(error).replace("\n", ". ", 1))


def _on_main(ranks: Ranks, judge: Callable[[], list[Finding]]) -> list[Finding]:
    return [Finding(*row) for row in ranks.on_main(lambda: list(map(astuple, judge())))]
