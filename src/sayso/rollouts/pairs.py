"""Rows with a chosen and a rejected reply, and which of them are held out."""

import hashlib
import itertools
import operator
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from sayso.chat.messages import Message, as_messages, from_row, read_messages, text_of, without_system
from sayso.config.schema import DataConfig
from sayso.envs.contract import problem_key, show
from sayso.envs.spreadsheets import fold
from sayso.envs.tables import read_rows
from sayso.errors import UsageError, blame
from sayso.rollouts.transcripts import Transcript, finite_number, gap_before_reply, transcript_of

Text = str | list[Message]

_PROMPT_LIKE = ("question", "query", "problem", "input", "context", "system")


class Side(NamedTuple):
    """One reply of a pair, alone and as the prompt's answer."""

    reply: Text
    transcript: Transcript


@dataclass(frozen=True, kw_only=True)
class Pair(Transcript):
    """One row of preferences. Its `turns` are those of both replies."""

    prompt: Text
    sides: tuple[Side, Side]  # the chosen one first
    margin: float  # by which a reward model should prefer the chosen reply
    is_plain_text: bool  # the prompt is only how two texts start, and no template applies

    @property
    def problem(self) -> Text:
        """What the pair has in common with other pairs of its problem."""
        return self.prompt or self.sides[0].reply


@dataclass(frozen=True)
class Splits:
    """No prompt is in two of these. The held-out ones are in a fixed shuffle."""

    training: list[Pair]
    validation: list[Pair]  # for evaluation during training
    test: list[Pair]  # for `sayso eval`
    notes: list[str]  # on the rows that were left out


def read_pairs(settings: DataConfig, *, adjoining: bool = False) -> Splits:
    """Read and divide `data.path`. `adjoining` says that a reply directly follows its prompt's text."""
    notes: list[str] = []
    pairs = _read(str(settings.path), settings, adjoining, notes)
    given = _read(settings.eval_path, settings, adjoining, notes) if settings.eval_path else []
    taken = set(map(_key, given))
    keys = sorted(set(map(_key, pairs)) - taken)
    if not keys:
        raise UsageError("every prompt of data.path is in data.eval_path too, so none is left for training")
    if shared := sum(_key(pair) in taken for pair in pairs):
        notes.append(f"Rows of data.path left out, since data.eval_path has their prompts: {shared}.")
    count = min(max(round(settings.eval_share * len(keys)), 1), len(keys) - 1) if settings.eval_share else 0
    validation = set(keys[1:count:3])
    test = set() if given else set(keys[:count]) - validation
    training = set(keys) - validation - test
    return Splits(
        [pair for pair in pairs if _key(pair) in training],
        sorted((pair for pair in pairs if _key(pair) in validation), key=_key),
        sorted(given or (pair for pair in pairs if _key(pair) in test), key=_key),
        notes,
    )


def _key(pair: Pair) -> bytes:
    return hashlib.sha256(problem_key(pair.problem).encode()).digest()


def _read(source: str, settings: DataConfig, adjoining: bool, notes: list[str]) -> list[Pair]:
    pairs, alike = [], []
    for number, row in enumerate(read_rows(source, ("chosen", "rejected"), settings.columns), 1):
        pair = _pair(f"{source}, row {number}", row, gap_before_reply(source, row) if adjoining else "")
        if pair.sides[0].reply == pair.sides[1].reply:
            alike.append(number)
        else:
            pairs.append(pair)
    if not pairs:
        raise UsageError(f"{source}, row 1: chosen and rejected are the same, as in every row")
    if alike:
        notes.append(
            f"Rows of {source} left out, since chosen and rejected are the same: {len(alike)}. "
            f"The first is row {alike[0]}."
        )
    return pairs


