"""Data to learn from: texts, prompts with completions, dialogues, or a run's episodes."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sayso.config.schema import DataConfig
from sayso.envs.contract import View
from sayso.envs.tables import read_rows
from sayso.errors import UsageError, one_of

COLUMNS = ("text", "completion", "messages", "steps")


@dataclass(frozen=True)
class Turn:
    """One step of a row: what was seen, what was done, and what it earned."""

    view: View
    action: str
    reward: float = 0.0
    finished: bool = True


@dataclass(frozen=True)
class Transcript:
    """One row of data."""

    name: str  # for messages
    turns: tuple[Turn, ...]
    final_view: View | None = None  # only where a time limit cut the episode


def read_transcripts(
    settings: DataConfig, *, needs_rewards: bool, adjoining: bool = False
) -> list[Transcript]:
    """Read `data.path`. `adjoining` says that a completion directly follows its prompt's text."""
    path = Path(str(settings.path))
    if (path / "episodes.jsonl").is_file():
        path /= "episodes.jsonl"
    # Cells lose their outer spaces, which would join the two texts' words.
    gap = " " if adjoining and path.suffix.lower() in (".csv", ".tsv") else ""
    transcripts = []
    for number, row in enumerate(read_rows(str(path), COLUMNS, settings.columns), 1):
        name, row = f"{path}, row {number}", {str(key).strip().casefold(): cell for key, cell in row.items()}
        try:
            turns = _turns(row, needs_rewards or settings.min_return is not None, gap)
            transcripts.append(Transcript(name, turns, _final_view(row, turns[-1].view)))
        except KeyError as error:
            raise UsageError(f"{name}: {error} is missing") from error
        except (TypeError, ValueError) as error:
            raise UsageError(f"{name}: {error}") from error
    least = -math.inf if settings.min_return is None else settings.min_return
    kept = [each for each in transcripts if math.fsum(turn.reward for turn in each.turns) >= least]
    if not kept:
        raise UsageError(f"no row of {path} has a return of data.min_return={least} or more")
    return kept


def _turns(row: dict[str, Any], needs_reward: bool, gap: str) -> tuple[Turn, ...]:
    if isinstance(row.get("steps"), list) and row["steps"]:
        return tuple(_played(step, row.get("goal")) for step in row["steps"])
    reward = _number(row["reward"]) if needs_reward else 0.0
    if row.get("messages"):
        return _dialogue(row["messages"], reward)
    if row.get("completion"):
        return (Turn(_view(row["prompt"]), gap + _text(row["completion"]), reward),)
    text = _text(row["text"])
    if row.get("prompt") and _text(row["prompt"]) not in text:
        raise ValueError(
            "its prompt would be lost. Name the column 'text' 'completion', or remove the prompt"
        )
    return (Turn(_view(""), text, reward),)


def _final_view(row: dict[str, Any], last: View) -> View | None:
    """The view after an episode that did not end. Where the row lacks it, the last one stands in."""
    stop = row.get("stop") if row.get("steps") else None
    if one_of("stop", stop or "end", ("end", "time_limit", "open")) == "end":
        return None
    return replace(last, observation=_text(row.get("final_observation", last.observation)))


def _played(step: dict[str, Any], goal: str | None) -> Turn:
    action, candidates = _text(step["action"]), step.get("candidates")
    if candidates is not None and action not in candidates:
        raise ValueError(f"the action {action!r} is not among its candidates")
    view = View(_text(step["observation"]), candidates and tuple(candidates), step.get("goal", goal), {})
    return Turn(view, action, _number(step["reward"]), step.get("finished", True))


def _dialogue(messages: Any, reward: float) -> tuple[Turn, ...]:
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise TypeError("messages must be a list of objects with a role and a content")
    info, heard, said = {}, [], []
    for message in messages:
        role, content = _text(message["role"]).casefold(), _text(message["content"])
        if role == "system":
            info = {"system_prompt": content}
        elif role == "user":
            heard.append(content)
        elif role == "assistant":
            said.append((View("\n".join(heard), None, None, info), content))
            heard = []
        else:
            raise ValueError(f"the role {role!r} is none of system, user and assistant")
    if not said:
        raise ValueError("the dialogue has no assistant message to learn from")
    return tuple(Turn(view, text, reward * (turn == len(said))) for turn, (view, text) in enumerate(said, 1))


def _view(prompt: Any) -> View:
    return View(_text(prompt), None, None, {})


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"expected text, found {value!r:.80}")
    return value


def _number(value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"the reward {value!r:.80} is not a finite number")
    return number
