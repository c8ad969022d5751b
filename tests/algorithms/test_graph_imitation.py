"""Graph imitation: its paths are the shortest, and what its hindsight claims, the environment confirms."""

import json
import random
import re
from contextlib import closing
from dataclasses import replace

import pytest
import runs
from minigrid.envs.babyai.core import verifier
from minigrid.utils.baby_ai_bot import BabyAIBot

import sayso
from sayso.algorithms.graph_imitation import graph_imitation
from sayso.algorithms.graph_imitation.exploration import Pursuit, _with_goal
from sayso.algorithms.graph_imitation.forms import MOST_SEARCHES, Forms
from sayso.algorithms.graph_imitation.graph import Graph, Node, Walk
from sayso.algorithms.graph_imitation.hindsight import MOST_RULES, Level, Rule, learn_rules, parse_goal
from sayso.commands.train import training_config
from sayso.distributed.group import Group
from sayso.envs import make
from sayso.envs.babyai.levels import HELD_OUT
from sayso.envs.contract import View
from sayso.policies.baselines import RandomPolicy
from sayso.policies.renderer import first_view
from sayso.rollouts.environments import Environments
from sayso.rollouts.runner import RolloutRunner
from sayso.types import Decision, Episode, History, Step

OMIT = training_config("mixed", []).prompt.omit
THINGS = ["cup", "pen", "hat", "map", "jar", "rug", "key"]


class Shelf:
    """Things to "take" or "visit", and a door to "open": by knocking, with the key in hand."""

    def __init__(self, tasks=("take", "visit", "bring", "open")):
        self.tasks = tasks

    def reset(self, seed=None):
        generator = random.Random(seed)
        self.task, self.names = generator.choice(self.tasks), generator.sample(THINGS, 2)
        self.at, self.held, self.steps = None, None, 0
        goal = {"bring": "bring {} to {}", "open": "open door"}.get(self.task, self.task + " {}")
        info = {"goal": goal.format(*self.names), "actions": self.actions(), "system_prompt": "Be quick."}
        return self.observe(), info

    def actions(self):
        return [*THINGS, "door", "grab", "knock"]

    def observe(self):
        return f"near {self.at}, holding {self.held}, there are {' '.join(THINGS)} door"

    def step(self, action):
        self.steps += 1
        if action == "grab" and self.at in THINGS:
            self.held, self.at = self.at, None
        elif action not in ("grab", "knock"):
            self.at = action
        won = {
            "take": self.held == self.names[0],
            "visit": self.at == self.names[0],
            "bring": [self.held, self.at] == self.names,
            "open": (self.held, self.at, action) == ("key", "door", "knock"),
        }[self.task]
        return self.observe(), float(won), won, self.steps == 30, {"actions": self.actions()}


def walk(path, goal=None, won=False, level="0"):
    """From "a -x- b -y- c", in which x and y are actions."""
    parts = re.split(r" -(\w+)- ", path)
    return Walk(level, tuple(Node(text, (), goal, None) for text in parts[::2]), tuple(parts[1::2]), won)


def advice(graph):
    return {(edge.start.observation, edge.action, left) for edge, left in graph.shortest_paths(graph.wins)}


def test_a_lost_episode_shortens_the_path_of_a_won_one():
    won = walk("a -x- b -x- b -x- c -back- b -x- c -x- d -x- end", won=True)
    assert advice(Graph([won])) == {("a", "x", 3), ("b", "x", 2), ("c", "x", 1), ("d", "x", 0)}
    merged = Graph([won, walk("a -jump- d -back- e -x- lost"), walk("a -fly- d")])
    assert advice(merged) == {("a", "jump", 1), ("a", "fly", 1), ("b", "x", 2), ("c", "x", 1), ("d", "x", 0)}
    assert advice(Graph([walk("a -x- b")])) == set()


def named_walk(path, won=False, stop="end"):
    """As `walk`, where the last word of an observation names its state."""
    parts = re.split(r" -(\w+)- ", path)
    *views, last = (View(text, (), info={"state_id": text.split()[-1]}) for text in parts[::2])
    steps = tuple(Step(view, Decision(action), 0.0) for view, action in zip(views, parts[1::2], strict=True))
    return Walk.of(Episode(steps, 0, 0, stop, won, final_view=last))


