"""What a chat model reads and learns is `apply_chat_template`'s text, and sampled ids stay as they are."""

import datetime
import functools
import re

import chats
import pytest
import tiny
import torch
from chats import call, say
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.utils import get_json_schema

import sayso
from sayso.chat.conversation import Conversation
from sayso.config.schema import Config
from sayso.envs.contract import View, view_of
from sayso.model import Generation
from sayso.policies.chat_renderer import make_renderer
from sayso.rollouts.transcripts import turns_of
from sayso.types import Decision, History, Step

TODAY = datetime.date.today().isoformat()
TOOLS = [get_json_schema(chats.add)]
STYLES = ("qwen", "llama", "gemma", "oss")
ENDS = {"oss": "<|return|>"}


@functools.cache
def language_model(style, vocabulary, window=4096, truncate=None):
    tok = chats.tokenizer(style, vocabulary)
    return sayso.load(tiny.gpt2(tok, n_positions=window, n_layer=1), tok, truncate=truncate)


def renderer(style, vocabulary="bytes", date=TODAY, window=4096, truncate=None, **prompt):
    config = Config(prompt={"template": "raw", **prompt}, policy={"max_new_tokens": 8})
    return make_renderer(language_model(style, vocabulary, window, truncate), config, date)


def oracle(rendering, messages, tools=(), **options):
    options = options or {"add_generation_prompt": True}
    return rendering.lm.tokenizer.apply_chat_template(
        messages, list(tools) or None, tokenize=False, **options
    )


def ids_of(rendering, text):
    return tuple(rendering.lm.tokenizer.encode(text, add_special_tokens=False))


def text_of(rendering, ids):
    return rendering.lm.tokenizer.decode(ids)


def demonstrated(rendering, turns):
    steps = []
    for turn in turns:
        context, finished = rendering.render_reply(History(steps, turn.view), turn.action, True)
        message = getattr(turn.action, "message", None)
        decision = Decision(str(turn.action), **vars(context), finished=finished, message=message)
        steps.append(Step(turn.view, decision, 0.0))
    return [step.decision for step in steps]


def sampled(rendering, steps, view, *pieces):
    """Add a step in which the model wrote these pieces, each letter of which is a token of its own."""
    history, added = History(tuple(steps), view), rendering.lm.tokenizer.get_added_vocab()
    context, tokens = rendering.render(history), []
    for piece in pieces:
        letters = (rendering.speller.encode_after("<s>", letter) for letter in piece)
        tokens += [added[piece]] if piece in added else [token for each in letters for token in each]
    ended = tokens[-1] in rendering.stop_tokens
    text = rendering.lm.decode(tokens[: -1 if ended else None])
    sample = Generation(text, tokens, torch.zeros(len(tokens)), "end" if ended else "length", context.context)
    fields = vars(context) | {"options": (tuple(tokens),), "logprobs": (0.0,) * len(tokens)}
    steps.append(Step(view, Decision(**rendering.parse(history, context, sample), **fields), 0.0))
    return steps[-1].decision


def contains(ids, part):
    return any(ids[at : at + len(part)] == part for at in range(len(ids)))


TEXTS = st.lists(
    st.sampled_from(["go", " left", "red", " ", "\n", "é", "日本", "1", ".", '"', "{"]), max_size=5
)
TEXTS = TEXTS.map("".join).filter(str.strip)


@st.composite
def conversations(draw, style):
    """Dialogues that the style's template has a form for, and their tools."""
    has_tools = style != "gemma" and draw(st.booleans())

    def thought():
        return {"reasoning_content": draw(TEXTS)} if style in ("qwen", "oss") and draw(st.booleans()) else {}

    messages = [say("system", draw(TEXTS))] if draw(st.booleans()) else []
    for _ in range(draw(st.integers(1, 3))):
        messages.append(say("user", draw(TEXTS)))
        for _ in range(draw(st.integers(0, 2 * has_tools))):
            count = draw(st.integers(1, 2 if style == "qwen" else 1))
            messages.append(say("assistant", tool_calls=[call("add", a=draw(TEXTS))] * count, **thought()))
            messages += [say("tool", draw(TEXTS), name="add") for _ in range(count)]
        messages.append(say("assistant", draw(TEXTS), **thought()))
    return messages, TOOLS * has_tools


