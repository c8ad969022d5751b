"""Runs on conversations: rows of every shape, tool episodes, and chat reward models."""

import datetime
import json
import os
import re
import signal
import subprocess
import sys
from types import SimpleNamespace

import chats
import pytest
import runs
import tiny
import torch
from chats import call, say
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2ForSequenceClassification
from transformers.utils import get_json_schema

import sayso
from sayso.config.schema import Config
from sayso.envs.contract import Problem
from sayso.envs.reward_model import Classifier, as_classifier
from sayso.policies.renderer import Renderer
from sayso.rollouts.checks import check_conversations
from sayso.rollouts.datasets import without_held_out
from sayso.rollouts.transcripts import transcript_of

TOOLS = [get_json_schema(chats.add)]
TRACE = [
    say("system", "Be good"),
    say("user", "1 + 2?"),
    say("assistant", tool_calls=[call("add", a=1, b=2)]),
    say("tool", "3"),
    say("assistant", "It is 3."),
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {style: chats.model(tmp_path_factory.mktemp(style), style) for style in chats.TEMPLATES}


def sft(folder, model, rows, *settings):
    folder.mkdir(exist_ok=True)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = {"algorithm.name": "sft", "algorithm.minibatch": 64, "algorithm.entropy": 0, "updates": 1}
    data |= {"data.path": folder / "rows.jsonl", "data.batch": len(rows), "algorithm.epochs": 1}
    return runs.train(folder / "run", model, data, *settings)


@pytest.mark.parametrize("style", ["qwen", "llama", "oss"])
def test_sft_learns_the_assistants_turns_of_a_tool_trace(style, models, tmp_path):
    tok, net = (
        AutoTokenizer.from_pretrained(models[style]),
        AutoModelForCausalLM.from_pretrained(models[style]),
    )
    losses = []
    for at in (2, 4):
        start = len(tok.apply_chat_template(TRACE[:at], TOOLS, add_generation_prompt=True, return_dict=False))
        text = tok.apply_chat_template(TRACE[: at + 1], TOOLS, tokenize=False).removesuffix("\n")
        ids = torch.tensor(tok.encode(text, add_special_tokens=False))
        logits = net(ids[None]).logits[0, start - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, ids[start:], reduction="none").tolist()
    (first,) = runs.metrics(sft(tmp_path, models[style], [{"messages": TRACE, "tools": TOOLS}]))
    assert first["loss"] == pytest.approx(sum(losses) / len(losses), abs=1e-4)


def shown(row):
    return [
        (turn.view.messages, turn.view.tools, getattr(turn.action, "message", say("assistant", turn.action)))
        for turn in transcript_of("row", row).turns
    ]


def test_rows_of_every_shape_give_the_same_turns():
    as_text = {"name": "add", "arguments": json.dumps({"a": 1, "b": 2})}
    said = [
        ("human", "1 + 2?"),
        ("function_call", json.dumps(as_text)),
        ("observation", "3"),
        ("gpt", "It is 3."),
    ]
    of_openai = say("Assistant", None, tool_calls=[{"type": "function", "function": as_text}], refusal=None)
    for row in (
        {"conversations": [{"from": who, "value": text} for who, text in said], "system": "Be good"},
        {"messages": [*TRACE[:2], of_openai, say("tool", 3), TRACE[4]]},
        {"Messages": json.dumps(TRACE)},
        {"prompt": TRACE[:2], "completion": TRACE[2:]},
    ):
        assert shown(row | {"tools": json.dumps(TOOLS)}) == shown({"messages": TRACE, "tools": TOOLS})
    asked = [
        say("system", "Be good"),
        say("user", "Hi"),
        say("assistant", "Hello"),
        say("user", "Add.\n\n1, 2"),
    ]
    alpaca = {
        "system": "Be good",
        "history": [["Hi", "Hello"]],
        "instruction": "Add.",
        "input": "1, 2",
        "output": "3",
    }
    assert shown(alpaca) == [(tuple(asked), (), say("assistant", "3"))]
    unlearned = [
        say("user", "Hi"),
        say("assistant", "Bad", weight=0),
        say("user", "Again"),
        say("assistant", "Good"),
    ]
    assert shown({"messages": unlearned}) == [(tuple(unlearned[:3]), (), unlearned[3])]


@pytest.mark.parametrize(
    ("style", "row", "message"),
    [
        (
            "gemma",
            {"messages": [TRACE[1], TRACE[1], TRACE[4]]},
            "refuses the conversation: Roles must alternate",
        ),
        (
            "qwen",
            {"messages": [TRACE[1], say("critic", "No"), TRACE[4]]},
            "leave out message 2, of the role 'critic'",
        ),
        ("qwen", {"messages": [{"content": "Hi"}, TRACE[4]]}, "message 1: it has no role"),
        (
            "qwen",
            {"messages": [TRACE[1], {"role": "assistant", "text": "Hi"}]},
            "message 2: it has no content",
        ),
        ("qwen", {"messages": [say("user", [{"type": "image"}]), TRACE[4]]}, "its content must be text"),
        ("qwen", {"messages": [TRACE[1], say("assistant", tool_calls=[{"x": 1}])]}, 'needs a "name"'),
        ("qwen", {"messages": TRACE, "tools": [{"description": "?"}]}, "tool 1 is no JSON schema"),
        ("qwen", {"instruction": "Add."}, "'output' is missing"),
        (None, {"messages": TRACE}, "'tool_calls' can only be shown in a chat template"),
    ],
)
def test_a_bad_row_is_named_before_the_model_loads(
    style, row, message, models, gpt2_folder, tmp_path, monkeypatch
):
    monkeypatch.delattr("sayso.policies.language.load_models")
    with pytest.raises(sayso.UsageError, match="row 2: .*" + re.escape(message)):
        sft(tmp_path, models.get(style, gpt2_folder), [{"text": "fine"}, row])


def test_a_bad_prompt_is_named_before_the_model_loads(models, tmp_path, monkeypatch):
    monkeypatch.delattr("sayso.policies.language.load_models")
    kwargs = {"prompts": [TRACE[:2], [TRACE[1]] * 2], "reward": "toy_envs:says_good", "eval_share": 0}
    with pytest.raises(sayso.UsageError, match=r"prompts, row 2: .*Roles must alternate"):
        runs.train(tmp_path, models["gemma"], {"env.id": "sayso/Prompts-v0", "env.kwargs": kwargs})


def test_a_prompt_that_is_too_long_with_its_tools_is_named(tmp_path):
    kwargs = {
        "prompts": ["Hi", "z" * 350],
        "reward": "toy_envs:says_good",
        "eval_share": 0,
        "tools": [chats.add],
    }
    model = chats.model(tmp_path / "model", "plain", positions=450)
    with pytest.raises(sayso.UsageError, match=r"prompts, row 2: .*window of 450"):
        runs.train(tmp_path / "run", model, {"env.id": "sayso/Prompts-v0", "env.kwargs": kwargs})


def test_what_is_not_learned_is_named(models, tmp_path, caplog):
    thought = say("assistant", "3", reasoning_content="hm")
    rows = [{"messages": [TRACE[1], thought]}] * 2 + [{"messages": [*TRACE, TRACE[1]], "prompt": "other"}]
    rows.append(
        {"messages": [TRACE[1], TRACE[2] | {"content": "Wait."}, say("tool", "3", name="add"), TRACE[4]]}
    )
    sft(tmp_path, models["llama"], rows, "updates=0")
    unread = "in 'assistant' messages, which the model's format does not show"
    assert [
        re.sub(r"as in .*, row", "as in row", each) for each in caplog.messages if "Left out" in each
    ] == [
        f"Left out: 'content' beside 'tool_calls' {unread}. Rows: 1, as in row 4.",
        f"Left out: 'reasoning_content' {unread}. Rows: 2, as in row 1.",
        "Left out: the column 'prompt', since the row has 'messages'. Rows: 1, as in row 3.",
        "Left out: the messages after the assistant's last one. Rows: 1, as in row 3.",
    ]


def test_a_column_of_the_conversation_that_is_not_read_is_named():
    row = {"prompt": "Add 1, 2", "completion": "3", "id": 7, "input": "1, 2", "documents": [{"text": "Sums"}]}
    assert transcript_of("row", row).unused == ("the column 'documents'",)


def test_an_unusual_role_keeps_its_spelling():
    for first in (say("Narrator", "Dusk."), {"from": "Narrator", "value": "Dusk."}):
        ((heard, _, _),) = shown({"messages": [first, say("USER", "Hi"), TRACE[4]]})
        assert heard == (say("Narrator", "Dusk."), say("user", "Hi"))


@pytest.mark.parametrize("options", [{"a": 1, "b": None}, '{"a": 1}'])
def test_a_rows_template_options_may_be_json_or_have_nulls(options):
    row = {"messages": TRACE, "chat_template_kwargs": options}
    assert transcript_of("row", row).turns[0].view.info == {"chat_kwargs": {"a": 1}}
    env = sayso.envs.make("sayso/Prompts-v0", {"prompts": [row], "reward": lambda: [0], "eval_share": 0})
    assert env.reset(seed=0)[1]["chat_kwargs"] == {"a": 1}


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_a_reply_to_which_no_reward_applies_leaves_its_group(algorithm, models, tmp_path):
    def reward(completions, trainer_state):
        return [None] * 4 if trainer_state.global_step else [-5, None, -6, -7]

    kwargs = {"prompts": ["a", "b"], "reward": [reward]}
    settings = {"algorithm.name": algorithm, "algorithm.group_size": 4, "algorithm.steps": 1}
    run = runs.train(
        tmp_path, models["plain"], {"env.id": "sayso/Prompts-v0", "env.kwargs": kwargs}, settings
    )
    best, unjudged, middle, worst, *rest = (each["advantage"] for each in runs.episodes(run))
    assert [unjudged, *rest] == [0] * 5
    assert best > 0 > worst
    assert algorithm == "ppo" or [best, middle, worst] == pytest.approx([1, 0, -1], abs=1e-4)


@pytest.mark.slow
def test_a_reward_model_judges_with_the_options_and_tools_that_it_learned(tmp_path, monkeypatch):
    model = chats.model(tmp_path / "model", "{{ mood }}{{ tone }}" + chats.QWEN)
    row = {"prompt": TRACE[:2], "chosen": "3", "rejected": "4", "tools": TOOLS}
    learned, render = [], Renderer.render_whole
    monkeypatch.setattr(Renderer, "render_whole", lambda *each: learned.append(render(*each)) or learned[-1])
    settings = {"algorithm.name": "reward_model", "prompt.chat_kwargs.mood": "glad", "data.eval_share": 0}
    run = sft(tmp_path, model, [row | {"chat_template_kwargs": {"tone": "dry"}}], settings)
    tok, export = AutoTokenizer.from_pretrained(model), sayso.export(run, tmp_path / "export")

    def ids(**options):
        messages = [*TRACE[:2], say("assistant", "3")]
        return tuple(tok.apply_chat_template(messages, TOOLS, return_dict=False, mood="glad", **options))

    assert learned[0] == ids(tone="dry")
    judged = []
    monkeypatch.setattr(Classifier, "_score", lambda _, rows: judged.extend(rows) or [0.0])
    for source in (run, export):
        env = sayso.envs.make("sayso/Prompts-v0", {"prompts": [row], "reward": source, "eval_share": 0})
        env.reset(seed=0)
        env.step("3")
        with pytest.raises(sayso.UsageError, match="is a reward model, which scores replies and cannot act"):
            sayso.load_agent(source)
    assert judged == [ids()] * 2
    names = {}
    exec(
        (export / "README.md").read_text().split("```")[1][6:].replace("path/to/this/folder", str(export)),
        names,
    )
    assert tok.decode(names["inputs"]["input_ids"][0]).startswith("glad")


def test_calls_that_the_template_drops_are_named(models, tmp_path, caplog):
    twice = TRACE[2] | {"tool_calls": TRACE[2]["tool_calls"] * 2}
    sft(tmp_path, models["oss"], [{"messages": [TRACE[1], twice]}], "updates=0")
    assert "Left out: the tool calls after the first in 'assistant' messages" in caplog.text


def test_calls_that_could_not_be_parsed_are_warned_of(tmp_path, caplog):
    template = chats.PLAIN.replace(
        "m.content", "m.content + m.tool_calls | map(attribute='function.name') | join"
    )
    config = Config(model={"name": chats.model(tmp_path, template)})
    check_conversations(config, tools=TOOLS)
    assert "Give its tokenizer a response_template" in caplog.text


@pytest.mark.slow
def test_an_export_stops_at_the_templates_end_token(models, tmp_path):
    run = sft(tmp_path, models["gemma"], [{"messages": TRACE, "tools": TOOLS}], "model.lora.rank=2")
    exported = sayso.export(run, tmp_path / "export")
    stops = json.loads((exported / "generation_config.json").read_text())["eos_token_id"]
    assert AutoTokenizer.from_pretrained(exported).convert_ids_to_tokens(stops) == ["</s>", "<|shut|>"]


def test_a_run_keeps_the_date_on_which_it_began(models, tmp_path, monkeypatch):
    def train(day, updates):
        clock = SimpleNamespace(date=SimpleNamespace(today=lambda: datetime.date(2031, 3, day)))
        monkeypatch.setattr("sayso.policies.language.datetime", clock)
        return runs.train(tmp_path, models["llama"], {"env.id": "toy_envs:Echo", "updates": updates})

    train(5, 1)
    assert all("05 Mar 2031" in episode["steps"][0]["prompt"] for episode in runs.episodes(train(6, 2)))
    agent = sayso.load_agent(tmp_path)
    agent.act([say("user", "Hi"), say("assistant", "Well,")])
    assert re.fullmatch(r"<s>.*05 Mar 2031.*Hi.*Well,", agent.last.prompt, re.DOTALL)


@pytest.mark.parametrize("padding", [None, "</s>"])
def test_a_reward_model_reads_its_own_template(padding, tmp_path):
    tok = chats.tokenizer("llama", "sentencepiece", padding_side="left")
    pad = padding and tok.convert_tokens_to_ids(padding)
    config = tiny.gpt2(tok, num_labels=1, pad_token_id=pad, initializer_range=0.3, n_positions=1024).config
    net = GPT2ForSequenceClassification(config).eval()
    judge = as_classifier(tiny.save(tmp_path, net, tok), TOOLS)
    found = judge(["Hi", TRACE[:2]], ["Hello", "It is 3."], ["Hello", TRACE[2:]])
    for reward, messages in zip(found, ([say("user", "Hi"), say("assistant", "Hello")], TRACE), strict=True):
        ids = tok.apply_chat_template(messages, TOOLS, return_dict=False)
        assert reward == pytest.approx(net(torch.tensor([ids])).logits.item(), abs=1e-4)


# Tool episodes

PROJECT = '''
import os, signal


def ring() -> str:
    """Ring."""
    with open("rings.txt", "a+") as rings:
        rings.seek(0)
        if len(rings.read()) == int(os.environ.get("DIE_AT", -1)):
            os.kill(os.getpid(), signal.SIGKILL)
        rings.write("x")
    return "ding"


def short(completions):
    return [-len(str(completion)) / 100 for completion in completions]
'''
RINGS = {
    "env.id": "sayso/Prompts-v0",
    "env.kwargs": {
        "prompts": [[say("user", f"Ring {n}")] for n in range(9)],
        "tools": ["bells:ring"],
        "reward": "bells:short",
        "max_turns": 3,
    },
    "algorithm.steps": 1,
    "algorithm.minibatch": 64,
    "policy.max_new_tokens": 5,
    "optimizer.lr": 1e-4,
    "checkpoint.every": 2,
    "updates": 4,
}


@pytest.fixture
def caller(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "bells", raising=False)
    (tmp_path / "bells.py").write_text(PROJECT)
    return chats.caller(tmp_path / "model")


def rings(folder):
    count = len((folder / "rings.txt").read_text())
    (folder / "rings.txt").unlink()
    return count


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "grpo"])
def test_tool_episodes_are_exact_and_resume_without_calling_again(algorithm, caller, tmp_path):
    settings = [RINGS, f"algorithm.name={algorithm}"]
    whole = runs.train(tmp_path / "whole", caller, *settings)
    calls, metrics = rings(tmp_path), runs.metrics(whole)
    assert max(line["first_ratio_error"] for line in metrics) < 1e-5
    assert sum((line["env/tool_calls"] - line["env/tool_errors"]) * 4 for line in metrics) == calls > 8
    assert any(line["env/broken_calls"] for line in metrics)
    runs.train(tmp_path / "halves", caller, *settings, "updates=1")
    assert runs.outcome(runs.train(tmp_path / "halves", caller, *settings)) == runs.outcome(whole)
    assert rings(tmp_path) == calls
    assert not (whole / "tool_calls.jsonl").exists()
    episode = next(
        each for each in runs.episodes(whole) if "tool_calls" in each["steps"][0].get("message", {})
    )
    first, second, *_ = episode["steps"]
    assert (episode["tools"][0]["function"]["name"], second["messages"][0]) == (
        "ring",
        say("tool", "ding", name="ring"),
    )
    assert chats.tagged("ring") in first["pieces"]
    assert episode["steps"][-1]["rewards"] == {"short": episode["return"]}
    assert runs.metrics(runs.train(tmp_path / "cloned", caller, "algorithm.name=sft", {"data.path": whole}))


