"""The code on an export's card runs, and gives the model the prompt that it was trained with."""

import re

import chats
import pytest
import runs
from chats import say

import sayso

SECRET = "made-up-7531"
ROWS = {"prompts": [f"{SECRET} {n}" for n in range(4)], "reward": "toy_envs:says_good"}
WRITES = {"env.id": "sayso/Prompts-v0", "env.kwargs": ROWS}
TOOLS = WRITES | {"env.kwargs.tools": ["chats:add"], "prompt.chat_kwargs.enable_thinking": False}


@pytest.fixture(scope="module")
def qwen_folder(tmp_path_factory):
    return chats.model(tmp_path_factory.mktemp("qwen"), "qwen")


def train(folder, model, *settings):
    return runs.train(folder / "run", model, "updates=1", "algorithm.steps=1", *settings)


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("gpt2", {}),
        ("gpt2", WRITES | {"prompt.template": 'Say "it":\n```\n{observation} ', "model.lora.rank": 2}),
        ("t5", WRITES),
        ("qwen", {"prompt.system": "Be good"}),
        ("qwen", TOOLS | {"prompt.system": "Be good"}),
    ],
)
def test_both_examples_give_the_agents_prompt_and_reply(
    model, settings, request, tmp_path, capsys, no_report
):
    run = train(tmp_path, request.getfixturevalue(f"{model}_folder"), settings)
    export = sayso.export(run, tmp_path / "export", adapter="model.lora.rank" in settings)
    assert not any(SECRET.encode() in content for content in runs.contents(export).values())
    card = (export / "README.md").read_text().replace("path/to/this/folder", export.as_posix())
    with_sayso, alone = re.findall(r"(?ms)^```python\n(.*?)^```$", card)
    names = {}
    exec(with_sayso, names)
    capsys.readouterr()
    exec(alone, names)
    decision = names["agent"].last
    assert names["inputs"]["input_ids"][0].tolist() == list(decision.context)
    assert ("messages" in names) == ("add" in decision.prompt) == ("env.kwargs.tools" in settings)
    if decision.choice is None:
        assert capsys.readouterr().out.strip() == decision.action.strip()


def test_an_agent_takes_new_messages_or_the_whole_conversation(qwen_folder, tmp_path, no_report):
    run = train(tmp_path, qwen_folder, TOOLS)
    agent, tokenizer = sayso.load_agent(run), sayso.load(run).tokenizer
    schemas = runs.episodes(run)[0]["tools"]

    def rendered(messages, tools):
        return tokenizer.apply_chat_template(
            messages, tools, add_generation_prompt=True, enable_thinking=False, return_dict=False
        )

    asked = [say("system", "Be good"), say("user", "1 + 2?")]
    agent.act(asked)
    assert list(agent.last.context) == rendered(asked, schemas)
    agent.act([say("user", "Sure?")])
    assert re.search(r"(?s)add.*1 \+ 2.*Sure", tokenizer.decode(agent.last.context))
    whole = [*asked, say("assistant", "3"), say("user", "Sure?")]
    agent.act(whole)
    assert list(agent.last.context) == rendered(whole, schemas)
    another = [asked[0], say("user", "2 + 2?")]
    agent.act(another)
    assert list(agent.last.context) == rendered(another, schemas)
    agent.reset()
    agent.act(asked, tools=[])
    assert list(agent.last.context) == rendered(asked, None)


def test_a_run_that_has_only_imitated_offers_its_tools(qwen_folder, tmp_path, no_report):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "1 + 2?", "completion": "3"}')
    run = train(tmp_path, qwen_folder, TOOLS, "algorithm.name=sft", {"data.path": tmp_path / "rows.jsonl"})
    export = sayso.export(run, tmp_path / "export")
    for agent in map(sayso.load_agent, (run, export)):
        agent.act("2 + 2?")
        assert "Add two numbers" in agent.last.prompt
    assert "Add two numbers" in (export / "README.md").read_text()


def test_play_shows_roles_and_tools(qwen_folder, tmp_path, capsys, no_report):
    from sayso.commands.play import play

    rows = [{"prompt": [say("system", "Be good"), say("user", f"{n} + 2?")]} for n in range(4)]
    play(train(tmp_path, qwen_folder, TOOLS, {"env.kwargs.prompts": rows}))
    assert re.search(r"Tools: add\s+system: Be good\s+user: \d \+ 2\?", capsys.readouterr().out)
