"""Checks a call's arguments before any process works on them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from sayso.compat.classic.checks import refuse_unknown
from sayso.compat.lamorel.plugins import SCORE
from sayso.errors import UsageError

Text = str | Sequence[int]


@dataclass(frozen=True)
class Options:
    """The keywords that scoring consumes. v0.2 knows only the first two."""

    require_grad: bool = False
    minibatch_size: int | None = None
    peft_adapter: str | None = None
    add_eos_on_candidates: bool = False
    pad_contexts: bool = True
    forced_context_len: int | None = None
    forced_sequence_len: int | None = None
    return_logprobs: bool = True
    for_heads: Mapping[str, Any] = field(default_factory=dict)


def read_options(keys: Sequence[str], heads: Collection[str], given: Mapping[str, Any], v3: bool) -> Options:
    """Check the keys, and part the keywords that scoring knows from those that go to the heads."""
    if isinstance(keys, str):
        raise UsageError(f"The keys must be a list, such as [{keys!r}].")
    for key in keys:
        if key != SCORE and key not in heads:
            raise UsageError(f"There is no head {key!r}. The heads are {[SCORE, *heads]}.")
    known = [each.name for each in fields(Options)][: -1 if v3 else 2]
    if set(keys) <= {SCORE}:
        refuse_unknown(given, known, "A call without a custom head")
    own: dict[str, Any] = {"return_logprobs": not v3} | {
        name: value for name, value in given.items() if name in known
    }
    for name in ("minibatch_size", "forced_context_len", "forced_sequence_len"):
        size = own.get(name)
        if size is not None and not (hasattr(size, "__index__") and size >= 1):
            raise UsageError(f"{name} must be a whole number, 1 or more, not {size!r}.")
    return Options(**own, for_heads={name: value for name, value in given.items() if name not in known})


def read_contexts(contexts: Any) -> list[Text]:
    if isinstance(contexts, str) or not hasattr(contexts, "__len__"):
        raise UsageError(f"contexts must be a list, such as [{contexts!r:.60}].")
    texts = [_text(context) for context in contexts]
    for index, text in enumerate(texts):
        if not len(text):
            raise UsageError(
                f"Context {index} is empty. The model needs at least one token to continue from."
            )
    return texts


def read_candidates(candidates: Any, count: int, keys: Sequence[str]) -> list[list[Text]]:
    """The candidates of each of `count` contexts. A context without any gets one empty candidate."""
    if candidates is None or not len(candidates):
        return [[""] for _ in range(count)]
    if SCORE not in keys and len(candidates) == count:  # Lamorel's examples pass bare strings to read a value
        candidates = [[own] if isinstance(own, str) else own for own in candidates]
    if any(isinstance(own, str) for own in candidates):
        raise UsageError(
            "candidates must hold one list for each context, such as [['left', 'right'], ['left', 'right']] "
            f"for two contexts, not {candidates!r:.80}."
        )
    if len(candidates) != count:
        raise UsageError(f"There are {count} contexts but {len(candidates)} lists of candidates.")
    return [[""] if own is None or not len(own) else [_text(each) for each in own] for own in candidates]


def _text(given: Any) -> Text:
    plain = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(plain, str | list | tuple):
        raise UsageError(f"Expected a string or a list of token ids, not {given!r:.80}.")
    return plain
