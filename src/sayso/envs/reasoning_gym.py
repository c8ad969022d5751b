"""reasoning-gym's generated tasks: a question, one written answer, and the task's own scorer."""

import copy
import dataclasses
import functools
import random
import re
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from fractions import Fraction
from typing import Any, Self

from sayso.envs.answers import without_thinking
from sayso.envs.contract import Reply, TextEnv, Transition, brief, show
from sayso.envs.generated import Split, check_settings
from sayso.envs.isolation import RUNS_TEXT, Isolation, SortedSet, import_library
from sayso.errors import SaysoError, UsageError, one_of, suggest

Entry = dict[str, Any]  # "question", "answer" and "metadata"

# Their scorers give the answer to eval or to sympy's parser. `Isolation` stops any other that does.
EVALUATING = (
    *("binary_matrix", "n_queens", "spiral_matrix", "string_insertion"),
    *("countdown", "intermediate_integration", "polynomial_multiplication", "puzzle24", "simple_integration"),
)
# What an answer must also satisfy, given the right one, where a scorer would be fooled or would hang.
_CONDITIONS: dict[str, Callable[[str, str], Any]] = {
    "coin_flip": lambda answer, right: (  # "0" gets full credit for "0.25"
        not re.search(r"[eE][-+]?[\d_]{4}", answer) and abs(Fraction(answer) - Fraction(right)) <= 1e-4
    ),
    "complex_arithmetic": lambda answer, _: "nan" not in answer.casefold().replace(" ", ""),
    "game_of_life_halting": lambda answer, right: answer.casefold() == right.casefold(),  # any text passes
    "number_sorting": lambda answer, _: "nan" not in answer.casefold(),
    "rubiks_cube": lambda answer, _: not re.search(r"\d{4}", answer),  # "R9999" is that many turns
}
# What tells problems apart, where a task shuffles or rewords a small stock. Else it is the question.
_IDENTITIES: dict[str, Callable[[Entry], str]] = {
    "arc_agi": lambda entry: entry["metadata"]["task_id"],
    "bf": lambda entry: entry["metadata"]["bfit_code"],
    "calendar_arithmetic": lambda entry: str(entry["metadata"]),
    "sentence_reordering": lambda entry: entry["answer"],
}
# These load data for tenths of a second. The others are made anew, since some draw as they are made.
_SLOW_TO_MAKE = ("arc_agi", "figlet_font", "group_anagrams", "spell_backward", "word_ladder")
_TRIAL_ANSWERS = ("1 + x", "[1, 2]", "1")


class ReasoningGym(TextEnv):
    """An episode is one question. The answer is in the reply's last <answer> tags, or is the whole reply."""

    success_means = "the task's scorer gives the answer full credit"
    default_template = "{observation}\nGive your final answer between <answer> and </answer>."

    def __init__(self, task: str | None = None, partial_credit: bool = False, **settings: Any) -> None:
        self._partial_credit = one_of("partial_credit", partial_credit, (False, True))
        parts = list(_parts(task, settings, 1.0))
        tasks, weights = [_Task(name, given) for name, given, _ in parts], [weight for *_, weight in parts]

        @functools.lru_cache(maxsize=256)
        def problem(number: int) -> tuple[_Task, Entry]:
            chosen = random.Random(f"task {number}").choices(tasks, weights)[0]
            return chosen, chosen.entry(number)

        def identity(number: int) -> str:
            chosen, entry = problem(number)
            return _IDENTITIES[chosen.name](entry) if chosen.name in _IDENTITIES else entry["question"]

        self._problem, self._is_mixed = problem, len(tasks) > 1
        self._split, self._number = Split(identity), 0

    def make_sibling(self) -> Self:
        return copy.copy(self)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        drawn = self._split.draw(self._seed_episode(seed))
        self._number = drawn.number
        task, entry = self._problem(drawn.number)
        info = {"problem_id": drawn.digest, "held_out": drawn.held_out}
        return entry["question"], info | ({"task": task.name} if self._is_mixed else {})

    def step(self, action: str) -> Transition:
        task, entry = self._problem(self._number)
        score = task.score(answer, entry) if (answer := _answer(action)) else 0.0
        success = score >= 1 - 1e-9  # some scorers add up shares
        info = {
            "success": success,
            "metrics": {"score": score},
            "columns": {"answer": brief(entry["answer"])},
        }
        return "", score if self._partial_credit else float(success), True, False, info

    def expert_action(self) -> str:
        task, entry = self._problem(self._number)
        if entry["answer"] is None:
            raise UsageError(f"{task.name} checks answers but gives none, so it has no expert.")
        return f"<answer>{entry['answer']}</answer>"