def _pair(name: str, row: dict[str, Any], gap: str) -> Pair:
    with blame(name):
        row = from_row({fold(key): cell for key, cell in row.items()})
        prompt, *replies, is_plain_text = _divide(row, gap)
        margin = finite_number(row.get("margin") or 0.0, "margin")
    options = {key: row[key] for key in ("tools", "chat_template_kwargs") if row.get(key)}
    chosen, rejected = (transcript_of(name, {"prompt": prompt, "completion": x, **options}) for x in replies)
    return Pair(
        name,
        chosen.turns + rejected.turns,
        prompt=prompt,
        sides=(Side(replies[0], chosen), Side(replies[1], rejected)),
        margin=margin,
        is_plain_text=is_plain_text,
    )


def _divide(row: dict[str, Any], gap: str) -> tuple[Text, Text, Text, bool]:
    """A row's prompt and two replies, and whether they are the parts of plain texts."""
    chosen, rejected, messages = (_text(row, column) for column in ("chosen", "rejected", "messages"))
    prompt = _text(row, "prompt") or ("" if messages == chosen else messages)  # some sets repeat it for SFT
    if not (chosen and rejected):
        raise UsageError(f"it has no {'rejected' if chosen else 'chosen'!r} reply")
    if not (isinstance(chosen, str) and isinstance(rejected, str)):
        prompt = prompt or _messages(row.get("system"), "system")
        return *_divide_conversations(prompt, chosen, rejected), False
    if prompt:
        return prompt, gap + chosen, gap + rejected, False
    for column in _PROMPT_LIKE:
        if row.get(column) and str(row[column]) not in chosen:
            raise UsageError(f"its {column!r} would be lost. Name its prompt, as data.columns.prompt=COLUMN.")
    start = _shared_start(chosen, rejected)
    return start, chosen.removeprefix(start), rejected.removeprefix(start), True


def _text(row: dict[str, Any], column: str) -> Text:
    """A column's text or messages, and "" where it has none."""
    value = row.get(column)
    if value is None or value == [] or isinstance(value, str):
        return value if value and value.strip() else ""
    if not isinstance(value, list | dict):
        raise UsageError(f"its {column!r} must be text or messages, not {show(value)}")
    with blame(column):
        return read_messages(value)


def _shared_length(first: Text, second: Text) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))


def _shared_start(chosen: str, rejected: str) -> str:
    """The prompt of two texts: what they share, up to its last full sentence or label, or else word.

    The replies' first words may be shared too, and pairs with one prompt must be held out together.
    """
    shared = chosen[: _shared_length(chosen[:-1], rejected[:-1])]
    found = re.match(r"(?s).*(?:\n|[.?!:=](?=\s))", shared) or re.match(r"(?s).*\S(?=\s)", shared)
    return found[0] if found else ""


def _divide_conversations(prompt: Text, *sides: Text) -> tuple[list[Message], list[Message], list[Message]]:
    """The prompt and the two replies, where either side may be a whole conversation."""
    chosen, rejected = (_messages(side, "assistant") for side in sides)
    same = _shared_length(chosen, rejected)
    starts = range(min(same + 1, len(chosen), len(rejected)))
    replies = [at for at in starts if chosen[at]["role"] == rejected[at]["role"] == "assistant"]
    if not replies:
        raise UsageError("chosen and rejected must be the same up to a message of the assistant's in each")
    # After another of the assistant's messages, a reply would be taken for the rest of that one.
    start = max((at for at in replies if at and chosen[at - 1]["role"] != "assistant"), default=0)
    given, shared = _messages(prompt, "user"), chosen[:start]
    if not without_system(given + shared):
        raise UsageError("it has no prompt. If a column of another name has it, set data.columns.prompt.")
    if shared and shared[0]["role"] != "assistant":  # the conversations are whole
        said = text_of(shared)
        missing = [each for each in given if text_of([each]).strip() not in said and each not in shared]
        if any(each["role"] != "system" for each in missing):
            raise UsageError("its prompt would be lost, since chosen and rejected start with another")
        given = missing
    return given + shared, chosen[start:], rejected[start:]


def _messages(text: Text | None, role: str) -> list[Message]:
    return as_messages(text, role) if text else []
