"""Shorter observations, with what the goal mentions first. Both save a small model time and steps."""

import re
from dataclasses import replace

from sayso.config.schema import PromptConfig
from sayso.envs.contract import View


def abridged(view: View, settings: PromptConfig) -> View:
    """The view as the prompt shows it. The goal and the actions stay as they are."""
    text = view.observation
    if settings.omit:
        phrases = "|".join(map(re.escape, sorted(settings.omit, key=len, reverse=True)))
        text = re.sub(rf"(?<!\w)(?:{phrases})(?!\w) ?", "", text).strip()
    if settings.goal_first and view.goal:
        wanted = _words(view.goal)
        text = ", ".join(sorted(text.split(", "), key=lambda clause: -len(wanted & _words(clause))))
    return view if text == view.observation else replace(view, observation=text)


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))