@pytest.mark.slow
@pytest.mark.parametrize("vocabulary", chats.VOCABULARIES)
@pytest.mark.parametrize("style", STYLES)
@settings(max_examples=30)
@given(data=st.data())
def test_random_conversations_are_read_and_learned_as_the_template_writes_them(style, vocabulary, data):
    rendering, (messages, tools) = renderer(style, vocabulary), data.draw(conversations(style))
    places = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    for at, decision in zip(places, demonstrated(rendering, turns_of([], messages, tools)), strict=True):
        asked = oracle(rendering, messages[:at], tools)
        prompt = rendering.render(History((), view_of(messages[:at], tools)))
        assert (prompt.prompt, prompt.context) == (asked, ids_of(rendering, asked))
        whole = oracle(rendering, messages[: at + 1], tools, add_generation_prompt=False).removesuffix("\n")
        if not whole.startswith(
            asked
        ):  # an answer hides the analysis of the calls, which the model still saw
            assert style == "oss"
            alone = [messages[0] | {"role": "user"}, messages[at]]
            cue = oracle(rendering, alone[:1])
            whole = asked + oracle(rendering, alone, add_generation_prompt=False).removeprefix(cue)
        assert decision.context + decision.tokens == ids_of(rendering, whole)
        assert asked.startswith(text_of(rendering, decision.context))
        assert len(decision.context) >= len(prompt.context) - 1  # a token may span the two
    judged = rendering.render_whole(messages[:-1], messages[-1:], tools)
    assert judged == ids_of(rendering, oracle(rendering, messages, tools, add_generation_prompt=False))


@pytest.mark.slow
@pytest.mark.parametrize("vocabulary", chats.VOCABULARIES)
@pytest.mark.parametrize("style", STYLES)
@given(said=st.lists(st.tuples(TEXTS, TEXTS, TEXTS, st.integers(0, 2)), min_size=2, max_size=4))
def test_random_play_keeps_the_templates_text_and_the_sampled_ids(style, vocabulary, said):
    rendering, steps, messages, answers = renderer(style, vocabulary), [], [], []
    thinking = {
        "qwen": lambda text: ["<think>", f"\n{text}\n", "</think>", "\n\n"],
        "oss": lambda text: [
            "<|channel|>",
            "analysis",
            "<|body|>",
            text,
            "<|shut|>",
            "<|open|>",
            "assistant",
        ],
    }.get(style, lambda text: [])
    lead = ["<|channel|>", "final", "<|body|>"] * (style == "oss")
    for question, thought, answer, kind in said:
        messages.append(say("user", question))
        end = ([ENDS.get(style, "<|shut|>")], ["</s>"], [])[kind]  # its own, a base model's, or cut
        decision = sampled(
            rendering, steps, view_of(messages[-1:]), *thinking(thought), *lead, answer.strip(), *end
        )
        assert text_of(rendering, decision.context) == oracle(rendering, messages)
        assert all(contains(decision.context, earlier) for earlier in answers)
        messages.append(say("assistant", answer.strip()))
        answers.append(sum((rendering.speller.encode_after("<s>", each) for each in answer.strip()), ()))


@pytest.mark.parametrize("vocabulary", chats.VOCABULARIES)
@pytest.mark.parametrize(
    ("style", "pieces"),
    [
        ("plain", ["<tool_call>", '{"arguments":{"a":1,"b":2},"name":"add"}', "</tool_call>", "<|shut|>"]),
        (
            "gemma",
            ["Wait. ", "<tool_call>", '{"name":"add","arguments":{"a":1,"b":2}}', "</tool_call>", "<|shut|>"],
        ),
        (
            "qwen",
            [
                "<think>",
                "hm",
                "</think>",
                "<tool_call>",
                '{"name":"add","arguments":{"a":1,"b":2}}',
                "</tool_call>",
                "<|shut|>",
            ],
        ),
        ("llama", ['{"name": "add", "parameters": {"a":1,"b":2}}', "<|shut|>"]),
        ("oss", [" to=add", "<|channel|>", "commentary", "<|body|>", '{"a":1,"b":2}', "<|call|>"]),
    ],
)
def test_a_call_is_parsed_and_stays_as_it_was_sampled(style, pieces, vocabulary):
    rendering, steps = renderer(style, vocabulary), []
    first = sampled(rendering, steps, view_of([say("user", "1+2?")], TOOLS), *pieces)
    assert first.message["tool_calls"] == [call("add", a=1, b=2)]
    assert "Add two numbers" in first.prompt
    second = rendering.render(History(steps, view_of([say("tool", "3", name="add")], TOOLS)))
    start = len(first.context + first.tokens)
    assert second.continues
    assert second.context[:start] == first.context + first.tokens
    assert (
        rendering.speller.spell(second.context[start:])
        == second.prompt
        == {
            "plain": "\n<|open|>tool\n3<|shut|>\n<|open|>assistant\n",
            "gemma": "\n<|open|>user\n<tool_response>\n3\n</tool_response><|shut|>\n<|open|>model\n",
            "qwen": "\n<|open|>user\n<tool_response>\n3\n</tool_response><|shut|>\n<|open|>assistant\n",
            "llama": "<|open|>ipython<|body|>\n\n3<|shut|><|open|>assistant<|body|>\n\n",
            "oss": '<|open|>functions<|body|>"3"<|shut|><|open|>assistant',
        }[style]
    )


