"""A Bradley-Terry reward model: a linear head on a text's last token learns to rank the replies of pairs."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import torch
import transformers
from pydantic import NonNegativeFloat
from torch import nn
from torch.nn.functional import logsigmoid

from sayso.algorithms.base import Algorithm, Moves
from sayso.algorithms.preferences import PairLearner, check_pairs, pair_loss
from sayso.config.schema import AlgorithmConfig, Config
from sayso.distributed.group import Group
from sayso.errors import UsageError
from sayso.model import LanguageModel, Loss
from sayso.model.adapters import merged
from sayso.policies.base import Policy, PolicyOutputs
from sayso.policies.language import LanguagePolicy
from sayso.rollouts.pair_source import Pairs
from sayso.rollouts.pairs import Pair, Side
from sayso.types import Decision, Episode, Step


def reward_model(center: NonNegativeFloat = 0.0) -> Algorithm:
    """`center` weighs the square of the sum of a pair's scores, which keeps the scores around 0."""

    def loss(moves: Moves, settings: AlgorithmConfig) -> Loss:
        chosen, rejected = moves.sum_by(moves.values, moves.episode).view(-1, 2).T
        least, _ = moves.sum_by(moves.advantages, moves.episode).view(-1, 2).T
        losses = -logsigmoid(chosen - rejected - least) + center * (chosen + rejected).square()
        return pair_loss(losses, chosen, rejected)

    return Algorithm(
        _least_margins,
        loss,
        source=WholeTexts,
        together="group",
        check=check_pairs,
        policy=ScoringPolicy,
        learner=PairLearner,
        score=_score,
    )


def _least_margins(episodes: Sequence[Episode], settings: AlgorithmConfig) -> list[float]:
    return [episode.total_reward for episode in episodes]


def _score(policy: Policy, episodes: Sequence[Episode]) -> list[float]:
    return policy.evaluate([episode.steps[0] for episode in episodes]).values.tolist()


class WholeTexts(Pairs):
    """Each side of a pair is one move: the whole text. Its reward is the row's `margin`."""

    def sides(self, pair: Pair, checked: bool) -> list[list[Step]]:
        return [[self._step(pair, side, checked)] for side in pair.sides]

    def _step(self, pair: Pair, side: Side, checked: bool) -> Step:
        assert isinstance(self.policy, ScoringPolicy)
        renderer, end = self.policy.renderer, self.policy.lm.tokenizer.eos_token_id
        if pair.is_plain_text and renderer.template:
            raise UsageError(
                "it is plain text, but a chat model's scores would be of conversations. "
                "Give the prompt a column of its own, or set prompt.chat=false."
            )
        view = side.transcript.turns[0].view
        ids = renderer.render_whole(pair.prompt, side.reply, view.tools, view.info.get("chat_kwargs"))
        while len(ids) > 1 and ids[-1] == end:  # transformers takes these for padding
            ids = ids[:-1]
        if checked:
            self.policy.lm.encode(ids)
        return Step(view, Decision("", context=ids, options=((),), choice=0), pair.margin)


class ScoringPolicy(LanguagePolicy):
    """A language model whose value of a move is the score of its context."""

    @classmethod
    def build(cls, config: Config, group: Group, *, critic: bool, reference: bool, **model: Any) -> Self:
        return super().build(config, group, critic=critic, reference=False, **model)

    @classmethod
    def new_heads(cls, lm: LanguageModel, config: Config, critic: bool) -> dict[str, nn.Module]:
        _empty_classifier(lm)  # refuse now what could not be exported
        head = nn.Linear(lm.hidden_size, 1, bias=False)
        nn.init.zeros_(head.weight)
        return {"score": head}

    def evaluate(self, steps: Sequence[Step]) -> PolicyOutputs:
        scores = self.forward(self.lm, [step.decision for step in steps]).heads["score"][:, 0]
        nothing = torch.zeros_like(scores)
        return PolicyOutputs(logprobs=nothing, entropy=nothing, values=scores, kl=nothing)

    def state(self) -> dict[str, Any]:
        return super().state() | {"is_reward_model": True}

    def for_export(self, adapter: bool) -> Any:
        if adapter:
            raise UsageError("a reward model's head is no part of its adapter. Export the whole model.")
        classifier, tokenizer = _empty_classifier(self.lm), self.lm.tokenizer
        setattr(classifier, classifier.base_model_prefix, merged(self.lm.model).base_model)
        classifier.score = self.lm.heads["score"]
        tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "right"
        if not self.renderer.template:
            tokenizer.chat_template = None
        elif options := self.config.prompt.chat_kwargs:
            classifier.config.chat_template_kwargs = (
                options  # so that it judges in the format that it learned
            )
        return classifier


def _empty_classifier(lm: LanguageModel) -> Any:
    """transformers' classifier of the model's family, with one output and no weights."""
    config = copy.deepcopy(lm.model.config)
    vars(config).pop("quantization_config", None)
    config.num_labels = 1
    config.pad_token_id = config.get_text_config().pad_token_id = getattr(lm.tokenizer, "eos_token_id", None)
    if type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        with torch.device("meta"):
            classifier = transformers.AutoModelForSequenceClassification.from_config(config)
        head = getattr(classifier, "score", None)
        if isinstance(head, nn.Linear) and head.bias is None:
            return classifier
    raise UsageError(
        f"transformers has no classifier that scores a {config.model_type} model's last token. "
        "Train the reward model from a causal model such as GPT-2, Llama or Qwen."
    )
