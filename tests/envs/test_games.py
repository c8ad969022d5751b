import random

import pytest

from sayso.envs import EVALUATION_SEEDS, EnvBatch, check, make


def play(id, kwargs, seeds, choose=None):
    """For each seed: its views, and its last outcome. The expert plays unless `choose` does."""
    episodes = []
    with EnvBatch(id, kwargs, [0]) as batch:
        for seed in seeds:
            views = [batch.reset({0: seed})[0]]
            while True:
                outcome = batch.step({0: choose(views[-1])} if choose else batch.expert([0]))[0]
                if outcome.terminated or outcome.truncated:
                    break
                views.append(outcome.view)
            episodes.append((views, outcome))
    return episodes


def success(episodes):
    assert all(outcome.reward == outcome.success for _, outcome in episodes)
    return sum(outcome.success for _, outcome in episodes) / len(episodes)


@pytest.mark.parametrize("id", ["sayso/NamedDoor-v0", "sayso/GuessNumber-v0"])
def test_games_follow_the_contract_and_their_experts_win(id):
    assert check(make(id)) == []
    assert success(play(id, {}, range(50))) == 1


@pytest.mark.parametrize(("options", "chance"), [({}, 1 / 3), ({"doors": 2}, 1 / 2), ({"rooms": 2}, 1 / 9)])
def test_the_named_door_is_found_by_reading_alone(options, chance):
    def read(view):
        return next(action for action in view.actions if view.observation.split()[-1] in action)

    assert success(play("sayso/NamedDoor-v0", options, range(30), read)) == 1
    blind = play("sayso/NamedDoor-v0", options, range(600), lambda view: view.actions[0])
    assert success(blind) == pytest.approx(chance, abs=0.06)
    assert len({views[0].actions for views, _ in blind}) >= 12


def test_a_guess_narrows_the_range_and_other_text_only_spends_a_turn():
    for views, outcome in play("sayso/GuessNumber-v0", {}, range(20), lambda _: "Is it 4, or 9?"):
        assert outcome.success or [view.observation for view in views[1:]] in (
            ["It is from 1 to 3."] * 2,
            ["It is from 5 to 7."] * 2,
        )
    [(views, outcome)] = play("sayso/GuessNumber-v0", {"size": 50, "turns": 2}, [0], lambda _: "no idea")
    assert [(view.observation, view.actions) for view in views] == [("It is from 1 to 50.", None)] * 2
    assert (outcome.terminated, outcome.success) == (True, False)


@pytest.fixture(scope="module")
def kwargs(tmp_path_factory):
    pytest.importorskip("textworld")
    return {"games": 2, "eval_games": 1, "cache": tmp_path_factory.mktemp("games")}


# TextWorld silences this warning itself, but pytest resets the filters for each test.
@pytest.mark.filterwarnings("ignore:Game .* is not fully supported")
@pytest.mark.slow
class TestTextWorld:
    ID = "sayso/TextWorld-v0"

    def test_the_expert_wins_and_evaluation_has_other_games(self, kwargs, capsys):
        seeds = [0, 1, 2, EVALUATION_SEEDS, EVALUATION_SEEDS + 1, EVALUATION_SEEDS + 2**29]
        episodes = play(self.ID, kwargs, seeds)
        assert success(episodes) == 1
        goals = [views[0].goal for views, _ in episodes]
        assert [goals.index(goal) for goal in goals] == [0, 1, 0, 3, 3, 5]
        assert episodes[0] == episodes[2]
        assert len(list(kwargs["cache"].rglob("*.z8"))) == 4
        assert capsys.readouterr().out == ""

    def test_looking_around_runs_out_the_time(self, kwargs):
        [(views, outcome)] = play(self.ID, kwargs | {"max_steps": 3}, [0], lambda _: "look")
        assert (len(views), outcome.truncated, outcome.reward) == (3, True, 0)
        assert views[1].observation == views[0].observation

    def test_an_answer_is_no_part_of_the_state(self, kwargs):
        commands = iter(["inventory", "examine", "drop", "look"])

        def choose(view):
            verb = next(commands)
            return next(action for action in view.actions if action.startswith(verb))

        [(views, _)] = play(self.ID, kwargs | {"max_steps": 4}, [0], choose)
        states = [view.state for view in views]
        assert [states.index(state) for state in states] == [0, 0, 0, 3]
        assert views[2].observation != views[0].observation

    def test_looking_can_be_left_out(self, kwargs):
        choose = random.Random(0).choice
        [(views, _)] = play(self.ID, kwargs | {"looking": False}, [0], lambda view: choose(view.actions))
        assert not {action.split()[0] for view in views for action in view.actions} & {"look", "examine"}

    def test_the_size_of_a_game(self, kwargs):
        [(views, _)] = play(self.ID, kwargs | {"rooms": 1, "objects": 8, "quest_length": 1}, [0])
        verbs = [action.split()[0] for action in views[0].actions]
        assert (len(views), verbs.count("go")) == (1, 0)
        assert verbs.count("examine") > 4
