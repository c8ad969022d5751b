"""Reading text without a tokenizer."""

import re
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

VOCABULARY = 8000


def word_ids(text: str) -> list[int]:
    """Words and signs are hashed, so that any text can be read and no vocabulary needs storing."""
    words = re.findall(r"\w+|\S", text.casefold()) or [""]
    return [zlib.crc32(word.encode()) % VOCABULARY for word in words]


def read(texts: Sequence[str], embedding: nn.Embedding, gru: nn.GRU) -> Tensor:
    """The GRU's output at each text's last word, [N, H]. A repeated text is read once."""
    places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
    rows = [torch.tensor(word_ids(text)) for text in places]
    outputs, _ = gru(embedding(pad_sequence(rows)))
    last = outputs[[len(row) - 1 for row in rows], range(len(rows))]
    # Unlike indexing, its gradient adds up in the same order on any number of threads.
    return last.index_select(0, torch.tensor([places[text] for text in texts]))
