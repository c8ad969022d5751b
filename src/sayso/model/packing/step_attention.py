"""Attention in a step of decoding.

A prompt's keys lie apart from those of the rows that continue it, so all those rows read them in one
product. The two parts of the attention are then joined by their log-sum-exps.
"""

from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from sayso.model.packing.attention import Rule, Scoring
from sayso.model.packing.gpu_kernels import fused_attention, plain_attention
from sayso.model.packing.paged_attention import PagedAttention, is_paged

ALIGNMENT = 8  # CUDA's fused attention needs lengths that are multiples of this
_HIDDEN = -1e6  # added to a masked score. It is finite, since a window may hide all of a prompt.
Arrays = dict[tuple[int, str], Tensor]  # by layer and name; each is [places, heads, tokens, head size]


class Shape(NamedTuple):
    """How much of a batch's capacity a step computes."""

    rows: int
    prompts: int
    new_tokens: int


class StepInputs(NamedTuple):
    """What changes from step to step. All but the last have a number for each row."""

    tokens: Tensor
    prompt_lengths: Tensor
    source_lengths: Tensor
    written: Tensor  # the row's own keys before this step
    places: Tensor  # of its prompt
    ranks: Tensor  # among its prompt's rows
    members: Tensor  # [prompts × width], the row at each place and rank


class _LayerPlan(NamedTuple):
    """What the layers of one kind share in a step. The indices count single heads' vectors."""

    to_grid: Tensor  # from the rows' queries to [prompts, heads, width × groups]
    from_grid: Tensor  # back, from [prompts, width × groups, heads], in which the kernels store results
    slots: Tensor  # of the new keys among the rows' own
    shared_mask: Tensor
    own_mask: Tensor
    paged: PagedAttention | None


