"""All that a chat template is given, and how to shorten that without touching the format."""

import bisect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from sayso.chat.messages import REASONING, SYSTEM_ROLES, Message, Schema, content_of, joined
from sayso.errors import UsageError

# The key under which one of the policy's own replies holds the ids that were sampled. No template sees it.
SAMPLED = "sayso:sampled"


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Schema] = ()
    options: Mapping[str, Any] = field(default_factory=dict)  # for the template, such as enable_thinking
    begun: bool = False  # the last message is the start of the reply

    def with_messages(self, messages: Iterable[Message]) -> Self:
        return replace(self, messages=list(messages))

    def answered(self, *reply: Message) -> Self:
        """The conversation once the reply has been given."""
        messages = joined(self.messages, reply) if self.begun else [*self.messages, *reply]
        return replace(self, messages=messages, begun=False)

    def shortened(self, fits: Callable[["Conversation"], bool], side: str) -> "Conversation":
        """As much as fits. The oldest exchanges go first, and then the longest texts lose their `side`."""
        roles = [message["role"] for message in self.messages]
        starts = [at for at, role in enumerate(roles) if role == "user" and roles[at - 1 : at] != ["user"]]

        def without(count: int) -> Conversation:
            if not count:
                return self
            kept = [each for each in self.messages[: starts[count]] if each["role"] in SYSTEM_ROLES]
            return self.with_messages([*kept, *self.messages[starts[count] :]])

        rest = without(bisect.bisect_left(range(len(starts) - 1), True, key=lambda n: fits(without(n))))
        if fits(rest):
            return rest

        def capped(length: int) -> Conversation:
            return rest.with_messages(_capped(message, length, side) for message in rest.messages)

        longest = max(len(text) for message in rest.messages for text in _texts(message).values())
        too_long = bisect.bisect_left(range(longest), True, key=lambda length: not fits(capped(length)))
        if not too_long:
            raise UsageError(
                "The chat template's own text, with the tools and their calls, is too long for the model's "
                "window. Truncation cuts only the contents of messages."
            )
        return capped(too_long - 1)


def _texts(message: Message) -> dict[str, str]:
    reasoning = {key: message[key] for key in REASONING if isinstance(message.get(key), str)}
    return reasoning | {"content": content_of(message)}


def _capped(message: Message, length: int, side: str) -> Message:
    long = {key: text for key, text in _texts(message).items() if len(text) > length}
    return message | {
        key: text[len(text) - length :] if side == "left" else text[:length] for key, text in long.items()
    }
