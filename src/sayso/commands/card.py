"""An export's model card. It shows only shareable settings, and no text that the run has read or written."""

import json
import pprint
from contextlib import suppress
from typing import Any

from sayso.envs.contract import View
from sayso.model.hub import auto_class
from sayso.policies.language import LanguagePolicy
from sayso.runs.source import POLICY_FILE, ModelSource
from sayso.types import History

FOLDER = '"path/to/this/folder"'
ACTIONS = ("first action", "second action")


def model_card(source: ModelSource, shared: dict[str, Any], adapter: bool, agent: LanguagePolicy) -> str:
    assert source.checkpoint is not None
    state, base = source.checkpoint.state, shared["model"]["name"]
    local = base != source.config.model.name  # the Hub refuses a folder's name as a base model
    is_offline = shared["data"]["path"] and not shared["algorithm"]["clone_updates"]
    parts = [
        "---",
        f"library_name: {'peft' if adapter else 'transformers'}",
        *([] if local else [f"base_model: {json.dumps(base)}"]),
        "tags: [sayso, reinforcement-learning]",
        "---",
        "",
        f"# `{base}`, trained with sayso",
        "",
        f"Trained by `{shared['algorithm']['name']}` on "
        f"`{shared['data']['path'] if is_offline else shared['env']['id']}` "
        f"for {state['update']} updates ({state['steps']} steps), from seed {shared['seed']}. "
        "The base model's licence applies.",
        "",
        *(
            _as_reward_model(agent)
            if "score" in agent.lm.heads
            else _as_agent(_example(source), adapter, agent)
        ),
    ]
    return "\n".join(parts)


def _as_agent(view: View, adapter: bool, agent: LanguagePolicy) -> list[str]:
    penalty = agent.settings.repeat_penalty
    return [
        "## As an agent",
        "",
        f"`sayso.load_agent` applies the prompt and the policy of training, which `{POLICY_FILE}` holds.",
        *_code(_with_sayso(view)),
        "## With transformers alone",
        "",
        "This is the prompt of training, less any system message that the environment or the data gave."
        + (" The agent scores each action as a continuation of it." if view.actions else ""),
        *_code(_with_transformers(view, adapter, agent)),
        *([_repeat_penalty(penalty), ""] if view.actions and penalty else []),
        *([agent.export_note, ""] if agent.export_note else []),
    ]


def _repeat_penalty(penalty: float) -> str:
    return (
        f"The agent also lowers an action's score by {penalty:g} for each time that the episode has taken it "
        "in the same state without a reward. The weights alone do not, and may go round in circles."
    )


def _as_reward_model(agent: LanguagePolicy) -> list[str]:
    messages = [{"role": "user", "content": "Your prompt"}, {"role": "assistant", "content": "A reply"}]
    options = ", **model.config.chat_template_kwargs" if agent.config.prompt.chat_kwargs else ""
    inputs = (
        f"tokenizer.apply_chat_template({messages}{options}"
        if agent.renderer.template
        else 'tokenizer("Your prompt. A reply"'
    )
    lines = [
        "from transformers import AutoModelForSequenceClassification, AutoTokenizer",
        "",
        f"model = AutoModelForSequenceClassification.from_pretrained({FOLDER})",
        f"tokenizer = AutoTokenizer.from_pretrained({FOLDER})",
        f'inputs = {inputs}, return_tensors="pt")',
        "print(model(**inputs).logits.item())",
    ]
    about = "The one output scores a prompt with its reply. sayso takes this folder as `env.kwargs.reward`."
    return ["## As a reward model", "", about, *_code(lines)]


def _example(source: ModelSource) -> View:
    """A view of the kind that the run has played, with words of our own."""
    played = source.first_episode()
    chooses = "candidates" in played.get("steps", [{}])[0]
    goal = "your goal" if played.get("goal") else None
    return View("Your text", ACTIONS if chooses else None, goal, tools=tuple(source.tools))


def _code(lines: list[str]) -> list[str]:
    return ["", "```python", *lines, "```", ""]


def _with_sayso(view: View) -> list[str]:
    arguments = [repr(view.observation)]
    arguments += [repr(list(view.actions))] if view.actions else []
    arguments += [f"goal={view.goal!r}"] if view.goal else []
    lines = [
        "import sayso",
        "",
        f"agent = sayso.load_agent({FOLDER})",
        f"print(agent.act({', '.join(arguments)}))",
    ]
    if view.tools:
        lines += [
            '# Carry out these calls, and pass on each result as [{"role": "tool", "content": ...}].',
            'print(agent.last.as_message.get("tool_calls"))',
        ]
    return [*lines, "agent.reset()  # before the next episode"]


def _with_transformers(view: View, adapter: bool, agent: LanguagePolicy) -> list[str]:
    is_seq2seq = agent.lm.is_encoder_decoder
    loader = auto_class(agent.lm.network.model_parts.base.config).__name__
    if adapter:  # PEFT has no class of its own for a multimodal model
        loader = "AutoPeftModel" + loader.removeprefix("AutoModel").removesuffix("ForImageTextToText")
    imports = [f"from peft import {loader}"] if adapter else []
    imports.append(f"from transformers import {'' if adapter else f'{loader}, '}AutoTokenizer")
    lines = [*imports, "", f"model = {loader}.from_pretrained({FOLDER})"]
    lines += [f"tokenizer = AutoTokenizer.from_pretrained({FOLDER})", *_inputs(view, agent)]
    if view.actions:
        return lines
    options = f"max_new_tokens={agent.settings.max_new_tokens}, do_sample=False"
    if stops := list(agent.renderer.stop_tokens):
        options += f", eos_token_id={stops}"
    if agent.settings.stop:
        options += f", stop_strings={agent.settings.stop!r}, tokenizer=tokenizer"
    reply = "output[0]" if is_seq2seq else 'output[0, inputs["input_ids"].shape[1] :]'
    return [
        *lines,
        f"output = model.generate(**inputs, {options})",
        f"print(tokenizer.decode({reply}, skip_special_tokens=True))",
    ]


def _inputs(view: View, agent: LanguagePolicy) -> list[str]:
    """Code that gives the ids which the agent reads: from messages where that does, or else from its text."""
    tokenizer, settings = agent.lm.tokenizer, agent.config.prompt
    context = agent.renderer.render(History((), view), view.actions or ())
    if agent.renderer.template:
        messages = [{"role": "system", "content": settings.system}] if settings.system else []
        messages.append({"role": "user", "content": agent.renderer.whole.message(view, first=True)})
        options = ({"tools": list(view.tools)} if view.tools else {}) | settings.chat_kwargs
        with suppress(Exception):  # a template may refuse a role
            found = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)
            if tuple(found["input_ids"]) == context.context:
                more = ", **options" if options else ""
                return [
                    f"messages = {_literal(messages)}",
                    *([f"options = {_literal(options)}"] if options else []),
                    "inputs = tokenizer.apply_chat_template("
                    f'messages, add_generation_prompt=True, return_tensors="pt"{more})',
                ]
    # A tokenizer joins a last space to the next word, and a text may have its start token already.
    ways = [(text, adds) for text in (context.prompt, context.prompt.rstrip(" ")) for adds in (True, False)]
    same = [
        way for way in ways if tuple(tokenizer.encode(way[0], add_special_tokens=way[1])) == context.context
    ]
    text, adds = (same or ways)[0]
    return [
        f"prompt = {text!r}",
        f'inputs = tokenizer(prompt, add_special_tokens={adds}, return_tensors="pt")',
    ]


def _literal(value: Any) -> str:
    return pprint.pformat(value, width=100, sort_dicts=False)
