"""A language model that chooses among candidates, or writes where there are none."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from sayso.config.schema import Config
from sayso.errors import UsageError
from sayso.functional import kl_estimate
from sayso.model import Generation, LanguageModel, Loss, Output
from sayso.policies.base import Objective, Policy, PolicyOutputs, draw, index_of
from sayso.policies.renderer import Context, Renderer
from sayso.types import Decision, History, Ids, Step

_ROUNDING = 1e-4  # of a float32 log-probability, between two passes that batch it differently


class LanguagePolicy(Policy):
    def __init__(self, lm: LanguageModel, reference: LanguageModel | None, config: Config) -> None:
        self.lm = lm
        self.reference = reference
        self.policy = config.policy
        self.contexts = Renderer(lm, config)
        self.continues_text = not (self.contexts.chat or lm.is_encoder_decoder)
        self.has_critic = "value" in lm.heads
        self.bootstraps_replies = config.algorithm.cut_reply == "bootstrap"
        self.wants_entropy = config.algorithm.entropy > 0
        self.offsets: dict[str, float] = {}  # each action's starting score, less the mean of them all

    @torch.no_grad()
    def decide(self, situations: Sequence[History], greedy: bool = False) -> list[Decision]:
        choosing = [situation for situation in situations if situation.view.actions is not None]
        writing = [situation for situation in situations if situation.view.actions is None]
        chosen = iter(self._choose(choosing, greedy) if choosing else ())
        written = iter(self._write(writing, greedy) if writing else ())
        return [next(written if situation.view.actions is None else chosen) for situation in situations]

    def demonstrate(self, situation: History, action: str, finished: bool = True) -> Decision:
        candidates = situation.view.actions
        if candidates is not None:
            context = self.contexts.build(situation, candidates)
            return _decision(action, context, choice=index_of(action, situation.view))
        if cut := self._cut_to_window(situation, action):
            return _decision(action, cut, finished=False)
        context = self.contexts.build(situation, [action])
        end = self.contexts.end_token
        tokens = context.options[0] + ((end,) if finished and end is not None else ())
        if not tokens:
            raise UsageError(f"the demonstrated action {action!r} has no tokens to learn")
        return _decision(action, replace(context, options=(tokens,)), finished=finished)

    def pieces(self, tokens: Sequence[int]) -> tuple[str, ...]:
        return tuple(self.lm.tokenizer.batch_decode([[token] for token in tokens]))

    @torch.no_grad()
    def values(self, situations: Sequence[History]) -> list[float]:
        contexts = [self.contexts.build(situation, []).ids for situation in situations]
        return [float(value) for value in self.lm.forward(contexts, [[] for _ in contexts]).heads["value"]]

    @torch.no_grad()
    def annotate(self, steps: Sequence[Step]) -> list[Step]:
        decisions = [step.decision for step in steps]
        cut = [index for index, decision in enumerate(decisions) if decision.values and not decision.finished]
        if cut and self.bootstraps_replies:
            out = self.read(self.lm, [decisions[index] for index in cut], token_heads=["value"])
            for index, (values,) in zip(cut, out.heads["value"], strict=True):
                decisions[index] = replace(decisions[index], value_after=float(values[-1]))
        if self.reference is not None and steps:
            out = self.read(self.reference, decisions)
            for index, (step, decision) in enumerate(zip(steps, decisions, strict=True)):
                logprobs = out.token_logprobs[index][0]
                if step.view.actions is not None:
                    logprobs = self.logits(
                        out.scores[index], step.view.actions, decision.options
                    ).log_softmax(-1)
                decisions[index] = replace(decision, reference=_without_rounding(logprobs, decision))
        return [replace(step, decision=decision) for step, decision in zip(steps, decisions, strict=True)]

    @torch.no_grad()
    def calibrate(self, situations: Sequence[History]) -> None:
        choosing = [situation for situation in situations if situation.view.actions is not None]
        if any(action in self.offsets for each in choosing for action in each.view.actions or ()):
            return  # they are an earlier run's, and part of the policy that this one starts from
        seen = defaultdict(list)
        for situation, decision in zip(choosing, self.decide(choosing), strict=True):
            mean = fmean(decision.distribution)
            for action, logprob in zip(situation.view.actions or (), decision.distribution, strict=True):
                seen[action].append(logprob - mean)
        self.offsets |= {action: fmean(scores) for action, scores in seen.items()}

    def update(
        self, steps: Sequence[Step], loss: Objective, optimizer: torch.optim.Optimizer, max_norm: float | None
    ) -> dict[str, float]:
        writes = any(step.decision.choice is None for step in steps)

        def loss_of_part(out: Output, places: Sequence[int]) -> Loss:
            # Choices first, so that all of them go through one padded softmax.
            rows = sorted(range(len(places)), key=lambda row: steps[places[row]].decision.choice is None)
            readings = self._readings(out, {row: steps[places[row]] for row in rows}, per_token=writes)
            return loss(readings, [places[row] for row in rows])

        return self.lm.update(
            [step.decision.context for step in steps],
            [step.decision.options for step in steps],
            loss_of_part,
            optimizer,
            max_grad_norm=max_norm,
            temperature=self.policy.temperature,
            token_heads=["value"] if writes and self.has_critic else [],
            reduce={"entropy": _token_entropy} if writes and self.wants_entropy else None,
        )

    def frozen(self) -> AbstractContextManager[object]:
        return self.lm.frozen()

    def parameters(self) -> dict[str, nn.Parameter]:
        return dict(self.lm.named_parameters())

    def state(self) -> dict[str, Any]:
        return {"offsets": self.offsets}

    def restore(self, state: dict[str, Any]) -> None:
        self.offsets = state.get("offsets", {})

    def read(self, lm: LanguageModel, records: Sequence[Decision], **options: Any) -> Output:
        contexts, candidates = [each.context for each in records], [each.options for each in records]
        return lm.forward(contexts, candidates, temperature=self.policy.temperature, **options)

    def logits(self, scores: Tensor, candidates: Sequence[str], options: Sequence[Ids]) -> Tensor:
        """From summed log-probabilities to the policy's logits, both [C]."""
        if self.policy.normalise != "sum":
            units = options if self.policy.normalise == "tokens" else [text.split() for text in candidates]
            scores = scores / scores.new_tensor([max(len(unit), 1) for unit in units])
        if self.offsets:
            scores = scores - scores.new_tensor([self.offsets.get(text, 0.0) for text in candidates])
        return scores

    def score(self, pending: Sequence[Decision]) -> tuple[Sequence[Tensor], Sequence[Tensor] | None]:
        """Each decision's candidates' scores, and its value where there is a critic."""
        out = self.read(self.lm, pending)
        return out.scores, out.heads.get("value")

    def sample(
        self, contexts: Sequence[Ids], seeds: Sequence[int], greedy: bool, **options: Any
    ) -> list[Generation]:
        samples = self.lm.generate(
            contexts,
            max_new_tokens=self.policy.max_new_tokens,
            temperature=0.0 if greedy else self.policy.temperature,
            seed=seeds,
            stop=self.policy.stop,
            heads=["value"] if self.has_critic else [],
            **options,
        )
        return [sample for (sample,) in samples]

    def _cut_to_window(self, situation: History, action: str) -> Context | None:
        """With a truncation rule, the start of a demonstration that no context could precede."""
        token_rules, window = self.lm.token_rules, self.lm.window
        if not (token_rules.truncate and window):
            return None
        context = self.contexts.build(situation, [])
        text = token_rules.trailing_spaces(context.text) + action
        tokens = self.lm.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        if len(tokens) + 1 < window:  # with its end token
            return None
        return replace(context, options=(tuple(tokens[: max(window - len(context.ids), window // 2)]),))

    def _choose(self, situations: Sequence[History], greedy: bool) -> list[Decision]:
        decisions = [_decision("", self.contexts.build(each, each.view.actions or ())) for each in situations]
        scores, values = self.score(decisions)
        for index, situation in enumerate(situations):
            candidates = situation.view.actions or ()
            logits = self.logits(scores[index], candidates, decisions[index].options)
            choice, distribution = draw(logits, situation.seed, greedy)
            decisions[index] = replace(
                decisions[index],
                action=candidates[choice],
                choice=choice,
                distribution=distribution,
                logprobs=(distribution[choice],),
                values=() if values is None else (float(values[index]),),
            )
        return decisions

    def _write(self, situations: Sequence[History], greedy: bool) -> list[Decision]:
        contexts = [self.contexts.build(situation, []) for situation in situations]
        samples = self.sample([each.ids for each in contexts], [each.seed for each in situations], greedy)
        decisions = []
        for context, sample in zip(contexts, samples, strict=True):
            action = self._action(context.text, sample)
            tokens, logprobs = tuple(sample.tokens), tuple(map(float, sample.logprobs))
            written = replace(context, ids=sample.context, options=(tokens,))
            values = tuple(sample.heads["value"].tolist()) if self.has_critic else ()
            decisions.append(
                _decision(action, written, logprobs=logprobs, values=values, finished=sample.finished)
            )
        return decisions

    def _action(self, prompt: str, sample: Generation) -> str:
        if prompt.endswith(" "):  # the model writes that space, which is no part of the action
            return sample.text.removeprefix(" ")
        if not (self.continues_text and sample.text):
            return sample.text
        # SentencePiece drops a text's first space, and the reply would then join the prompt's last word.
        last, first, decode = sample.context[-1], sample.tokens[0], self.lm.decode
        dropped = decode([last, first]) == f"{decode([last])} {decode([first])}"
        return " " * dropped + sample.text

    def _readings(self, out: Output, steps: dict[int, Step], per_token: bool) -> PolicyOutputs:
        def values(row: int, count: int) -> Tensor:
            if not self.has_critic:
                return out.scores[row].new_zeros(count)
            found = out.heads["value"][row][0][:count] if per_token else out.heads["value"][row][None]
            return found.to(out.scores[row].device)

        parts = []
        chosen = {row: step for row, step in steps.items() if step.decision.choice is not None}
        if chosen:
            logits = [
                self.logits(out.scores[row], step.view.actions or (), step.decision.options)
                for row, step in chosen.items()
            ]
            decisions = [step.decision for step in chosen.values()]
            parts.append(
                PolicyOutputs.of_choices(logits, torch.cat([values(row, 1) for row in chosen]), decisions)
            )
        for row in list(steps)[len(chosen) :]:
            (logprobs,), reference = out.token_logprobs[row], steps[row].decision.reference
            # Without a bonus to train, the sampled tokens estimate the entropy at no cost.
            entropy = out.reduced["entropy"][row][0] if self.wants_entropy else -logprobs.detach()
            kl = kl_estimate(logprobs, logprobs.new_tensor(reference) if reference else logprobs, "k3")
            parts.append(PolicyOutputs(logprobs, entropy, values(row, len(logprobs)), kl))
        return PolicyOutputs.join(parts)


def _decision(action: str, context: Context, **known: Any) -> Decision:
    return Decision(action, context.text, context.continues, context.ids, context.options, **known)


def _without_rounding(reference: Tensor, decision: Decision) -> tuple[float, ...]:
    """Before any reward comes, whitening would blow a penalty of mere rounding up into a full gradient."""
    own = decision.logprobs if decision.choice is None else decision.distribution
    if not own or (reference.cpu() - torch.tensor(own)).abs().max() > _ROUNDING:
        return tuple(reference.tolist())
    return own


def _token_entropy(logprobs: Tensor) -> Tensor:
    return -(logprobs.exp() * logprobs.clamp(min=-1e4)).sum(-1)