@pytest.mark.slow
def test_tool_episodes_are_the_same_after_a_kill_and_on_two_workers(caller, tmp_path):
    whole = runs.train(tmp_path / "whole", caller, RINGS)
    calls = rings(tmp_path)
    settings = runs.SMALL | RINGS | {"model.name": caller, "output": "killed"}
    script = f"import sayso; sayso.train('quickstart', {settings})"
    killed = subprocess.run([sys.executable, "-c", script], env=os.environ | {"DIE_AT": str(calls - 1)})
    assert killed.returncode == -signal.SIGKILL
    assert runs.outcome(runs.train(tmp_path / "killed", caller, RINGS)) == runs.outcome(whole)
    assert rings(tmp_path) == calls
    two = runs.train(tmp_path / "two", caller, RINGS, "workers=2")
    assert rings(tmp_path) == calls
    for line, expected in zip(runs.metrics(two), runs.metrics(whole), strict=True):
        assert line == pytest.approx(expected, abs=1e-4)


def test_a_dialogue_that_shows_a_held_out_prompt_is_left_out():
    one, two, other = say("user", "One?"), say("user", "Two?"), say("system", "Be bad")
    prompts = [([TRACE[0], one], True), ([two, TRACE[4], two], True), ([TRACE[0], TRACE[1]], True)]
    problems = [Problem("row", *each) for each in [*prompts, ([other, TRACE[1]], False)]]
    dialogues = [[one], [other, one], [two, TRACE[4], two], TRACE[:2], [two], [other, TRACE[1]]]
    rows = [transcript_of(str(at), {"messages": [*each, TRACE[4]]}) for at, each in enumerate(dialogues)]
    assert [row.name for row in without_held_out(rows, problems)] == ["4", "5"]