class _Task:
    """One generator with its settings. Making it tries the scorer, so that an unsafe one is refused early."""

    def __init__(self, name: str, settings: Mapping[str, Any]) -> None:
        self.name = name
        self._library = import_library("reasoning_gym", "reasoning-gym")
        if name not in (known := self._library.factory.DATASETS):
            usable = known.keys() - {*EVALUATING, "codeio"}
            hint = suggest(name, known) or f" Its tasks: {', '.join(sorted(usable))}."
            raise UsageError(f"reasoning-gym has no task {name!r}.{hint}")
        defaults: dict[str, Any] = {each.name: each.default for each in dataclasses.fields(known[name][1])}
        check_settings(name, settings, [key for key in defaults if key not in ("seed", "size")])
        self._settings = {
            key: type(defaults[key])(value) if isinstance(defaults[key], Enum) else value
            for key, value in settings.items()
        }
        self._dataset = Isolation(name).call(lambda: self._make(0))
        entry = self.entry(Split(lambda number: self.entry(number)["question"]).first())
        for answer in _TRIAL_ANSWERS:
            self.score(answer, entry)

    def entry(self, number: int) -> Entry:
        def generate() -> Entry:
            if self.name not in _SLOW_TO_MAKE:
                return self._make(number)[0]
            dataset = copy.copy(self._dataset)
            dataset.seed = number
            return dataset[0]

        return Isolation(self.name, number).call(generate)

    def score(self, answer: str, entry: Entry) -> float:
        def judge() -> float:
            if self.name in _CONDITIONS and not _CONDITIONS[self.name](answer, entry["answer"]):
                return 0.0
            return float(self._dataset.score_answer(answer, copy.deepcopy(entry)))

        # Two scorers evaluate the task's own text.
        own = [each for each in (entry["answer"], *entry.get("metadata", {}).values()) if type(each) is str]
        try:
            score = Isolation(f"the scorer of {self.name}").call(judge, may_run=own)
        except SaysoError:
            raise
        except Exception:  # several scorers raise on text that they cannot read
            return 0.0
        return min(score, 1.0) if score > 0 else 0.0

    def _make(self, seed: int) -> Any:
        dataset = self._library.create_dataset(self.name, seed=seed, size=1, **self._settings)
        if isinstance(getattr(dataset, "letters", None), set):  # two generators choose from it
            dataset.letters = SortedSet(dataset.letters)
        return dataset


def _parts(task: Any, settings: Mapping[str, Any], share: float) -> Iterator[tuple[str, Any, float]]:
    """The name, settings and weight of a task, or of each of those that a composite task mixes."""
    if not isinstance(task, str):
        raise UsageError("env.kwargs needs task, the name of a reasoning-gym task such as chain_sum.")
    if task in EVALUATING:
        raise UsageError(f"the scorer of {task} {RUNS_TEXT}")
    if task == "codeio":
        raise UsageError(
            "codeio makes its problems by running programs, some of which write files, read the clock "
            "or exit, so sayso refuses it."
        )
    if task != "composite":
        yield task, settings, share
        return
    check_settings(task, settings, ["datasets"])
    given = settings.get("datasets")
    specs = [_spec(each) for each in given] if isinstance(given, list | tuple) and given else [_spec(given)]
    for name, config, weight in specs:
        yield from _parts(name, config, share * weight / sum(each[2] for each in specs))


def _spec(given: Any) -> tuple[str, Mapping[str, Any], float]:
    fields = getattr(given, "__dict__", given)  # of the library's DatasetSpec
    match {"config": {}, "weight": 1} | fields if isinstance(fields, dict) else None:
        case {"name": str(name), "config": dict(config), "weight": int() | float() as weight, **rest}:
            if weight > 0 and not rest:
                return name, config, weight
    raise UsageError(
        "a composite task needs datasets, a list such as [{name: gcd, weight: 2, config: {max_value: 50}}]. "
        f"It has {show(given)}."
    )


def _answer(reply: str) -> str:
    """A reply that was cut short counts only with its tags, or a model would learn to make use of the cut."""
    text = without_thinking(reply)
    before, closed, _ = text.rpartition("</answer>")
    if closed and "<answer>" in before:
        return before.rpartition("<answer>")[2].strip()
    return "" if isinstance(reply, Reply) and not reply.finished else text.strip()
