"""How rows become pairs, and which are held out."""

import json
import re

import pytest

from sayso import UsageError
from sayso.config.schema import DataConfig
from sayso.rollouts.pairs import read_pairs


def said(role):
    return lambda content: {"role": role, "content": content}


system, user, bot = map(said, ("system", "user", "assistant"))
YES, NO, ASKED = [bot("yes")], [bot("no")], [user("hi")]
EARLIER = [user("a"), bot("b"), user("hi")]
GOOD = {"prompt": "hi", "chosen": "yes", "rejected": "no"}


@pytest.fixture
def write(tmp_path):
    def save(rows, name="pairs.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(tmp_path / name)

    return save


def parts(pair):
    return pair.prompt, *(side.reply for side in pair.sides)


@pytest.mark.parametrize(
    ("row", "wanted"),
    [
        ({"Prompt": "hi", "CHOSEN": "yes", "Rejected": "no", "id": 7}, ("hi", "yes", "no")),
        ({"prompt": ASKED, "chosen": "yes", "rejected": "no"}, (ASKED, "yes", "no")),
        ({"prompt": "hi", "chosen": YES, "rejected": "no"}, (ASKED, YES, NO)),
        ({"chosen": EARLIER + YES, "rejected": EARLIER + NO}, (EARLIER, YES, NO)),
        ({"prompt": "hi", "chosen": EARLIER + YES, "rejected": EARLIER + NO}, (EARLIER, YES, NO)),
        ({"prompt": ASKED, "chosen": ASKED + YES, "rejected": ASKED + NO}, (ASKED, YES, NO)),
        ({"system": "s", "chosen": ASKED + YES, "rejected": ASKED + NO}, ([system("s"), *ASKED], YES, NO)),
        ({"messages": ASKED + YES, "chosen": ASKED + YES, "rejected": ASKED + NO}, (ASKED, YES, NO)),
        ({"system": "s", **GOOD}, ([system("s"), *ASKED], "yes", "no")),
        ({"chosen": EARLIER + YES, "rejected": [user("a"), *NO]}, ([user("a")], EARLIER[1:] + YES, NO)),
        ({"instruction": "hi", "input": "", "chosen": "yes", "rejected": "no"}, (ASKED, "yes", "no")),
        (
            {
                "conversations": [{"from": "human", "value": "hi"}],
                "chosen": {"from": "gpt", "value": "yes"},
                "rejected": {"from": "gpt", "value": "no"},
            },
            (ASKED, YES, NO),
        ),
        ({"chosen": "Q: hi\nA: I do", "rejected": "Q: hi\nA: I don't"}, ("Q: hi\nA:", " I do", " I don't")),
        ({"chosen": "it was good", "rejected": "it was gone"}, ("it was", " good", " gone")),
        ({"chosen": "good", "rejected": "bad"}, ("", "good", "bad")),
    ],
)
def test_the_shapes_of_a_pair(write, row, wanted):
    (pair,) = read_pairs(DataConfig(path=write([row]))).training
    assert parts(pair) == wanted


def test_a_sheet_with_columns_of_its_own(tmp_path):
    (tmp_path / "a.csv").write_text("question;good;bad;Margin\nIt was;fine;dull;0.5\n")
    columns = {"prompt": "question", "chosen": "good", "rejected": "bad"}
    (pair,) = read_pairs(DataConfig(path=str(tmp_path / "a.csv"), columns=columns), adjoining=True).training
    assert (*parts(pair), pair.margin) == ("It was", " fine", " dull", 0.5)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "hi", "chosen": "yes"}, "no 'rejected' reply"),
        (GOOD | {"chosen": " "}, "no 'chosen' reply"),
        (GOOD | {"chosen": 1}, "'chosen' must be text or messages"),
        (GOOD | {"rejected": [{"role": "assistant"}]}, "rejected: message 1: it has no content"),
        (GOOD | {"margin": "big"}, "margin 'big' is not a finite number"),
        ({"question": "hi", "chosen": "yes", "rejected": "no"}, "'question' would be lost"),
        ({"chosen": YES, "rejected": NO}, "no prompt"),
        ({"chosen": ASKED + YES, "rejected": [user("ho"), *NO]}, "must be the same up to"),
        ({"chosen": ASKED + YES, "rejected": ASKED}, "must be the same up to"),
        ({"prompt": "other", "chosen": ASKED + YES, "rejected": ASKED + NO}, "prompt would be lost"),
    ],
)
def test_a_bad_row_is_named(write, row, message):
    with pytest.raises(UsageError, match=r"pairs\.jsonl, row 2: .*" + re.escape(message)):
        read_pairs(DataConfig(path=write([GOOD, row])))


def test_a_pair_of_equal_replies_is_left_out_by_name(write):
    splits = read_pairs(DataConfig(path=write([GOOD, GOOD | {"chosen": "no"}])))
    assert len(splits.training) == 1
    assert "The first is row 2" in splits.notes[0]


def test_no_prompt_is_in_two_splits(write):
    def prompts(splits):
        return [
            {pair.prompt.casefold() for pair in x} for x in (splits.training, splits.validation, splits.test)
        ]

    rows = [GOOD | {"prompt": f"{word} {n}"} for word in ("say", "SAY") for n in range(60)]
    training, validation, test = prompts(read_pairs(DataConfig(path=write(rows))))
    assert (len(training), len(validation), len(test), len(training | validation | test)) == (54, 2, 4, 60)
    assert prompts(read_pairs(DataConfig(path=write(rows[::-1])))) == [training, validation, test]

    given = write([GOOD | {"prompt": min(training)}], "test.jsonl")
    splits = read_pairs(DataConfig(path=write(rows), eval_path=given))
    assert prompts(splits) == [(training | test) - {min(training)}, validation, {min(training)}]
    assert "has their prompts: 2" in splits.notes[0]
