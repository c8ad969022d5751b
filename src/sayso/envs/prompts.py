"""Prompt templates: how the views and actions of an episode become a model's context."""

import string
from collections.abc import Sequence
from dataclasses import dataclass, replace

from sayso.envs.contract import View
from sayso.errors import UsageError, suggest, whole_number

_FIELDS = ("goal", "observation", "actions", "history", "index")


@dataclass(frozen=True)
class Prompt:
    """Format strings, shown in this order: header, goal, then for each step: turn, choices, cue."""

    header: str = ""
    goal: str = ""  # left out where there is no goal
    turn: str = "{observation}"
    choices: str = ""  # left out where the agent writes
    cue: str = ""
    gap: str = ""  # between an action and the next turn
    terminator: str = ""  # after an observation that is not empty
    history: int | None = 1  # observations shown, the current one included; None for all

    def render(self, views: Sequence[View], actions: Sequence[str]) -> str:
        """The context for acting on the last view. `actions[i]` led from `views[i]` to `views[i + 1]`."""
        if len(views) != len(actions) + 1:
            raise ValueError(f"{len(views)} views need {len(views) - 1} actions, not {len(actions)}")
        start = 0 if self.history is None else max(0, len(views) - self.history)
        # A header that lists actions offers the current ones, unless the text may only grow.
        offered = views[0 if self.history is None else -1].actions
        text = self._introduce(replace(views[start], actions=offered)) + self._ask(views[start], 0)
        for index, (action, view) in enumerate(zip(actions[start:], views[start + 1 :], strict=True), 1):
            text += action + self.next_turn(view, index)
        return text

    def opening(self, view: View) -> str:
        """The context of an episode's first step."""
        return self._introduce(view) + self._ask(view, 0)

    def next_turn(self, view: View, index: int) -> str:
        """What follows the previous action in a history that only grows. The opening has index 0."""
        return self.gap + self._restate(view) + self._ask(view, index)

    def message(self, view: View, first: bool, index: int = 0) -> str:
        """One user turn for a chat model, whose template brings its own cue."""
        text = (self._introduce(view) if first else self._restate(view)) + self._describe(view, index)
        return text.rstrip() if self.cue else text

    def _introduce(self, view: View) -> str:
        return self._fill(self.header + (self.goal if view.goal else ""), view)

    def _restate(self, view: View) -> str:
        if not (view.new_goal and view.goal):
            return ""
        return self._fill(self.header if "{goal}" in self.header else self.goal, view)

    def _describe(self, view: View, index: int) -> str:
        return self._fill(self.turn + (self.choices if view.actions else ""), view, index)

    def _ask(self, view: View, index: int) -> str:
        return self._describe(view, index) + self._fill(self.cue, view, index)

    def _fill(self, template: str, view: View, index: int = 0) -> str:
        return template.format(
            goal=view.goal or "",
            observation=view.observation and view.observation + self.terminator,
            actions=", ".join(view.actions or ()),
            index=index,
        )


def _glam(actions_heading: str, goal_heading: str) -> Prompt:
    return Prompt(
        header=actions_heading + ": {actions} \n ",
        goal=goal_heading + ": {goal} \n ",
        turn="Observation {index}: {observation}\n ",
        cue="Action {index}: ",
        gap=" \n ",
        terminator=", ",
    )


_PLAIN = Prompt(goal="Goal: {goal}\n", turn="Observation: {observation}\n", cue="Action: ", gap="\n")
_ENGLISH, _FRENCH = "Possible action of the agent", "Actions possibles pour l'agent"

PROMPTS = {
    "plain": _PLAIN,
    "actions": replace(_PLAIN, choices="Possible actions: {actions}\n"),
    "raw": Prompt(),
    "glam": _glam(_ENGLISH, "Goal of the agent"),
    "glam-would-like": _glam(_ENGLISH, "I would like the agent to"),
    "glam-have-to": _glam(_ENGLISH, "You have to"),
    "glam-fr": _glam(_FRENCH, "But de l'agent"),
    "glam-fr-would-like": _glam(_FRENCH, "Je veux que l'agent fasse"),
    "glam-fr-have-to": _glam(_FRENCH, "Tu dois faire"),
}


def get_prompt(template: str, history: int | None = 1) -> Prompt:
    """A built-in prompt by its name, or the user's own format string."""
    if history is not None:
        whole_number("the prompt's history", history, least=1)
    return replace(PROMPTS.get(template) or _from_format(template), history=history)


def _from_format(template: str) -> Prompt:
    """What stands before {history} is shown once, and what follows it is shown for every step."""
    parts, names = [""], []
    for text, name in _parse(template):
        parts[-1] += text.replace("{", "{{").replace("}", "}}")
        if name == "history":
            parts.append("")
        elif name is not None:
            parts[-1] += f"{{{name}}}"
        names.append(name)
    if not any(names):
        raise UsageError(
            f"There is no prompt {template!r}.{suggest(template, PROMPTS)} "
            f"Name one of {', '.join(PROMPTS)}, or write a template with {{observation}}."
        )
    if len(parts) > 2 or (len(parts) == 2 and "observation" not in names[names.index("history") :]):
        raise UsageError("A prompt template may have {history} once, and {observation} must come after it.")
    return Prompt(header="".join(parts[:-1]), turn=parts[-1], gap="\n")


def _parse(template: str) -> list[tuple[str, str | None]]:
    advice = "For a brace itself, write two."
    try:
        parsed = list(string.Formatter().parse(template))
    except ValueError as error:
        raise UsageError(f"The prompt template cannot be read: {error}. {advice}") from error
    for _, name, spec, conversion in parsed:
        if name is not None and (name not in _FIELDS or spec or conversion):
            written = name + (f"!{conversion}" if conversion else "") + (f":{spec}" if spec else "")
            raise UsageError(
                f"The prompt template has the unknown field {{{written}}}.{suggest(name, _FIELDS)} "
                f"The fields are {', '.join(_FIELDS)}. {advice}"
            )
    return [(text, name) for text, name, _, _ in parsed]
