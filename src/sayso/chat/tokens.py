"""Between text and ids in the middle of a text, where SentencePiece must neither add a space nor drop one."""

import bisect
from collections.abc import Sequence
from functools import cached_property
from typing import Any

Ids = tuple[int, ...]

_REACH = 100  # characters; no token looks further back


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """The length of the start that two sequences share."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))


class Speller:
    """Tokenises and spells out pieces of a longer text. It never adds or hides a special token."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._pieces: dict[int, str] = {}

    def encode(self, text: str) -> Ids:
        """The ids of a text's start."""
        return tuple(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def encode_after(self, before: str, text: str) -> Ids:
        """The ids of `text` where it follows `before`, whose own ids stay as they are."""
        # Where a token would span the two, a stand-in for `before` keeps them apart.
        for anchor in (before[-_REACH:], "\n", "0") if before and text else ():
            own, both = self.encode(anchor), self.encode(anchor + text)
            if both[: len(own)] == own and own[-1:] != (self.tokenizer.unk_token_id,):
                return both[len(own) :]
        return self.encode(text)

    def split(self, context: str, reply: str) -> tuple[Ids, Ids]:
        """The ids of the two as one text, divided where the reply begins. It gets a token that spans both."""
        both = self.encode(context + reply)
        start = shared_length(self.encode(context.rstrip(" ")), both)
        return both[:start], both[start:]

    def decode(self, ids: Sequence[int]) -> str:
        """The text of ids that start a text."""
        return self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False)

    def spell(self, ids: Sequence[int]) -> str:
        """The text of ids that follow others."""
        anchor, text = self._anchor
        return self.decode([*anchor, *ids])[len(text) :]

    def piece(self, token: int) -> str:
        """The text of one token that follows others."""
        if token not in self._pieces:
            self._pieces[token] = self.spell([token])
        return self._pieces[token]

    def pieces(self, ids: Sequence[int]) -> tuple[str, ...]:
        """The text of each token. A character that takes several tokens goes to the last of them."""
        pieces, start = [self.piece(token) for token in ids], 0
        for end, token in enumerate(ids, 1):
            start = max(start, end - 8) if "\ufffd" in self.piece(token) else end
            if start < end and not (text := self.spell(ids[start:end])).endswith("\ufffd"):
                pieces[start:end], start = [""] * (end - start - 1) + [text], end
        return tuple(pieces)

    def find_end(self, ids: Ids, text: str) -> tuple[Ids, int, int]:
        """The last ids that the end of `text` spells, as many as it does, with their start and end in it.

        Whitespace at the end of either may differ, since templates trim it.
        """
        whole = self.spell(ids)
        if whole[len(whole.rstrip()) :] != text[len(text.rstrip()) :]:
            while ids and self.piece(ids[-1])[-1:].isspace():
                ids = ids[:-1]
            text = text.rstrip().removesuffix(whole.rstrip()[len(self.spell(ids)) :])
        shared = shared_length(self.spell(ids)[::-1], text[::-1])
        first = bisect.bisect_left(range(len(ids)), True, key=lambda at: len(self.spell(ids[at:])) <= shared)
        while not text.endswith(self.spell(ids[first:])):  # it starts inside a character
            first += 1
        return ids[first:], len(text) - len(self.spell(ids[first:])), len(text)

    @cached_property
    def added(self) -> dict[int, Any]:
        """The tokens that were added to the vocabulary whole, by id, less those that are whitespace."""
        return {
            at: token for at, token in self.tokenizer.added_tokens_decoder.items() if token.content.strip()
        }

    @cached_property
    def _anchor(self) -> tuple[Ids, str]:
        ids = self.encode("a")
        return ids, self.decode(ids)