@pytest.mark.parametrize("style", chats.TEMPLATES)
@pytest.mark.parametrize("calls", [["{"], ['{"name": "add"}', '{"name": "add"}'], ['{"name": "add"}', "[]"]])
def test_calls_that_a_template_refuses_still_get_their_answers(style, calls):
    rendering, steps = renderer(style), []
    pieces = [piece for text in calls for piece in ("<tool_call>", text, "</tool_call>")]
    first = sampled(rendering, steps, view_of([say("user", "?")], TOOLS), *pieces, "</s>")
    assert len(first.as_message.get("tool_calls", ())) + len(first.broken_calls) == len(calls)
    results = [say("tool", f"result {number}", name="add") for number in range(len(calls))]
    shown = text_of(rendering, rendering.render(History(steps, view_of(results, TOOLS))).context)
    assert all(each["content"] in shown for each in results)


def test_a_response_template_parses_reasoning_and_calls():
    tok = chats.tokenizer("qwen")
    shape = {"type": "function", "function": "{content}"}
    calls = {
        "open": "<tool_call>",
        "close": "</tool_call>",
        "repeats": True,
        "content": "json",
        "transform": shape,
    }
    tok.response_template = {
        "defaults": {"role": "assistant"},
        "start_anchor": "<|open|>assistant\n",
        "fields": {
            "reasoning_content": {"open": "<think>", "close": "</think>", "content": "text"},
            "tool_calls": calls,
            "content": {"close": "<|shut|>", "content": "text"},
        },
    }
    rendering = make_renderer(sayso.load(tiny.gpt2(tok), tok), Config(), TODAY)

    def parsed(text):
        pieces = ["<think>", "hm", "</think>", "<tool_call>", text, "</tool_call>", "<|shut|>"]
        return sampled(rendering, [], view_of([say("user", "?")], TOOLS), *pieces)

    good = parsed('{"name": "add", "arguments": {"a": "7"}}')
    assert good.message == say("assistant", reasoning_content="hm", tool_calls=[call("add", a=7)])
    for broken in map(parsed, ['{"name": ', "[1]", '{"name": "add", "arguments": 3}']):
        assert (len(broken.broken_calls), "tool_calls" in broken.as_message) == (1, False)
    steps, asked = [], view_of([say("user", "?")], TOOLS)
    sampled(rendering, steps, asked, "<tool_call>", "{", "</tool_call>", "<|shut|>")
    answered = rendering.render(History(steps, view_of([say("tool", "error")], TOOLS)))
    assert "<tool_call>{</tool_call><|shut|>" in text_of(rendering, answered.context)
    musing = sampled(rendering, [], asked, "<think>", chats.tagged("add"), "</think>", "3", "<|shut|>")
    assert musing.message == say("assistant", "3", reasoning_content=chats.tagged("add"))


@pytest.mark.parametrize("opens", [False, True])
@pytest.mark.parametrize("thought", ["Use <tool_call> tags", chats.tagged("add", a=9)])
def test_thinking_about_a_call_is_no_call(thought, opens):
    rendering = renderer(chats.PLAIN.replace("assistant\\n", "assistant\\n" + "<think>\\n" * opens))
    pieces = ["<think>"] * (not opens) + [thought, "</think>", chats.tagged("add", a=1), "<|shut|>"]
    reply = sampled(rendering, [], view_of([say("user", "?")], TOOLS), *pieces)
    assert (reply.message["tool_calls"], reply.broken_calls) == ([call("add", a=1)], ())
    assert thought in reply.message["content"]


