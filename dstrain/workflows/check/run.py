"""The course of a check: two steps beside the reference, a save, a third, and that one again."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import astuple, replace
from typing import Any

from dstrain.checkpoint.runs.resume import find_start
from dstrain.config.options import RunConfig
from dstrain.config.planning.advice import refusal
from dstrain.config.planning.facts import Position
from dstrain.core.distributed.hardware import release_cached_memory
from dstrain.core.distributed.ranks import Ranks, join_as_asked
from dstrain.core.errors import UserError, first_line
from dstrain.core.logs.messages import muted, say
from dstrain.core.protocols import MODEL, Step
from dstrain.engines.base import DTYPES
from dstrain.workflows.check import shrinking
from dstrain.workflows.check.exporting import judge_export
from dstrain.workflows.check.findings import CheckResult, Finding
from dstrain.workflows.check.machines import survey
from dstrain.workflows.check.parity import SPLIT_STEP, Witness, is_rounded
from dstrain.workflows.check.resuming import LastStep, judge_resume
from dstrain.workflows.check.tokens import judge_tokens
from dstrain.workflows.dry_run import Rehearsal, rehearsing
from dstrain.workflows.job import Workload

_STEPS = SPLIT_STEP + 1
_FEWEST_EXAMPLES = 4


def check(
    config: RunConfig | None = None, /, *, layers: int | None = None, **options: Any
) -> CheckResult:
    """Take a few steps of a run beside a plain reference, and keep nothing.

    Takes the options of `train`. Under a launcher, call it on every rank. `layers` is how many of
    the model's to keep; by default, as many as the reference has memory and time for.
    """
    given = (config or RunConfig()).with_options(options)
    if layers is not None and layers < 1:
        raise UserError(f"layers is {layers}\nGive 1 or more.")
    ranks = join_as_asked(given)
    environment, findings = survey(ranks)
    for title in ("Versions", "Compilers"):  # the run names its devices itself
        say(f"{title:11}{environment[title]}")
    with rehearsing("check", given, must_fit=False) as rehearsal:
        # Enough for every rank to have several examples, and for one to be left with a filler.
        size = max(_FEWEST_EXAMPLES, 2 * ranks.size + 1)
        batch = replace(rehearsal.job.plan.batch, global_size=size)
        rehearsal = rehearsal.shortened(_STEPS).with_plan(batch=batch)
        with ranks.together():
            draws = rehearsal.inputs.corpus.training.draws(Position(), size)
            steps = [draw.examples for draw in itertools.islice(draws, _STEPS)]
        rehearsal, notes = _within_reach(rehearsal, steps, layers)
        say("\n".join(f"Check      {note}" for note in notes))
        compared, straight = _beside_the_reference(rehearsal, steps)
        release_cached_memory()
        findings += [*compared, _resume(rehearsal, straight)] if straight else compared
    return CheckResult(findings, notes, environment)


def _within_reach(
    rehearsal: Rehearsal, steps: Sequence[Sequence[Any]], layers: int | None
) -> tuple[Rehearsal, list[str]]:
    inputs, job, options = rehearsal.inputs, rehearsal.job, rehearsal.job.plan.options
    blueprint = shrinking.without_dropout(inputs.blueprint)
    notes = [f"{_STEPS} steps of {len(steps[0])} examples, with no dropout and no warm-up"]
    lengths = max(([len(example) for example in step] for step in steps), key=sum)
    facts = (blueprint, inputs.machine, job.plan.precision, lengths)
    kept = layers or job.ranks.on_main(lambda: shrinking.layers_that_fit(*facts))
    too_large = refusal(job.plan, inputs.question(job.start.position, None))
    if kept < (depth := shrinking.depth_of(blueprint)):
        scratch = job.folder.path / f"adapter-{job.ranks.rank}"
        with job.ranks.together():
            blueprint = shrinking.with_first_layers(blueprint, kept, scratch)
        why = "" if layers else ": the whole is too large for a plain reference here (see --layers)"
        notes.append(f"the model is cut to the first {kept} of its {depth} layers{why}")
        notes += [f"uncut, {first_line(too_large)}"] if too_large else []
        for name in filter(options.is_changed, ("ref_model", "load_weights_from")):
            notes.append(f"--{name} would not match it, and is left out")
            options = options.with_options({name: None})
    elif too_large:
        raise too_large
    rehearsal = replace(rehearsal, inputs=replace(inputs, blueprint=blueprint))
    return rehearsal.with_plan(options=options), notes


def _beside_the_reference(
    rehearsal: Rehearsal, steps: Sequence[Sequence[Any]]
) -> tuple[list[Finding], LastStep | None]:
    """With the findings comes the last step, if there is a checkpoint from before it."""
    job, blueprint, corpus = rehearsal.job, rehearsal.inputs.blueprint, rehearsal.inputs.corpus
    work = rehearsal.workload()
    _split_one_step(work)
    trainee = work.trainees[MODEL]
    witness, straight = Witness(job, blueprint, trainee, steps), LastStep(trainee.engine)
    take = rehearsal.take(work, [witness, straight])
    take.loop.save_due = lambda step: step.number == SPLIT_STEP
    take.saver.seconds_until_killed = None  # these steps' time is mostly the reference's
    take.run()
    trainee.engine.close()
    trust, served = blueprint.source.trust_remote_code, job.folder.path / "served"
    findings = _on_main(job.ranks, lambda: judge_tokens(corpus, work.assets, served, trust))
    findings += witness.findings()
    try:
        take.saver.wait()
    except UserError as error:
        no_export = Finding("export", "n/a", "there is no checkpoint")
        return [*findings, no_export, _failed_resume(error)], None
    saved, dtype = job.folder.shelf.path(SPLIT_STEP), DTYPES[job.plan.precision]
    findings += _on_main(
        job.ranks, lambda: [judge_export(saved, blueprint, witness.reference, steps[0][0], dtype)]
    )
    return findings, straight


def _resume(rehearsal: Rehearsal, straight: LastStep) -> Finding:
    job = rehearsal.job
    say(f"Resuming   from step {SPLIT_STEP}")
    try:
        start = find_start(job.folder.shelf, None, job.ranks)
        rehearsal = replace(rehearsal, job=replace(job, start=start))
        with muted():
            work = rehearsal.workload()
    except UserError as error:
        return _failed_resume(error)
    engine = work.trainees[MODEL].engine
    resumed = LastStep(engine)
    rehearsal.take(work, [resumed]).run()
    engine.close()
    return judge_resume(straight, resumed, is_rounded(job), job.ranks)


def _failed_resume(error: UserError) -> Finding:
    return Finding("resume", "FAIL", str(error).replace("\n", ". ", 1))


def _split_one_step(work: Workload) -> None:
    feed: Any = work.feed
    usual = feed.make_step
    singly = replace(usual, dealer=replace(usual.dealer, micro_size=1, packed=False))

    def make_step(examples: Sequence[Any], number: int, *rest: Any) -> Step:
        return (singly if number == SPLIT_STEP else usual)(examples, number, *rest)

    feed.make_step = make_step


def _on_main(ranks: Ranks, judge: Callable[[], list[Finding]]) -> list[Finding]:
    return [Finding(*row) for row in ranks.on_main(lambda: list(map(astuple, judge())))]
