import io
import os
import re
import sys
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner
from written_runs import ESCAPES, MARKUP, viewed

import sayso
from sayso import UsageError
from sayso.cli import app
from sayso.commands.play import _types_within, play
from sayso.envs.contract import TextEnv
from sayso.report.terminal import grid

MOVES = ["go forward", "turn left", "1"]


class Corridor(TextEnv):
    """Three steps, of which "turn left" pays."""

    def __init__(self, actions=MOVES, text="You see a wall"):
        self.text, self.info = text, {"actions": actions, "goal": text}

    def reset(self, *, seed=None, options=None):
        self.left = 3
        return self.text, self.info

    def step(self, action):
        self.left -= 1
        return self.text, float(action == "turn left"), self.left == 0, False, self.info


@pytest.fixture
def no_report():
    """Unlike the other runs of this folder's tests, these write their reports."""


@pytest.fixture
def watch(gpt2_folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "corridor", sys.modules[__name__])
    monkeypatch.setenv("COLUMNS", "300")

    def run(typed=None, env=None, **options):
        if typed is not None:
            monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        settings = {"env.id": "corridor:Corridor", "env.kwargs": env or {}, "model.precision": "float32"}
        return play(gpt2_folder, [settings, "policy.max_new_tokens=3"], manual=bool(typed), **options)

    return run


def actions(episode):
    return [step.decision.action for step in episode.steps]


def test_it_shows_the_models_own_probabilities_and_waits_for_no_pipe(watch, gpt2_folder, capsys):
    (episode,) = watch("", greedy=True, delay=3600)
    model, tok = AutoModelForCausalLM.from_pretrained(gpt2_folder), AutoTokenizer.from_pretrained(gpt2_folder)
    context = tok.encode(episode.steps[0].decision.prompt.rstrip(" "))
    scores = []
    for move in MOVES:
        ids = tok.encode(f" {move}")
        logprobs = model(torch.tensor([context + ids])).logits[0, len(context) - 1 : -1].log_softmax(-1)
        scores.append(logprobs[range(len(ids)), ids].mean().item())
    expected = torch.tensor(scores).softmax(-1)
    out = capsys.readouterr().out
    shown = [float(re.search(rf"\d {move} +([\d.]+)%", out)[1]) for move in MOVES]
    assert shown == pytest.approx((100 * expected).tolist(), abs=0.06)
    assert actions(episode) == [MOVES[expected.argmax()]] * 3
    assert "take over" not in out


def test_the_user_chooses_by_number_or_text_and_hands_back(watch, capsys):
    alone = watch("", seed=7, episodes=2)
    first, second = watch("2\nfly\n4\n/prompt\n GO Forward\n1\n\n/auto\n/quit\n", seed=7, episodes=2)
    assert (first.seed, second.seed) == (7, 8)
    assert actions(first) == ["turn left", "go forward", "1"]
    assert actions(second) == actions(alone[1])
    assert len({action for episode in alone for action in actions(episode)}) > 1
    out = capsys.readouterr().out
    assert "you: turn left   reward 1\n" in out
    assert "'fly' is no candidate" in out
    assert "'4' is no candidate" in out
    assert first.steps[1].decision.prompt in out


def test_a_written_reply_joins_the_history_and_the_end_of_input_hands_back(watch, gpt2_folder, capsys):
    (episode,) = watch("turn left\n", env={"actions": None})
    assert (actions(episode)[0], len(episode.steps), episode.total_reward) == ("turn left", 3, 1.0)
    assert "turn left" in AutoTokenizer.from_pretrained(gpt2_folder).decode(episode.steps[2].decision.context)
    assert "step 1, value " in capsys.readouterr().out


def test_success_is_shown_only_where_it_is_defined(watch, capsys):
    watch("2\n1\n1\n2\n2\n1\n", episodes=2)
    assert re.findall(r"(?m)^(.*)return (\d)", capsys.readouterr().out) == [("success: ", "1"), ("", "2")]


