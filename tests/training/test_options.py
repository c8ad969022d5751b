"""Every setting has an effect. Those that this table lacks are tested where they apply."""

import functools
import json
import shutil

import pytest
import runs
import tiny
from transformers import GPT2ForSequenceClassification

import sayso
from sayso.envs.reward_model import Classifier

pytestmark = pytest.mark.slow

# Chosen and written steps, ends and cuts, a critic and a reference: most settings then matter.
MIXED = {"env.id": "toy_envs:Mixed", "env.count": 2, "algorithm.steps": 5, "algorithm.kl": 0.1}
ILQL = ("algorithm.name=ilql", "data.path=PLAYED", "data.batch=4")
CHANGES = [
    ("seed=1",),
    ("model.precision=bfloat16",),
    ("model.train_blocks=1",),
    ("model.freeze_embeddings=true",),
    ("model.pretrained=false",),
    ("model.lora.rank=2", "model.lora.rank=3"),
    ("model.lora.rank=2", "model.lora.alpha=2"),
    ("model.lora.rank=2", "model.lora.targets=[c_fc]"),
    ("env.count=3",),
    ("env.reward_scale=20",),
    ("env.max_steps=2",),
    ("prompt.template=actions",),
    ("prompt.history=2",),
    ("prompt.chat=false",),
    ("prompt.system=Be good",),
    ("prompt.chat=false", "prompt.system=Be good"),
    ("policy.normalise=sum",),
    ("policy.normalise=words",),
    ("policy.calibrate=false",),
    ("policy.temperature=0.5",),
    ("policy.max_new_tokens=2",),
    ("policy.stop=[e,o,a,t,i,s,r,n]",),
    ("policy.value_head=glam",),
    ("algorithm.steps=4",),
    ("algorithm.epochs=1",),
    ("algorithm.minibatch=3",),
    ("algorithm.entropy=0",),
    ("algorithm.kl=5",),
    ("algorithm.name=grpo", "algorithm.kl=5"),
    ("algorithm.name=grpo", "algorithm.entropy=1"),
    ("algorithm.name=grpo", "algorithm.group_size=3"),
    ("algorithm.name=gigpo", "algorithm.step_weight=0.1"),
    ("algorithm.name=rft", "algorithm.group_size=6", "algorithm.quantile=0.1"),
    ("algorithm.kl_target=1",),
    ("algorithm.kl_target=1", "algorithm.kl_horizon=10"),
    ("algorithm.clip=0.001",),
    ("algorithm.gamma=0.5",),
    ("algorithm.lam=0.5",),
    ("algorithm.token_lam=0.5",),
    ("algorithm.value_weight=2",),
    ("algorithm.value_clip=0.0001",),
    ("algorithm.whiten=false",),
    ("env.max_steps=2", "algorithm.time_limit=end"),
    ("env.id=toy_envs:Echo", "updates=3", "algorithm.cut_reply=bootstrap"),
    ("env.id=toy_envs:Echo", "algorithm.clone_updates=1"),
    (*ILQL, "algorithm.ilql.expectile=0.9"),
    (*ILQL, "algorithm.ilql.cql_weight=1"),
    (*ILQL, "algorithm.ilql.awac_weight=0"),
    (*ILQL, "algorithm.ilql.target_rate=1"),
    (*ILQL, "data.batch=3"),
    ("optimizer.lr=1e-4",),
    ("optimizer.head_lr=0.1",),
    ("optimizer.betas=[0.5,0.9]",),
    ("optimizer.eps=0.1",),
    ("optimizer.weight_decay=1",),
    ("optimizer.max_grad_norm=0.001",),
    ("optimizer.warmup=3",),
    ("optimizer.decay=2",),
    ("optimizer.decay=1", "optimizer.floor=0.5"),
]


@pytest.fixture(scope="module")
def outcome(chat_model, played, tmp_path_factory):
    @functools.cache
    def of(*settings):
        settings = [setting.replace("PLAYED", str(played)) for setting in settings]
        return runs.outcome(runs.train(tmp_path_factory.mktemp("run"), chat_model, MIXED, *settings))

    return of


@pytest.mark.parametrize("settings", CHANGES, ids=" ".join)
def test_the_last_setting_changes_the_weights(settings, outcome):
    assert outcome(*settings)[2] != outcome(*settings[:-1])[2]


