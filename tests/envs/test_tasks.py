import hashlib
import json
import re
from collections import Counter

import pytest

from sayso import UsageError
from sayso.envs import calculator, final_answer
from sayso.envs.contract import problem_key
from sayso.envs.tasks import built_in_rows


def success(replies, rows):
    return sum(each["success"] for each in final_answer(replies, [row["answer"] for row in rows])) / len(rows)


def numbers(text):
    return [int(each) for each in re.findall(r"\d+", text)]


@pytest.mark.parametrize("name", ["sayso:lookup", "sayso:arithmetic"])
def test_no_problem_comes_twice_and_no_constant_reply_does_well(name):
    rows = built_in_rows(name)
    assert len({problem_key(row["prompt"]) for row in rows}) == len(rows)
    # A reply is right for one answer at most, so the commonest answer is the best constant reply.
    ((commonest, count),) = Counter(row["answer"] for row in rows).most_common(1)
    assert success([f"The answer is {commonest}."] * len(rows), rows) == count / len(rows) < 0.02


def test_a_note_answers_its_question_and_no_position_gives_the_answer_away():
    rows = built_in_rows("sayso:lookup")
    for row in rows:
        *facts, question = row["prompt"].partition("?")[0].split(". ")
        (fact,) = [each for each in facts if each.split()[0] in question.split()]
        assert numbers(fact) == [row["answer"]]
    for place in range(6):
        assert success([str(numbers(row["prompt"])[place]) for row in rows], rows) < 0.2


def test_a_pair_differs_only_in_which_number_of_the_note_it_gives():
    prompts = {row["prompt"] for row in built_in_rows("sayso:lookup")}
    for row in built_in_rows("sayso:lookup_pairs"):
        prompt, chosen, rejected = (row[key][0]["content"] for key in ("prompt", "chosen", "rejected"))
        assert (chosen in prompt, rejected in prompt, prompt in prompts) == (True, False, False)
        assert re.sub(r"\d", "", chosen) == re.sub(r"\d", "", rejected)
        assert numbers(rejected)[0] in numbers(prompt)


@pytest.mark.slow
def test_no_two_problems_or_demonstrations_share_their_numbers():
    prompts = [row["prompt"] for row in built_in_rows("sayso:arithmetic")]
    prompts += [row["messages"][0]["content"] for row in built_in_rows("sayso:calculator_demos")]
    assert len({frozenset(numbers(prompt)) for prompt in prompts}) == len(prompts)


def test_an_answer_is_the_result_of_its_problems_numbers():
    for row in built_in_rows("sayso:arithmetic"):
        b, a = sorted(numbers(row["prompt"]))
        assert str(row["answer"]) in [calculator(f"{a} {sign} {b}") for sign in "+-*/"]


@pytest.mark.slow
def test_a_table_never_changes():
    names = ["sayso:lookup", "sayso:lookup_pairs", "sayso:arithmetic", "sayso:calculator_demos"]
    # transformers writes the tool's schema.
    text = json.dumps([row | {"tools": None} for name in names for row in built_in_rows(name)])
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == "cae8d8311ccbe0cc"


def test_an_unknown_table_is_refused_with_the_known_ones():
    with pytest.raises(UsageError, match=r"'sayso:lookup'.*not 'sayso:lokup'"):
        built_in_rows("sayso:lokup")
