"""RLHF as an environment: a prompt, a written reply and a reward, with any tool calls in between."""

import copy
import functools
import hashlib
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from typing import Any, Self

from sayso.chat.messages import TextOrMessages, from_row, read_options, text_of, without_system
from sayso.envs.answers import check_answers
from sayso.envs.contract import (
    EVALUATION_SEEDS,
    VALIDATION_SEEDS,
    Problem,
    Reply,
    TextEnv,
    Transition,
    brief,
    plain,
    problem_key,
    show,
)
from sayso.envs.rewards import Attempt, Rewards, Row
from sayso.envs.tables import read_rows
from sayso.envs.tools import FAILURES, Result, Toolbox
from sayso.errors import UsageError, blame, whole_number

logger = logging.getLogger("sayso")

# The optional columns from which `from_row` makes a conversation.
_PARTS = ("system", "tools", "input", "context", "history", "output", "response")


class Prompts(TextEnv):
    """Consecutive seeds walk a fixed shuffle of the rows.

    Training, evaluation during training (validation) and `sayso eval` (test) each walk rows of their own.
    Where no row can be spared for validation, it walks the training rows, never the test rows.

    Siblings may be stepped from different threads at once. `waits` says that a tool or a reward is async.
    """

    default_template = "raw"
    path_kwargs = ("prompts", "eval_prompts", "validation_prompts")

    def __init__(
        self,
        prompts: Any = None,
        reward: Any = None,
        column: str = "prompt",
        eval_prompts: Any = None,
        eval_share: float = 0.1,
        validation_prompts: Any = None,
        reward_weights: Sequence[float] | None = None,
        tools: Any = None,
        max_turns: int = 8,
        tool_timeout: float = 30,
        max_result_chars: int = 4000,
    ) -> None:
        if prompts is None or reward is None:
            raise UsageError(f"env.kwargs needs {'prompts' if prompts is None else 'reward'}.")
        if not isinstance(column, str):
            raise UsageError(f"column must be a name, not {show(column)}.")
        if not isinstance(eval_share, int | float) or not 0 <= eval_share < 1:
            raise UsageError(f"eval_share must be at least 0 and below 1, not {eval_share!r}.")
        self._max_turns = whole_number("max_turns", max_turns, least=1)
        self.toolbox = Toolbox(tools or [], tool_timeout, max_result_chars)
        rows = _read(prompts, column, "prompts")
        test = [] if eval_prompts is None else _read(eval_prompts, column, "eval_prompts")
        validation = (
            [] if validation_prompts is None else _read(validation_prompts, column, "validation_prompts")
        )
        self._training, self._validation, self._test = _split(rows, validation, test, eval_share)
        check_answers(reward, rows + test + validation)
        self._reward = Rewards(reward, reward_weights, _columns(rows), self.toolbox.schemas)
        for given in filter(None, (test, validation)):
            self._reward.require(_columns(given), given[0].source)
        self.waits = self.toolbox.waits or self._reward.waits
        self._attempt = Attempt(self._training[0])
        self._digest = _hash("".join(map(_row_digest, self._training))).hex()
        if any(isinstance(row.prompt, str) and (row.get("system") or row.get("tools")) for row in rows):
            _warn_once(
                "Beside a prompt that is a string, the columns 'system' and 'tools' go to the reward alone. "
                "To show them to the model, give the prompt as messages.",
                self._digest,
            )
        elif self.toolbox.schemas and any(
            row.get("tools") and row.get("tools") != self.toolbox.schemas for row in rows
        ):
            _warn_once(
                "The model is shown env.kwargs.tools. The column 'tools' goes to the reward alone.",
                self._digest,
            )

    def fingerprint(self) -> str:
        """A digest of the training rows."""
        return self._digest

    def problems(self) -> list[Problem]:
        """Every row in use, in the order of its source."""
        rows = [(row, False) for row in self._training] + [
            (row, True) for row in self._validation + self._test
        ]
        rows.sort(key=lambda each: (each[0].source != "prompts", each[0].source, each[0].number))
        return [Problem(f"{row.source}, row {row.number}", row.prompt, held_out) for row, held_out in rows]

    def make_sibling(self) -> Self:
        return copy.copy(self)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        seed = self._seed_episode(seed)
        held_out = (
            [] if seed < EVALUATION_SEEDS else self._test if seed < VALIDATION_SEEDS else self._validation
        )
        if seed == VALIDATION_SEEDS and self._test and not held_out:
            _warn_once(
                "Evaluation during training plays training rows, since the held-out ones are kept for "
                "sayso eval. To give it rows of its own, set env.kwargs.validation_prompts.",
                self._digest,
            )
        rows = held_out or self._training
        row = rows[seed % EVALUATION_SEEDS % len(rows)]
        self._attempt = Attempt(row)
        info = {
            "row": row.number,
            "digest": self._digest,
            "problem_id": problem_key(row.prompt),
            "held_out": bool(held_out),
            "columns": {name: brief(cell) for name, cell in row.columns.items()},
        }
        if self.toolbox.schemas:
            info["tools"] = self.toolbox.schemas
            self._attempt.metrics = dict.fromkeys(("turns", "tool_calls", "tool_errors", *FAILURES), 0)
        elif not isinstance(row.prompt, str) and row.columns.get("tools"):
            info["tools"] = row.columns["tools"]  # to show; the reward judges a call that nothing carries out
        if options := read_options(row.get("chat_template_kwargs")):
            info["chat_kwargs"] = options
        return copy.deepcopy(row.prompt), info

    def step(self, action: str) -> Transition:
        return self.step_many([self], [action])[0]

    @staticmethod
    def step_many(envs: Sequence["Prompts"], actions: Sequence[str]) -> list[Transition]:
        """Answer the replies that call tools, and reward the others together."""
        return Prompts.start_many(envs, actions)()

    @staticmethod
    def start_many(envs: Sequence["Prompts"], actions: Sequence[str]) -> Callable[[], list[Transition]]:
        """Call the tools and the rewards. The function that it returns waits for the async ones."""
        calls = [env._start_calls(action) for env, action in zip(envs, actions, strict=True)]
        over = [env._attempt for env, started in zip(envs, calls, strict=True) if not started]
        rewards = envs[0]._reward.start(over) if over else list

        def wait() -> list[Transition]:
            endings = (("", reward, True, False, info) for reward, info in rewards())
            return [
                env._answer(started) if started else next(endings)
                for env, started in zip(envs, calls, strict=True)
            ]

        return wait

    def is_last(self, action: str) -> bool:
        """Whether a reply ends the episode. The calls of the last turn are not made: none would read them."""
        reply = _as_reply(action)
        has_calls = self.toolbox.schemas and (reply.message.get("tool_calls") or reply.broken_calls)
        return not has_calls or len(self._attempt.replies) + 1 >= self._max_turns

    def use_threads(self) -> None:
        """Let the tools that are not async run at the same time, in all siblings."""
        self.toolbox.turn = nullcontext()

    def _start_calls(self, action: str) -> list[Future[Result]]:
        """Note a reply, and start its calls."""
        attempt, reply, is_last = self._attempt, _as_reply(action), self.is_last(action)
        attempt.replies.append(reply)
        attempt.messages.append(reply.message)
        if self.toolbox.schemas:
            attempt.metrics["turns"] += 1
        return [] if is_last else self.toolbox.start(reply)

    def _answer(self, calls: Sequence[Future[Result]]) -> Transition:
        results, counts = [call.result() for call in calls], self._attempt.metrics
        for result in results:
            for name in ("tool_calls", *(("tool_errors", result.failure) if result.failure else ())):
                counts[name] += 1
        messages = [result.message for result in results]
        self._attempt.messages += messages
        return copy.deepcopy(messages), 0.0, False, False, {}


