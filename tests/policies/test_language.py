"""What is trained is what was sampled: the same ids, in the same context, with the same probabilities."""

import copy
import gc
import math

import pytest
import runs
import tiny
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

import sayso
from sayso.policies.language import LanguagePolicy

pytestmark = pytest.mark.slow

MIXED = {"env.id": "toy_envs:Mixed", "algorithm.kl": 0.1, "updates": 1}


@pytest.fixture
def trained_steps(monkeypatch):
    steps, update = [], LanguagePolicy.microbatches

    def spy(self, batch, *arguments):
        steps.extend(batch)
        return update(self, batch, *arguments)

    monkeypatch.setattr(LanguagePolicy, "microbatches", spy)
    return steps


@pytest.mark.parametrize("model", ["gpt2_folder", "t5_folder", "chat_model"])
@pytest.mark.parametrize(
    "settings",
    [
        {"prompt.history": "all"},
        {"prompt.history": 2, "policy.temperature": 0.7, "algorithm.name": "grpo"},
        {"model.lora.rank": 2, "model.gradient_checkpointing": True, "policy.stop": ["e"]},
    ],
    ids=["ppo", "grpo", "lora"],
)
def test_before_the_first_step_every_ratio_is_1_and_the_kl_is_0(model, settings, request, tmp_path):
    whole = {"algorithm.minibatch": 1000}
    (first,) = runs.metrics(runs.train(tmp_path, request.getfixturevalue(model), MIXED, settings, whole))
    assert first["first_ratio_error"] < 1e-5
    assert abs(first["kl"]) < 1e-5
    assert first["ratio_error"] > 1e-4  # in the second epoch


def test_truncation_shows_training_the_context_that_was_sampled_from(gpt2_folder, tmp_path):
    long = {
        "prompt.template": "go " * 600 + "{observation}",
        "prompt.history": "all",
        "model.truncate": "left",
    }
    (first,) = runs.metrics(runs.train(tmp_path, gpt2_folder, MIXED, long, {"env.count": 2}))
    assert first["first_ratio_error"] < 1e-5


def test_recorded_replies_have_the_probabilities_of_plain_transformers(chat_model, trained_steps, tmp_path):
    runs.train(tmp_path, chat_model, {"env.id": "toy_envs:Echo", "env.kwargs.turns": 3, "updates": 1})
    model = AutoModelForCausalLM.from_pretrained(chat_model)
    assert any(step.decision.continues for step in trained_steps)
    for decision in (step.decision for step in trained_steps):
        logits = model(torch.tensor([decision.context + decision.tokens])).logits[
            0, len(decision.context) - 1 :
        ]
        expected = logits.log_softmax(-1)[range(len(decision.tokens)), decision.tokens]
        assert decision.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_a_history_follows_the_chat_template_and_keeps_the_sampled_ids(chat_model, trained_steps, tmp_path):
    settings = {"env.id": "toy_envs:Echo", "env.kwargs": {"turns": 2, "words": ["red"]}, "env.count": 1}
    prompt = {"prompt.template": "raw", "prompt.system": "Be good", "algorithm.steps": 2, "updates": 1}
    runs.train(tmp_path, chat_model, settings, prompt)
    first, second = (step.decision for step in trained_steps[:2])
    tok, start = AutoTokenizer.from_pretrained(chat_model), len(first.context) + len(first.tokens)
    assert tok.decode(first.context) == "<system>Be good</s>\n<user>say red</s>\n<assistant>"
    assert second.context[:start] == first.context + first.tokens
    assert tok.decode(second.context[start:]) == "</s>\n<user>say red</s>\n<assistant>"


@pytest.mark.parametrize(("history", "numbers"), [("all", ["0", "1", "2"]), (2, ["0", "1"])])
def test_a_chat_numbers_its_observations(history, numbers, chat_model, trained_steps, tmp_path):
    settings = {"env.id": "toy_envs:Echo", "env.kwargs.turns": 3, "env.count": 1, "algorithm.name": "sft"}
    prompt = {"prompt.template": "{index} {observation}", "prompt.history": history, "updates": 1}
    runs.train(tmp_path, chat_model, settings, prompt)
    longest = max((step.decision.context for step in trained_steps), key=len)
    turns = AutoTokenizer.from_pretrained(chat_model).decode(longest).split("<user>")[1:]
    assert [turn.split()[0] for turn in turns] == numbers