def test_the_views_of_one_state_share_their_best_action():
    path = "hall -drop- floor -take- taken in hall -east- yard -dig- end"
    assert ("hall", "drop", 3) in advice(Graph([walk(path, won=True)]))
    won = named_walk(path, won=True)
    graph = Graph([Walk.from_json(json.loads(json.dumps(vars(won))))])
    assert advice(graph) == {("taken in hall", "east", 1), ("floor", "take", 2), ("yard", "dig", 0)}
    drawn = {graph.any_view(won.nodes[2], random.Random(seed)).observation for seed in range(20)}
    assert drawn == {"hall", "taken in hall"}


def test_a_state_weighs_the_same_however_many_views_it_has():
    walks = [named_walk(f"{hour} hall -east- {hour} yard -dig- {hour} end", won=True) for hour in range(5)]
    graph = Graph([*walks, named_walk("late hall -east- late yard")])
    assert [(edge.action, left) for edge, left in graph.shortest_paths(graph.wins)] == [
        ("dig", 0),
        ("east", 1),
    ]


@pytest.mark.parametrize(("stop", "best"), [("end", "walk"), ("time_limit", "jump")])
def test_no_path_leads_on_from_an_end(stop, best):
    won = named_walk("0 -walk- 1 -walk- 2 -walk- 3", won=True)
    graph = Graph([won, named_walk("0 -jump- fallen at 2", stop=stop)])
    assert [action for start, action, _ in advice(graph) if start == "0"] == [best]


def episode(rewards, stop, success=None, seed=0, **info):
    views = [View(f"at {at}", ("on",), info={} if at else info) for at in range(len(rewards) + 1)]
    steps = tuple(Step(view, Decision("on"), reward) for view, reward in zip(views, rewards, strict=False))
    return Episode(steps, seed, seed, stop, success, final_view=views[-1])


@pytest.mark.parametrize(
    ("rewards", "stop", "success", "wins_at"),
    [
        ([1, 1, 0, -0.1], "time_limit", None, ["at 1"]),
        ([0, 1, 0], "end", None, ["at 1"]),
        ([0, 1, 0], "time_limit", True, ["at 1"]),
        ([0, 1, 0], "end", True, ["at 2"]),
        ([0, 0, 0], "time_limit", True, ["at 2"]),
        ([0, 1, 0], "end", False, []),
        ([1], "end", None, ["at 0"]),
    ],
)
def test_a_win_goes_to_the_step_that_earned_it(rewards, stop, success, wins_at):
    graph = Graph([Walk.of(episode(rewards, stop, success))])
    assert [edge.start.observation for edge in graph.wins] == wins_at


def test_a_level_is_its_problem_id_or_else_its_seed():
    found = [Walk.of(episode([0], "end", seed=7, problem_id=given)).level for given in ("maze", 0, None)]
    assert found == ["maze", "0", "7"]


def test_a_goal_is_a_form_and_the_names_that_observations_use():
    seen = {"red", "ball", "key", "wall"}
    assert parse_goal("pick up a red ball, then go to the key", seen, OMIT) == (
        ("pick up a ", ", then go to the ", ""),
        ("pick up", ", then go to", ""),
        ("red ball", "key"),
    )
    assert parse_goal("win {the} game", seen, []) == (("win {the} game",), ("win {the} game",), ())


def level(path, name, won=True):
    return Level([walk(path, f"take {name}", won)], [])


def test_an_ambiguous_win_makes_guesses_until_another_decides():
    holding, far = Rule("grab", (("holding ", ""),)), Rule("grab", (("", " far"),))
    first = level("cup here -grab- holding cup, cup far", "cup")
    assert learn_rules([first]) == [holding, far]
    assert learn_rules([first, level("pen here -grab- holding pen, pen near", "pen")]) == [holding]
    assert learn_rules([level("cup here -grab- cup 1, cup 2, cup 3, cup 4, cup 5", "cup")]) == []


def test_a_clause_that_few_wins_end_with_is_taken_for_chance():
    usual = [level(f"{name} here -grab- holding {name}", name) for name in THINGS]
    odd = level("cup here -grab- cup far", "cup")
    assert len(learn_rules([odd, *usual[:2]])) == 2
    assert learn_rules([odd, *usual]) == [Rule("grab", (("holding ", ""),))]


def test_an_action_that_names_the_goals_thing_stands_for_any():
    assert learn_rules([level("cup here -cup- holding cup", "cup")]) == [Rule(None, (("holding ", ""),))]


