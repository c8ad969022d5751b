"""Demonstrations and offline data as sources of episodes."""

import json
import logging
import random
from collections.abc import Sequence

from sayso.chat.messages import SYSTEM_ROLES, TextOrMessages, without_system
from sayso.config.schema import Config, template_of
from sayso.envs.contract import Problem, problem_key, view_of
from sayso.errors import UsageError, blame
from sayso.policies.base import Policy
from sayso.rollouts.environments import Environments
from sayso.rollouts.records import Json
from sayso.rollouts.runner import RolloutRunner
from sayso.rollouts.sources import Segments, Source
from sayso.rollouts.transcripts import Transcript, Turn, read_transcripts
from sayso.seeds import derive_seed
from sayso.types import Batch, Episode, History, Step, Stop


class Dataset(Source):
    """`data.batch` rows of `data.path` an update, shuffled anew for each pass."""

    needs_whole_group = False
    needs_rewards = False
    on_policy = False

    def __init__(self, runner: RolloutRunner, config: Config) -> None:
        super().__init__(runner, config)
        adjoining = runner.policy.continues_text and template_of(config) == "raw"
        self.all_rows = self.read(adjoining)
        self.rows = without_held_out(self.all_rows, runner.envs.problems())
        self.has_choices = any(turn.view.actions for row in self.rows for turn in row.turns)
        self.order: tuple[int, list[int]] = (-1, [])  # a pass's number, and its shuffle
        self.check_lengths(self.rows)

    def read(self, adjoining: bool) -> Sequence[Transcript]:
        return read_transcripts(self.config.data, needs_rewards=self.needs_rewards, adjoining=adjoining)

    def check_lengths(self, rows: Sequence[Transcript]) -> None:
        """Refuse, by its name, a row that is too long for the policy."""
        room = self.runner.policy.room()
        for row in rows:
            if _size(row.turns) >= room:
                self.episodes(row, 0, 0, checked=True)

    def collect(self, update: int) -> Batch:
        size = self.config.data.batch
        drawn = [(self._row_at(place), place) for place in range(update * size, (update + 1) * size)]
        return Batch([each for at, place in drawn for each in self.episodes(self.rows[at], at, place)])

    def restore(self, state: Json) -> None:
        """Check the digest of the rows, which runs without an identity.json keep in their checkpoints."""
        if "digest" not in state or self.config.accept_changes:
            return
        seen = []
        for row in self.all_rows:
            info: Json = {}
            for turn, view in ((turn, turn.view) for turn in row.turns):
                for message in view.messages or ():
                    info = {"system_prompt": message["content"]} if message["role"] in SYSTEM_ROLES else info
                seen.append((view.observation, view.goal, view.actions, info, turn.action, turn.reward))
        if state["digest"] != derive_seed(seen):
            raise UsageError(
                f"{self.config.data.path} has changed since this run began. Choose another output, "
                "or add accept_changes=true to go on regardless."
            )

    def _row_at(self, place: int) -> int:
        count = len(self.rows)
        lap, offset = divmod(place, count)
        if self.order[0] != lap:
            generator = random.Random(derive_seed(self.config.seed, "data", lap))
            self.order = (lap, generator.sample(range(count), count))
        return self.order[1][offset]

    def episodes(self, row: Transcript, number: int, place: int, checked: bool = False) -> list[Episode]:
        """What a row is learned as. `place` counts the rows that the run has drawn."""
        with blame(row.name):
            steps = record_turns(self.runner.policy, row.turns, checked)
        stop: Stop = "time_limit" if row.final_view else "end"
        return [Episode(tuple(steps), seed=number, group=place, stop=stop, final_view=row.final_view)]


class RewardedDataset(Dataset):
    """A data set in which every row has its reward."""

    needs_rewards = True


def record_turns(policy: Policy, turns: Sequence[Turn], checked: bool = False) -> list[Step]:
    """The steps in which the policy would have taken these turns. If `checked`, they must fit its window."""
    steps: list[Step] = []
    for turn in turns:
        history = History(steps, turn.view)
        decision = policy.record(history, turn.action, turn.finished)
        if checked:
            policy.check_fits(history, decision)
        steps.append(Step(turn.view, decision, turn.reward))
    return steps


def demonstrations(runner: RolloutRunner, config: Config) -> Source:
    """The rows of `data.path` or, without it, the play of the environment's expert."""
    if config.data.path:
        return Dataset(runner, config)
    return Segments(RolloutRunner(runner.policy, runner.envs, expert=True, origin=runner.origin), config)


def without_held_out(rows: Sequence[Transcript], problems: Sequence[Problem]) -> list[Transcript]:
    """Leave out the rows that show, or as plain texts begin with, a prompt that evaluation reports on."""
    held_out = {problem_key(problem.text) for problem in problems if problem.held_out}
    # Another system message makes no other problem, unless that is all in which the problems differ.
    bare = [(_key_without_system(each.text), each.held_out) for each in problems] if held_out else []
    held_out |= {key for key, is_held in bare if is_held} - {key for key, is_held in bare if not is_held}
    lengths = set(map(len, held_out))

    def is_held_out(row: Transcript) -> bool:
        if any(held_out & {problem_key(each), _key_without_system(each)} for each in row.prompts() if each):
            return True
        text = "" if row.turns[0].view.observation else problem_key(row.turns[0].action)
        # A prompt must end where a word of the text does.
        return any(
            text[:n] in held_out for n in lengths if n <= len(text) and not text[n - 1 : n + 1][1:].isalnum()
        )

    kept = [row for row in rows if not is_held_out(row)] if held_out else list(rows)
    if not kept:
        raise UsageError("every row of data.path has a prompt that the environment holds out for evaluation")
    if len(kept) < len(rows):
        logging.getLogger("sayso").warning(
            "Rows of data.path left out, since evaluation uses their prompts: %d.", len(rows) - len(kept)
        )
    return kept


def _key_without_system(prompt: TextOrMessages) -> str:
    return problem_key(prompt if isinstance(prompt, str) else without_system(prompt))


def check_problems_fit(policy: Policy, envs: Environments) -> None:
    """Refuse, by its row, a prompt of the environment that is too long for the policy."""
    if not (problems := envs.problems()):
        return
    room, (first, _) = policy.room(), envs.reset({0: 0})[0]
    for problem in problems:
        view = view_of(problem.text, first.tools)
        if _size([Turn(view, "")]) >= room:
            with blame(problem.name):
                policy.check_fits(History((), view))


def _size(turns: Sequence[Turn]) -> int:
    """At least as many as the turns' tokens: their bytes, and a margin for each message's format."""
    size = 0
    for turn, view in ((turn, turn.view) for turn in turns):
        said = [view.prompt, view.goal, view.actions, getattr(turn.action, "message", turn.action)]
        size += len(json.dumps(said, ensure_ascii=False).encode()) + 64 * (1 + len(view.messages or ()))
    tools = turns[-1].view.tools
    return size + (len(json.dumps(tools, indent=4)) + 1024 if tools else 0)
