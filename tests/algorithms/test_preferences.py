"""DPO and reward models, against plain transformers on one sequence at a time."""

import json
import math
import shutil

import pytest
import runs
import tiny
import torch
import transformers
from torch.nn.functional import logsigmoid
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import sayso
from sayso.config.schema import DataConfig
from sayso.distributed.launch import run_workers
from sayso.envs.reward_model import as_classifier
from sayso.model import scoring
from sayso.policies.language import LanguagePolicy
from sayso.rollouts.pairs import read_pairs
from sayso.training.evaluation import describe

pytestmark = pytest.mark.slow


def talk(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


TEXTS = [
    {"prompt": "You see a red door", "chosen": " open the door", "rejected": " go", "margin": 0.5},
    {"prompt": "say yes", "chosen": " yes", "rejected": " no bad no", "margin": 0},
    {"prompt": "say yes", "chosen": " yes good", "rejected": " yes bad", "margin": 2},
]
WHOLE_TEXTS = [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in TEXTS]
TALKS = [
    {"chosen": talk("say yes", "yes"), "rejected": talk("say yes", "no no")},
    {"chosen": talk("go", "left", "again", "right"), "rejected": talk("go", "left", "again", "wall")},
    {"chosen": talk("see", "a key", "pick up", "good"), "rejected": talk("see", "bad")},
]
GOOD_AND_BAD = [{"prompt": f"say {n}", "chosen": " good", "rejected": " bad"} for n in range(60)]


def settings(folder, name, rows, **more):
    """One optimiser step an update, on all the rows. The recipe's entropy bonus must be ignored."""
    (folder / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {
        "algorithm": {"name": name, "epochs": 1, "minibatch": 64},
        "data": {"path": str(folder / "pairs.jsonl"), "batch": len(rows), "eval_share": 0},
        "prompt.template": "raw",
        "optimizer.max_grad_norm": None,
        **more,
    }


def third_step(folder, model, *changes):
    """The model after two updates with its evaluation, and the metrics and flat gradient of the next."""
    run = runs.train(folder / "run", model, *changes)
    sayso.export(run, folder / "export")
    found = sayso.evaluate(run)
    gradients = []

    def note(optimizer, *_):
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        gradients.extend((weight.detach().clone(), weight.grad.clone()) for weight in weights)

    with register_optimizer_step_pre_hook(note):
        runs.train(run, model, *changes, "updates=3")
    return folder / "export", found, runs.metrics(run), gradients


def assert_same_gradient(gradients, plain):
    """The optimiser does not name its weights, so they are matched by value."""
    wanted = [next(each.grad for each in plain.parameters() if each.equal(weight)) for weight, _ in gradients]
    assert len(wanted) == len(list(plain.parameters()))
    ours, theirs = (torch.cat([x.flatten() for x in side]) for side in ([x for _, x in gradients], wanted))
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()


def whole_ids(tok, row, side):
    if isinstance(row[side], str):
        return tok(row.get("prompt", "") + row[side]).input_ids
    return tok.apply_chat_template(row[side]).input_ids


def reply_logprobs(model, tok, row, side):
    """Of the assistant's tokens. Those that both sides share cancel in the margin."""
    if isinstance(row[side], str):
        ids = [*whole_ids(tok, row, side), tok.eos_token_id]
        learned = list(range(len(tok(row["prompt"]).input_ids) if "prompt" in row else 1, len(ids)))
    else:
        ids, learned = whole_ids(tok, row, side), []
        for at in range(1, len(row[side]), 2):
            start = len(tok.apply_chat_template(row[side][:at], add_generation_prompt=True).input_ids)
            learned += range(start, ids.index(tok.eos_token_id, start) + 1)
    logprobs = model(torch.tensor([ids])).logits[0].log_softmax(-1)
    return torch.stack([logprobs[at - 1, ids[at]] for at in learned])


@pytest.mark.parametrize(
    ("loss", "rows", "model"),
    [
        ("sigmoid", TEXTS, "gpt2_folder"),
        ("hinge", WHOLE_TEXTS, "chat_model"),
        ("ipo", TEXTS, "gpt2_folder"),
        ("sigmoid", TALKS, "chat_model"),
    ],
)
def test_dpo_matches_a_plain_implementation(loss, rows, model, tmp_path, request):
    model, beta = request.getfixturevalue(model), 0.3
    options = {"algorithm.kwargs": {"beta": beta, "loss": loss}, "model.token_budget": 8}
    export, found, metrics, gradients = third_step(tmp_path, model, settings(tmp_path, "dpo", rows), options)
    plain, reference = map(AutoModelForCausalLM.from_pretrained, (export, model))
    tok, total = AutoTokenizer.from_pretrained(model), torch.mean if loss == "ipo" else torch.sum

    def log_ratio(row, side):
        return total(
            reply_logprobs(plain, tok, row, side) - reply_logprobs(reference, tok, row, side).detach()
        )

    gaps = torch.stack([log_ratio(row, "chosen") - log_ratio(row, "rejected") for row in rows])
    wanted = {
        "sigmoid": -logsigmoid(beta * gaps),
        "hinge": (1 - beta * gaps).relu(),
        "ipo": (gaps - 1 / (2 * beta)) ** 2,
    }[loss].mean()
    wanted.backward()
    assert metrics[2]["loss"] == pytest.approx(wanted.item(), abs=1e-4)
    assert_same_gradient(gradients, plain)
    assert metrics[0]["accuracy"] == 0.5
    if loss == "sigmoid":
        assert metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-5)
        for figures in (metrics[2], found):
            assert figures["margin"] == pytest.approx(beta * gaps.mean().item(), abs=1e-4)
        assert found["held_out"] is False


@pytest.mark.parametrize(("rows", "model"), [(TEXTS, "gpt2_folder"), (TALKS, "chat_model")])
def test_a_reward_model_matches_transformers_classifier(rows, model, tmp_path, request):
    given = settings(tmp_path, "reward_model", rows), "algorithm.kwargs.center=0.1"
    export, found, metrics, gradients = third_step(tmp_path, request.getfixturevalue(model), *given)
    plain, tok = (
        AutoModelForSequenceClassification.from_pretrained(export),
        AutoTokenizer.from_pretrained(export),
    )
    chosen, rejected = (
        torch.cat([plain(torch.tensor([whole_ids(tok, row, side)])).logits[0] for row in rows])
        for side in ("chosen", "rejected")
    )
    least = torch.tensor([row.get("margin", 0) for row in rows])
    wanted = (-logsigmoid(chosen - rejected - least) + 0.1 * (chosen + rejected) ** 2).mean()
    wanted.backward()
    assert metrics[2]["loss"] == pytest.approx(wanted.item(), abs=1e-4)
    assert found["margin"] == pytest.approx((chosen - rejected).mean().item(), abs=1e-5)
    assert metrics[2]["chosen_reward"] == pytest.approx(chosen.mean().item(), abs=1e-5)
    assert_same_gradient(gradients, plain)
    with pytest.raises(sayso.UsageError, match="Evaluate its run"):
        sayso.evaluate(export)
    card, names = (export / "README.md").read_text().replace("path/to/this/folder", str(export)), {}
    exec(card.split("```")[1].removeprefix("python"), names)
    assert "reply" in tok.decode(names["inputs"].input_ids[0])
    prompts = [row.get("prompt") or row["chosen"][:-1] for row in rows]
    replies = [row["chosen"] if "prompt" in row else row["chosen"][-1]["content"] for row in rows]
    assert as_classifier(export)(prompts, replies) == pytest.approx(chosen.tolist(), abs=1e-5)


@pytest.mark.parametrize("family", ["Llama", "Qwen3", "Gemma3Text"])
def test_a_reward_model_with_an_adapter_exports_its_scores(family, tmp_path):
    tok = tiny.tokenizer()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "head_dim": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = getattr(transformers, f"{family}Config")(vocab_size=len(tok), **sizes, **heads)
    torch.manual_seed(0)
    model = tiny.save(tmp_path / "model", AutoModelForCausalLM.from_config(config), tok)
    given = settings(tmp_path, "reward_model", TEXTS), "model.lora.rank=2", "optimizer.lr=0.05", "updates=3"
    run = runs.train(tmp_path / "run", model, *given)
    export = sayso.export(run, tmp_path / "export")
    plain, tok = (
        AutoModelForSequenceClassification.from_pretrained(export),
        AutoTokenizer.from_pretrained(export),
    )
    chosen, rejected = (
        plain(**tok([row[side] for row in WHOLE_TEXTS], padding=True, return_tensors="pt")).logits
        for side in ("chosen", "rejected")
    )
    assert 1e-3 < sayso.evaluate(run)["margin"] == pytest.approx((chosen - rejected).mean().item(), abs=1e-5)


@pytest.mark.parametrize("name", ["dpo", "reward_model"])
def test_a_pairs_prompt_is_computed_once(name, gpt2_folder, tmp_path, monkeypatch):
    sizes, tree = [], scoring.Tree
    monkeypatch.setattr(scoring, "Tree", lambda lines: sizes.append(len(lines)) or tree(lines))
    rows = [{"prompt": f"{n}" + " go" * 100, "chosen": " yes", "rejected": " no"} for n in range(3)]
    runs.train(tmp_path / "run", gpt2_folder, settings(tmp_path, name, rows), "model.token_budget=110")
    assert sizes[-3:] == [2, 2, 2]  # both sides of 102 tokens are in one pass of 110


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("model", ["gpt2_folder", "chat_model"])
def test_truncation_leaves_both_replies_the_same_prompt(model, side, tmp_path, request, monkeypatch):
    contexts, evaluate = set(), LanguagePolicy.evaluate
    monkeypatch.setattr(
        LanguagePolicy,
        "evaluate",
        lambda policy, steps: contexts.update(x.decision.context for x in steps) or evaluate(policy, steps),
    )
    rows = [{"prompt": " ".join(map(str, range(300))), "chosen": " yes", "rejected": " no" * 9}]
    given = settings(tmp_path, "dpo", rows), {"model.truncate": side, "updates": 1}
    runs.train(tmp_path / "run", request.getfixturevalue(model), *given)
    assert len(contexts) == 1


@pytest.mark.parametrize("name", ["dpo", "reward_model"])
def test_it_learns_and_never_trains_on_held_out_pairs(name, gpt2_folder, tmp_path):
    given = (
        settings(tmp_path, name, GOOD_AND_BAD),
        {"data.eval_share": 0.2, "data.batch": 24, "eval.every": 2},
    )
    run = runs.train(tmp_path / "run", gpt2_folder, *given, "updates=4", "model.lora.rank=2")
    found, last = sayso.evaluate(run), runs.metrics(run)[-1]
    assert (found["accuracy"], found["pairs"], found["held_out"], last["eval_accuracy"]) == (1, 8, True, 1)
    assert min(found["margin"], last["eval_margin"]) > 0
    assert describe(found).startswith("accuracy 1.000 (0.676 to 1.000), margin ")
    assert sayso.evaluate(run, checkpoint="best") == found
    assert "return" in sayso.evaluate(run, "data.path=null", episodes=1)

    # Had a held-out pair been trained on, turning it around would change the weights.
    splits = read_pairs(DataConfig(**given[0]["data"] | {"eval_share": 0.2}))
    held_out = {pair.prompt for pair in splits.validation + splits.test}
    wider = sayso.evaluate(run, "data.eval_share=0.9")
    assert wider["pairs"] == 8
    assert "has trained on their prompts" in wider["note"]
    turned = {"chosen": " bad", "rejected": " good"}
    settings(tmp_path, name, [row | turned if row["prompt"] in held_out else row for row in GOOD_AND_BAD])
    other = runs.train(tmp_path / "other", gpt2_folder, *given, "updates=4", "model.lora.rank=2")
    assert runs.outcome(other)[2] == runs.outcome(run)[2]
    assert sayso.evaluate(other)["accuracy"] == 0


def train_all(jobs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sayso.report.write_report", lambda runs: None)
        for job in jobs:
            runs.train(*job)


def test_workers_and_a_resume_change_nothing(chat_model, tmp_path):
    rows = [{side: talk(str(n), "go") + row[side] for side in row} for n in range(4) for row in TALKS]
    common = {
        "data.batch": 5,
        "data.eval_share": 0.5,
        "algorithm.minibatch": 6,
        "eval.every": 1,
        "updates": 3,
    }
    kinds = [(name, shard) for name in ("dpo", "reward_model") for shard in (False, True)]

    def job(name, label, *more):
        return tmp_path / f"{name} {label}", chat_model, settings(tmp_path, name, rows), common, *more

    run_workers(
        train_all, [job(name, shard, {"distributed.shard": shard}) for name, shard in kinds], workers=2
    )
    for name in ("dpo", "reward_model"):
        train_all([job(name, "alone"), job(name, "resumed", "updates=1"), job(name, "resumed")])
        assert runs.outcome(tmp_path / f"{name} resumed") == runs.outcome(tmp_path / f"{name} alone")
    for name, shard in kinds:
        lines = (runs.metrics(tmp_path / f"{name} {label}") for label in (shard, "alone"))
        for two, one in zip(*lines, strict=True):
            assert two == pytest.approx(one, abs=1e-3)


def test_sft_then_a_reward_model_then_ppo(word_model, tmp_path):
    prompts = [f"{verb} {word}" for verb in ("say", "go") for word in ("red", "blue", "one", "two")]
    shown = [{"prompt": prompt, "completion": reply} for prompt in prompts for reply in (" good", " bad")]
    tuned = runs.train(
        tmp_path / "sft",
        word_model,
        settings(tmp_path, "sft", shown),
        "data.eval_share=0.1",
        "updates=20",
        "optimizer.lr=1e-2",
    )
    pairs = [{"prompt": prompt, "chosen": " good", "rejected": " bad"} for prompt in prompts]
    judge = runs.train(
        tmp_path / "judge",
        tuned,
        settings(tmp_path, "reward_model", pairs),
        "optimizer.head_lr=0.03",
        "updates=6",
    )
    env = {"id": "sayso/Prompts-v0", "count": 32, "kwargs": {"prompts": prompts, "reward": str(judge)}}
    ppo = {
        "env": env,
        "algorithm": {"steps": 1, "minibatch": 32},
        "policy.max_new_tokens": 1,
        "updates": 12,
        "optimizer.lr": 3e-3,
    }
    replies = [
        line["steps"][0]["action"].strip() for line in runs.episodes(runs.train(tmp_path / "ppo", tuned, ppo))
    ]
    assert 8 <= replies[:32].count("good") <= 24
    assert replies[-32:].count("good") >= 28
    with pytest.raises(sayso.UsageError, match="has trained no reward model"):
        as_classifier(tuned)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("data.path=null", "Set data.path"),
        ("algorithm.clone_updates=1", "give that run as model.name"),
        ("rollout.lag=1", "Leave out rollout.lag"),
        ("algorithm.kwargs.beta=0", "beta=0"),
        ("data.columns.rejected=absent", "line 1 has no column 'absent'"),
        ({"algorithm.name": "sft", "data.eval_path": "a.jsonl"}, "data.eval_path"),
    ],
)
def test_a_mistake_is_named_before_the_model_loads(change, message, tmp_path):
    with pytest.raises(sayso.UsageError, match=message):
        runs.train(tmp_path / "run", "absent/model", settings(tmp_path, "dpo", TEXTS), change)


