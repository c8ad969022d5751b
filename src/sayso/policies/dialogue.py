"""From an episode so far to the conversation that a chat template is given."""

import itertools
from collections.abc import Callable
from dataclasses import replace

from sayso.chat.conversation import Conversation
from sayso.chat.messages import SYSTEM_ROLES, Message, as_messages, content_of, is_begun, squeezed
from sayso.config.schema import Config, template_of
from sayso.envs.contract import View
from sayso.envs.prompts import get_prompt
from sayso.policies.renderer import filter_observation, first_view
from sayso.types import Decision, History


class Dialogue:
    """Applies the `prompt` settings to an episode's views. `said` gives an earlier action's message."""

    def __init__(self, config: Config, said: Callable[[Decision], Message]) -> None:
        self.settings = config.prompt
        self.said = said
        self.for_text = self.for_messages = get_prompt(template_of(config), None)
        if template_of(config) == "plain":  # it labels an observation, which a message's role does already
            self.for_messages = replace(self.for_text, turn="{observation}", cue="")

    def conversation(self, history: History, since: int) -> Conversation:
        """The episode from step `since` on, after its system message."""
        asked = since
        while asked and is_tool_result(_new_view(history, asked)):
            asked -= 1  # a result means nothing without the question and the call
        so_far = self._heard(Conversation([]), _new_view(history, asked), 0)
        for number, at in enumerate(range(max(since, asked + 1), len(history.steps) + 1), 1):
            so_far, view = so_far.answered(self.said(history.steps[at - 1].decision)), _new_view(history, at)
            if len(_since_last_view(history, at, view)) > 1:  # the whole conversation, with the reply edited
                so_far = Conversation([])
            so_far = self._heard(so_far, view, number)
        first, messages = first_view(history), list(so_far.messages)
        if not (messages and messages[0]["role"] in SYSTEM_ROLES):
            own = list(itertools.takewhile(lambda each: each["role"] in SYSTEM_ROLES, first.messages or ()))
            system = first.info.get("system_prompt", self.settings.system)
            messages = (own or (as_messages(system, "system") if system else [])) + messages
        return Conversation(messages, history.view.tools, first.info.get("chat_kwargs") or {}, so_far.begun)

    def _heard(self, so_far: Conversation, view: View, number: int) -> Conversation:
        """Add a view's messages. The prompt template applies to a string, or to the user's last message."""
        prompt = self.for_text if view.messages is None else self.for_messages
        messages = as_messages(view.prompt)
        for at in [at for at, message in enumerate(messages) if message["role"] == "user"][-1:]:
            seen = filter_observation(replace(view, observation=content_of(messages[at])), self.settings)
            if (content := prompt.message(seen, first=number == 0, index=number)) != content_of(messages[at]):
                messages[at] = messages[at] | {"content": content}
        return Conversation([*so_far.messages, *messages], begun=is_begun(messages))


def is_tool_result(view: View) -> bool:
    return bool(view.messages and view.messages[0]["role"] == "tool")


def _new_view(history: History, at: int) -> View:
    """The view of a step. Where it gives the whole conversation again, only the new messages count."""
    view = history.steps[at].view if at < len(history.steps) else history.view
    if not (since := _since_last_view(history, at, view)):
        return view
    last = history.steps[at - 1].decision
    forms = tuple(map(squeezed, (last.action, content_of(last.as_message))))
    return replace(view, messages=since[1:]) if squeezed(content_of(since[0])).endswith(forms) else view


def _since_last_view(history: History, at: int, view: View) -> tuple[Message, ...]:
    """Where a step's view repeats the one before and then has a reply: that reply and what follows it."""
    earlier = as_messages(history.steps[at - 1].view.prompt) if at else []
    count = len(earlier) - is_begun(earlier)
    repeated, rest = (view.messages or ())[:count], (view.messages or ())[count:]
    is_whole = earlier and list(repeated) == earlier[:count] and rest and rest[0]["role"] == "assistant"
    # A data set's reply that is not to be learned is a new one, even after the same words.
    return rest if is_whole and rest[0].get("weight") != 0 else ()
