"""Reports of runs that sayso really trained, in a real Chromium, against what their logs hold."""

import math
import shutil
import tarfile
from pathlib import Path

import chats
import pytest
import runs
import tiny
import torch
from playwright.sync_api import expect
from written_runs import texts

from sayso.chat.tokens import Speller

pytestmark = pytest.mark.slow

DATA = Path(__file__).parents[1] / "data"


def used_the_tool(completions):
    return [
        float(any(said["role"] == "tool" and said["content"] == "3" for said in each)) for each in completions
    ]


def brevity(completions):
    return [1 / len(each) for each in completions]


@pytest.fixture(scope="module")
def tool_run(tmp_path_factory):
    """GRPO with a model that often calls the tool, since one of its tokens is a whole call."""
    folder, tok = tmp_path_factory.mktemp("tools"), chats.tokenizer("qwen")
    tok.add_tokens(calls := [chats.tagged("add", a=1, b=2), "<tool_call><b></tool_call>"])
    net = tiny.gpt2(tok, n_layer=1, n_positions=2048)
    with torch.no_grad():
        net.transformer.ln_f.weight[0], net.transformer.ln_f.bias[0] = 0, 1
        likely = tok.convert_tokens_to_ids([*calls, "<|shut|>"])
        net.transformer.wte.weight[likely, 0] = torch.tensor([6.0, 5, 6.5])
    rows = [{"prompt": [chats.say("user", f"Sum {n}?")], "answer": 3, "level": "<i>easy"} for n in range(30)]
    kwargs = {"prompts": rows, "tools": [chats.add], "reward": [used_the_tool, brevity], "max_turns": 3}
    settings = {
        "env.id": "sayso/Prompts-v0",
        "env.kwargs": kwargs,
        "env.count": 8,
        "policy.max_new_tokens": 5,
    }
    grpo = {
        "algorithm.name": "grpo",
        "algorithm.group_size": 4,
        "algorithm.minibatch": 64,
        "algorithm.epochs": 1,
    }
    return runs.train(
        folder / "run",
        tiny.save(folder / "model", net, tok),
        settings,
        grpo,
        "eval.every=2",
        "eval.episodes=4",
    )


def shown_number(text):
    return float(text.replace("−", "-").split()[-1])


def test_a_tool_episode_reads_as_the_conversation_that_was_logged(show, tool_run):
    played = runs.episodes(tool_run)
    number, logged = next(
        (number, each)
        for number, each in enumerate(played, 1)
        if each["advantage"] and len(each["steps"][0].get("message", {}).get("tool_calls", ())) == 1
    )
    page = show(tool_run)
    page.click(f"#list button:nth-last-child({number})")
    page.reload()
    steps = logged["steps"]
    said = [role for step in steps for role in (*(each["role"] for each in step["messages"]), "assistant")]
    assert [role.removesuffix("add") for role in texts(page, ".role")] == said
    assert texts(page, ".message .call")[0] == "calls add(a=1, b=2)"
    assert "3" in texts(page, ".message.tool .text")
    assert texts(page, "#columns div") == ["answer3", "level<i>easy", "toolsadd"]
    assert texts(page, ".message .written") == ["".join(step["pieces"]) for step in steps]
    shares = page.eval_on_selector_all(
        ".message .token", "all => all.map((token) => token.style.getPropertyValue('--share'))"
    )
    assert sum(math.log(float(share)) for share in shares) == pytest.approx(
        sum(sum(step["logprobs"]) for step in steps)
    )
    page.check("#numbered")
    drawn = page.eval_on_selector(".message .token", "(token) => getComputedStyle(token, '::after').content")
    assert drawn == f'"{float(shares[0]):.1%}"'
    earned = dict(text.rsplit(" ", 1) for text in texts(page, ".message:last-child .earned > span:has(b)"))
    rewards = {"reward": steps[-1]["reward"], **steps[-1]["rewards"]}
    assert {name: shown_number(earned[name]) for name in rewards} == pytest.approx(rewards, abs=1e-3)
    assert texts(page, "#list [aria-current=true] > small") == [steps[0]["messages"][0]["content"]]

    group = sorted((each["advantage"] for each in played if each["group"] == logged["group"]), reverse=True)
    assert [shown_number(text) for text in texts(page, ".member button b")] == pytest.approx(group, abs=1e-3)
    assert len({card.bounding_box()["y"] for card in page.locator(".member").all()}) == 1
    page.click(".member:last-child button")
    page.keyboard.press("ArrowLeft")
    assert page.get_attribute(".member:nth-child(3)", "aria-current") == "true"

    page.set_viewport_size({"width": 390, "height": 800})
    expect(page.locator("html")).to_have_js_property("scrollWidth", 390)  # once charts have shrunk
    assert len({card.bounding_box()["y"] for card in page.locator(".member").all()}) == 2


