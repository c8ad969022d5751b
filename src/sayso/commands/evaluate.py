"""`sayso eval`: measure an agent on held-out levels."""

import functools
import json
import os
import tempfile
from collections.abc import Collection, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sayso.commands import on_workers
from sayso.commands.checks import check_playing
from sayso.config import loading
from sayso.config.loading import Override, listed
from sayso.config.schema import Config
from sayso.envs.contract import EVALUATION_SEEDS, Origin, View
from sayso.errors import SaysoError, UsageError, whole_number
from sayso.files import flatten, write_file, writing
from sayso.rollouts.transcripts import read_transcripts
from sayso.runs.folder import RunFolder
from sayso.runs.identity import Identity, user_code
from sayso.runs.source import ModelSource, find_source
from sayso.training import trained_rows
from sayso.training.registry import stored_algorithm
from sayso.types import Episode

if TYPE_CHECKING:
    from sayso.algorithms.base import Algorithm
    from sayso.distributed.group import Group
    from sayso.policies.base import Policy

MOST_EPISODES = 1_000_000
_SAVED = b'{"sample": '  # how a file of saved episodes begins


@dataclass(frozen=True)
class Request:
    """What an evaluation plays and keeps."""

    episodes: int
    greedy: bool
    samples: int | None = None  # of each level, for pass@k
    with_kl: bool = False
    save: Path | None = None