def test_a_sampled_end_token_is_trained_and_not_doubled(chat_model, trained_steps, tmp_path):
    settings = {
        "env.id": "toy_envs:Echo",
        "env.kwargs": {"turns": 2, "words": ["red"]},
        "algorithm.name": "sft",
    }
    runs.train(tmp_path, chat_model, settings, {"prompt.template": "raw", "updates": 1})
    second = next(step.decision for step in trained_steps if step.decision.continues)
    text = AutoTokenizer.from_pretrained(chat_model).decode(second.context + second.tokens)
    assert text == "<user>say red</s>\n<assistant>red</s>\n<user>say red</s>\n<assistant>red</s>"


def test_a_demonstration_ends_with_the_chat_templates_own_token(trained_steps, tmp_path):
    tok = tiny.tokenizer()
    tok.add_special_tokens({"additional_special_tokens": ["<over>"]})
    tok.chat_template = "{% for message in messages %}{{ message.content }}<over>{% endfor %}"
    model = tiny.gpt2(tok)
    model.generation_config.eos_token_id = [tok.eos_token_id, tok.convert_tokens_to_ids("<over>")]
    settings = {"env.id": "toy_envs:Echo", "env.kwargs": {"turns": 2, "words": ["red"]}, "updates": 1}
    folder = tiny.save(tmp_path / "model", model, tok)
    runs.train(tmp_path / "run", folder, settings, "prompt.template=raw", "algorithm.name=sft")
    second = next(step.decision for step in trained_steps if step.decision.continues)
    assert tok.decode(second.context + second.tokens) == "say red<over>red<over>" * 2


def test_a_history_that_outgrows_the_window_starts_afresh_or_is_refused(gpt2_folder, tmp_path):
    wordy = {
        "env.id": "toy_envs:Echo",
        "env.kwargs.turns": 9,
        "prompt.template": "go " * 200 + "{observation}",
    }
    assert len(runs.metrics(runs.train(tmp_path / "auto", gpt2_folder, wordy))) == 2
    with pytest.raises(sayso.UsageError, match="window of 512"):
        runs.train(tmp_path / "all", gpt2_folder, wordy, "prompt.history=all")


