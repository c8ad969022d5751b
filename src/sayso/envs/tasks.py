"""The built-in tables: generated rows for the recipes `chat`, `tools` and `dpo`, with model-written wording.

A setting that takes a file of rows also takes the name of a table, such as `sayso:lookup`.
Stored runs resume on these rows, so a table never changes. Other rows get another name.
"""

import random
from collections.abc import Callable
from typing import Any

from sayso.envs.arithmetic import calculator
from sayso.errors import one_of

PREFIX = "sayso:"
# A stranger's run folder may name these, since they only compute.
CALLABLES = ("sayso.envs:final_answer", "sayso.envs:calculator")

Json = dict[str, Any]


def built_in_rows(name: str) -> list[Json]:
    """The rows of a built-in table, which are the same on every call."""
    make_row, count = _TABLES[one_of("a built-in table", name, _TABLES)]
    generator = random.Random(name)
    return [make_row(generator) for _ in range(count)]


_NAMES = (
    *("Ada", "Ben", "Carla", "David", "Emma", "Farid", "Greta", "Hugo", "Ines", "Jon"),
    *("Kim", "Leo", "Maya", "Nina", "Omar", "Paul", "Rosa", "Sam", "Tara", "Victor"),
)
_FACTS = (
    ("{} is {} years old.", "How old is {}?"),
    ("{} is in room {}.", "Which room is {} in?"),
    ("{} scored {} points.", "How many points did {} score?"),
    ("{} takes bus {}.", "Which bus does {} take?"),
)
_PROBLEMS = {
    "+": (
        "What is {a} + {b}?",
        "Add {a} and {b}.",
        "A library has {a} books and buys {b} more. How many books does it have now?",
        "{name} walked {a} steps on Monday and {b} on Tuesday. How many steps is that in total?",
    ),
    "-": (
        "What is {a} - {b}?",
        "Subtract {b} from {a}.",
        "A shop had {a} stamps and sold {b} of them. How many are left?",
        "{name} has {a} dollars and spends {b}. How many dollars remain?",
    ),
    "*": (
        "What is {a} * {b}?",
        "Multiply {a} by {b}.",
        "A truck carries {a} boxes with {b} nails in each. How many nails does it carry?",
        "{name} plants {a} rows of {b} trees. How many trees is that?",
    ),
    "/": (
        "What is {a} / {b}?",
        "Divide {a} by {b}.",
        "{a} coins are shared equally among {b} people. How many does each get?",
        "{name} splits {a} beads into {b} equal piles. How many beads are in one pile?",
    ),
}


def _note(generator: random.Random) -> tuple[str, list[str], list[int]]:
    """Six facts and a question; then the sentences and numbers that could answer it, the right one first."""
    fact, question = generator.choice(_FACTS)
    names, numbers = generator.sample(_NAMES, 6), generator.sample(range(10, 100), 6)
    facts = generator.sample(list(map(fact.format, names, numbers)), 6)
    answers = [fact.format(names[0], number) for number in numbers]
    return " ".join([*facts, question.format(names[0]), "Answer in one short sentence."]), answers, numbers


def _lookup(generator: random.Random) -> Json:
    prompt, _, numbers = _note(generator)
    return {"prompt": prompt, "answer": numbers[0]}


def _lookup_pair(generator: random.Random) -> Json:
    """The replies differ only in their number, so neither length nor style tells which is chosen."""
    prompt, (right, wrong, *_), _ = _note(generator)
    return {
        "prompt": [{"role": "user", "content": prompt}],
        "chosen": [{"role": "assistant", "content": right}],
        "rejected": [{"role": "assistant", "content": wrong}],
    }


def _problem(generator: random.Random) -> tuple[str, str]:
    """A question, and the expression that answers it. Every result is a positive whole number."""
    sign = generator.choice(list(_PROBLEMS))
    low, high = (100, 2000) if sign in "*/" else (1000, 50_000)  # too large for a small model alone
    a, b = generator.randrange(low, high), generator.randrange(low, high)
    a = {"-": a + b, "/": a * b}.get(sign, a)
    question = generator.choice(_PROBLEMS[sign]).format(a=a, b=b, name=generator.choice(_NAMES))
    return question, f"{a} {sign} {b}"


def _arithmetic(generator: random.Random) -> Json:
    question, expression = _problem(generator)
    return {"prompt": question, "answer": int(calculator(expression))}


def _demonstration(generator: random.Random) -> Json:
    from transformers.utils import get_json_schema

    question, expression = _problem(generator)
    call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": expression}}}
    messages = [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "calculator", "content": calculator(expression)},
        {"role": "assistant", "content": f"The answer is {calculator(expression)}."},
    ]
    return {"messages": messages, "tools": [get_json_schema(calculator)]}


_TABLES: dict[str, tuple[Callable[[random.Random], Json], int]] = {
    "sayso:lookup": (_lookup, 3000),
    "sayso:lookup_pairs": (_lookup_pair, 2000),
    "sayso:arithmetic": (_arithmetic, 3000),
    "sayso:calculator_demos": (_demonstration, 240),
}
