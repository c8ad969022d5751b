"""A prompt with its reply, as a reward model reads it both when it is trained and when it judges."""

from collections.abc import Mapping, Sequence
from typing import Any

from sayso.chat.conversation import Conversation
from sayso.chat.messages import Schema, TextOrMessages, as_messages, joined, text_of
from sayso.chat.template import ChatTemplate
from sayso.chat.tokens import Ids


def judged_ids(
    tokenizer: Any,
    template: ChatTemplate | None,
    prompt: TextOrMessages,
    reply: TextOrMessages,
    tools: Sequence[Schema] = (),
    options: Mapping[str, Any] | None = None,
    window: int | None = None,
) -> Ids:
    """The ids of the two in the chat template, or as one text without it.

    A `window` cuts from the left, since the end is the reply, which is being judged.
    """
    if template is None:
        adjoins = isinstance(prompt, str) and isinstance(reply, str) and getattr(reply, "adjoins", True)
        text = text_of(prompt) + ("" if adjoins or not prompt else " ") + text_of(reply)
        found = tokenizer(text, return_special_tokens_mask=True, verbose=False)
        ids, kept = tuple(found["input_ids"]), [*found["special_tokens_mask"], 0].index(0)
        return ids if window is None or len(ids) <= window else ids[:kept] + ids[kept - window :]
    encode = template.speller.encode
    if isinstance(prompt, str) and template.is_rendered(prompt):
        ids = encode(
            template.with_one_bos(prompt) + text_of(reply) + template.end_text + template.ending.tail
        )
        return ids if window is None or len(ids) <= window else template.shortened_ids(ids, window, "left")
    messages = joined(as_messages(prompt) if prompt else [], as_messages(reply, "assistant"))
    conversation = Conversation(messages, tools, options or {})
    ids = encode(template.whole(conversation))
    if window is None or len(ids) <= window:
        return ids
    shorter = conversation.shortened(lambda each: len(encode(template.whole(each))) <= window, "left")
    return encode(template.whole(shorter))
