import json

import pytest
import tiny
import torch
from safetensors.torch import load_file

import sayso
from sayso.algorithms.ppo import ppo
from sayso.commands.train import training_config
from sayso.distributed.group import Group
from sayso.training.build import build_policy

pytestmark = [pytest.mark.usefixtures("no_report"), pytest.mark.slow]

DOORS = {"env.id": "sayso/NamedDoor-v0", "env.count": 16, "prompt.template": "plain", "prompt.history": 1}
GRID = {"env.id": "BabyAI-GoToRedBallNoDists-v0", "env.count": 3, "env.max_steps": 7, "algorithm.steps": 4}
NO_MODEL = {"model.name": "/no/such/model"}


def lines(run, name="metrics.jsonl"):
    return [json.loads(line) for line in (run / name).read_text().splitlines()]


def weights(run):
    return load_file(max(run.glob("checkpoints/update-*")) / "weights.safetensors")


def test_random_play_and_the_bot_need_no_run():
    random = sayso.evaluate("random", "env.id=sayso/NamedDoor-v0", episodes=900)
    assert random["success"] == pytest.approx(1 / 3, abs=0.05)
    assert sayso.evaluate("bot", "env.id=BabyAI-GoToRedBall-v0", episodes=5)["success"] == 1


@pytest.mark.parametrize(("kind", "low", "high"), [("random", 0.2, 0.45), ("bot", 1, 1)])
def test_agents_without_weights_have_runs_too(tmp_path, kind, low, high):
    run = sayso.train("quickstart", DOORS, NO_MODEL, {"policy.kind": kind}, updates=2, output=tmp_path)
    assert [line["steps"] for line in lines(run)] == [128, 256]
    assert low <= lines(run)[-1]["success"] <= high
    assert low <= sayso.evaluate(run)["success"] <= high


def test_drrn_learns(tmp_path):
    run = sayso.train("drrn", DOORS, NO_MODEL, "optimizer.lr=5e-3", updates=160, output=tmp_path)
    assert sayso.evaluate(run)["success"] > 0.9


def test_the_symbolic_agent_learns(tmp_path):
    cloning = {"env.count": 8, "algorithm.name": "sft", "algorithm.epochs": 1, "optimizer.lr": 1e-3}
    run = sayso.train("symbolic", GRID, NO_MODEL, cloning, updates=20, output=tmp_path)
    first, *_, last = lines(run)
    assert first["loss"] > 1.6
    assert last["loss"] < 1.2


class Places:
    """The action to take is told by its place, since all that an action head sees is the prompt."""

    def reset(self, seed=None):
        self.right = ["one", "two", "three"][seed % 3]
        return self.right, {"actions": ["one", "two", "three"]}

    def step(self, action):
        return "", float(action == self.right), True, False, {}


@pytest.mark.parametrize("model", ["t5_folder", "gpt2_folder"])
def test_an_action_head_learns(tmp_path, request, model):
    settings = {
        "model": {"name": request.getfixturevalue(model), "precision": "float32"},
        "env": {"id": f"{__name__}:Places", "count": 16},
        "policy.kind": "action_head",
        "optimizer": {"lr": 1e-3, "head_lr": 3e-3},
        "algorithm.minibatch": 64,
    }
    run = sayso.train("quickstart", settings, updates=40, output=tmp_path)
    assert lines(run)[0]["first_ratio_error"] < 1e-4
    assert sayso.evaluate(run)["success"] > 0.9


def test_the_symbolic_agent_relearns_the_memory_that_it_acted_with(tmp_path):
    long = {"env.max_steps": 64, "algorithm.steps": 25, "algorithm.epochs": 1, "algorithm.minibatch": 40}
    run = sayso.train("symbolic", GRID, long, updates=2, output=tmp_path)
    assert all(line["first_ratio_error"] < 1e-5 for line in lines(run))


@pytest.mark.parametrize("recipe", ["drrn", "symbolic"])
def test_a_resumed_run_is_the_unbroken_one(tmp_path, recipe):
    settings = GRID | {"algorithm.time_limit": "bootstrap", "algorithm.replay": {"size": 30, "draws": 4}}
    whole = sayso.train(recipe, settings, updates=5, output=tmp_path / "whole")
    start = weights(sayso.train(recipe, settings, updates=3, output=tmp_path / "broken"))
    broken = sayso.train(recipe, settings, updates=5, output=tmp_path / "broken")
    assert lines(broken, "episodes.jsonl") == lines(whole, "episodes.jsonl")
    torch.testing.assert_close(weights(broken), weights(whole), rtol=0, atol=0)
    assert not torch.equal(start["network.embedding.weight"], weights(whole)["network.embedding.weight"])


def test_only_the_embeddings_are_pretrained(t5_folder):
    config = training_config("quickstart", [{"model.name": t5_folder, "model.pretrained": "embeddings"}])
    model = build_policy(config, ppo(), Group.alone(), reference=False).lm.model
    saved = load_file(f"{t5_folder}/model.safetensors")
    for stack in (model.encoder, model.decoder):
        assert torch.equal(stack.embed_tokens.weight, saved["shared.weight"])
    name = "encoder.block.0.layer.0.SelfAttention.q.weight"
    assert not torch.equal(model.state_dict()[name], saved[name])


def test_a_head_that_was_saved_apart_from_the_embeddings_starts_at_random(tmp_path):
    tok = tiny.tokenizer(appends_eos=True)
    saved = tiny.t5(tok)
    saved.lm_head.weight = torch.nn.Parameter(torch.randn_like(saved.lm_head.weight))  # as in flan-t5
    settings = {"model.name": tiny.save(tmp_path, saved, tok), "model.pretrained": "embeddings"}
    model = build_policy(
        training_config("quickstart", [settings]), ppo(), Group.alone(), reference=False
    ).lm.model
    assert torch.equal(model.shared.weight, saved.shared.weight)
    assert model.lm_head.weight.abs().max() <= 32**-0.5


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        ("glam", ["policy.kind=drrn"], "recipe drrn"),
        ("drrn", ["policy.kind=language"], "need each other"),
        ("symbolic", ["algorithm.kl=0.1"], "no reference"),
        ("symbolic", ["algorithm.name=ilql"], "needs policy.kind=language"),
        ("symbolic", ["env.id=sayso/NamedDoor-v0"], "image"),
        ("drrn", ["env.id=sayso/GuessNumber-v0"], "chooses from"),
        ("glam", ["policy.kind=bot", f"env.id={__name__}:Places"], "no expert"),
        ("glam", ["model.pretrained=embeddings", "model.quantize=nf4"], "quantize"),
    ],
)
def test_mistakes_are_named_before_a_folder_is_made(tmp_path, recipe, settings, message):
    with pytest.raises(sayso.UsageError, match=message):
        sayso.train(recipe, settings, output=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_glam_recipe_trains_on_the_papers_prompt(tmp_path, t5_folder):
    smaller = ["env.count=2", "env.max_steps=4", "algorithm.steps=2", "algorithm.epochs=1"]
    model = {"name": t5_folder, "precision": "float32"}
    run = sayso.train("glam", smaller, model=model, updates=2, output=tmp_path)
    prompt = lines(run, "episodes.jsonl")[0]["steps"][-1]["prompt"]
    assert prompt.startswith("Possible action of the agent: turn left, ")
    assert prompt.endswith("Action 2: ")
