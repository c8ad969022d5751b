"""A language model that chooses among candidates, or writes where there are none."""

import copy
import datetime
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from statistics import fmean
from typing import Any, Self

import torch
from torch import Tensor, nn

from sayso.config.schema import Config
from sayso.distributed.group import Group
from sayso.distributed.tensors import local_part
from sayso.envs.contract import Reply, View
from sayso.functional import kl_estimate, token_entropy
from sayso.model import Generation, LanguageModel, Output
from sayso.model.adapters import merged
from sayso.model.gradients import GradientStep
from sayso.model.types import Encoded
from sayso.policies.base import Policy, PolicyOutputs, candidates_of, choose, repeat_penalties
from sayso.policies.chat_renderer import make_renderer
from sayso.policies.loading import load_models, value_head
from sayso.policies.renderer import Context
from sayso.types import Decision, History, Ids, Step


class LanguagePolicy(Policy):
    """A language model, with its prompt, its value head and its reference."""

    writes = True
    rescores = True
    export_note = ""  # what an export's card must say about these weights

    def __init__(self, lm: LanguageModel, reference: LanguageModel | None, config: Config, group: Group):
        self.lm = lm
        self.reference = reference
        self.group = group
        self.settings = config.policy
        self.algorithm = config.algorithm
        self.config: Config = config
        self.date: str = group.broadcast(datetime.date.today().isoformat())
        self.renderer = make_renderer(lm, config, self.date)
        self.continues_text = self.renderer.continues_text
        self.has_critic = "value" in lm.heads
        self.offsets: dict[str, float] = {}  # each action's starting score, less the mean of them all
        self._at_reference = reference is not None

    @classmethod
    def build(cls, config: Config, group: Group, *, critic: bool, reference: bool, **model: Any) -> Self:
        lm, frozen = load_models(
            config, group, lambda lm: cls.new_heads(lm, config, critic), reference, model
        )
        return cls(lm, frozen, config, group)

    @classmethod
    def new_heads(cls, lm: LanguageModel, config: Config, critic: bool) -> dict[str, nn.Module]:
        """The modules that read the model's hidden states."""
        return {"value": value_head(lm.hidden_size, config)} if critic else {}

    def with_prompt(self, config: Config) -> Self:
        twin = copy.copy(self)
        twin.config, twin.renderer = config, make_renderer(self.lm, config, self.date)
        return twin

    # Acting

    @torch.no_grad()
    def act(self, histories: Sequence[History], greedy: bool = False) -> list[Decision]:
        choosing = [history for history in histories if history.view.actions is not None]
        writing = [history for history in histories if history.view.actions is None]
        chosen = iter(self._choose(choosing, greedy) if choosing else ())
        written = iter(self._write(writing, greedy) if writing else ())
        return [next(written if history.view.actions is None else chosen) for history in histories]

    def _choose(self, histories: Sequence[History], greedy: bool) -> list[Decision]:
        contexts = [self.renderer.render(history, candidates_of(history.view)) for history in histories]
        scores, values = self.score(contexts)
        decisions = []
        for row, (history, context) in enumerate(zip(histories, contexts, strict=True)):
            logits = self.logits(scores[row], candidates_of(history.view), context.options)
            penalties = repeat_penalties(history, self.settings.repeat_penalty)
            value = () if values is None else (float(values[row]),)
            known = vars(context) | {"values": value, "penalties": penalties}
            decisions.append(choose(history, _less(logits, penalties), greedy, **known))
        return decisions

    def _write(self, histories: Sequence[History], greedy: bool) -> list[Decision]:
        contexts = [self.renderer.render(history) for history in histories]
        samples = self.sample([each.context for each in contexts], [each.seed for each in histories], greedy)
        return [
            Decision(
                **self.renderer.parse(history, context, sample),
                **vars(replace(context, context=sample.context, options=(tuple(sample.tokens),))),
                logprobs=tuple(sample.logprobs.tolist()),
                values=tuple(sample.heads["value"].tolist()) if sample.heads else (),
                sampler_logprobs=tuple(sample.logprobs.tolist()) if self.server else (),
                finished=sample.finished,
            )
            for history, context, sample in zip(histories, contexts, samples, strict=True)
        ]

    def score(self, contexts: Sequence[Context | Decision]) -> tuple[Sequence[Tensor], Tensor | None]:
        """The scores of each context's candidates, and the contexts' values where there is a critic."""
        out = self.forward(self.lm, contexts)
        return out.scores, out.heads.get("value")

    def logits(self, scores: Tensor, candidates: Sequence[str], options: Sequence[Ids]) -> Tensor:
        """From summed log-probabilities to the policy's logits, both [C]."""
        if self.settings.normalise != "sum":
            units = options if self.settings.normalise == "tokens" else [text.split() for text in candidates]
            scores = scores / scores.new_tensor([max(len(unit), 1) for unit in units])
        if self.offsets:
            scores = scores - scores.new_tensor([self.offsets.get(text, 0.0) for text in candidates])
        return scores

    def sample(
        self, contexts: Sequence[Ids], seeds: Sequence[int], greedy: bool, **options: Any
    ) -> list[Generation]:
        """One reply to each context."""
        samples = self.lm.generate(
            contexts,
            max_new_tokens=self.settings.max_new_tokens,
            temperature=0.0 if greedy else self.settings.temperature,
            seed=seeds,
            stop=self.settings.stop,
            end_tokens=self.renderer.stop_tokens,
            heads=["value"] if self.has_critic and not self.server else [],
            sampler=self.server.sample if self.server else None,
            **options,
        )
        return [sample for (sample,) in samples]

    def record(self, history: History, action: str, finished: bool = True) -> Decision:
        if history.view.actions is not None:
            choice = super().record(history, action).choice
            return Decision(
                action, **vars(self.renderer.render(history, history.view.actions)), choice=choice
            )
        if history.view.tools and not isinstance(action, Reply):
            action = Reply(action)  # which finds the calls in it
        context, finished = self.renderer.render_reply(history, action, finished)
        return Decision(
            str(action), **vars(context), finished=finished, message=getattr(action, "message", None)
        )

    @torch.no_grad()
    def rescore(self, steps: Sequence[Step]) -> list[Decision]:
        self.lm.forget()
        decisions = [step.decision for step in steps]
        if chosen := [row for row, each in enumerate(decisions) if each.choice is not None]:
            scores, values = self.score([decisions[row] for row in chosen])
            for place, row in enumerate(chosen):
                found = tuple(self._logits_of(steps[row], scores[place]).float().log_softmax(-1).tolist())
                taken, value = (
                    found[decisions[row].choice or 0],
                    () if values is None else (float(values[place]),),
                )
                decisions[row] = replace(decisions[row], distribution=found, logprobs=(taken,), values=value)
        if written := [row for row, each in enumerate(decisions) if each.choice is None]:
            heads = ["value"] if self.has_critic else []
            out = self.forward(self.lm, [decisions[row] for row in written], token_heads=heads)
            for place, row in enumerate(written):
                logprobs = tuple(out.token_logprobs[place][0].tolist())
                value = tuple(out.heads["value"][place][0][:-1].tolist()) if heads else ()
                decisions[row] = replace(decisions[row], logprobs=logprobs, values=value)
        return decisions

    def room(self) -> float:
        if self.lm.window is None or self.lm.token_rules.truncate:
            return super().room()
        return self.lm.window - len(self.renderer.render(History((), View("?"))).context)

    def check_fits(self, history: History, decision: Decision | None = None) -> None:
        self.lm.encode(*self.inputs(decision or self.renderer.render(history)), room=1)

    def pieces(self, tokens: Sequence[int]) -> tuple[str, ...]:
        return tuple(self.lm.tokenizer.batch_decode([[token] for token in tokens]))

    def spelling(self, tokens: Sequence[int]) -> tuple[str, ...]:
        return self.renderer.speller.pieces(tokens)

    @torch.no_grad()
    def values(self, histories: Sequence[History]) -> list[float]:
        return (
            self.forward(self.lm, [self.renderer.render(each) for each in histories]).heads["value"].tolist()
        )

    def calibrate(self, histories: Sequence[History]) -> None:
        choosing = [history for history in histories if history.view.actions is not None]
        if any(action in self.offsets for each in choosing for action in candidates_of(each.view)):
            return  # they are an earlier run's, and part of the policy that this one starts from
        seen = defaultdict(list)
        for history, decision in zip(choosing, self.act(choosing), strict=True):
            mean = fmean(decision.distribution)
            for action, logprob in zip(candidates_of(history.view), decision.distribution, strict=True):
                seen[action].append(logprob - mean)
        self.offsets |= {action: fmean(scores) for action, scores in seen.items()}

    def clear_calibration(self) -> None:
        self.offsets = {}

    def frozen(self) -> AbstractContextManager[object]:
        return self.lm.frozen()

    # Learning

    @torch.no_grad()
    def annotate(self, steps: Sequence[Step]) -> list[Step]:
        decisions = [step.decision for step in steps]
        cut = [index for index, decision in enumerate(decisions) if decision.values and not decision.finished]
        if cut and self.algorithm.cut_reply == "bootstrap":
            out = self.forward(self.lm, [decisions[index] for index in cut], token_heads=["value"])
            for index, (values,) in zip(cut, out.heads["value"], strict=True):
                decisions[index] = replace(decisions[index], value_after=float(values[-1]))
        if self.reference is not None:
            found = self._reference_logprobs(self.reference, steps)
            decisions = [replace(each, reference=own) for each, own in zip(decisions, found, strict=True)]
        return [replace(step, decision=decision) for step, decision in zip(steps, decisions, strict=True)]

    def _reference_logprobs(self, reference: LanguageModel, steps: Sequence[Step]) -> list[tuple[float, ...]]:
        if self._equals_reference() and all(step.decision.logprobs for step in steps):
            return [step.decision.distribution or step.decision.logprobs for step in steps]
        out = self.forward(reference, [step.decision for step in steps])
        rows = [
            tokens[0] if step.view.actions is None else self._logits_of(step, scores).log_softmax(-1)
            for step, scores, tokens in zip(steps, out.scores, out.token_logprobs, strict=True)
        ]
        return [tuple(row.tolist()) for row in rows]

    def _equals_reference(self) -> bool:
        """Whether no weight has moved yet, so that the KL is exactly 0.

        Two passes over equal weights still differ by rounding. Until a reward comes, whitening and Adam
        would turn that difference into whole steps.
        """
        if self._at_reference and self.reference is not None:
            pairs = zip(self.lm.model.parameters(), self.reference.model.parameters(), strict=True)
            same = all(local_part(own).equal(local_part(start)) for own, start in pairs if own.requires_grad)
            self._at_reference = all(self.group.gather(same))
        return self._at_reference

    def gradient_step(self, optimizer: torch.optim.Optimizer, max_norm: float | None) -> GradientStep:
        self._equals_reference()  # for `evaluate`, in which workers cannot exchange anything
        return self.lm.gradient_step(optimizer, max_norm)

    def microbatches(self, steps: Sequence[Step], together: Sequence[Hashable] | None) -> list[list[int]]:
        return self.lm.split([self.inputs(step.decision) for step in steps], together)

    def evaluate(self, steps: Sequence[Step]) -> PolicyOutputs:
        decisions = [step.decision for step in steps]
        chosen = [row for row, decision in enumerate(decisions) if decision.choice is not None]
        writes = len(chosen) < len(steps)
        out = self.forward(
            self.lm,
            decisions,
            token_heads=["value"] if writes and self.has_critic else [],
            reduce={"entropy": token_entropy} if writes and self.algorithm.entropy else None,
        )

        def values(row: int) -> Tensor:
            if not self.has_critic:
                return out.scores[row].new_zeros(decisions[row].moves)
            found = out.heads["value"][row]
            return (found[0][: decisions[row].moves] if writes else found[None]).to(out.scores[row].device)

        def of_reply(row: int) -> PolicyOutputs:
            (logprobs,), reference = out.token_logprobs[row], decisions[row].reference
            # Without a bonus to train, the sampled tokens estimate the entropy at no cost.
            entropy = out.reduced["entropy"][row][0] if self.algorithm.entropy else -logprobs.detach()
            kl = kl_estimate(logprobs, logprobs.new_tensor(reference) if reference else logprobs, "k3")
            return PolicyOutputs(logprobs, entropy, values(row), kl)

        of_choice = {}
        if chosen:  # all through one padded softmax
            logits = [self._logits_of(steps[row], out.scores[row]) for row in chosen]
            critic = torch.cat([values(row) for row in chosen])
            found = PolicyOutputs.of_choices(logits, critic, [decisions[row] for row in chosen])
            of_choice = {row: found[place : place + 1] for place, row in enumerate(chosen)}
        outputs = PolicyOutputs.join([of_choice.get(row) or of_reply(row) for row in range(len(steps))])
        return replace(outputs, kl=torch.zeros_like(outputs.kl)) if self._at_reference else outputs

    def forward(self, lm: LanguageModel, records: Sequence[Context | Decision], **options: Any) -> Output:
        """Run the policy's model, or its reference, on recorded ids."""
        contexts, candidates = zip(*map(self.inputs, records), strict=True)
        return lm.forward(contexts, candidates, temperature=self.settings.temperature, **options)

    def inputs(self, record: Context | Decision) -> Encoded:
        """The context and the continuations that the model is given for a record."""
        return record.context, record.options

    def _logits_of(self, step: Step, scores: Tensor) -> Tensor:
        logits = self.logits(scores, candidates_of(step.view), step.decision.options)
        return _less(logits, step.decision.penalties)

    # Saving

    def parameters(self) -> dict[str, nn.Parameter]:
        return dict(self.lm.named_parameters())

    def for_export(self, adapter: bool) -> Any:
        """The model to save beside `lm.tokenizer`. The policy cannot be used afterwards."""
        model = self.lm.model if adapter else merged(self.lm.model)
        if self.renderer.stop_tokens != self.lm.end_tokens:  # so that transformers stops at a turn's end too
            model.generation_config.eos_token_id = list(self.renderer.stop_tokens)
        return model

    def state(self) -> dict[str, Any]:
        return {"offsets": self.offsets, "date": self.date}

    def restore(self, state: dict[str, Any]) -> None:
        self.offsets = state.get("offsets", {})
        if (date := state.get("date", self.date)) != self.date:
            self.date, self.renderer = date, make_renderer(self.lm, self.config, date)


def _less(logits: Tensor, penalties: Sequence[float]) -> Tensor:
    return logits - logits.new_tensor(penalties) if penalties else logits
