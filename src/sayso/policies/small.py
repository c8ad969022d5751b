"""What the baselines that are small networks share. They run on the CPU, the same on every worker."""

import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from sayso.config.schema import Config
from sayso.distributed.group import Group
from sayso.policies.base import Policy, seeded
from sayso.types import Decision, History

VOCABULARY = 8000
WIDTH = 128


class SmallPolicy(Policy):
    """A policy whose network is trained from scratch."""

    new_network: ClassVar[Callable[[], nn.Module]]

    def __init__(self, network: nn.Module, config: Config, critic: bool) -> None:
        self.network = network
        self.config: Config = config
        self.has_critic = critic
        self.temperature = config.policy.temperature

    @classmethod
    def build(cls, config: Config, group: Group, *, critic: bool, reference: bool, **model: Any) -> Self:
        with seeded(config):
            return cls(cls.new_network(), config, critic)

    def with_prompt(self, config: Config) -> Self:
        return type(self)(self.network, config, self.has_critic)

    def record(self, history: History, action: str, finished: bool = True) -> Decision:
        shown, (own,) = super().record(history, action), self.act([history])
        return replace(own, action=action, choice=shown.choice, distribution=(), logprobs=())

    def parameters(self) -> dict[str, nn.Parameter]:
        return dict(self.network.named_parameters("network"))


def word_ids(text: str) -> list[int]:
    """Hash each word and sign, so that any text can be read and no vocabulary needs storing."""
    words = re.findall(r"\w+|\S", text.casefold()) or [""]
    return [zlib.crc32(word.encode()) % VOCABULARY for word in words]


def encode_texts(texts: Sequence[str], embedding: nn.Embedding, gru: nn.GRU) -> Tensor:
    """The GRU's output at each text's last word, [N, WIDTH]. A repeated text is read once."""
    places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
    rows = [torch.tensor(word_ids(text)) for text in places]
    outputs, _ = gru(embedding(pad_sequence(rows)))
    last = outputs[[len(row) - 1 for row in rows], range(len(rows))]
    # Unlike indexing, its gradient adds up in the same order on any number of threads.
    return last.index_select(0, torch.tensor([places[text] for text in texts]))
