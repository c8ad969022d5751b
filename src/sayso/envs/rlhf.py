"""RLHF as an environment of one step: a prompt, a written reply, a reward."""

import copy
import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from typing import Any, Self

from sayso.envs.contract import EVALUATION_SEEDS, TextEnv, Transition, show
from sayso.envs.reward_model import as_classifier
from sayso.envs.rewards import RewardFunction, Row
from sayso.envs.tables import read_rows
from sayso.errors import UsageError

logger = logging.getLogger("sayso")


class Prompts(TextEnv):
    """Consecutive seeds walk a fixed shuffle of the rows, and evaluation's walk the held-out rows."""

    default_template = "raw"
    path_kwargs = ("prompts", "eval_prompts")

    def __init__(
        self,
        prompts: Any = None,
        reward: Callable[..., Any] | str | None = None,
        column: str = "prompt",
        eval_prompts: Any = None,
        eval_share: float = 0.1,
    ) -> None:
        if prompts is None or reward is None:
            raise UsageError(f"env.kwargs needs {'prompts' if prompts is None else 'reward'}.")
        if not isinstance(column, str):
            raise UsageError(f"column must be a name, not {show(column)}.")
        if not isinstance(eval_share, int | float) or not 0 <= eval_share < 1:
            raise UsageError(f"eval_share must be at least 0 and below 1, not {eval_share!r}.")
        rows = _read(prompts, column, "prompts")
        if eval_prompts is not None:
            self._held_out = _read(eval_prompts, column, "eval_prompts")
            self._training = _without(rows, self._held_out)
            if shared := len(rows) - len(self._training):
                logger.warning("Rows left out of training, since eval_prompts has their text: %d.", shared)
        elif eval_share:
            self._held_out = _hold_out(rows, eval_share)
            self._training = _without(rows, self._held_out)
        else:
            self._held_out = self._training = rows
        self._reward = RewardFunction(as_classifier(reward), _columns(rows))
        if eval_prompts is not None:
            self._reward.require(_columns(self._held_out), "eval_prompts")
        self._row = self._training[0]
        self._digest = _hash("".join(map(_row_digest, self._training))).hex()

    def fingerprint(self) -> str:
        """A digest of the training rows."""
        return self._digest

    def make_sibling(self) -> Self:
        return copy.copy(self)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        super().reset(seed=seed)
        if seed is None:
            seed = int(self.np_random.integers(EVALUATION_SEEDS))
        rows = self._training if seed < EVALUATION_SEEDS else self._held_out
        self._row = rows[seed % EVALUATION_SEEDS % len(rows)]
        return self._row.prompt, {"row": self._row.number, "digest": self._digest}

    def step(self, action: str) -> Transition:
        return self.step_many([self], [action])[0]

    @staticmethod
    def step_many(envs: Sequence["Prompts"], actions: Sequence[str]) -> list[Transition]:
        verdicts = envs[0]._reward([env._row for env in envs], actions)
        return [("", reward, True, False, info) for reward, info in verdicts]


def _read(source: Any, column: str, key: str) -> list[Row]:
    """The rows, shuffled by a hash, which is the same in every process and version of Python."""
    rows = []
    for number, record in enumerate(read_rows(source, column), 1):
        prompt = record.pop(column)
        if not isinstance(prompt, str):
            raise UsageError(f"{key}: the {column!r} of row {number} must be text, not {show(prompt)}.")
        rows.append(Row(number, prompt, record))
    return sorted(rows, key=lambda row: _hash(f"{row.number} {row.prompt}"))


def _hash(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()


def _row_digest(row: Row) -> str:
    return _hash(json.dumps([row.prompt, row.columns], skipkeys=True, default=lambda _: None)).hex()


def _hold_out(rows: list[Row], share: float) -> list[Row]:
    texts = sorted({row.prompt.strip() for row in rows}, key=_hash)
    chosen = set(texts[: max(1, min(round(share * len(texts)), len(texts) - 1))])
    return [row for row in rows if row.prompt.strip() in chosen]


def _without(rows: list[Row], held_out: list[Row]) -> list[Row]:
    texts = {row.prompt.strip() for row in held_out}
    kept = [row for row in rows if row.prompt.strip() not in texts]
    if not kept:
        raise UsageError(
            "no prompt is left for training once evaluation has its own. Give more prompts, "
            "or set eval_share=0 and no eval_prompts to evaluate on the training prompts."
        )
    return kept


def _columns(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.columns))
