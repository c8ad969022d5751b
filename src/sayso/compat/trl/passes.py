"""The two ways in which `PPOTrainer.step` runs the model. B counts replies, and T a padded row's tokens."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from sayso.compat.classic import ppo
from sayso.compat.classic.ppo import Replies, lay_out
from sayso.compat.classic.sampling import Ids
from sayso.compat.trl.batch import Lines
from sayso.compat.trl.core import logprobs_from_logits
from sayso.model import gradients

if TYPE_CHECKING:
    from sayso.compat.trl.step import PPOStep

Stats = dict[str, Any]


class Rollout(NamedTuple):
    """What the policy and the reference say of a batch before training. Each is [B, T - 1]."""

    logprobs: Tensor
    ref_logprobs: Tensor
    values: Tensor
    masks: Tensor


class PaddedPasses:
    """TRL's way, through the methods that a subclass may override: padded rows, with all their logits."""

    def __init__(self, trainer: "PPOStep", queries: list[Tensor], responses: list[Tensor]) -> None:
        self.trainer, self.queries, self.responses = trainer, queries, responses
        self.inputs = trainer.prepare_model_inputs(queries, responses)
        trainer._share_accumulation()

    def measure(self, response_masks: list[Tensor] | None) -> Rollout:
        trainer, batch = self.trainer, (self.queries, self.responses, self.inputs)
        full = trainer.config.kl_penalty == "full"
        logprobs, logits, values, masks = trainer.batched_forward_pass(
            trainer.model, *batch, response_masks=response_masks, return_logits=full
        )
        with trainer.optional_peft_ctx():
            reference = trainer.model if trainer.is_peft_model else trainer.ref_model
            ref_logprobs, ref_logits, _, _ = trainer.batched_forward_pass(
                reference, *batch, return_logits=full
            )
        self.compared = [logprobs, ref_logprobs]
        if full:
            self.compared = [logprobs_from_logits(each, None, gather=False) for each in (logits, ref_logits)]
        return Rollout(logprobs, ref_logprobs, values, masks)

    def rewards(self, scores: Tensor, old: Rollout) -> tuple[Tensor, Tensor, Tensor]:
        (logprobs, ref_logprobs), self.compared = self.compared, []
        return self.trainer.compute_rewards(scores, logprobs, ref_logprobs, old.masks)

    def train(self, order: list[list[int]], old: Rollout, advantages: Tensor, returns: Tensor) -> list[Stats]:
        trainer, records = self.trainer, []
        for rows in order:
            queries, responses = ([each[row] for row in rows] for each in (self.queries, self.responses))
            inputs = {name: tensor[rows] for name, tensor in self.inputs.items()}
            with trainer.accelerator.accumulate(trainer.model):
                logprobs, logits, vpreds, _ = trainer.batched_forward_pass(
                    trainer.model, queries, responses, inputs, return_logits=True
                )
                before, after = (
                    (old.logprobs[rows], old.values[rows]),
                    (old.masks[rows], advantages[rows], returns[rows]),
                )
                records.append(trainer.train_minibatch(*before, logprobs, logits, vpreds, *after))
        return records


class PackedPasses:
    """The same numbers from the prefix tree. All processes compute their batches together."""

    def __init__(self, trainer: "PPOStep", queries: list[Tensor], responses: list[Tensor]) -> None:
        self.trainer, self.engine, self.config = trainer, trainer._engine, trainer.config
        self.lines = Lines(queries, responses, self.engine.start)
        self.width = max(map(len, self.lines.whole)) - 1
        self.padding = [(self.width + 1 - len(line)) * trainer._pads_left for line in self.lines.whole]

    def measure(self, response_masks: list[Tensor] | None) -> Rollout:
        """For a causal model the columns cover the query too, as TRL's statistics do."""
        lines, device = self.lines, self.trainer.current_device
        contexts = lines.queries if self.trainer.is_encoder_decoder else [line[:1] for line in lines.whole]
        rows = self.engine.together(
            [(c, line[1:]) for c, line in zip(contexts, lines.whole, strict=True)], self._read
        )
        found = {
            name: lay_out([row[name] for row in rows], self.padding, self.width).to(device)
            for name in rows[0]
        }
        self.full_kl = found.get("kl")
        masks = lines.mask(self.padding, self.width, response_masks).to(device)
        return Rollout(found["logprobs"], found["reference"], found["values"], masks)

    def _read(self, pairs: list[tuple[Ids, Ids]]) -> list[dict[str, Tensor]]:
        contexts, tokens = zip(*pairs, strict=True)
        engine, full = self.engine, self.config.kl_penalty == "full"
        found = ppo.read(
            engine.lm, contexts, tokens, token_heads=["value"], kl_to=engine.reference if full else None
        )
        found["reference"] = ppo.read(engine.reference, contexts, tokens)["logprobs"]
        return [{name: rows[index] for name, rows in found.items()} for index in range(len(pairs))]

    def rewards(self, scores: Tensor, old: Rollout) -> tuple[Tensor, Tensor, Tensor]:
        if self.full_kl is not None:
            return self.trainer._penalised(scores, self.full_kl, old.masks)
        return self.trainer.compute_rewards(scores, old.logprobs, old.ref_logprobs, old.masks)

    def train(self, order: list[list[int]], old: Rollout, advantages: Tensor, returns: Tensor) -> list[Stats]:
        lines, accumulation, records = self.lines, self.trainer._accumulation, []
        columns = (old.masks.bool(), old.logprobs, old.values, advantages, returns)
        replies = Replies(
            lines.queries, lines.generated, lines.starts(self.padding), *(c.cpu() for c in columns)
        )
        for group in accumulation.groups([replies.take(rows) for rows in order]):
            records += self.engine.together(group, self._backward)
            accumulation.count(len(group))
        return records

    def _backward(self, minibatches: Sequence[Replies]) -> list[Stats]:
        """Add the minibatches' gradients. If one exceeds `ratio_threshold`, run the others again alone."""
        parameters = list(self.engine.model.parameters())
        weight = self.trainer._accumulation.share / self.engine.group.size
        earlier = gradients.take_gradients(parameters)
        measured = ppo.backward(
            self.engine, minibatches, [weight] * len(minibatches), self.config, entropy=True
        )
        accepted, records = zip(*map(self.trainer._judged, minibatches, measured), strict=True)
        if not all(accepted):
            gradients.take_gradients(parameters)
            if kept := [each for each, is_accepted in zip(minibatches, accepted, strict=True) if is_accepted]:
                ppo.backward(self.engine, kept, [weight] * len(kept), self.config)
        gradients.add_gradients(parameters, earlier)
        return list(records)
