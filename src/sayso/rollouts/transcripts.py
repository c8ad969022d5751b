"""Data to learn from: texts, prompts with completions, dialogues, or a run's episodes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sayso.chat.calls import Parsed
from sayso.chat.messages import (
    REASONING,
    Message,
    Schema,
    TextOrMessages,
    as_messages,
    content_of,
    from_row,
    read_messages,
    read_options,
    read_tools,
    text_of,
)
from sayso.config.schema import DataConfig
from sayso.envs.contract import Reply, View, view_of
from sayso.envs.tables import read_rows
from sayso.errors import UsageError, one_of

COLUMNS = ("text", "completion", "messages", "conversations", "instruction", "steps")
# Columns whose names say that they are part of the conversation. One that no shape has read is named.
_SAID = (
    *("system_prompt", "instruction", "input", "context", "documents", "functions"),
    *(*REASONING, "output", "response"),
)


@dataclass(frozen=True)
class Turn:
    """One step of a row: what was seen, what was done, and what it earned."""

    view: View
    action: str  # a `Reply`, where it was given as a message
    reward: float = 0.0
    finished: bool = True


@dataclass(frozen=True)
class Transcript:
    """One row of data."""

    name: str  # for messages
    turns: tuple[Turn, ...]
    final_view: View | None = None  # only where a time limit cut the episode
    unused: tuple[str, ...] = ()  # the parts of the row that nothing is learned from, for a warning

    def prompts(self) -> Iterator[TextOrMessages]:
        """All that another source may hold as this row's prompt: each turn's, and the dialogue up to it."""
        so_far: list[Message] = []
        for turn in self.turns:
            yield turn.view.prompt
            if so_far and turn.view.messages:
                yield [*so_far, *turn.view.messages]
            if turn.view.messages is not None:
                so_far += [*turn.view.messages, *as_messages(turn.action, "assistant")]


def read_transcripts(
    settings: DataConfig, *, needs_rewards: bool, adjoining: bool = False
) -> list[Transcript]:
    """Read `data.path`. `adjoining` says that a completion directly follows its prompt's text."""
    path = str(settings.path)
    if Path(path, "episodes.jsonl").is_file():
        path = str(Path(path, "episodes.jsonl"))
    needs_rewards = needs_rewards or settings.min_return is not None
    transcripts = []
    for number, row in enumerate(read_rows(path, COLUMNS, settings.columns), 1):
        gap = gap_before_reply(path, row) if adjoining else ""
        transcripts.append(transcript_of(f"{path}, row {number}", row, needs_rewards, gap))
    least = -math.inf if settings.min_return is None else settings.min_return
    kept = [each for each in transcripts if math.fsum(turn.reward for turn in each.turns) >= least]
    if not kept:
        raise UsageError(f"no row of {path} has a return of data.min_return={least} or more")
    return kept


def gap_before_reply(path: str, row: Mapping[str, Any]) -> str:
    """A space for cells and Alpaca's outputs, which lack the one that parts them from the prompt."""
    is_sheet = path.lower().removesuffix(".gz").endswith((".csv", ".tsv"))
    return " " if is_sheet or ("instruction" in row and not row.get("prompt")) else ""


def transcript_of(name: str, row: Mapping[str, Any], needs_reward: bool = False, gap: str = "") -> Transcript:
    """A row of any shape. An error starts with `name`, and `gap` goes before a completion that is text."""
    try:
        row = from_row({str(key).strip().casefold(): cell for key, cell in row.items()})
        if isinstance(row.get("steps"), list) and row["steps"]:
            turns = tuple(_played(step, row) for step in row["steps"])
            return Transcript(name, turns, _final_view(row, turns[-1].view))
        (first, *rest), unused = _demonstrated(row, gap)
        if options := read_options(row.get("chat_template_kwargs")):
            first = replace(first, view=replace(first.view, info={"chat_kwargs": options}))
        *earlier, last = first, *rest
        reward = finite_number(row["reward"]) if needs_reward else 0.0
        return Transcript(name, (*earlier, replace(last, reward=reward)), unused=unused)
    except KeyError as error:
        raise UsageError(f"{name}: {error} is missing") from error
    except (TypeError, ValueError) as error:
        raise UsageError(f"{name}: {error}") from error


