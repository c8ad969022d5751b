"""What an open episode costs grows in line with its length."""

import pytest
import runs
import tiny

from sayso.envs import Outcome, View
from sayso.policies import renderer
from sayso.rollouts import runner
from sayso.types import Decision

ENDLESS = {"env.id": "toy_envs:Corridor", "env.count": 1, "algorithm.steps": 10, "eval.curve": False}


@pytest.mark.parametrize("kind", ["language", "drrn"])
def test_each_step_is_rendered_stored_and_replayed_a_fixed_number_of_times(
    kind, gpt2_folder, tmp_path, monkeypatch
):
    calls = []
    for owner, name in [
        (renderer, "filter_observation"),
        (runner, "decision_to_json"),
        (runner, "derive_seed"),
    ]:
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments, f=function: calls.append(1) or f(*arguments))
    policy = {
        "policy.kind": kind,
        "algorithm.name": "drrn" if kind == "drrn" else "ppo",
        "algorithm.epochs": 1,
    }
    counts = []
    for updates in (2, 8):
        for total in (updates, updates + 1):
            runs.train(tmp_path / str(updates), gpt2_folder, ENDLESS, policy, {"updates": total})
        counts.append(len(calls) - sum(counts))
    assert counts[1] < 4 * counts[0]


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_a_growing_history_is_stored_once_and_resumes_exactly(family, tmp_path):
    tok = tiny.tokenizer()
    model = tiny.save(tmp_path / "model", getattr(tiny, family)(tok), tok)
    settings = {
        **ENDLESS,
        "prompt.history": "all",
        "prompt.template": "{observation} ",
        "algorithm.epochs": 1,
    }
    sizes = []
    for updates in (1, 4):
        broken = runs.train(tmp_path / "broken", model, settings, {"updates": updates})
        sizes.append(len(str(runs.state(broken)["source"])))
    assert sizes[1] < 4.2 * sizes[0]
    assert runs.outcome(broken) == runs.outcome(runs.train(tmp_path / "whole", model, settings, "updates=4"))


def test_an_episode_that_has_offered_tools_at_any_step_is_not_replayed():
    episode = runner.OpenEpisode(0, 0, 0, View("a"), None)
    assert episode.replayable
    for tools in (({"name": "send"},), ()):
        episode.add(Decision("go"), Outcome(View("b", tools=tools), 0.0), None, 9)
        assert not episode.replayable