class StepAttention:
    """One step's attention in every layer: over each row's prompt, and over its own keys if it has any."""

    def __init__(self, shape: Shape, inputs: StepInputs, shared: Arrays, own: Arrays | None) -> None:
        self.shape, self.inputs, self.shared, self.own = shape, inputs, shared, own
        self.positions = inputs.prompt_lengths + inputs.written
        self.calls = 0
        self._plans: dict[Hashable, _LayerPlan] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """[1, heads, row, size] to [1, row, heads, size]."""
        rows, prompts, new_tokens = self.shape
        names = (self.calls, "keys"), (self.calls, "values")
        keys, values = (self.shared[name][:prompts] for name in names)
        # The query heads that share a key head count as further queries, so no key is repeated.
        query = query.transpose(1, 2).reshape(rows, keys.shape[1], -1, query.shape[3])
        _, heads, groups, size = query.shape
        if (kind := (scoring.rule, scoring.bias, query.shape, query.device)) not in self._plans:
            self._plans[kind] = self._plan(scoring, query, keys.shape[2])
        plan = self._plans[kind]

        grid = query.reshape(-1, size).index_select(0, plan.to_grid).view(prompts, heads, -1, size)
        output, total = _attend_part(grid, keys, values, plan.shared_mask, scoring)
        output = output.transpose(1, 2).flatten(0, 2).index_select(0, plan.from_grid)
        output = output.view(rows, heads, groups, -1)
        if self.own is not None:
            total = total.mT.flatten().index_select(0, plan.from_grid).view(rows, heads, groups)
            keys, values = (self.own[name] for name in names)
            _write(values, plan.slots, value)
            if plan.paged:
                plan.paged.write(keys, key.transpose(1, 2))
                own, own_total = plan.paged.attend(query, keys, values, plan.own_mask, scoring)
            else:
                _write(keys, plan.slots, key)
                keys, values = (array[:rows, :, :new_tokens] for array in (keys, values))
                own, own_total = _attend_part(query, keys, values, plan.own_mask, scoring)
            output = output.float().lerp_(own.float(), (own_total - total).sigmoid_().unsqueeze(3))
            if scoring.sinks is not None:
                output *= (total.logaddexp(own_total) - scoring.sinks.view(-1, groups)).sigmoid()[..., None]
        return output.to(value.dtype).view(1, rows, heads * groups, -1)

    def _plan(self, scoring: Scoring, query: Tensor, prompt_tokens: int) -> _LayerPlan:
        if query.device != self.positions.device:  # the model spans several devices
            self.inputs = StepInputs(*(tensor.to(query.device) for tensor in self.inputs))
            self.positions = self.positions.to(query.device)
        inputs, (rows, heads, groups, _) = self.inputs, query.shape
        numbers = partial(torch.arange, device=query.device)
        to_grid = self._by_prompt(numbers(rows * heads * groups).view(rows, heads, groups, 1))
        in_grid = numbers(to_grid.numel()).view(self.shape.prompts, -1, groups, heads)
        from_grid = in_grid[inputs.places, inputs.ranks].mT
        room = self.own[self.calls, "keys"].shape[2] if self.own else 0
        slots = numbers(rows * heads).view(rows, heads) * room + inputs.written[:, None]
        masks = self._make_masks(scoring, query, prompt_tokens)
        paged = None
        if self.own and is_paged(query):
            paged = PagedAttention(query, inputs.written, self.shape.new_tokens, room)
        return _LayerPlan(to_grid.flatten(), from_grid.flatten(), slots.flatten(), *masks, paged)

    def _by_prompt(self, rows: Tensor) -> Tensor:
        """[rows, heads, groups, size] to [prompts, heads, width × groups, size]."""
        grid = rows.index_select(0, self.inputs.members).unflatten(0, (self.shape.prompts, -1))
        return grid.transpose(1, 2).flatten(2, 3)

    def _make_masks(self, scoring: Scoring, query: Tensor, prompt_tokens: int) -> tuple[Tensor, Tensor]:
        inputs = self.inputs
        lengths = inputs.source_lengths if self.own is None else inputs.prompt_lengths
        old, new = (
            torch.arange(n, device=query.device)[None] for n in (prompt_tokens, self.shape.new_tokens)
        )
        shared = self._mask(old < lengths[:, None], old, scoring.rule, scoring.bias, query)
        own = self._mask(
            new <= inputs.written[:, None], new + lengths[:, None], scoring.rule, scoring.bias, query
        )
        return self._by_prompt(shared.expand(-1, -1, query.shape[2], -1)), own

    def _mask(
        self, visible: Tensor, key_positions: Tensor, rule: Rule | None, bias: Tensor | None, query: Tensor
    ) -> Tensor:
        """What is added to the scores, as [rows, heads or 1, groups or 1, keys]."""
        if rule is not None:
            visible = visible & rule.between(self.positions[:, None], key_positions)
        mask = torch.where(visible, 0.0, _HIDDEN)[:, None, None]
        if bias is not None:
            table = bias.flatten(0, 2).to(query.device)
            distances = key_positions - self.positions[:, None] + table.shape[1] // 2
            by_head = table[:, distances.clamp(0, table.shape[1] - 1)]
            mask = mask + by_head.transpose(0, 1).unflatten(1, query.shape[1:3])
        return mask.to(query.dtype).contiguous()


def _write(array: Tensor, slots: Tensor, new: Tensor) -> None:
    array.flatten(0, 2).index_copy_(0, slots, new.transpose(1, 2).flatten(0, 2))


def _attend_part(
    query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    """Attention over some of the keys, and the log-sum-exp of its scores."""
    if scoring.cap is None and keys.shape == values.shape:
        if query.is_cpu:
            fused = torch._scaled_dot_product_flash_attention_for_cpu
            return fused(query, keys, values, attn_mask=mask, scale=scoring.scale)
        if query.is_cuda and keys.shape[2] % ALIGNMENT == keys.shape[3] % ALIGNMENT == 0:
            return fused_attention(query, keys, values, mask, scoring.scale)
    return plain_attention(query, keys, values, mask, scoring.scale, scoring.cap)