def test_a_rule_that_held_without_a_win_is_dropped():
    won = level("cup here -grab- holding cup", "cup")
    assert learn_rules([won, level("pen here, cup here -grab- holding cup", "pen", won=False)])
    assert not learn_rules([won, level("pen here -grab- holding pen", "pen", won=False)])


def test_words_and_clauses_of_other_scripts_make_rules():
    book, stop = "किताब", "\u0964"  # a word with vowel signs, and Hindi's full stop
    won = Level([walk(f"{book} यहाँ -grab- बधाई{stop} हाथ में {book}{stop}", f"{book} उठाओ", won=True)], [])
    assert (won.names, learn_rules([won])) == ((book,), [Rule("grab", (("हाथ में ", ""),))])


def test_a_name_inside_another_word_is_no_mention():
    assert learn_rules([level("pen here -open- door open, opened pen", "pen")]) == [
        Rule("open", (("opened ", ""),))
    ]


def test_a_level_learns_its_rule_for_the_goal_that_was_won():
    lost = walk("cup here, pen here -grab- holding pen", "take cup")
    won = walk("cup here, pen here -grab- holding pen, cup gone", "take pen", won=True)
    assert learn_rules([Level([lost, won], [])]) == [Rule("grab", (("holding ", ""),))]


def test_hindsights_work_is_bounded_however_many_rules_forms_or_names_there_are():
    timed = [level(f"cup here -grab- cup at time {time}", "cup") for time in range(3 * MOST_RULES)]
    assert len(learn_rules(timed)) == MOST_RULES

    worded = {str(n): Level([walk("cup here -grab- got cup", f"take{n} cup", True)], []) for n in range(200)}
    found = [len(form.relabelled) for form in Forms(worded, [], hindsight=True).by_text.values()]
    assert min(found) > 0
    assert sum(found) <= MOST_SEARCHES

    names = [f"red cup{n}" for n in range(12)]  # each of which can also be read as its short form
    end = ", ".join(f"{name} in box{n}" for n, name in enumerate(names))
    short = [name.removeprefix("red ") for name in names]
    levels = {
        "long": Level([walk(f"{', '.join(names)} -grab- {end}", " & ".join(names), won=True)], []),
        "short": Level([walk(f"{', '.join(short)} -grab- lost", " + ".join(short))], []),
    }
    long, _ = Forms(levels, [], hindsight=True).by_text.values()
    assert (len(long.rules), long.relabelled) == (1, [])


def test_hindsight_names_what_real_goals_name_and_what_has_just_come_true():
    levels = {
        "won": level("cup here -grab- holding cup", "cup"),
        "other": level(
            "pen here -grab- holding old cup -grab- holding old cup -grab- holding hat", "pen", False
        ),
    }
    (form,) = Forms(levels, [], hindsight=True).by_text.values()
    found = [(each.goal, [edge.start.observation for edge in each.last_steps]) for each in form.relabelled]
    assert found == [("take cup", ["cup here"]), ("take cup", ["pen here"])]
    (form,) = Forms(levels, [], hindsight=False).by_text.values()
    assert (len(form.wins), form.relabelled) == (1, [])


def played(env, seed, choose):
    observation, info = env.reset(seed=seed)
    goal, observations, actions, over = info["goal"], [observation], [], False
    while not over:
        actions.append(choose(info))
        observation, reward, terminated, truncated, info = env.step(actions[-1])
        observations.append(observation)
        over = terminated or truncated
    return Walk(
        str(seed), tuple(Node(each, (), goal, None) for each in observations), tuple(actions), reward > 0
    )


def bot(env):
    """BabyAI's bot, but it keeps what a sequence has picked up: a win must show in its last view."""
    game = env.unwrapped
    if game.task != "sequence" or game.carrying is None:
        return env.get_wrapper_attr("expert_action")()
    whole = game.instrs
    game.instrs = whole.instr_b if isinstance(whole, verifier.BeforeInstr) else whole.instr_a
    held, game.carrying = game.carrying, None
    action = BabyAIBot(game).replan()
    game.instrs, game.carrying = whole, held
    return ["turn left", "turn right", "go forward"][action % 3]


def instruction(goal):
    first, *second = (verifier.ObjDesc(kind, colour or None) for colour, kind in objects(goal))
    if " next to " in goal:
        return verifier.PutNextInstr(first, *second)
    if ", then " in goal:
        return verifier.BeforeInstr(verifier.PickupInstr(first), verifier.GoToInstr(*second))
    if " after " in goal:
        return verifier.AfterInstr(verifier.GoToInstr(first), verifier.PickupInstr(*second))
    kinds = {"go": verifier.GoToInstr, "pick": verifier.PickupInstr, "open": verifier.OpenInstr}
    return kinds[goal.split()[0]](first)


