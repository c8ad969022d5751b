"""Run folders written without training, and text that must stay text."""

import json
import re

import yaml

MARKUP = "</script><img src=x onerror=\"document.title='ran'\"><!-- [red]x[/] [/] :smile: $a_b$ {{7}} &amp;"
ESCAPES = "\x1b[2J\x1b]0;title\x07\x9b31m\r\u202e\ud83d"
ESCAPES_SPELLED = r"\x1b[2J\x1b]0;title\x07\x9b31m\r\u202e\ud83d"


def step(**changes):
    chosen = {"action": "left", "candidates": ["left", "right"], "probabilities": [0.25, 0.75]}
    return {"observation": "a hall", "prompt": "Go: ", "reward": 0.0, "value": 0.5, **chosen, **changes}


def episode(*steps, **changes):
    outcome = {"return": 1.0, "success": True, "stop": "end"}
    return {"update": 1, "seed": 0, "goal": "leave", **outcome, "steps": list(steps or [step()]), **changes}


def updates(returns, steps=10, **more):
    return [
        {"update": number, "steps": number * steps, "policy_episodes": 1, "policy_return": value, **more}
        for number, value in enumerate(returns, 1)
    ]


def write_run(folder, metrics=(), episodes=(), **settings):
    folder.mkdir(parents=True)
    config = {"format": 1, "output": str(folder), "seed": 0, "algorithm": {"name": "ppo"}, **settings}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    for name, lines in (("metrics.jsonl", metrics), ("episodes.jsonl", episodes)):
        (folder / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


def viewed(page):
    """What a page's viewer holds, for each run."""
    return json.loads(re.search('id="data">(.*?)</script>', page.read_text())[1])
