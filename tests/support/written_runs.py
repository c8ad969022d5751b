"""Run folders written without training, and text that must stay text."""

import html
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
    return {
        "update": 1,
        "seed": 0,
        "group": None,
        "goal": "leave",
        **outcome,
        "steps": list(steps or [step()]),
        **changes,
    }


def updates(returns, steps=10, **more):
    return [
        {"update": number, "steps": number * steps, "policy_episodes": 1, "policy_return": value, **more}
        for number, value in enumerate(returns, 1)
    ]


def reply(*pieces, **changes):
    """A written step. Each token is half as likely as the one before."""
    logprobs = [-0.69315 * place for place in range(len(pieces))]
    written = {"action": "".join(pieces), "pieces": pieces, "logprobs": logprobs, "finished": True}
    return {"observation": "", "prompt": "Go: ", "reward": 0.0, "value": None, **written, **changes}


def evaluation(update, success, reach=0.1, split="validation", steps=10, **changes):
    scores = dict.fromkeys(["success", "return"], success)
    intervals = {f"{name}_interval": [success - reach, success + reach] for name in scores}
    counts = {"update": update, "steps": update * steps, "episodes": 32, "problems": 32}
    return {"split": split, "held_out": True, **counts, **scores, **intervals, **changes}


def write_run(folder, metrics=(), episodes=(), evaluations=(), **settings):
    folder.mkdir(parents=True)
    config = {"format": 1, "output": str(folder), "seed": 0, "algorithm": {"name": "ppo"}, **settings}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    for name, lines in {"metrics": metrics, "episodes": episodes, "evaluations": evaluations}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


def data(page):
    """What a page's scripts are given."""
    return json.loads(re.search('id="data">(.*?)</script>', page.read_text(encoding="utf-8"))[1])


def viewed(page):
    """What a page's viewer holds, for each run."""
    return data(page)["runs"]


def curves(page):
    """For each chart, its series' kinds and their (update, value) points."""
    return {
        chart["name"]: [
            (each["kind"], [tuple(point[2:4]) for point in each["points"]]) for each in chart["series"]
        ]
        for chart in data(page)["charts"]
    }


def words(page, section):
    markup = re.search(f'<section id="{section}".*?>(.*?)</section>', page.read_text(encoding="utf-8"), re.S)
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", markup[1] if markup else "")).split())


def texts(tab, selector):
    """The texts of these elements of a page that is open in a browser."""
    return tab.eval_on_selector_all(selector, "nodes => nodes.map(node => node.textContent)")