def test_on_windows_the_keyboard_is_polled(monkeypatch):
    keys = iter([False, False, True, True])
    monkeypatch.setitem(sys.modules, "msvcrt", SimpleNamespace(kbhit=lambda: next(keys, False)))
    monkeypatch.setattr("sayso.commands.play.sys", SimpleNamespace(platform="win32"))
    assert (_types_within(60), _types_within(0)) == (True, False)


def test_quit_ends_all_episodes(watch):
    assert len(watch("\n\n\n2\n/quit\n", episodes=5)) == 1


@pytest.mark.parametrize(("typed", "yours"), [(b"", 0), (b"\n2\n2\n/auto\n", 2), (b"2\n\x04", 1)])
def test_at_a_terminal_the_agent_plays_until_the_user_types(watch, monkeypatch, capsys, typed, yours):
    keyboard, screen = os.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(screen) as stdin:
        keys.write(typed)
        monkeypatch.setattr(sys, "stdin", stdin)
        watch(delay=0.05)
    out = capsys.readouterr().out
    assert "Press Enter to take over" in out
    assert (out.count("you: turn left"), out.count("agent: ")) == (yours, 3 - yours)


@pytest.mark.parametrize("writes", [False, True])
def test_markup_and_escapes_stay_text(watch, monkeypatch, capsys, writes):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    text = MARKUP + ESCAPES[:-1]  # no tokenizer reads half a surrogate pair
    typed = "/prompt\n[/]\x1b[2J\n" if writes else "/prompt\n1\n"
    watch(typed, env={"text": text, "actions": None if writes else [text]})
    out, styles = re.subn(r"\x1b\[[\d;]*m", "", capsys.readouterr().out)
    assert styles > 0
    assert not set(out) & set("\x1b\x07\x9b\r\u202e")
    shown = MARKUP + r"\x1b[2J\x1b]0;title\x07\x9b31m\r\u202e"
    assert f"Goal: {shown}\n{shown}\n" in out
    assert (r"you: [/]\x1b[2J" if writes else f"you: {shown}") in out


def test_the_grid_as_characters():
    assert grid("grid1 ######/..orLb 0,1,3 ky").plain == "██████\n▲ ● × \ncarrying F "
    assert [grid(other) for other in (None, {"a": 1}, "grid2 .. 0,0,0 ..", "grid1 .. 5,0,0 ..")] == [None] * 4


@pytest.mark.parametrize("options", [{"episodes": 0}, {"seed": -1}, {"delay": -1.0}, {"delay": float("nan")}])
def test_bad_options_are_refused_before_anything_is_opened(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        play("no such run", **options)


@pytest.mark.slow
def test_a_trained_run_is_reported_tracked_and_played(gpt2_folder, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    settings = {
        "model": {"name": gpt2_folder, "precision": "float32"},
        "env": {"count": 2, "max_steps": 2},
        "algorithm": {"steps": 2, "epochs": 1},
        "checkpoint.keep": 2,
        "log.trackers": ["tensorboard"],
        "optimizer.lr": 0.01,
    }
    for total in (1, 2):
        run = sayso.train("quickstart", settings, updates=total, output=tmp_path / "run")
    assert [each["update"] for each in viewed(run / "report.html")[0]["episodes"]][-1] == 2
    tracked = events.EventAccumulator(str(run / "tensorboard")).Reload().Scalars("steps")
    assert [(each.step, each.value) for each in tracked] == [(1, 4), (2, 8)]

    last, earlier = (CliRunner().invoke(app, ["play", str(run), "--checkpoint", which]) for which in "21")
    assert (last.exit_code, earlier.exit_code) == (0, 0)
    assert re.search(r"seed 1073741824, step 1, value .*Goal: go to the red ball\n█{16} ", last.output, re.S)
    assert last.output != earlier.output
