import pytest

from sayso import UsageError
from sayso.envs import Reply, final_answer, make


def is_right(reply, answer):
    (found,) = final_answer([reply], [answer])
    assert found["reward"] == float(found["success"])
    return found["success"]


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("Ada is 42 years old.", 42),
        ("6 * 7 = 42", "42"),
        ("She pays $1,250.50 in all.", 1250.5),
        ("It falls to -3.", -3),
        ("Rooms 10-12", 12),
        ("The answer is 42. I checked it 2 times.", 42),
        ("**Answer:**\n42\nStep 3 was hard.", 42),
        ("The answer is 41. No, the answer is 42.", 42),
        (r"So \boxed{42 \text{ cm}}, in 3 steps.", 42),
        (r"\boxed{\frac{1}{2}}", 0.5),
        ("<answer> Paris </answer>", "paris"),
        ("The answer is **New  York**.", "New York"),
        ("<think>Perhaps \\boxed{7}.</think>42", 42),
        ("It is 18.", "She sells 9 eggs at $2.\n#### 18"),
        ("0.0000001", 1e-7),
        ("0", 0),
    ],
)
def test_a_right_answer_counts_in_any_usual_form(reply, answer):
    assert is_right(reply, answer)


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("", 42),
        ("The answer is .", 42),
        (r"\boxed{}", 42),
        ("142", 42),
        ("42.5", 42),
        ("-42", 42),
        ("1/42", 42),
        ("42/0", 42),
        (r"\boxed{\sqrt{42}}", 42),
        ("x^42", 42),
        (r"\boxed{41}, although I thought of 42", 42),
        ("<think>It is 42", 42),
        ("Paris or Rome", "Paris"),
        ("12345678901234567890123456789012", 12345678901234567890123456789013),
    ],
)
def test_format_alone_or_a_near_miss_is_no_success(reply, answer):
    assert not is_right(reply, answer)


def test_a_reply_that_was_cut_counts_only_if_it_marks_its_answer():
    assert is_right(Reply("First take 42", finished=True), 42)
    assert not is_right(Reply("First take 42", finished=False), 42)
    assert is_right(Reply("The answer is 42. Next, 7", finished=False), 42)


def test_a_reply_that_lists_many_answers_is_right_for_only_one():
    for form in ("{}", r"\boxed{{{}}}", "The answer is {}."):
        reply = " ".join(map(form.format, range(100)))
        assert sum(is_right(reply, answer) for answer in range(100)) == 1


@pytest.mark.parametrize("answer", [None, "", [42], float("nan"), r"\boxed{}"])
@pytest.mark.parametrize("reward", ["sayso.envs:final_answer", [final_answer]])
def test_a_row_without_an_answer_is_refused_before_any_reply(answer, reward):
    rows = [{"prompt": "One?", "answer": 1}, {"prompt": "Two?", "answer": answer}]
    with pytest.raises(UsageError, match=r"prompts, row 2: .* column 'answer'"):
        make("sayso/Prompts-v0", {"prompts": rows, "reward": reward})
