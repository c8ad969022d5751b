"""`sayso play`: episodes live in the terminal, in which the user may take over."""

import math
import os
import select
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from typing import TYPE_CHECKING

from rich.console import Console

from sayso.chat.messages import content_of, function_of
from sayso.commands.checks import check_playing
from sayso.config.loading import Override
from sayso.envs.contract import EVALUATION_SEEDS, View
from sayso.errors import UsageError
from sayso.report import terminal
from sayso.runs.source import find_source
from sayso.seeds import derive_seed
from sayso.types import Decision, Episode

if TYPE_CHECKING:
    from sayso.rollouts.runner import OpenEpisode, RolloutRunner

HELP = (
    "Enter alone takes the agent's action. /auto hands back, /prompt shows what the agent read, /quit ends."
)


def play(
    source: str | os.PathLike[str],
    overrides: Sequence[Override] = (),
    *,
    checkpoint: str | int = "last",
    greedy: bool = False,
    seed: int | None = None,
    episodes: int = 1,
    delay: float = 1.0,
    manual: bool = False,
) -> list[Episode]:
    """Show episodes from consecutive seeds, and return those that ended.

    Without `seed`, they are the first episodes of `sayso eval`. `delay` is the seconds that a step stays
    open to a user at a terminal, and `manual` starts with the user in control.
    """
    first = EVALUATION_SEEDS if seed is None else seed
    if episodes < 1:
        raise UsageError(f"episodes must be 1 or more, not {episodes}")
    if not 0 <= first <= 2**32 - episodes:
        raise UsageError(f"the episodes' seeds must be from 0 to 2**32 - 1, and would start at {first}")
    if not 0 <= delay <= 3600:
        raise UsageError(f"delay must be from 0 to 3600 seconds, not {delay}")
    found = find_source(source, overrides, checkpoint, plays=True)
    check_playing(found.config)

    from sayso.commands.load import open_policy
    from sayso.distributed.group import Group
    from sayso.rollouts.environments import Environments
    from sayso.rollouts.runner import RolloutRunner

    policy, stream = open_policy(found, Group.alone()), derive_seed(found.config.seed, "evaluation")
    played = []
    envs = Environments(found.config.env, 1, Group.alone(), found.config.distributed.timeout)
    with closing(envs), policy.frozen():
        session = _Session(RolloutRunner(policy, envs, greedy=greedy), delay, manual)
        for level in range(first, first + episodes):
            if (episode := session.play(level, stream)) is None:
                break
            played.append(episode)
    return played