@pytest.mark.parametrize(
    "setting", ["model.token_budget=16", "model.gradient_checkpointing=true", "env.parallel=true"]
)
def test_a_setting_for_speed_or_memory_changes_no_result(setting, outcome):
    (metrics, episodes, _), (expected, same, _) = outcome(setting), outcome()
    assert [line["loss"] for line in metrics] == pytest.approx([line["loss"] for line in expected], abs=1e-4)
    assert [each["return"] for each in episodes] == [each["return"] for each in same]


def test_special_tokens_can_be_left_out(t5_folder, tmp_path):
    found = [
        runs.train(tmp_path / flag, t5_folder, f"model.special_tokens={flag}") for flag in ("true", "false")
    ]
    assert runs.metrics(found[0]) != runs.metrics(found[1])


def test_calibration_evens_out_the_starting_policy(t5_folder, tmp_path):
    def rarest(calibrate):
        settings = {"policy.calibrate": calibrate, "policy.normalise": "sum", "updates": 1, "env.count": 16}
        played = runs.episodes(runs.train(tmp_path / str(calibrate), t5_folder, settings))
        return max(min(episode["steps"][0]["probabilities"]) for episode in played)

    assert rarest(False) < 0.01
    assert rarest(True) > 0.1


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"completion": "yes"}, "row 2: 'prompt' is missing"),
        ({"prompt": "say", "completion": 3}, "row 2: expected text, found 3"),
        ({"messages": [{"role": "user", "content": "hi"}]}, "row 2: the dialogue has no assistant"),
        ({"messages": "hi"}, "row 2: messages must be a list"),
        ({"prompt": "say", "text": "yes"}, "row 2: its prompt would be lost"),
        ({"answer": "yes"}, "line 2 has no column"),
    ],
)
def test_a_bad_row_of_data_is_named_before_a_folder_is_made(row, message, tmp_path):
    (tmp_path / "rows.jsonl").write_text(f"{json.dumps({'text': 'fine'})}\n{json.dumps(row)}\n")
    with pytest.raises(sayso.UsageError, match=message):
        runs.train(
            tmp_path / "run", "any/model", {"algorithm.name": "sft", "data.path": tmp_path / "rows.jsonl"}
        )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algorithm.name": "ppx"}, "unknown algorithm 'ppx'"),
        ({"algorithm.name": "toy_envs:Echo"}, "return a sayso.Algorithm, not Echo"),
        ({"algorithm.name": "sft", "env.id": "toy_envs:Mixed"}, "data.path"),
        ({"algorithm.name": "ilql"}, "data.path"),
        ({"prompt.chat": True}, "no chat template"),
        ({"prompt.template": "glum"}, "glum"),
        ({"model.adapter": "nowhere"}, "model.adapter"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message, gpt2_folder, tmp_path):
    with pytest.raises(sayso.UsageError, match=message):
        runs.train(tmp_path, gpt2_folder, settings)


def test_a_model_that_cannot_take_the_prompt_is_refused(tmp_path):
    tok = tiny.tokenizer()
    tiny.gpt2(tok).save_pretrained(tmp_path / "model")
    with pytest.raises(sayso.UsageError, match="no tokenizer"):
        runs.train(tmp_path / "run", tmp_path / "model")
    tok.chat_template = "{{ raise_exception('System role not supported') }}"
    tok.save_pretrained(tmp_path / "model")
    with pytest.raises(sayso.UsageError, match="System role not supported"):
        runs.train(tmp_path / "run", tmp_path / "model", "prompt.system=hello")


def test_a_models_own_code_runs_when_trusted(gpt2_folder, tmp_path):
    folder = shutil.copytree(gpt2_folder, tmp_path / "model")
    (folder / "own.py").write_text(
        "from transformers import GPT2Config, GPT2LMHeadModel\n"
        "class Config(GPT2Config):\n    model_type = 'trusted'\n"
        "class Model(GPT2LMHeadModel):\n    config_class = Config\n"
    )
    classes = '"trusted", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}'
    (folder / "config.json").write_text((folder / "config.json").read_text().replace('"gpt2"', classes))
    with pytest.raises(sayso.UsageError, match="trust_remote_code"):
        runs.train(tmp_path / "run", folder)
    assert runs.metrics(runs.train(tmp_path / "run", folder, "model.trust_remote_code=true", "updates=1"))