def turns_of(prompt: TextOrMessages, reply: TextOrMessages, tools: Sequence[Schema] = ()) -> tuple[Turn, ...]:
    """A turn for a reply that is text, or for each message of the assistant's in it. None is the prompt's."""
    if isinstance(reply, str):
        return (Turn(view_of(prompt, tools), reply),)
    turns, heard = [], as_messages(prompt) if prompt else []
    for message in reply:
        if message["role"] != "assistant" or message.get("weight") == 0:  # OpenAI's mark for "do not learn"
            heard.append(message)
            continue
        turns.append(Turn(view_of(heard, tools), _action(message)))
        heard = []
    if not turns:
        raise UsageError("the dialogue has no assistant message to learn from")
    return tuple(turns)


def _action(message: Message) -> Reply:
    return Reply(content_of(message), parsed=Parsed(message))


def _demonstrated(row: dict[str, Any], gap: str) -> tuple[tuple[Turn, ...], tuple[str, ...]]:
    """A row's turns, and what they leave unused."""
    tools, unused = row.get("tools", ()), []
    if reply := row.get("messages"):
        prompt: TextOrMessages = []
        if (asked := row.get("prompt")) and _text_in(asked).strip() not in text_of(reply):
            unused.append("the column 'prompt', since the row has 'messages'")
        if row.get("completion") and reply[-1]["role"] != "assistant":
            prompt, reply = reply, _completion(row["completion"], gap)
        elif row.get("completion"):
            unused.append("the column 'completion', since the row's 'messages' end with an answer")
    elif row.get("completion") or (row.get("instruction") and not row.get("text")):
        prompt = row["prompt"] if isinstance(row["prompt"], list) else _text(row["prompt"])
        reply = _completion(row["completion" if "completion" in row else "output"], gap)
    else:
        prompt, reply = "", _text(row["text"])
        if row.get("prompt") and _text_in(row["prompt"]) not in reply:
            raise ValueError(
                "its prompt would be lost. Name the column 'text' 'completion', or remove the prompt"
            )
        unused += [
            f"the column {key!r}, since the row is a plain text"
            for key in ("system", "tools")
            if row.get(key)
        ]
        tools = ()
    if not isinstance(reply, str) and reply[-1]["role"] != "assistant":
        unused.append("the messages after the assistant's last one")
    said = text_of(prompt) + text_of(reply)
    unused += [f"the column {key!r}" for key in _SAID if row.get(key) and str(row[key]).strip() not in said]
    return turns_of(prompt, reply, tools), tuple(unused)


def _completion(value: Any, gap: str) -> TextOrMessages:
    return read_messages(value) if isinstance(value, list | tuple | dict) else gap + _text(value)


def _text_in(prompt: Any) -> str:
    return text_of(read_messages(prompt)) if isinstance(prompt, list) else _text(prompt)


def _final_view(row: dict[str, Any], last: View) -> View | None:
    """The view after an episode that did not end. Where the row lacks it, the last one stands in."""
    if one_of("stop", row.get("stop") or "end", ("end", "time_limit", "open")) == "end":
        return None
    if "final_observation" not in row:
        return last
    messages = tuple(read_messages(row["final_messages"])) if row.get("final_messages") else None
    return replace(last, observation=_text(row["final_observation"]), messages=messages)


def _played(step: dict[str, Any], row: dict[str, Any]) -> Turn:
    action, candidates = _text(step["action"]), step.get("candidates")
    if candidates is not None and action not in candidates:
        raise ValueError(f"the action {action!r} is not among its candidates")
    view = view_of(
        _text(step["observation"]) if step.get("messages") is None else read_messages(step["messages"]),
        read_tools(step.get("tools", row.get("tools"))),
        actions=candidates and tuple(candidates),
        goal=step.get("goal", row.get("goal")),
    )
    if step.get("message"):
        action = _action(*read_messages(step["message"]))
    return Turn(view, action, finite_number(step["reward"]), step.get("finished", True))


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"expected text, found {value!r:.80}")
    return value


def finite_number(value: Any, column: str = "reward") -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise UsageError(f"the {column} {value!r:.80} is not a finite number")
    return number
