"""A model with its heads, in the shape that initializers, updaters and checkpoints know."""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from sayso.compat.classic.sampling import generate
from sayso.compat.hf_generate import Generated
from sayso.compat.lamorel.calls import Options, Text, read_candidates, read_contexts, read_options
from sayso.compat.lamorel.checkpoints import modernise_in_place
from sayso.compat.lamorel.data_parallel import join_rows
from sayso.compat.lamorel.lazy import LazyTensor
from sayso.compat.lamorel.plugins import SCORE, BaseModuleFunction
from sayso.compat.lamorel.rows import Minibatch, Rows
from sayso.compat.lamorel.settings import ModelV2, ModelV3
from sayso.compat.lamorel.shared_forward import Sharing, forward_passes, probe_sharing
from sayso.errors import UsageError
from sayso.model import LanguageModel, load
from sayso.model.types import Encoded, Ids


class Wrapper(nn.Module):
    """Scores, generates and runs heads, in an LLM process.

    Its two submodules and their order are those of Lamorel's checkpoints, so it must get no third.
    """

    def __init__(
        self, model: Any, tokenizer: Any, settings: ModelV2 | ModelV3, gpus: Sequence[int] = ()
    ) -> None:
        super().__init__()
        self._LLM_model = model
        self._module_functions = nn.ModuleDict({SCORE: BaseModuleFunction()})
        self._LLM_tokenizer = tokenizer
        self.settings = settings
        self.gpus = list(gpus)
        self.device = gpus[0] if gpus else "cpu"
        self.pad_token = _pad_token(tokenizer, settings)
        self._loaded: tuple[list[nn.Module], LanguageModel] | None = None
        self._sharing: Sharing | None = None
        self.register_load_state_dict_pre_hook(modernise_in_place)

    def get_model_config(self) -> Any:
        return self._LLM_model.config

    def register_module_functions(self, module_functions: Mapping[str, nn.Module]) -> None:
        self._module_functions = nn.ModuleDict({SCORE: BaseModuleFunction(), **module_functions})

    @property
    def is_half(self) -> bool:
        return any(p.dtype in (torch.float16, torch.bfloat16) for p in self._LLM_model.parameters())

    @property
    def lm(self) -> LanguageModel:
        """The model as a `LanguageModel`. It is built anew when a script replaces or adapts the model."""
        parts = list(self._LLM_model.modules())
        if self._loaded is None or self._loaded[0] != parts:
            model = self._LLM_model
            device = "cpu" if all(p.is_cpu for p in model.parameters()) else "auto"  # either way, it stays
            precision = "bfloat16" if self.is_half else "float32"
            lm = load(model, precision=precision, device=device, tokenizer=self._LLM_tokenizer)
            has_heads = not all(map(self._is_built_in, self._module_functions))
            self._loaded, self._sharing = (parts, lm), probe_sharing(lm) if has_heads else None
        return self._loaded[1]

    def forward(
        self, module_function_keys: Sequence[str], contexts: Any, candidates: Any = None, **kwargs: Any
    ) -> list[dict[str, Any]]:
        """As `Caller.custom_module_fns`, in this process."""
        v3 = isinstance(self.settings, ModelV3)
        heads = [key for key in self._module_functions if key != SCORE]
        options = read_options(
            module_function_keys, heads, ({"pad_contexts": False} if v3 else {}) | kwargs, v3
        )
        contexts = read_contexts(contexts)
        return self._compute(
            module_function_keys,
            contexts,
            read_candidates(candidates, len(contexts), module_function_keys),
            options,
        )

    def _compute(
        self, keys: Sequence[str], contexts: list[Text], candidates: list[list[Text]], options: Options
    ) -> list[dict[str, Any]]:
        self._set_adapter(options.peft_adapter)
        if not contexts or not len(keys):
            return [{} for _ in contexts]
        lm = self.lm
        own_ids = [[self._ids(candidate) for candidate in own] for own in candidates]
        batch = lm.token_rules.encode_batch(
            self._context_ids(contexts), own_ids, options.add_eos_on_candidates
        )
        with torch.set_grad_enabled(bool(options.require_grad) and torch.is_grad_enabled()):
            if torch.is_grad_enabled():
                self._refuse_inference_adapter()
            if all(map(self._is_built_in, keys)):
                scores = lm.forward([ids for ids, _ in batch], [own for _, own in batch]).scores
                results = [{SCORE: own.to("cpu", copy=True)} for own in scores]  # scripts divide in place
            else:
                results = self._run_heads(lm, keys, batch, options)
            if any(map(self._is_built_in, keys)) and not options.return_logprobs:
                results = [result | {SCORE: result[SCORE].exp()} for result in results]
        return results

    def _is_built_in(self, key: str) -> bool:
        """Whether this is the built-in score. An initializer may have put its own head under that key."""
        return key == SCORE and type(self._module_functions[SCORE]) is BaseModuleFunction

    def generate(self, contexts: Any, return_logprobs: bool = False, **options: Any) -> list[list[dict]]:
        """As `Caller.generate`, in this process."""
        if isinstance(self.settings, ModelV3):
            self._set_adapter(options.pop("peft_adapter", None))
        lm = self.lm
        prompts = [
            lm.token_rules.encode(ids, room=1)[0] for ids in self._context_ids(read_contexts(contexts))
        ]
        results = generate(lm, prompts, options, self.settings.minibatch_size)
        return [[self._as_dict(generated, return_logprobs) for generated in own] for own in results]

    def _as_dict(self, generated: Generated, return_logprobs: bool) -> dict[str, Any]:
        tokens, logprobs, beam_score = generated
        values = {"tokens_logprob": logprobs, "text_logprob": logprobs.sum()}
        if not return_logprobs:
            values = {"tokens_probability": logprobs.exp(), "text_probability": logprobs.sum().exp()}
        if beam_score is not None:
            values["beam_score"] = beam_score
        text = self._LLM_tokenizer.decode(tokens, skip_special_tokens=True)
        return {"text": text, "tokens": tokens} | {key: value.numpy() for key, value in values.items()}

    def _set_adapter(self, adapter: str | None) -> None:
        if adapter is None:
            return
        known = list(getattr(self._LLM_model, "peft_config", ()))
        if adapter not in known:
            raise UsageError(f"peft_adapter is {adapter!r}, but the model's adapters are {known}.")
        self._LLM_model.set_adapter(adapter)

    def _refuse_inference_adapter(self) -> None:
        """Refuse a gradient through an adapter that was loaded for inference: only heads would train."""
        adapters = getattr(self._LLM_model, "peft_config", {})
        for_inference = adapters and all(config.inference_mode for config in adapters.values())
        if for_inference and not any(weight.requires_grad for weight in self._LLM_model.parameters()):
            raise UsageError(
                f"The call has require_grad=True, but the adapter {next(iter(adapters))!r} was loaded for "
                "inference, so no weight of the model can train. Load it with is_trainable=True. To train "
                "only your heads, do that and then call requires_grad_(False) on the model."
            )

    def _context_ids(self, contexts: Sequence[Text]) -> list[Ids]:
        known = {context: self._ids(context) for context in {c for c in contexts if isinstance(c, str)}}
        for context, ids in known.items():
            if not ids:
                raise UsageError(f"The context {context!r} is empty once tokenised. The model needs a token.")
        return [known[context] if isinstance(context, str) else self._ids(context) for context in contexts]

    def _ids(self, text: Text) -> Ids:
        """Tokenise as Lamorel does. sayso's own rule would move a context's trailing spaces."""
        if not isinstance(text, str):
            return tuple(text)
        return tuple(self._LLM_tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def _run_heads(
        self, lm: LanguageModel, keys: Sequence[str], batch: list[Encoded], options: Options
    ) -> list[dict[str, Any]]:
        rows = Rows(
            batch, options, self.pad_token, not lm.is_encoder_decoder, self.settings.pre_encode_inputs
        )
        size = int(options.minibatch_size or self.settings.minibatch_size)
        by_context = any(_takes_one_context(self._module_functions[key]) for key in keys)
        minibatches, pieces = rows.minibatches(size, by_context), defaultdict(list)
        for minibatch, outputs, head_inputs in forward_passes(lm, rows, minibatches, self._sharing, keys):
            arguments = {"minibatch": head_inputs, **options.for_heads}
            results = {key: self._head(key, outputs, rows, minibatch, arguments) for key in keys}
            del outputs, head_inputs, arguments  # the logits are large, and the next pass makes more
            for owner, piece in _by_context(results, minibatch.owners):
                pieces[owner].append(piece)
        return [join_rows(pieces[owner]) for owner in range(len(batch))]

    def _head(
        self, key: str, outputs: Any, rows: Rows, minibatch: Minibatch, arguments: dict[str, Any]
    ) -> Any:
        if self._is_built_in(key):
            return minibatch.scores(outputs["logits"])
        head, more = self._module_functions[key], dict[str, Any]()
        if _takes_one_context(head):
            more["tokenized_context"] = rows.whole[minibatch.owners[0]].as_dict()
        else:
            more["tokenized_contexts"] = [context.as_dict() for context in minibatch.contexts]
        if isinstance(self.settings, ModelV3):
            more["current_minibatch_ids"] = list(minibatch.numbers)
        result = head(outputs, **arguments, **more)
        result = tree_map_only(LazyTensor, LazyTensor.computed, result)
        for part in result.values() if isinstance(result, Mapping) else [result]:
            if not isinstance(part, Tensor) or part.shape[:1] != (len(minibatch.numbers),):
                got = f"shape {list(part.shape)}" if isinstance(part, Tensor) else f"a {type(part).__name__}"
                raise UsageError(
                    f"The head {key!r} must return a tensor with an entry for each of the minibatch's "
                    f"{len(minibatch.numbers)} rows, not {got}."
                )
        return result


def _takes_one_context(head: nn.Module) -> bool:
    """Whether the head was written for Lamorel's first version, which showed it one whole context."""
    return "tokenized_context" in inspect.signature(head.forward).parameters


def _by_context(results: Mapping[str, Any], owners: Sequence[int]) -> Iterator[tuple[int, Any]]:
    """Cut a minibatch's results into the rows of each context."""

    def cut(value: Any, rows: slice) -> Any:
        return (
            value[rows]
            if isinstance(value, Tensor)
            else {key: cut(part, rows) for key, part in value.items()}
        )

    start = 0
    for owner, run in groupby(owners):
        stop = start + len(list(run))
        yield owner, cut(results, slice(start, stop))
        start = stop


def _pad_token(tokenizer: Any, settings: ModelV2 | ModelV3) -> int:
    if isinstance(settings, ModelV2):
        return 0  # scripts' heads find the padding by comparing with 0
    choices = (tokenizer.pad_token_id, settings.pad_token_id, tokenizer.eos_token_id, 0)
    return next(choice for choice in choices if choice is not None)