@pytest.mark.parametrize("vocabulary", chats.VOCABULARIES)
@pytest.mark.parametrize("style", STYLES)
def test_a_begun_reply_is_continued_and_used_once(style, vocabulary):
    rendering, steps = renderer(style, vocabulary), []
    messages = [say("user", "Plan?"), say("assistant", "My plan:")]
    text = oracle(rendering, messages, continue_final_message=True)
    for prompt in (messages, text, "<s>" * text.startswith("<s>") + text, text.removeprefix("<s>")):
        assert rendering.render(History((), view_of(prompt))).context == ids_of(rendering, text)
        (learned,) = demonstrated(rendering, turns_of(prompt, " go left"))
        assert (
            text_of(rendering, learned.context + learned.tokens)
            == f"{text} go left{ENDS.get(style, '<|shut|>')}"
        )
    assert sampled(rendering, steps, view_of(messages), " go", "</s>").action == " go"
    later = [messages[0], say("assistant", "My plan: go"), say("user", "Why?")]
    assert text_of(rendering, rendering.render(History(steps, View("Why?"))).context) == oracle(
        rendering, later
    )


def test_a_rendered_prompt_can_be_followed_by_further_turns():
    rendering, steps = renderer("gemma"), []
    messages = [say("user", "One?"), say("assistant", "Yes"), say("user", "Two?")]
    sampled(rendering, steps, View(oracle(rendering, messages[:1])), "Yes", "<|shut|>")
    assert text_of(rendering, rendering.render(History(steps, View("Two?"))).context) == oracle(
        rendering, messages
    )


def test_a_question_about_the_format_is_no_rendered_prompt():
    rendering, question = renderer("plain"), "What do <|open|> and <|shut|> mean?"
    assert rendering.render(History((), View(question))).prompt == oracle(rendering, [say("user", question)])


def test_the_date_is_the_runs():
    for style, printed in (("llama", "Today: 05 Mar 2031<"), ("oss", "Date: 2031-03-05<")):
        assert printed in renderer(style, date="2031-03-05").render(History((), View("?"))).prompt


OPENS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|shut|>{% endfor %}"


@pytest.mark.parametrize(
    ("template", "end"),
    [
        ("qwen", "assistant\n<think>\n\n</think>\n\n"),
        ("oss", "assistant<|channel|>final<|body|>"),
        (OPENS + "{% if add_generation_prompt %}[assistant]<think>\n{% endif %}", "<|shut|>[assistant]"),
        (OPENS.replace("]{{", "]<think>{{") + "[assistant]<think>", "[assistant]<think></think>\n\n"),
        (chats.OSS.replace("assistant' }}", "assistant<|channel|>analysis<|body|>' }}"), "final<|body|>"),
    ],
)
def test_candidates_are_scored_where_the_answer_starts(template, end):
    rendering = renderer(template, "sentencepiece", chat_kwargs={"enable_thinking": True})
    context = rendering.render(History((), View("A door.", ("go", "drop"))), ["go", "drop"])
    assert context.prompt.endswith(end)
    assert context.context + context.options[0] == ids_of(rendering, context.prompt + "go")


def test_chat_kwargs_reach_the_template():
    context = renderer("qwen", chat_kwargs={"enable_thinking": False}).render(History((), View("?")))
    assert context.prompt.endswith("</think>\n\n")


def test_thinking_is_learned_where_the_template_would_hide_it():
    hides = OPENS.replace("m.content", "m.content.split('</think>')[-1]")
    rendering = renderer(hides + "{% if add_generation_prompt %}[assistant]<think>{% endif %}")
    (learned,) = demonstrated(rendering, turns_of("?", "<think>hm</think>go"))
    assert text_of(rendering, learned.context + learned.tokens).endswith("]<think>hm</think>go<|shut|>")
    assert rendering.template.demonstration(Conversation([say("user", "?")]), say("assistant", "<tag>")) == (
        "[user]?<|shut|>[assistant]",
        "<tag><|shut|>",
    )


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("style", STYLES)
def test_truncation_cuts_content_and_keeps_the_format(style, side):
    rendering, long = renderer(style, window=128, truncate=side), "START" + " zq" * 200 + "END"
    messages = [say("system", "Be good"), say("user", "old"), say("assistant", "older"), say("user", long)]
    before, after = oracle(rendering, [messages[0], say("user", "@")]).split("@")
    asked = rendering.render(History((), view_of(messages)))
    (learned,) = demonstrated(rendering, turns_of(messages, "go"))
    assert 115 < len(asked.context) <= 120
    assert (len(learned.context + learned.tokens) <= 128, learned.finished) == (True, True)
    for text in (text_of(rendering, each.context) for each in (asked, learned)):
        assert text.startswith(before + "START" * (side == "right"))
        assert text.endswith("END" * (side == "left") + after)
    (cut,) = demonstrated(rendering, turns_of("?", long))
    assert (len(cut.context + cut.tokens), cut.finished) == (128, False)