def test_a_recipe_that_clones_serves_an_environment_without_an_expert(gpt2_folder, tmp_path, caplog):
    settings = {**runs.SMALL, "model.name": gpt2_folder, "env.id": "toy_envs:Mixed", "updates": 1}
    with pytest.raises(sayso.UsageError, match="no expert"):
        sayso.train("redball", settings, "algorithm.clone_updates=8", output=tmp_path)
    assert (
        "clone_updates: 0" in (sayso.train("redball", settings, output=tmp_path) / "config.yaml").read_text()
    )
    assert "no expert to clone" in caplog.text
    cloning = sayso.train("redball", settings, "env.id=toy_envs:Echo", updates=0, output=tmp_path / "echo")
    assert "clone_updates: 8" in (cloning / "config.yaml").read_text()


def test_truncation_learns_the_start_of_a_text_that_is_longer_than_the_window(tmp_path):
    tok = tiny.tokenizer()
    model = tiny.save(tmp_path / "model", tiny.gpt2(tok, n_positions=32), tok)

    def loss(name, text):
        (tmp_path / f"{name}.txt").write_text(text)
        data = {"algorithm.name": "sft", "data.path": tmp_path / f"{name}.txt", "data.batch": 1, "updates": 1}
        return runs.metrics(runs.train(tmp_path / name, model, data, "model.truncate=right"))[0]["loss"]

    assert loss("a", "zq" * 20 + " good") == loss("b", "zq" * 30) != loss("c", "z" * 60)


def test_a_csv_file_keeps_a_prompts_last_word_apart_from_its_completion(gpt2_folder, tmp_path):
    (tmp_path / "rows.csv").write_text("prompt,completion\nYou see, a ball\n")
    (tmp_path / "rows.jsonl").write_text('{"prompt": "You see", "completion": " a ball"}\n')
    settings = {"algorithm.name": "sft", "prompt.template": "raw", "data.batch": 1, "updates": 1}
    from_csv, from_json = (
        runs.metrics(
            runs.train(tmp_path / kind, gpt2_folder, settings, {"data.path": tmp_path / f"rows.{kind}"})
        )
        for kind in ("csv", "jsonl")
    )
    assert from_csv == from_json


@pytest.mark.parametrize("name", ["ilql", "sft"])
def test_learning_from_tokens_takes_no_offsets(name, gpt2_folder, tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "say", "completion": "red", "reward": 1}')
    data = {"algorithm.name": name, "data.path": tmp_path / "rows.jsonl", "updates": 0}
    calibrated = runs.train(tmp_path / "calibrated", gpt2_folder, "updates=0")
    assert runs.state(calibrated)["agent"]["offsets"]
    assert not runs.state(runs.train(tmp_path / "run", calibrated, data))["agent"]["offsets"]


FAULTY = {
    "source must be one of": lambda: sayso.Algorithm(lambda *_: [], source="group"),
    "the advantages of .* raised": lambda: sayso.Algorithm(lambda episodes, _: [None] * len(episodes)),
    "has no gradient": lambda: sayso.Algorithm(
        lambda episodes, _: (1.0 for _ in episodes), lambda moves, _: moves.old_logprobs
    ),
}


@pytest.mark.parametrize("message", FAULTY)
def test_a_fault_in_the_users_algorithm_is_named(message, gpt2_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("toy_envs.own", FAULTY[message], raising=False)
    with pytest.raises(sayso.UsageError, match=message):
        runs.train(tmp_path, gpt2_folder, "algorithm.name=toy_envs:own")


@pytest.mark.parametrize(("model", "gap"), [("gpt2_folder", ""), ("t5_folder", " "), ("chat_model", " ")])
def test_a_classifier_reads_a_reply_apart_from_its_prompt(model, gap, request, tmp_path, monkeypatch):
    judged = []
    monkeypatch.setattr(Classifier, "_score", lambda _, rows: judged.extend(rows) or [0.0] * len(rows))
    tok = tiny.tokenizer()
    judge = tiny.save(tmp_path / "judge", GPT2ForSequenceClassification(tiny.gpt2(tok).config), tok)
    kwargs = {"prompts": ["It was"], "eval_share": 0, "reward": judge}
    settings = {"env.id": "sayso/Prompts-v0", "env.kwargs": kwargs, "updates": 1}
    played = runs.episodes(runs.train(tmp_path / "run", request.getfixturevalue(model), settings))
    assert list(map(tok.decode, judged)) == [f"It was{gap}{each['steps'][0]['action']}" for each in played]
