import numpy as np
import pytest

from sayso.envs import View
from sayso.training.evaluation import describe, mean_interval, share_interval, summarise
from sayso.types import Decision, Episode, Step


def episodes(rewards, observations=None, infos=None, success=None):
    views = [
        View(observations[seed] if observations else "start", info=infos[seed] if infos else {})
        for seed in range(len(rewards))
    ]
    return [
        Episode(
            steps=(Step(view=view, decision=Decision("go"), reward=reward),),
            seed=seed,
            group=seed,
            stop="end",
            success=success,
        )
        for seed, (view, reward) in enumerate(zip(views, rewards, strict=True))
    ]


def coverage(interval, draw, problems, truth):
    rng, keys = np.random.default_rng(0), np.arange(90) % problems
    found = [interval(draw(rng, keys).tolist(), keys.tolist()) for _ in range(400)]
    return np.mean([low <= truth <= high for low, high in found])


@pytest.mark.parametrize("problems", [2, 4, 12, 60])
@pytest.mark.parametrize("shape", [(0.01, 0.01), (0.05, 0.2), (1, 1), (6, 2)])
def test_intervals_of_success_cover_the_truth(problems, shape):
    def draw(rng, keys):  # Each problem has its own chance of success.
        return 1.0 * (rng.random(len(keys)) < rng.beta(*shape, problems)[keys])

    assert coverage(share_interval, draw, problems, shape[0] / sum(shape)) > 0.93


@pytest.mark.parametrize("problems", [2, 4, 12, 60])
@pytest.mark.parametrize("spread", [0, 3])
def test_intervals_of_a_mean_cover_the_truth_and_no_more(problems, spread):
    def draw(rng, keys):
        return rng.normal(5, spread, problems)[keys] + rng.normal(size=len(keys))

    assert 0.92 < coverage(mean_interval, draw, problems, 5) < 0.98


def test_without_repeats_the_intervals_are_wilsons_and_students():
    assert share_interval([1] * 81 + [0] * 182, range(263)) == pytest.approx([0.2553, 0.3662], abs=1e-4)
    assert mean_interval([1, 2, 3, 4, 5, 6, 7], range(7)) == pytest.approx([2.002, 5.998], abs=2e-3)
    assert mean_interval([1, 2], "aa") is None


def test_repeats_that_end_alike_add_nothing_and_those_that_vary_add_some():
    once = share_interval([1, 0] * 5, range(10))[0]
    alike = share_interval([1, 0] * 100, list(range(10)) * 20)[0]
    varying = share_interval([1] * 100 + [0] * 100, list(range(10)) * 20)[0]
    assert 0.18 < alike < once < 0.3 < varying


@pytest.mark.parametrize(
    ("observations", "infos", "problems"),
    [
        (None, None, 24),  # one opening for hidden problems
        (list("abbaabababbbaaababbaabab"), None, 2),
        (list("abc") * 8, None, 3),
        (list("abcdefgbbacfedgaabfcgdea"), None, 7),
        (None, [{"problem_id": np.int64(seed % 6)} for seed in range(24)], 6),
        (list("abc") * 8, [{"problem_id": seed} for seed in range(24)], 24),
    ],
)
def test_which_episodes_are_one_problem(observations, infos, problems):
    assert summarise(episodes([1.0] * 24, observations, infos))["problems"] == problems


def test_each_task_counts_its_own_problems():
    infos = [{"problem_id": seed % 4, "task": "add" if seed % 4 else "sort"} for seed in range(40)]
    tasks = summarise(episodes([1.0] * 40, None, infos))["tasks"]
    assert [(task, each["episodes"], each["problems"]) for task, each in tasks.items()] == [
        ("add", 30, 3),
        ("sort", 10, 1),
    ]
    assert tasks["add"]["success_interval"] == pytest.approx([0.32, 1], abs=0.01)


def test_the_text_gives_success_only_where_it_is_defined():
    assert describe(summarise(episodes([0.4] * 3))) == (
        "return 0.400 (0.400 to 0.400) over 3 episodes, with 95% intervals"
    )
    assert describe(summarise(episodes([0.4] * 3, success=False))).startswith("success 0.000 (")
    assert describe(summarise(episodes([0.0, 1.0]))).startswith("success 0.500 (")


@pytest.mark.parametrize("held_out", [True, False])
def test_a_result_on_training_rows_says_so(held_out):
    found = summarise(
        episodes([1.0] * 4, None, [{"held_out": held_out, "problem_id": at % 2} for at in range(4)])
    )
    assert (found["held_out"], "training rows" in describe(found)) == (held_out, not held_out)
    assert "over 4 episodes of 2 distinct problems" in describe(found)