def _as_reply(action: str) -> Reply:
    return action if isinstance(action, Reply) else Reply(action)


def _read(source: Any, column: str, key: str) -> list[Row]:
    """The rows, shuffled by a hash, which is the same in every process and version of Python."""
    source, rows = list(source) if isinstance(source, Iterator) else source, []
    try:
        records = read_rows(source, column)
    except UsageError:
        if column != "prompt":
            raise
        records = read_rows(source, (column, "messages", "conversations", "instruction"))
    for number, record in enumerate(records, 1):
        if not isinstance(plain(record.get(column)), str | list | tuple | None):
            found = show(record[column])
            raise UsageError(f"{key}: the {column!r} of row {number} must be text or messages, not {found}.")
        with blame(f"{key}, row {number}"):
            rows.append(Row(key, number, *_prompt_and_columns(record, column)))
            read_options(rows[-1].get("chat_template_kwargs"))
    return sorted(rows, key=lambda row: _hash(f"{row.number} {row.prompt}"))


def _prompt_and_columns(record: dict[str, Any], column: str) -> tuple[TextOrMessages, dict[str, Any]]:
    prompt = plain(record.pop(column, None))
    if prompt and isinstance(prompt, str):
        return prompt, record
    record = {key.casefold(): cell for key, cell in record.items() if key.casefold() in _PARTS} | record
    if prompt:
        row = from_row(
            {"prompt": prompt} | {key: record[key] for key in ("system", "tools") if key in record}
        )
        return row.pop("prompt"), record | row
    row = from_row(record)
    if not row.get("messages"):
        return row.pop("prompt"), row
    # A whole dialogue ends with the answer, which the model must not see.
    messages = row.pop("messages")
    asked = len(messages)
    while asked and messages[asked - 1]["role"] in ("assistant", "tool"):
        asked -= 1
    if not asked:
        raise UsageError("the dialogue has nothing before the assistant's reply.")
    if messages[-1]["role"] != "assistant":
        return messages, row
    return messages[:asked], row | {"completion": row.get("completion") or messages[asked:]}


