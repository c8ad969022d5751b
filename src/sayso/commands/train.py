"""`sayso train`: read the settings, check them, and run the trainer on each worker."""

import functools
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sayso import report
from sayso.commands import on_workers
from sayso.commands.checks import check_training, has_demonstrations
from sayso.commands.watchers import Watcher, calling_back, noting_failure, noting_writes, showing
from sayso.config import loading
from sayso.config.loading import Override
from sayso.config.schema import Config
from sayso.envs.contract import VALIDATION_SEEDS, view_of
from sayso.envs.factory import find_factory
from sayso.envs.tasks import PREFIX
from sayso.errors import SaysoError, UsageError
from sayso.files import flatten
from sayso.runs import identity
from sayso.runs.checkpoints import MOMENTS, WEIGHTS, Checkpoint
from sayso.runs.folder import CONFIG, RunFolder, default_folder, starting_run
from sayso.runs.identity import Identity
from sayso.runs.named_files import file_digests, named_files
from sayso.runs.trust import check_addresses, remember_consent, stored_config
from sayso.training import trained_rows
from sayso.training.registry import find_algorithm

if TYPE_CHECKING:
    from sayso.distributed.group import Group
    from sayso.training.trainer import Trainer

logger = logging.getLogger("sayso")

_TASK_KEYS = ("env.id", "env.kwargs.tools")

Recipe = str | os.PathLike[str] | Mapping[str, Any]


def train(
    recipe: Recipe, *overrides: Override | list[str], callback: Watcher | None = None, **settings: Any
) -> Path:
    """Train as `sayso train` does, or go on with the same run, and return the run folder.

    Settings are "key=value" strings, dicts (nested, or with dotted keys) and keyword arguments. `callback`
    gets the metrics of each update. When it returns True, the run is saved and stops.
    """
    if not (callback is None or callable(callback)):
        raise UsageError(f"callback must be a function, not a {type(callback).__name__}.")
    config = training_config(recipe, loading.listed(overrides, settings))
    folder = RunFolder(str(config.output))
    checkpoint = folder.resumable(config)
    if checkpoint is not None:
        checkpoint.verify(WEIGHTS, MOMENTS)
    code = identity.user_code(config)
    files = named_files(config, code.files)
    now = Identity(code.digests, file_digests(files))
    with code.running():
        with noting_failure(folder, now) if checkpoint else nullcontext():
            rows = check_training(config)
        start = starting_run(config) if checkpoint else RunFolder(config.model.name)
        if checkpoint is None and start and start.exists():
            identity.check_base_model(start, config, start)
        now.inputs = rows | identity.data_digests(config) | identity.model_digests(config, start)
        remember_consent(config)

        from sayso.distributed.failure import WorkerError

        # A worker that is killed or stalls can note nothing itself.
        with noting_failure(folder, now, WorkerError), calling_back(callback, config) as stops:
            on_workers(functools.partial(_train_as_worker, now=now, files=files, stops=stops), config)
    return folder.path


def training_config(recipe: Recipe, overrides: Sequence[Override] = ()) -> Config:
    """The settings of a recipe or a run folder under the overrides, with the output folder named."""
    path = Path("recipe") if isinstance(recipe, Mapping) else loading.find_recipe(recipe)
    run = RunFolder(path.parent)
    typed = dict(flatten(loading.combine(overrides)))
    if path.name == CONFIG and (os.path.isdir(str(recipe)) or run.checkpoints.updates()):
        config = given = _config_of_folder(run, overrides)
    else:
        base = loading.combine([recipe]) if isinstance(recipe, Mapping) else loading.read_yaml(path)
        unfit = {"data.path": None} if _demonstrations_are_unfit(dict(flatten(base)), typed) else {}
        given = loading.apply(base, [unfit, *overrides])
        config = loading.with_env_defaults(given, find_factory(given.env.id))
        check_addresses(config)
    # A recipe that starts by cloning also serves another task, which may have no expert.
    inherited = typed.keys() & _TASK_KEYS and "algorithm.clone_updates" not in typed
    if inherited and config.algorithm.clone_updates and not has_demonstrations(config):
        message = "%s has no expert to clone and you gave no data.path, so algorithm.clone_updates is 0"
        logger.warning(message, config.env.id)
        config = loading.replaced(config, "algorithm.clone_updates", 0)
    # An environment's default template is no part of the folder's name.
    named = loading.replaced(config, "prompt.template", given.prompt.template)
    return loading.replaced(config, "output", config.output or default_folder(path.stem, named))


def _demonstrations_are_unfit(recipe: Mapping[str, Any], typed: Mapping[str, Any]) -> bool:
    """Whether a recipe begins by cloning a built-in table, and the user has another task or skips that."""
    if not (recipe.get("algorithm.clone_updates") and str(recipe.get("data.path")).startswith(PREFIX)):
        return False
    other_task = any(typed[key] != recipe.get(key) for key in typed.keys() & _TASK_KEYS)
    return other_task or typed.get("algorithm.clone_updates") == 0