def test_the_top_and_the_curves_of_a_tool_run_give_its_logged_figures(show, tool_run):
    page = show(tool_run)
    results = runs.lines(tool_run, "evaluations.jsonl")
    assert texts(page, "[data-score=return] tbody th") == ["before training", "after update 2"]
    figures = [shown_number(text) for text in texts(page, "[data-score=return] .value")]
    assert figures == pytest.approx([each["return"] for each in results], abs=0.006)
    assert "Success is not defined here" in texts(page, "#summary")[0]
    assert all(texts(page, "figcaption small"))
    page.focus("[data-metric='reward/brevity'] .plot")
    last = runs.metrics(tool_run)[-1]
    assert texts(page, "#tip > *") == [
        f"reward/brevity {last['reward/brevity']:.3f}",
        f"update 2 · {last['steps']} steps",
    ]


def test_a_sweep_is_ranked_by_held_out_results_whatever_runs_have_only_begun(show, gpt2_folder, tmp_path):
    def train(name, lr, *more):
        return runs.train(
            tmp_path / name, gpt2_folder, {"optimizer.lr": lr, "updates": 12, "algorithm.epochs": 1}, *more
        )

    sweep = {lr: train(str(lr), lr) for lr in (1e-5, 1e-3, 5e-3)}
    final = {lr: runs.lines(run, "evaluations.jsonl")[-1]["success"] for lr, run in sweep.items()}
    order = sorted(final, key=final.get, reverse=True)
    begun = train("begun", order[0], "seed=1", {"updates": 2})
    again = shutil.copytree(sweep[order[0]], tmp_path / "again")
    page = show(*sweep.values(), begun, again)
    assert texts(page, ".headline") == ["Ranked by success on 32 held-out episodes, after 144 steps."]
    assert texts(page, "#ranking .key") == [f"optimizer.lr={lr}" for lr in order]
    scores = [float(text) for text in texts(page, "#ranking .score b")]
    assert scores == pytest.approx([final[lr] for lr in order], abs=1e-3)
    assert scores[0] > scores[-1]
    assert texts(page, ".experiment small ~ small") == [
        "Not counted: begun, which has only 2 updates.",
        "Not counted: again, which repeats seed 0.",
    ]
    page.focus("[data-metric=success] .plot")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    assert texts(page, "#run :checked, #update :checked") == [str(order[1]), "update 12"]
    page.set_viewport_size({"width": 390, "height": 800})
    expect(page.locator("html")).to_have_js_property("scrollWidth", 390)  # once charts have shrunk


def test_the_runs_of_the_release_open_alone_and_together(show, tmp_path):
    for path in DATA.glob("format-1-runs/*.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(tmp_path / path.name, filter="data")
    stored = [DATA / "format-1" / "run", *tmp_path.glob("*/runs/*")]
    for run in stored:
        page = show(run)
        assert len(texts(page, "#list button")) == len(runs.episodes(run))
        assert page.is_visible(".headline")
        assert page.is_visible(".large canvas >> nth=0")
    assert len(texts(show(*stored), "#ranking .key")) == len(stored) == 7


@pytest.mark.parametrize("vocabulary", chats.VOCABULARIES)
def test_a_character_of_several_tokens_is_logged_whole(vocabulary):
    speller = Speller(chats.tokenizer("qwen", vocabulary))
    pieces = speller.pieces(ids := speller.encode_after("a", text := " 日本語 is ½ 🙂"))
    assert ("".join(pieces), len(pieces)) == (text, len(ids))
    assert {"", "本", "🙂"} <= set(pieces)