def _hash(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()


def _row_digest(row: Row) -> str:
    return _hash(json.dumps([row.prompt, row.columns], skipkeys=True, default=lambda _: None)).hex()


def _split(
    rows: list[Row], validation: list[Row], test: list[Row], share: float
) -> tuple[list[Row], list[Row], list[Row]]:
    """The training, validation and test rows. No text is on two sides, even in other spaces or case."""
    given = validation + test
    text = _problem_text(rows + given)
    drawn = _hold_out(rows, share, text) if share and not test else []
    # Stored runs resume on these rows in this order, so they must never depend on anything else.
    reserved = {text(row) for row in given + drawn}
    training = [row for row in rows if text(row) not in reserved]
    if not training:
        raise UsageError(
            "no prompt is left for training once evaluation has its own. Give more prompts, "
            "or set eval_share=0 and no eval_prompts to evaluate on the training prompts."
        )
    if validation or test:
        test = test or drawn
    else:
        # Every third text, in an order that a larger eval_share only extends.
        texts = sorted({text(row) for row in drawn}, key=_hash)
        third = set(list(dict.fromkeys(map(problem_key, texts)))[1::3])
        validation = [row for row in drawn if problem_key(text(row)) in third]
        test = _unlike(drawn, training + validation, text) or drawn
    test, validation = _unlike(test, training, text), _unlike(validation, training + test, text)
    if shared := len(rows + given) - len(training + validation + test):
        logger.warning("Rows left out, since training and evaluation would share their text: %d.", shared)
    return training, validation, test


def _hold_out(rows: list[Row], share: float, text: Callable[[Row], str]) -> list[Row]:
    texts = sorted({text(row) for row in rows}, key=_hash)
    chosen = set(texts[: max(1, min(round(share * len(texts)), len(texts) - 1))])
    return [row for row in rows if text(row) in chosen]


def _unlike(rows: list[Row], others: list[Row], text: Callable[[Row], str]) -> list[Row]:
    """The rows whose text none of the others has."""
    taken = {problem_key(text(row)) for row in others} if rows else set()
    return [row for row in rows if problem_key(text(row)) not in taken]


@functools.cache
def _warn_once(message: str, digest: str) -> None:
    """Log a warning once for each set of rows, however many evaluations a run has."""
    logger.warning(message)


def _problem_text(rows: list[Row]) -> Callable[[Row], str]:
    """What tells problems apart. System messages count only where they vary more than the rest does."""

    def asked(row: Row) -> str:
        return text_of(row.prompt if isinstance(row.prompt, str) else without_system(row.prompt)).strip()

    def whole(row: Row) -> str:
        return text_of(row.prompt).strip()

    systems = {whole(row).removesuffix(asked(row)) for row in rows}
    return whole if len(systems) > len(set(map(asked, rows))) else asked


def _columns(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.columns))