def test_a_cut_episode_is_valued_at_its_own_final_state(gpt2_folder, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(
        LanguagePolicy, "values", lambda _, found: [asked.append(copy.deepcopy(s)) or 0.0 for s in found]
    )
    run = runs.train(tmp_path, gpt2_folder, {"env.id": "toy_envs:Corridor", "env.max_steps": 2, "updates": 1})
    assert {episode["stop"] for episode in runs.episodes(run)} == {"time_limit"}
    assert [len(history.steps) for history in asked] == [2] * 4 + [1] * 4
    for history in asked:
        assert history.view.observation == f"at {sum(s.decision.action == 'go' for s in history.steps)}"


@pytest.mark.parametrize("name", ["ppo", "grpo", "rloo", "gigpo", "rft"])
def test_one_step_with_equal_rewards_gives_finite_weights(name, gpt2_folder, tmp_path):
    alone = {"env.id": "toy_envs:Corridor", "env.max_steps": 1, "env.count": 1, "algorithm.steps": 1}
    run = runs.train(tmp_path, gpt2_folder, alone, {"algorithm.name": name})
    assert all(math.isfinite(line["loss"]) for line in runs.metrics(run))
    assert all(weight.isfinite().all() for weight in runs.weights(run).values())


@pytest.mark.parametrize("reward", [None, "nan"])
def test_a_missing_reward_is_refused(reward, gpt2_folder, tmp_path):
    broken = {"env.id": "toy_envs:Corridor", "env.kwargs.reward": reward and float(reward)}
    with pytest.raises(sayso.UsageError, match="reward must be a finite number"):
        runs.train(tmp_path, gpt2_folder, broken)


def test_a_seed_repeats_a_run_and_levels_stay_apart(gpt2_folder, tmp_path):
    settings = {"env.id": "toy_envs:Corridor", "env.max_steps": 3, "algorithm.name": "grpo", "env.count": 8}
    first, again = (runs.train(tmp_path / name, gpt2_folder, settings) for name in "ab")
    assert runs.outcome(first) == runs.outcome(again)
    played = runs.episodes(first)
    assert len({episode["seed"] for episode in played}) == 8  # 2 updates of 4 groups
    assert all(episode["seed"] < sayso.envs.EVALUATION_SEEDS for episode in played)
    # Members of a group share their level, and not their draws.
    assert len({(episode["seed"], *(step["action"] for step in episode["steps"])) for episode in played}) > 8


def test_evaluation_plays_other_levels_than_training_and_validation(gpt2_folder, tmp_path, monkeypatch):
    from toy_envs import Corridor

    seeds, reset = [], Corridor.reset
    monkeypatch.setattr(Corridor, "reset", lambda env, seed: seeds.append(seed) or reset(env, seed=seed))
    run = runs.train(
        tmp_path, gpt2_folder, {"env.id": "toy_envs:Corridor", "env.max_steps": 2, "eval.every": 1}
    )
    before = len(seeds)
    assert sayso.evaluate(run, episodes=9)["episodes"] == 9
    assert len(set(seeds[before:]) - set(seeds[:before])) == 9


def test_live_tensors_stay_flat(gpt2_folder, tmp_path, monkeypatch):
    counts = []

    def count(metrics, updates):
        if metrics["update"] in (5, 30):
            gc.collect()
            counts.append(sum(issubclass(type(item), torch.Tensor) for item in gc.get_objects()))

    monkeypatch.setattr("sayso.report.progress._line", count)
    runs.train(tmp_path, gpt2_folder, MIXED, {"updates": 30, "checkpoint.every": 0, "algorithm.epochs": 1})
    assert counts[1] <= counts[0]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(("name", "lora"), [("ppo", None), ("grpo", None), ("ppo", {"rank": 2})])
@pytest.mark.parametrize("env", ["toy_envs:Echo", "toy_envs:Corridor"])
def test_without_any_reward_a_kl_penalty_moves_nothing(precision, name, lora, env, gpt2_folder, tmp_path):
    unpaid = {"words": ["unsayable"]} if "Echo" in env else {"reward": 0.0}
    settings = {"env": {"id": env, "kwargs": unpaid, "max_steps": 3}, "prompt.history": "all"}
    algorithm = {"algorithm": {"name": name, "kl": 0.1, "entropy": 0}}
    run = runs.train(
        tmp_path, gpt2_folder, settings, algorithm, {"model": {"precision": precision, "lora": lora}}
    )
    assert [(line["grad_norm"], line["kl"]) for line in runs.metrics(run)] == [(0, 0), (0, 0)]


def test_a_kl_below_any_rounding_threshold_still_counts(gpt2_folder, tmp_path):
    run = runs.train(tmp_path, gpt2_folder, MIXED, {"optimizer.lr": 1e-7, "updates": 2})
    assert 0 < abs(runs.metrics(run)[1]["kl"]) < 1e-4


def test_a_reply_keeps_the_space_that_sentencepiece_would_drop(tmp_path):
    core = Tokenizer(models.Unigram([("</s>", 0.0), ("▁say", 0.0), ("▁red", 0.0), ("▁blue", 0.0)], 0))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tok = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    model = tiny.save(tmp_path / "model", tiny.gpt2(tok), tok)
    settings = {"env.id": "toy_envs:Echo", "prompt.template": "raw", "updates": 1}
    episodes = runs.episodes(runs.train(tmp_path / "run", model, settings))
    replies = [episode["steps"][0]["action"] for episode in episodes]
    assert {reply[0] for reply in replies if reply} == {" "}


@pytest.mark.parametrize("kind", ["language", "action_head"])
def test_a_repeat_penalty_lowers_what_was_tried_in_vain(kind, gpt2_folder, tmp_path):
    settings = {
        "env": {"id": "toy_envs:Corridor", "kwargs": {"reward": 0.0}, "max_steps": 6},
        "policy": {"kind": kind, "repeat_penalty": 1.5},
        "algorithm": {"steps": 6, "minibatch": 1000},
        "updates": 1,
    }
    run = runs.train(tmp_path, gpt2_folder, settings)
    assert runs.metrics(run)[0]["first_ratio_error"] < 1e-5
    seen = [[step["observation"] for step in episode["steps"]] for episode in runs.episodes(run)]
    assert any(len(set(each)) < len(each) for each in seen)  # so that training met a penalty
    agent, odds = sayso.load_agent(run), []
    for observation in ["a", "b", "a", "a"]:
        agent.act(observation, ["go", "no"])
        odds.append((agent.last.distribution[0] - agent.last.distribution[1], agent.last.action))
    (first, _), _, (second, _), (third, _) = odds
    change = {"go": -1.5, "no": 1.5}
    assert second == pytest.approx(first + change[odds[0][1]], abs=1e-5)
    assert third == pytest.approx(second + change[odds[2][1]], abs=1e-5)
    agent.reset()
    for reward, goal in [(0, "one"), (1, "one"), (0, "another")]:
        agent.act("a", ["go", "no"], goal, reward=reward)
        assert agent.last.penalties == ()
    agent.reset()
    for observation, state_id, penalty in [("a", 0, 0), ("a", 1, 0), ("b", 0, 1.5)]:
        agent.act(observation, ["go", "no"], state_id=state_id)
        assert sum(agent.last.penalties) == penalty
