"""Converting a script's prompts and samples to token ids, and replies back to text."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from transformers import AutoTokenizer

from sayso.compat.classic.sampling import Ids
from sayso.compat.trlx.data.configs import TRLConfig
from sayso.errors import UsageError
from sayso.model.hub import reading
from sayso.model.tokenization import check_text

log = logging.getLogger("sayso")


@dataclass(frozen=True)
class Prompt:
    ids: Ids
    extra: Mapping[str, Any]  # the other keys of a prompt that was a dict


@dataclass(frozen=True)
class Reply:
    prompt: Prompt
    tokens: Ids  # as sampled, up to a stop sequence
    text: str


@dataclass(frozen=True)
class Example:
    """A sequence to learn from."""

    context: Ids
    tokens: Ids
    trained: list[bool]  # for each of `tokens`


class Texts:
    def __init__(self, config: TRLConfig, stop_sequences: Sequence[str]) -> None:
        settings = config.tokenizer
        with reading("tokenizer", settings.tokenizer_path):
            tokenizer = AutoTokenizer.from_pretrained(
                settings.tokenizer_path, **settings.tokenizer_extra_configs
            )
        if tokenizer.eos_token is None:
            raise UsageError(f"The tokenizer {settings.tokenizer_path!r} has no EOS token.")
        tokenizer.padding_side, tokenizer.truncation_side = settings.padding_side, settings.truncation_side
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        self.tokenizer = tokenizer
        self.start: int = tokenizer.eos_token_id if tokenizer.bos_token is None else tokenizer.bos_token_id
        self.seq2seq = config.model.model_arch_type == "seq2seq"
        self.seq_length = config.train.seq_length
        self.stop_sequences = stop_sequences

    def _ids(self, text: Any, where: str, limit: int | None = None, special: bool = False) -> Ids:
        if not isinstance(text, str):
            raise UsageError(f"{where} must be a string, not {text!r:.60}.")
        check_text(text)
        options = {"truncation": bool(limit), "max_length": limit, "verbose": False}
        return self.tokenizer(text, add_special_tokens=special, **options).input_ids

    def prompts(self, name: str, given: Sequence[Any], new_tokens: int) -> list[Prompt]:
        room = self.seq_length - new_tokens
        if room < 1:
            raise UsageError(
                f"train.seq_length ({self.seq_length}) must exceed max_new_tokens ({new_tokens})."
            )
        prompts: list[Prompt] = []
        for index, prompt in enumerate(given):
            extra = dict(prompt) if isinstance(prompt, Mapping) else {"prompt": prompt}
            ids = self._ids(
                extra.pop("prompt", None), f"{name}[{index}], or its 'prompt',", room, self.seq2seq
            )
            if prompts and extra.keys() != prompts[0].extra.keys():
                raise UsageError(
                    f"{name}[{index}] has the keys {[*extra]}, but the first has {[*prompts[0].extra]}."
                )
            prompts.append(Prompt(ids or [self.start], extra))
        return prompts

    def decode(self, ids: Ids) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True)

    def reply(self, prompt: Prompt, tokens: Ids, mark_end: bool) -> Reply:
        """Cut at the stop sequences. With `mark_end`, a reply that ended or was cut gains the EOS string."""
        text, ended = self.decode(tokens), tokens[-1] == self.tokenizer.eos_token_id
        was_cut = False
        for stop in self.stop_sequences:
            if stop in text:
                text, was_cut = text[: text.index(stop)].rstrip(), True
        if was_cut:
            ends = range(1, len(tokens) + 1)
            tokens = tokens[: next(end for end in ends if self.decode(tokens[:end]).startswith(text))]
        return Reply(prompt, tokens, text + self.tokenizer.eos_token * (mark_end and (ended or was_cut)))

    def columns(self, replies: Sequence[Reply]) -> dict[str, list[str]]:
        """The arguments that every callback gets."""
        prompts, outputs = (
            [self.decode(reply.prompt.ids) for reply in replies],
            [reply.text for reply in replies],
        )
        samples = [("<sep>" * self.seq2seq).join(pair) for pair in zip(prompts, outputs, strict=True)]
        return {"samples": samples, "prompts": prompts, "outputs": outputs}

    def plain(self, sample: str, where: str) -> Example:
        """Every token is learned but the first, which nothing predicts. No EOS is added."""
        if self.seq2seq:
            raise UsageError(
                f"{where}: a seq2seq model learns from [prompt, output] pairs, not from strings."
            )
        ids = self._ids(sample, where, self.seq_length)
        return Example(ids[:1], ids[1:], [True] * len(ids[1:]))

    def dialogue(self, sample: Any, where: str) -> Example:
        """A string, or prompts and outputs in turn. The outputs are learned, with a final EOS."""
        turns = (
            ["", sample] if isinstance(sample, str) else list(sample) if hasattr(sample, "__len__") else []
        )
        if not turns or len(turns) % 2 or (self.seq2seq and len(turns) > 2):
            pairs = "one [prompt, output] pair" if self.seq2seq else "prompts and outputs in turn"
            raise UsageError(f"{where} must be a string or a list of {pairs}, not {sample!r:.60}.")
        parts = [self._ids(turn, f"Each turn of {where}") for turn in turns]
        parts[0] = parts[0] or [self.start]
        if parts[-1][-1:] != [self.tokenizer.eos_token_id]:
            parts[-1].append(self.tokenizer.eos_token_id)
        marked = [(token, bool(turn % 2)) for turn, part in enumerate(parts) for token in part]
        marked = (
            marked[-self.seq_length :]
            if self.tokenizer.truncation_side == "left"
            else marked[: self.seq_length]
        )
        if marked[0][1]:  # truncation took the whole first prompt
            marked[0] = (self.start, False)
        ids, trained = [token for token, _ in marked], [is_output for _, is_output in marked]
        first = [*trained, True].index(True)
        return Example(ids[:first], ids[first:], trained[first:])

    def learnable(self, examples: Sequence[Example]) -> list[int]:
        """The positions of the examples that have a token to learn."""
        kept = [index for index, example in enumerate(examples) if example.tokens]
        cause = f"have no token to learn within train.seq_length={self.seq_length}"
        if not kept:
            raise UsageError(f"The samples {cause}.")
        if len(kept) < len(examples):
            log.warning(
                "%d of %d samples %s, and are left out.", len(examples) - len(kept), len(examples), cause
            )
        return kept
