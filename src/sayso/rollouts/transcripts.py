"""Data to learn from: texts, prompts with completions, dialogues, or a run's episodes."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sayso.config.schema import DataConfig
from sayso.envs.contract import View
from sayso.envs.tables import read_rows
from sayso.errors import UsageError

COLUMNS = ("text", "completion", "messages", "steps")


@dataclass(frozen=True)
class Turn:
    view: View
    action: str
    reward: float = 0.0
    finished: bool = True


Transcript = tuple[Turn, ...]


def read_transcripts(
    settings: DataConfig, *, needs_rewards: bool, adjoining: bool = False
) -> list[Transcript]:
    """`adjoining` says that a completion follows its prompt with nothing between them."""
    path = Path(str(settings.path))
    if (path / "episodes.jsonl").is_file():
        path /= "episodes.jsonl"
    # Cells lose their outer spaces, which would join the two texts' words.
    gap = " " if adjoining and path.suffix.lower() in (".csv", ".tsv") else ""
    transcripts = []
    for number, row in enumerate(read_rows(str(path), COLUMNS), 1):
        try:
            transcripts.append(_transcript(row, needs_rewards or settings.min_return is not None, gap))
        except KeyError as error:
            raise UsageError(f"{path}, row {number}: {error} is missing") from error
        except (TypeError, ValueError) as error:
            raise UsageError(f"{path}, row {number}: {error}") from error
    least = -math.inf if settings.min_return is None else settings.min_return
    kept = [turns for turns in transcripts if math.fsum(turn.reward for turn in turns) >= least]
    if not kept:
        raise UsageError(f"no row of {path} has a return of data.min_return={least} or more")
    return kept


def _transcript(row: dict[str, Any], needs_reward: bool, gap: str) -> Transcript:
    row = {str(name).strip().casefold(): value for name, value in row.items()}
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


def _played(step: dict[str, Any], goal: str | None) -> Turn:
    action, candidates = _text(step["action"]), step.get("candidates")
    if candidates is not None and action not in candidates:
        raise ValueError(f"the action {action!r} is not among its candidates")
    view = View(_text(step["observation"]), candidates and tuple(candidates), step.get("goal", goal), {})
    return Turn(view, action, _number(step["reward"]), step.get("finished", True))


def _dialogue(messages: Any, reward: float) -> Transcript:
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