def objects(goal):
    return re.findall(r"(?:the|a) (?:(\w+) )?(key|ball|box|door)", goal)


@pytest.mark.slow
def test_babyais_own_verifier_confirms_the_relabelled_goals():
    generator = random.Random(0)
    with closing(make("BabyAI-MixedTrainLocal-v0")) as env:
        walks = [played(env, seed, lambda info: bot(env)) for seed in range(120)]
        walks += [
            played(env, seed, lambda info: generator.choice(info["actions"])) for seed in range(120, 150)
        ]
        forms = Forms({each.level: Level([each], OMIT) for each in walks}, OMIT, hindsight=True)
        claims = [
            each
            for form in forms.by_text.values()
            for each in generator.sample(form.relabelled, min(len(form.relabelled), 40))
        ]
        assert {re.sub(r"(the|a) (\w+ )?(key|ball|box|door)", "_", each.goal) for each in claims} == {
            *("go to _", "pick up _", "put _ next to _", "open _"),
            *("pick up _, then go to _", "go to _ after you pick up _"),
        }
        assert not {pair for each in claims for pair in objects(each.goal)} & HELD_OUT
        for claim in claims:
            (own,) = claim.level.walks
            env.reset(seed=int(own.level))
            game = env.unwrapped
            game.instrs = instruction(claim.goal)
            game.instrs.reset_verifier(game)
            steps = own.actions[
                : max(at for at, edge in enumerate(own.edges) if edge in claim.last_steps) + 1
            ]
            assert any(env.step(action)[1] > 0 for action in steps), claim.goal


class Obedient(RandomPolicy):
    """Has learned all of `Shelf` but its door."""

    def act(self, histories, greedy=False):
        return [self.obey(each, guess) for each, guess in zip(histories, super().act(histories), strict=True)]

    def obey(self, history, guess):
        assert first_view(history).info["system_prompt"] == "Be quick."
        verb, first, *rest = history.view.goal.split()
        at, held = re.findall(r"(?:near|holding) (\w+)", history.view.observation)
        if verb == "open":  # it wanders, and has unlearned knocking
            action = "door" if guess.action == "knock" else guess.action
        elif verb == "bring" and held == first:
            action = rest[-1]
        else:
            action = "grab" if at == first else first
        return replace(self.record(history, action), prompt=history.view.goal)


def collect(updates, *, restarts=False, settings=(), **kwargs):
    own = {"env": {"id": f"{__name__}:Shelf", "count": 8}, "algorithm.replay.draws": 32}
    config = training_config("mixed", [own, *settings])
    with closing(Environments(config.env, 8, Group.alone())) as envs:
        source, batches = None, []
        for update in range(updates):
            if restarts or source is None:
                state = source and json.loads(json.dumps(source.state()))
                source = graph_imitation(**kwargs).make_source(RolloutRunner(Obedient(), envs), config)
                if state:
                    source.restore(state)
            batches.append(source.collect(update))
    return source, batches


def doors(batches):
    return [each for batch in batches for each in batch.ended if each.steps[0].view.goal == "open door"]


@pytest.mark.slow
def test_imagined_goals_find_a_win_that_the_policy_never_would():
    assert not any(each.succeeded for each in doors(collect(20, explore=False)[1]))
    _, batches = collect(20)
    won = [each for each in doors(batches) if each.succeeded]
    assert len(won) >= 5
    assert all(step.view.goal == "open door" for each in won for step in each.steps)
    assert any(step.decision.prompt == "bring key to door" for each in won for step in each.steps)
    lessons = [step for batch in batches for each in batch.episodes for step in each.steps]
    knocks = {step.view.observation for step in lessons if step.decision.action == "knock"}
    assert [text.split(", there")[0] for text in knocks] == ["near door, holding key"]
    assert {step.view.info["system_prompt"] for step in lessons} == {"Be quick."}


def test_an_imagined_goal_keeps_each_views_state():
    first = View("a", ("on",), "real", {"state_id": 1, "system_prompt": "Be quick."})
    history = History([Step(first, Decision("on"), 0.0)], View("b", ("on",), "real", {"state_id": 2}))
    imagined = _with_goal(history, Pursuit("imagined"))
    assert (imagined.steps[0].view.state, imagined.view.state) == (1, 2)