def evaluate(
    source: str | os.PathLike[str],
    *overrides: Override | list[str],
    episodes: int = 200,
    greedy: bool = False,
    checkpoint: str | int = "last",
    samples: int | None = None,
    save: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Play held-out levels with a run's agent, an export or a bare model, as `sayso eval` does.

    Each level is played `samples` times, which adds pass@k. `save` names a file for the episodes.
    """
    whole_number("episodes", episodes, least=1, most=MOST_EPISODES)
    if samples is not None and whole_number("samples", samples, 1, MOST_EPISODES // episodes) > 1 and greedy:
        raise UsageError(
            "samples needs an agent that samples. A greedy one would play the same episode again."
        )
    given = listed(overrides, settings)
    found = find_source(source, given, checkpoint, plays=True)
    file = None if save is None else _writable(Path(save).expanduser().absolute())
    code = user_code(found.config, ["env"])
    is_own = not greedy and _is_as_trained(found, given, code.digests)
    with code.running():
        view = check_playing(found.config)
        # A greedy agent is not the policy whose KL training held down.
        with_kl = bool(
            found.checkpoint and not greedy and (view.actions is None or found.config.algorithm.kl)
        )
        request = Request(episodes, greedy, samples, with_kl, file)
        job = functools.partial(_evaluate_as_worker, source=found, request=request, is_own=is_own)
        return on_workers(job, found.config)


def measure_policy(
    policy: "Policy", config: Config, group: "Group", request: Request, trained: Collection[str] = ()
) -> tuple[dict[str, Any], list[Episode]]:
    """Play the first held-out levels. Give the episodes whose rows are not `trained`, after their summary."""
    from sayso.rollouts.environments import Environments
    from sayso.rollouts.runner import RolloutRunner
    from sayso.training import evaluation

    starts = evaluation.held_out_starts(EVALUATION_SEEDS, request.episodes, config.seed, request.samples or 1)
    count = min(len(starts), config.env.count)
    with closing(Environments(config.env, count, group, config.distributed.timeout)) as envs:
        origin = Origin(config.updates, max(config.updates, 1))  # a reward sees training as over
        runner = RolloutRunner(policy, envs, greedy=request.greedy, origin=lambda: origin)
        played = evaluation.play(runner, starts)
    seen = {episode.seed for episode in played if _is_trained_on(episode.steps[0].view, trained)}
    unseen = [episode for episode in played if episode.seed not in seen]
    kept = unseen or played
    result = evaluation.summarise(kept)
    if not unseen:
        note = "This result is on training rows: the model was trained or chosen on them all."
        result |= {"held_out": False, "note": note}
    elif left_out := len(played) - len(unseen):
        result["note"] = (
            f"Episodes left out, since the model was trained or chosen on their rows: {left_out}."
        )
    if request.samples:
        result |= {"samples": request.samples} | evaluation.pass_at_k(kept, request.samples)
    return result | (evaluation.kl_summary(runner, kept) if request.with_kl else {}), kept


def _is_as_trained(source: ModelSource, overrides: Sequence[Override], code: dict[str, str]) -> bool:
    """Whether a run plays with its own settings and code, so that the result belongs in its report."""
    if source.checkpoint is None:
        return False
    run, changes = RunFolder(str(source.config.output)), loading.combine(overrides)
    stored = loading.defining(loading.apply(run.settings(), []))
    typed, now = dict(flatten(changes)), loading.defining(source.config)
    is_same = all(now.get(key) == stored.get(key) for key in typed)
    return is_same and not Identity.read(run).changed_code(Identity(code))


def _writable(file: Path) -> Path:
    """Refuse, before any play, a file that cannot be written or that holds other work."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("rb") if file.exists() else tempfile.TemporaryFile(dir=file.parent) as lines:
            start = lines.read(len(_SAVED))
    except OSError as error:
        raise UsageError(f"save: cannot write {file}: {error.strerror}") from error
    if start not in (b"", _SAVED):
        raise UsageError(f"{file} holds something else than an evaluation's episodes. Choose another file.")
    return file


def _save(file: Path, episodes: Sequence[Episode], samples: int, update: int) -> None:
    from sayso.rollouts.records import episode_line

    lines = ({"sample": at % samples} | episode_line(each, update) for at, each in enumerate(episodes))
    with writing(file):
        write_file(file, "".join(json.dumps(line) + "\n" for line in lines))


def _is_trained_on(view: View, trained: Collection[str]) -> bool:
    """Whether a row that the environment holds out now was trained on under earlier settings."""
    forms = map(trained_rows.row_digest, (view.prompt, view.observation))  # with and without a system message
    return view.info.get("held_out") is True and any(form in trained for form in forms)


def _trained_rows(source: ModelSource) -> set[str]:
    config = source.config
    run = RunFolder(config.output) if config.output else None
    if run is None or not run.exists():
        return trained_rows.of_model(config.model)
    rows = trained_rows.read(run.path, best=source.is_best)
    if run.is_legacy and config.data.path:  # version 0.1 kept no list, and trained on every row of its data
        with suppress(UsageError):
            rows.update(trained_rows.data_digests(read_transcripts(config.data, needs_rewards=False)))
    return rows


def _doubts(source: ModelSource, episode: Episode) -> dict[str, Any]:
    """Where a run of version 0.1 cannot vouch for rows that are held out now."""
    if source.checkpoint is None:
        return {}
    is_legacy, prompts = (
        RunFolder(str(source.config.output)).is_legacy,
        source.checkpoint.state.get("prompts"),
    )
    if is_legacy and prompts not in (None, episode.steps[0].view.info.get("digest")):
        return {"held_out": None, "note": "These are not the run's prompts, so it may have trained on them."}
    if source.which == "best" and source.checkpoint.validated_on_test_rows:
        return {"held_out": False, "note": "This checkpoint was chosen as the best on these very rows."}
    return {}


def _learned_from_pairs(source: ModelSource, request: Request) -> "Algorithm | None":
    """The run's algorithm, if its held-out pairs are measured and nothing is played."""
    if source.is_reward_model and source.checkpoint is None:
        raise UsageError("this is the export of a reward model, which cannot play. Evaluate its run.")
    algorithm = stored_algorithm(source.config.algorithm, ())
    if algorithm.score is None or source.config.data.path is None:
        return None
    if source.checkpoint is None:
        raise UsageError("pairs are measured on the run that learned from them, and this is no run folder")
    if request.samples or request.save:
        raise UsageError(
            "samples and save need episodes, and pairs are not played. Add data.path=null to play."
        )
    return algorithm


def _evaluate_as_worker(
    config: Config, *, source: ModelSource, request: Request, is_own: bool
) -> dict[str, Any]:
    from sayso.commands.load import open_policy
    from sayso.distributed.group import join
    from sayso.training.preferences import measure_test_pairs

    algorithm = _learned_from_pairs(source, request)
    with join(config.distributed.timeout) as group:
        policy = open_policy(source, group, reference=algorithm.reference if algorithm else request.with_kl)
        trained = group.broadcast(_trained_rows(source) if group.is_main else set())
        if algorithm:
            result = measure_test_pairs(policy, algorithm, config, group, request.episodes, trained)
        else:
            result, episodes = measure_policy(policy, config, group, request, trained)
            result |= _doubts(source, episodes[0]) if result["held_out"] else {}
        state = source.checkpoint.state if source.checkpoint else {"update": 0}
        if group.is_main and request.save:
            _save(request.save, episodes, request.samples or 1, state["update"])
        if group.is_main and is_own:
            with suppress(SaysoError):  # the folder may be read-only
                RunFolder(str(config.output)).note_evaluation(state["update"], state["steps"], "test", result)
        return result