def _config_of_folder(run: RunFolder, overrides: Sequence[Override]) -> Config:
    """A run goes on where it now is. Nothing in it may direct a write to another place."""
    if links := [path for path in run.path.iterdir() if path.is_symlink()]:
        raise UsageError(f"{links[0]} is a link. Resume this run with the command that started it.")
    stored = loading.relocated(loading.read_yaml(run.path / CONFIG), run.path)
    if run.exists() and run.is_legacy and isinstance(stored.get("algorithm"), dict):
        stored["algorithm"].pop("cut_reply", None)  # version 0.1 stored its own default, which was unsound
    here = {"output": run.path} if run.exists() else {}
    return stored_config(run.path, stored, [here, *overrides], ["env", "algorithm"])


def _train_as_worker(config: Config, *, now: Identity, files: dict[str, list[Path]], stops: Watcher) -> None:
    from sayso.distributed.group import join
    from sayso.training.checkpointing import interruptible

    folder = RunFolder(str(config.output))
    with interruptible(), join(config.distributed.timeout) as group, ExitStack() as resources:
        if group.is_main:
            resources.enter_context(folder.locked())
        claim = _claim(folder, config, now) if group.is_main else (None, now, False)
        checkpoint, accepted, is_legacy = group.broadcast(claim)
        finished = checkpoint is not None and checkpoint.state["update"] == config.updates
        note_written = resources.enter_context(noting_writes(folder, files, group))
        # Only the trainer can compare a run of version 0.1 with its model and data.
        with noting_failure(folder, now):
            trainer = None if finished and not is_legacy else _trainer(config, checkpoint, group, resources)
        if group.is_main:
            identity.announce_changes(folder, accepted)
            accepted.write(folder)
        if trainer is not None and not finished:
            with ExitStack() as watching:
                watchers = [watching.enter_context(noting_failure(folder, now)), note_written]
                if group.is_main:
                    show = watching.enter_context(showing(folder, config, trainer.update))
                    watchers += [show, stops]
                trainer.run(lambda metrics: True in [watch(metrics) for watch in watchers])
            if group.is_main and trainer.update < config.updates:
                print(
                    f"{folder.path}: the callback has stopped the run, and update {trainer.update} is saved."
                )
        elif group.is_main:
            folder.begin(config, checkpoint)
            print(f"{folder.path} has all its {config.updates} updates. Raise `updates` to train on.")
        if group.is_main:
            try:
                report.write_report([folder.path])
            except SaysoError as error:  # the run itself is whole
                logger.warning("The report was not written: %s", error)


def _trainer(
    config: Config, checkpoint: Checkpoint | None, group: "Group", resources: ExitStack
) -> "Trainer":
    """The trainer, at the start of the run or at its checkpoint."""
    from sayso.commands.load import starting_policy
    from sayso.training.build import needs_reference
    from sayso.training.lag import LaggedTrainer
    from sayso.training.trainer import Trainer

    algorithm = find_algorithm(config.algorithm)
    reference = needs_reference(config, algorithm)
    policy = starting_policy(config, algorithm, group, reference=reference, is_new=checkpoint is None)
    parts = (config, algorithm, policy, group, resources)
    load = functools.partial(starting_policy, reference=False)
    trainer = LaggedTrainer(*parts, load) if config.rollout.lag else Trainer(*parts)
    if checkpoint is None:
        trainer.start()
    else:
        trainer.resume(identity.waive_accepted(checkpoint, config))
        if (best := trainer.validation.best) and checkpoint.validated_on_test_rows:
            best["episodes"] = None  # not comparable, so the next evaluation replaces it
    _note_trained_rows(trainer, is_new=checkpoint is None)
    return trainer


def _note_trained_rows(trainer: "Trainer", *, is_new: bool) -> None:
    """Add the rows that training will now see to those of the run so far, or of its starting model."""
    from sayso.rollouts.datasets import Dataset
    from sayso.rollouts.pair_source import Pairs

    problems, folder, model = trainer.runner.envs.problems(), trainer.folder, trainer.config.model
    settings = trainer.config.eval
    seeds = (
        range(VALIDATION_SEEDS, VALIDATION_SEEDS + settings.episodes) if settings.every and problems else ()
    )
    validation = [trainer.eval_runner().start({0: (seed, 0)})[0].view for seed in seeds]
    if not trainer.group.is_main:
        return
    if settings.every and isinstance(pairs := trainer.stages[0].source, Pairs):
        validation = [view_of(pair.problem, info={"held_out": True}) for pair in pairs.splits.validation]
    trained_rows.note_validation(folder.path, validation)
    rows = trained_rows.of_model(model) if is_new else trained_rows.read(folder.path)
    for source in (stage.source for stage in trainer.stages):
        if isinstance(source, Dataset):  # version 0.1 left no held-out prompt out of the data
            rows.update(trained_rows.data_digests(source.all_rows if folder.is_legacy else source.rows))
        else:
            rows.update(trained_rows.row_digest(problem.text) for problem in problems if not problem.held_out)
    trained_rows.write(folder.path, rows)


def _claim(folder: RunFolder, config: Config, now: Identity) -> tuple[Checkpoint | None, Identity, bool]:
    """Under the lock: the checkpoint to go on from, the run's identity, and whether it is of version 0.1.

    The folder is read again, since workers that restart after a failure find a later checkpoint.
    """
    checkpoint = folder.resumable(config)
    if checkpoint is None:
        folder.begin(config, None)
        now.write(folder)
        folder.keep_start(RunFolder(config.model.name), config.model.checkpoint)
        return None, now, False
    return checkpoint, identity.continued(folder, config, checkpoint, now), folder.is_legacy