def test_a_new_goal_ends_the_imagined_ones():
    source, _ = collect(12)
    episode = next(source.open[index] for index, each in source.explorer.pursuits.items() if each.goal)
    assert episode.steps
    episode.view = replace(episode.view, goal="visit cup", new_goal=True)
    assert source.explorer.act([episode])[0].prompt == "visit cup"


def test_with_a_gamma_of_0_only_last_steps_are_drawn():
    _, batches = collect(2, settings=[{"env.kwargs.tasks": ["take"], "algorithm.gamma": 0}])
    assert {each.steps[0].decision.action for batch in batches for each in batch.episodes} == {"grab"}


def test_a_run_that_wins_nothing_says_so_once(caplog):
    _, batches = collect(12, settings=[{"env.kwargs.tasks": ["open"], "algorithm.steps": 4}])
    assert not any(batch.episodes for batch in batches)
    assert caplog.text.count("No episode has been won in 10 updates") == 1


@pytest.mark.parametrize("retries", [0, 2])
def test_only_won_levels_of_a_mostly_lost_form_are_played_again(retries):
    source, _ = collect(20, retries=retries)
    again = [each for each in source.forms.levels.values() if len(each.walks) > 1]
    assert max(len(each.walks) for each in source.forms.levels.values()) == 1 + retries
    assert all(each.names == ("door",) and each.walks[0].won for each in again)


@pytest.mark.slow
def test_a_source_that_restarts_at_every_update_plays_and_draws_the_same():
    small = [{"algorithm.replay.size": 1000}]
    (source, whole), (_, broken) = (collect(16, restarts=each, settings=small) for each in (False, True))
    assert broken == whole
    assert source.explorer.pursuits
    assert 970 < sum(len(each.actions) for each in source.walks) <= 1000


SHELF = {
    "env": {"id": f"{__name__}:Shelf", "count": 8, "kwargs": {"tasks": ["visit"]}, "max_steps": 2},
    "model": {"precision": "float32", "freeze_embeddings": False},
    "algorithm": {"steps": 8, "replay": {"draws": 64}, "minibatch": 16},
    "optimizer.lr": 3e-3,
    "prompt.template": "{goal}",
}


@pytest.mark.slow
def test_it_learns_and_resumes_exactly(tmp_path, gpt2_folder, no_report):
    settings = [SHELF, {"model.name": gpt2_folder}]
    for name, updates in [("whole", 4), ("broken", 2), ("broken", 4)]:
        sayso.train("mixed", *settings, updates=updates, output=tmp_path / name)
    assert runs.outcome(tmp_path / "broken") == runs.outcome(tmp_path / "whole")
    sayso.train("mixed", *settings, updates=25, output=tmp_path / "whole")
    assert sayso.evaluate(tmp_path / "whole", "env.max_steps=1", greedy=True)["success"] > 0.8
    sayso.export(tmp_path / "whole", tmp_path / "export")
    assert "lowers an action's score by 3 " in (tmp_path / "export" / "README.md").read_text()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("prompt.history=3", "Set prompt.history=1"),
        ("policy.kind=symbolic", "needs a language model"),
        ("algorithm.kwargs.retries=-1", "greater than or equal to 0"),
        ("algorithm.kwargs.hindsigth=false", "hindsight"),
        ({"algorithm.kl": 0.1, "algorithm.kl_target": 0.1}, "Leave out algorithm.kl_target"),
        ("env.id=toy_envs:Echo", "a choice from"),
    ],
)
def test_what_it_cannot_learn_from_is_refused(setting, message, tmp_path, gpt2_folder, monkeypatch):
    monkeypatch.setattr("sayso.commands.train.on_workers", lambda *_: pytest.fail("the model would load"))
    with pytest.raises(sayso.UsageError, match=message):
        sayso.train("mixed", setting, {"model.name": gpt2_folder}, output=tmp_path / "run")


@pytest.mark.slow
def test_the_learning_curve_is_not_taken_from_steered_episodes(tmp_path, gpt2_folder):
    one_step = {"model.name": gpt2_folder, "env.max_steps": 1, "eval": {"curve": True, "episodes": 5}}
    (line,) = runs.metrics(sayso.train("mixed", SHELF, one_step, updates=1, output=tmp_path))
    assert (line["episodes"], line["policy_episodes"]) == (64, 5)