@pytest.mark.parametrize("name", ["dpo", "reward_model"])
def test_an_overlong_held_out_pair_is_named_before_training(name, gpt2_folder, tmp_path):
    long = settings(tmp_path, name, [TEXTS[0], TEXTS[1] | {"prompt": "zq" * 300}])["data"]["path"]
    more = {"data.eval_path": shutil.move(long, tmp_path / "long.jsonl"), "eval.episodes": 2}
    given = settings(tmp_path, name, GOOD_AND_BAD[:2]), more
    with pytest.raises(sayso.UsageError, match=r"long\.jsonl, row 2: .*window of 512"):
        runs.train(tmp_path / "run", gpt2_folder, *given)
    run = runs.train(tmp_path / "run", gpt2_folder, *given, "model.truncate=left")
    assert sayso.evaluate(run)["pairs"] == 2


@pytest.mark.parametrize(
    ("model", "message"), [("t5_folder", "no classifier that scores"), ("chat_model", "prompt.chat=false")]
)
def test_a_reward_model_that_could_not_serve_is_refused(model, message, tmp_path, request):
    with pytest.raises(sayso.UsageError, match=message):
        runs.train(
            tmp_path / "run", request.getfixturevalue(model), settings(tmp_path, "reward_model", WHOLE_TEXTS)
        )