def test_a_short_history_keeps_the_question_that_a_result_answers():
    rendering, steps = renderer("oss", history=1), []
    sampled(rendering, steps, view_of([say("system", "Be good"), say("user", "Old?")], TOOLS), "No", "</s>")
    pieces = [" to=add", "<|channel|>", "commentary", "<|body|>", "{}", "<|call|>"]
    sampled(rendering, steps, view_of([say("user", "New?")], TOOLS), *pieces)
    result = say("tool", "3", name="add")
    expected = [
        say("system", "Be good"),
        say("user", "New?"),
        say("assistant", tool_calls=[call("add")]),
        result,
    ]
    context = rendering.render(History(steps, view_of([result], TOOLS))).context
    assert text_of(rendering, context) == oracle(rendering, expected, TOOLS)


def test_messages_come_in_any_order_and_role():
    rendering = renderer("plain", template="plain")
    roles = ["assistant", "assistant", "critic", "system", "user", "user", "assistant"]
    messages = [say(role, f"text {at}") for at, role in enumerate(roles)]
    learned = demonstrated(rendering, turns_of([], messages))
    assert [text_of(rendering, each.tokens) for each in learned] == [f"text {at}<|shut|>" for at in (0, 1, 6)]
    whole = oracle(rendering, messages, add_generation_prompt=False)
    assert text_of(rendering, learned[-1].context + learned[-1].tokens) + "\n" == whole


@pytest.mark.parametrize("chat", ["auto", False])
@pytest.mark.parametrize("text", ["go left", "<s>go left", "<s><s>go left</s>", "go left</s></s>\n"])
def test_a_text_is_learned_with_one_bos_and_one_end(text, chat):
    rendering = renderer("{{ messages[-1].content + eos_token }}", chat=chat)
    (learned,) = demonstrated(rendering, turns_of("", text))
    assert text_of(rendering, learned.context + learned.tokens) == "<s>go left</s>"


@pytest.mark.parametrize(
    ("prompt", "reply"), [("say (", "red"), ("say ", "red"), ("say", " red"), ("re", "d")]
)
def test_a_completion_follows_its_prompt_without_gaining_a_space(prompt, reply):
    rendering = renderer("plain", "sentencepiece", chat=False)
    (learned,) = demonstrated(rendering, turns_of(prompt, reply))
    assert learned.context == rendering.render(History((), View(prompt))).context
    assert text_of(rendering, learned.context[1:] + learned.tokens) == f"{prompt}{reply}</s>"


def test_a_conversation_that_is_given_whole_again_is_read_once():
    rendering, steps, messages = renderer("llama"), [], [say("system", "Be good")]
    for question in ("One?", "Two?", "Three?"):
        messages.append(say("user", question))
        decision = sampled(rendering, steps, view_of(list(messages)), "Yes", "<|shut|>")
        assert text_of(rendering, decision.context) == oracle(rendering, messages)
        messages.append(say("assistant", "Yes"))


@pytest.mark.parametrize("kept", ["Yes", "Hm. Yes"])
@pytest.mark.parametrize("style", ["plain", "llama"])
def test_a_whole_conversation_may_edit_the_reply_and_follow_a_string(style, kept):
    rendering, steps, messages = renderer(style), [], [say("user", "One?")]
    sampled(rendering, steps, View("One?"), "Hm. Yes", "<|shut|>")
    for question in ("Two?", "Three?"):
        messages += [say("assistant", kept), say("user", question)]
        decision = sampled(rendering, steps, view_of(list(messages)), "Hm. Yes", "<|shut|>")
        assert text_of(rendering, decision.context) == oracle(rendering, messages)


def test_a_reply_that_is_not_learned_repeats_no_earlier_one():
    rendering, more = renderer("plain"), say("user", "More")
    messages = [more, say("assistant", "a"), more, say("assistant", "a", weight=0), more]
    *_, last = demonstrated(rendering, turns_of([], [*messages, say("assistant", "b")]))
    assert text_of(rendering, last.context) == oracle(rendering, messages)


