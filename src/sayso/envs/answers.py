"""A reward for tasks with one right answer."""

import math
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from sayso.envs.contract import Reply, show
from sayso.envs.rewards import Row
from sayso.errors import UsageError, blame

_MARKED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}|<answer>([^<]*)</answer>")
_LEAD_IN = re.compile(r"answer\**(?: is\b:?|:)|^####(?= *[-$\d])", re.IGNORECASE | re.MULTILINE)
_SENTENCE_END = re.compile(r"[.!] |\n")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_DECORATION = re.compile(r"\\text\b|\\?[$%]|[*{}]|\\[()\[\]]")
_NUMBER = re.compile(r"(?:(?<![\w)-])-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:[./]\d+)?|(?<![\w.])\.\d+)")
_FORMULA = re.compile(r"[\\^]")


def final_answer(replies: Sequence[str], answer: Sequence[Any]) -> list[dict[str, Any]]:
    r"""Give 1 to each reply whose final answer is its row's `answer`, and 0 to the rest.

    The final answer is in the last \boxed{} or <answer> tags. Without those it is the sentence after the last
    "answer is", "Answer:" or "####", and without those the whole reply, unless that was cut short.
    A thinking block does not count. Where `answer` is a number, the last number there must equal it.
    Other text must match in full.
    """
    right = [_is_right(reply, _expected(each)) for reply, each in zip(replies, answer, strict=True)]
    return [{"reward": float(each), "success": each} for each in right]


def check_answers(reward: Any, rows: Sequence[Row]) -> None:
    """Where `env.kwargs.reward` has `final_answer`, refuse a row that it could not judge."""
    rewards = reward if isinstance(reward, list | tuple) else [reward]
    if final_answer in rewards or "sayso.envs:final_answer" in rewards:
        for row in sorted(rows, key=lambda row: row.number):
            with blame(f"{row.source}, row {row.number}"):
                _expected(row.get("answer"))


def without_thinking(reply: str) -> str:
    """What follows a reply's thinking block. One that never closes leaves nothing."""
    return reply.rpartition("</think>")[2].partition("<think>")[0]


def _expected(answer: Any) -> str:
    if isinstance(answer, float) and math.isfinite(answer):
        answer = f"{Decimal(str(answer)):f}"  # without an exponent
    # The column may hold a worked solution.
    if not isinstance(answer, str | int) or not (expected := _statement(str(answer))):
        raise UsageError(
            f"the reward final_answer needs a number or text in the column 'answer', not {show(answer)}. "
            "Add that, or give a reward of your own: env.kwargs.reward=module:function."
        )
    return expected


def _is_right(reply: str, expected: str) -> bool:
    # Otherwise a model would learn to make the cut fall after the right number.
    if isinstance(reply, Reply) and not (reply.finished or _MARKED.search(reply) or _LEAD_IN.search(reply)):
        return False
    stated = _statement(reply)
    if not _NUMBER.fullmatch(expected):
        return stated == expected
    numbers = list(_NUMBER.finditer(stated))
    # The 2 of \sqrt{2} or of x^2 is not the number 2.
    if not numbers or _FORMULA.search(stated[: numbers[-1].end()].rpartition(" ")[2]):
        return False
    return _value(numbers[-1][0]) == _value(expected)


def _statement(text: str) -> str:
    """The part of a text that gives its final answer, in lower case and without Markdown or units' signs."""
    text = without_thinking(text)
    if marked := _MARKED.findall(text):
        text = "".join(marked[-1])
    elif len(parts := _LEAD_IN.split(text)) > 1:
        text = _SENTENCE_END.split(parts[-1].lstrip("*$ \n"))[0]
    text = _DECORATION.sub("", _LATEX_FRACTION.sub(r"\1/\2", text))
    return " ".join(text.casefold().split()).lstrip("\"'").rstrip("\"'.! ")


def _value(number: str) -> Decimal | None:
    above, _, below = number.replace(",", "").partition("/")
    if not below:
        return Decimal(above)
    return Decimal(above) / Decimal(below) if Decimal(below) else None
