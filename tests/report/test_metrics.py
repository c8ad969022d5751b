import pytest

from sayso.report.metrics import findings, watched


def found(**columns):
    """Where each finding began, and its words, for lines made of these columns."""
    rows = enumerate(zip(*columns.values(), strict=True), 1)
    lines = [{"update": update, **dict(zip(columns, row, strict=True))} for update, row in rows]
    return [(each.update, each.sentence) for each in findings(map(watched, lines))]


def test_a_watcher_sees_the_policys_figures_or_none():
    ended = {"update": 2, "episodes": 1, "return": 0.9, "success": 1.0, "loss": 0.5, "kl": None}
    assert watched(ended) == {"update": 2, "loss": 0.5}
    whole = {"policy_return": 0.1, "policy_success": 0.2, "policy_episodes": 30}
    assert watched(ended | whole) == {"update": 2, "loss": 0.5, "return": 0.1, "success": 0.2, "episodes": 30}
    assert watched({"has_success": False, "eval_success": 1.0, "eval_return": 3}) == {"eval_return": 3}


@pytest.mark.parametrize(
    ("columns", "update", "words"),
    [
        ({"mixed_groups": [0.25, 1, 1]}, 1, "different problems"),
        ({"flat_groups": [1, 0.5] + [1] * 12, "policy_return": [0.3] * 14}, 3, "no signal"),
        ({"flat_groups": [1] * 5, "policy_return": [1] * 5, "policy_success": [1] * 5}, 1, "no signal"),
        ({"cut_share": [0.1] + [0.6] * 5}, 2, "replies are cut"),
        (
            {"entropy": [1.1] + [0.05] * 5, "policy_return": [0.3] * 6, "policy_success": [0.3] * 6},
            2,
            "entropy",
        ),
        ({"entropy": [0.001] * 5}, 1, "entropy"),
        ({"flat_groups": [1], "policy_return": [0]}, 1, "no signal"),
        ({"cut_share": [0.4, 0.9, 0.5, 0.8]}, 2, "replies are cut"),
    ],
)
def test_a_fault_is_said_once_with_the_update_where_it_began(columns, update, words):
    [(began, sentence)] = found(**columns)
    assert (began, words in sentence, f"update {update}," in sentence) == (update, True, True)


@pytest.mark.parametrize("name", ["policy_success", "unjudged"])
def test_a_solved_task_is_no_fault(name):
    rising = [0.2, 0.6] + [1] * 10
    assert not found(
        flat_groups=[0.1, 0.4] + [1] * 10,
        entropy=[1, 0.5] + [0.001] * 10,
        policy_return=rising,
        **{name: rising},
    )


def test_imitation_may_lower_the_entropy():
    falling = {"entropy": [1.0] + [0.001] * 6, "grad_norm": [0.5] * 7}
    assert not found(**falling)
    assert [began for began, _ in found(**falling, ratio_error=[0.01] * 7)] == [2]


def test_a_few_unlucky_updates_are_no_fault():
    assert not found(flat_groups=[1, 1, 1, 1, 0.5] * 3, cut_share=[0.9, 0.9, 0.2] * 5, mixed_groups=[0] * 15)
    assert not found(flat_groups=[1, 0.5, 1], cut_share=[0.1, 0.2, 0.9])


def test_a_task_that_was_solved_and_lost_is_a_fault():
    returns = [0.2] + [1] * 6 + [0] * 6
    [(began, _)] = found(flat_groups=[0] + [1] * 12, policy_return=returns, policy_success=returns)
    assert began == 8