@pytest.mark.parametrize("vocabulary", chats.VOCABULARIES)
@pytest.mark.parametrize("style", ["plain", "gemma"])
def test_a_rendered_text_is_learned_as_it_is(style, vocabulary):
    rendering = renderer(style, vocabulary)
    text = oracle(rendering, [say("user", "Hi"), say("assistant", "go")], add_generation_prompt=False)
    (learned,) = demonstrated(rendering, turns_of("", text))
    assert (len(learned.context), learned.context + learned.tokens) == (1, ids_of(rendering, text.rstrip()))


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_keeps_the_format_of_a_rendered_prompt(side):
    rendering = renderer("gemma", window=128, truncate=side)
    before, after = oracle(rendering, [say("user", "@")]).split("@")
    context = rendering.render(History((), View(before + "a" * 200 + "b" * 200 + after))).context
    text = text_of(rendering, context)
    assert (len(context), text.startswith(before), text.endswith(after)) == (120, True, True)
    assert (text.count("b") > 50) == (side == "left")


def test_results_that_outgrow_the_window_are_cut_and_the_question_stays():
    rendering, steps, view = renderer("plain", window=700), [], view_of([say("user", "Sum?")], TOOLS)
    for _ in range(3):
        decision = sampled(
            rendering, steps, view, "<tool_call>", '{"name":"add"}', "</tool_call>", "<|shut|>"
        )
        assert len(decision.context) <= 700 - 8
        assert re.search(r"Sum\?.*<\|open\|>assistant\n$", text_of(rendering, decision.context), re.DOTALL)
        view = view_of([say("tool", "z" * 2000)], TOOLS)


@pytest.mark.parametrize("chat", ["auto", False])
def test_a_long_dialogue_of_a_data_set_loses_no_turn(chat):
    rendering = renderer("plain", window=128, chat=chat)
    last = demonstrated(rendering, turns_of([], [say("user", "z" * 50), say("assistant", "go")] * 3))[-1]
    assert text_of(rendering, last.context).count("z") == 150


def test_a_turn_without_a_closing_token_ends_with_the_next_turns_opening():
    tok = chats.tokenizer(
        "{% for m in messages %}{{ {'user': '<|open|>', 'tool': '<|call|>'}.get(m.role, '<|body|>') }}"
        "{{ m.content }}{{ m.tool_calls[0].function | tojson if m.tool_calls }}{% endfor %}"
        "{{ '<|body|>' * add_generation_prompt }}"
    )
    model = tiny.gpt2(tok, n_positions=1024)
    model.generation_config.eos_token_id = tok.convert_tokens_to_ids(["<|open|>", "<|call|>"])
    rendering = make_renderer(sayso.load(model, tok), Config(), TODAY)
    messages = [
        say("user", "?"),
        say("assistant", tool_calls=[call("add")]),
        say("tool", "3"),
        say("assistant", "3"),
    ]
    ends = [text_of(rendering, each.tokens[-1:]) for each in demonstrated(rendering, turns_of([], messages))]
    assert ends == ["<|call|>", "<|open|>"]


@pytest.mark.parametrize(
    ("ending", "after", "learned"),
    [
        ("<|shut|>\n", "{{ eos_token if not add_generation_prompt }}", "go<|shut|>"),
        ("<|body|><|shut|>", "", "go<|body|><|shut|>"),
        (" [end]<|shut|>\n", "", "go [end]<|shut|>"),
        (" </s>", "", "go </s>"),
        ("\n\n", "", "go</s>"),
    ],
)
def test_a_reply_is_learned_up_to_the_token_that_closes_its_turn(ending, after, learned):
    turns = "{% for m in messages %}[{{ m.role }}]{{ m.content + " + repr(ending) + " }}{% endfor %}"
    rendering = renderer(turns + after + "{{ '[assistant]' * add_generation_prompt }}")
    (decision,) = demonstrated(rendering, turns_of("?", "go"))
    assert text_of(rendering, decision.tokens) == learned
    assert [token in rendering.stop_tokens for token in decision.tokens].index(True) == len(
        decision.tokens
    ) - 1


@pytest.mark.parametrize("history", ["all", 2])
def test_without_a_template_every_system_message_is_text(history):
    rendering, roles = renderer("plain", chat=False, history=history), ["system", "user", "assistant"] * 2
    last = demonstrated(rendering, turns_of([], [say(role, f"[{at}]") for at, role in enumerate(roles)]))[-1]
    assert re.findall(r"\d", text_of(rendering, last.context + last.tokens)) == list("012345")