class _Session:
    """An agent and a user, either of whom may make the next move."""

    def __init__(self, runner: "RolloutRunner", delay: float, manual: bool) -> None:
        self.runner = runner
        self.delay = delay
        self.manual = manual
        self.attended = sys.stdin is not None and sys.stdin.isatty()
        self.console = Console()
        if manual or self.attended:
            self._say(HELP if manual else "Press Enter to take over.", "dim")

    def play(self, seed: int, stream: int) -> Episode | None:
        """One episode, or None if the user quits."""
        (episode,) = self.runner.start({0: (seed, stream)})
        while episode.stop == "open":
            (proposal,) = self.runner.act([episode])
            self._show(episode, proposal)
            if (decision := self._choose(episode, proposal)) is None:
                return None
            self.runner.step([episode], [decision])
            actor = "agent" if decision is proposal else "you"
            self._say(f"{actor}: {decision.action}   reward {episode.steps[-1].reward:.4g}", "bold")
        ended = episode.episode()
        self.console.rule(terminal.plain(f"seed {seed}, end"), align="left", style="dim")
        self.console.print(terminal.scene(_heard(episode.view), episode.snapshot))
        verdict, style = ("success: ", "bold green") if ended.succeeded else ("failure: ", "bold red")
        if not ended.has_success:
            verdict, style = "", "bold"
        cut = ", at the time limit" if ended.stop == "time_limit" else ""
        self._say(f"{verdict}return {ended.total_reward:.4g} after step {len(episode.steps)}{cut}\n", style)
        return ended

    def _show(self, episode: "OpenEpisode", proposal: Decision) -> None:
        view = episode.view
        values = proposal.values
        value = f", value {values[0]:.3f}" if values else ""
        title = terminal.plain(f"seed {episode.seed}, step {len(episode.steps) + 1}{value}")
        self.console.rule(title, align="left", style="dim")
        if view.goal:
            self._say(f"Goal: {view.goal}", "bold")
        if view.tools and not episode.steps:
            self._say(f"Tools: {', '.join(function_of(tool)['name'] for tool in view.tools)}", "dim")
        self.console.print(terminal.scene(_heard(view), episode.snapshot))
        if view.actions is None:
            cut = "" if proposal.finished else "  (cut at policy.max_new_tokens)"
            self._say(f"> {proposal.action}{cut}", "cyan")
        else:
            probabilities = [math.exp(logprob) for logprob in proposal.distribution]
            self.console.print(terminal.candidates(view.actions, probabilities, proposal.choice or 0))

    def _choose(self, episode: "OpenEpisode", proposal: Decision) -> Decision | None:
        """The agent's proposal or the user's own action, or None to quit."""
        while (typed := self._listen(episode)) is not None:
            command = typed.strip().lower()
            if command == "/quit":
                return None
            if command == "/auto":
                self.manual = False
            if command in ("", "/auto"):
                break
            if command == "/prompt":
                self._say(_whole_prompt([*(step.decision for step in episode.steps), proposal]), "dim")
                continue
            try:
                return self.runner.policy.record(episode.history, _action(typed, episode.view.actions))
            except UsageError as error:
                self._say(str(error), "yellow")
        return proposal

    def _listen(self, episode: "OpenEpisode") -> str | None:
        """The user's next line, or None where the agent goes on by itself."""
        if not self.manual:
            if not (self.attended and _types_within(self.delay)):
                return None
            self.manual = True
            if (typed := self._read()) is None or typed.strip():
                return typed
            self._say(HELP, "dim")
        wanted = "your reply" if episode.view.actions is None else "your action, by number or text"
        self.console.print(terminal.plain(f"{wanted}: ", "yellow"), end="")
        return self._read()

    def _read(self) -> str | None:
        line = sys.stdin.readline()
        if not (line and self.attended):  # no terminal has ended the question's line
            self.console.print()
        if not line:
            self.manual = self.attended = False
        return line.rstrip("\r\n") if line else None

    def _say(self, text: str, style: str) -> None:
        self.console.print(terminal.plain(text, style), soft_wrap=True)


def _heard(view: View) -> str:
    """An observation. Of messages, each has its role before it."""
    if view.messages is None:
        return view.observation
    return "\n".join(f"{message['role']}: {content_of(message)}" for message in view.messages)


def _types_within(seconds: float) -> bool:
    """Wait until the user has typed something at the terminal, or the time is up."""
    if sys.platform == "win32":  # where select takes only sockets
        import msvcrt

        end = time.monotonic() + seconds
        while not msvcrt.kbhit() and time.monotonic() < end:
            time.sleep(0.02)
        return msvcrt.kbhit()
    return bool(select.select([sys.stdin], [], [], seconds)[0])


def _action(typed: str, candidates: Sequence[str] | None) -> str:
    """The action that the user means. A candidate's text counts before a row's number, as it may be one."""
    if candidates is None or typed in candidates:
        return typed
    known = {str(number): action for number, action in enumerate(candidates, 1)}
    known |= {action.strip().casefold(): action for action in candidates}
    if (action := known.get(typed.strip().casefold())) is None:
        raise UsageError(f"{typed!r} is no candidate. Type one of them, or 1 to {len(candidates)}. {HELP}")
    return action


def _whole_prompt(decisions: Sequence[Decision]) -> str:
    text, action = "", ""
    for decision in decisions:
        text = (text + action if decision.continues else "") + decision.prompt
        action = decision.action
    return text
