"""`Caller`, through which a script scores, generates and updates."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import torch.distributed as dist

from sayso.compat.classic.checks import refuse_unknown
from sayso.compat.lamorel.calls import read_candidates, read_contexts, read_options
from sayso.compat.lamorel.data_parallel import divide, join_rows, servers_of, shares
from sayso.compat.lamorel.plugins import SCORE, Plugins, lamorel_logger
from sayso.compat.lamorel.rpc import Request, form_groups, pack, receive, send
from sayso.compat.lamorel.settings import TIMEOUT, UNNAMED, Settings, SettingsV3, model_ranks, read_settings
from sayso.compat.names import refuse_overrides
from sayso.distributed.failure import Failure, root_cause
from sayso.errors import UsageError

callers: list["Caller"] = []  # at most one; the launcher closes it if the script does not


class Caller:
    """In an RL process, a client of the models. In an LLM process the constructor serves, and then exits.

    In v0.3 the updater, heads and initializer are dicts by model name, and every call takes `llm_to_call`.
    """

    def __init__(
        self,
        config: Any,
        custom_updater: Any = None,
        custom_module_functions: Any = None,
        custom_model_initializer: Any = None,
        custom_updater_class: type | None = None,  # Lamorel's first form, which GLAM's evaluation kept
    ) -> None:
        if custom_updater_class is not None:
            if custom_updater is not None:
                raise UsageError("Pass either custom_updater or custom_updater_class.")
            custom_updater = custom_updater_class()
        refuse_overrides(self)
        settings = read_settings(config)
        settings.apply_log_level()
        self._plugins = _by_model(settings, custom_updater, custom_module_functions, custom_model_initializer)
        if callers:
            raise UsageError("A run has one Caller, since its LLM processes stay inside the first.")
        groups = form_groups(settings)
        if groups.model is not None:
            from sayso.compat.lamorel.server import serve  # an RL process needs no transformers

            serve(settings, groups, self._plugins[groups.model])
            raise SystemExit(0)
        self._v3 = isinstance(settings, SettingsV3)
        self._timeout = settings.timeout
        self._rl_group = groups.rl
        clients = settings.distributed_setup_args.n_rl_processes
        self._servers = {
            name: servers_of(dist.get_rank(), clients, ranks) for name, ranks in model_ranks(settings).items()
        }
        for rank in chain(*self._servers.values()):
            receive(rank, max(self._timeout, TIMEOUT))  # it may have to download its model first
        callers.append(self)

    @cached_property
    def accelerator(self) -> Any:
        """The script's Accelerator, as in v0.2. sayso itself needs none."""
        from accelerate import Accelerator

        return Accelerator()

    def score(
        self, contexts: Any, candidates: Any = None, additional_module_function_keys: Any = (), **kwargs: Any
    ) -> list[Any]:
        """For each context, its candidates' summed log-probabilities; with more keys, a dict of results."""
        more = additional_module_function_keys or ()
        keys = more if isinstance(more, str) else [SCORE, *more]  # a bare string is refused below
        # As in Lamorel, a subclass's `custom_module_fns` has no part in a score.
        results = Caller.custom_module_fns(self, keys, contexts, candidates, **kwargs)
        return results if more else [result[SCORE] for result in results]

    def custom_module_fns(
        self, module_function_keys: Sequence[str], contexts: Any, candidates: Any = None, **kwargs: Any
    ) -> list[dict[str, Any]]:
        """For each context, each head's result, with an entry for each candidate."""
        name = self._model(kwargs)
        read_options(module_function_keys, self._plugins[name].heads, kwargs, self._v3)
        contexts = read_contexts(contexts)
        candidates = read_candidates(candidates, len(contexts), module_function_keys)
        portions = divide([len(own) for own in candidates], len(self._servers[name]))
        jobs = [
            {
                **({"pad_contexts": True} if self._v3 else {}),
                **kwargs,
                "module_function_keys": list(module_function_keys),
                "contexts": [contexts[index] for index, _ in own],
                "candidates": [candidates[index][part] for index, part in own],
            }
            for own in portions
        ]
        pieces: list[list[Any]] = [[] for _ in contexts]
        for own, results in zip(portions, self._ask(name, "heads", jobs), strict=True):
            for (index, _), result in zip(own, results, strict=True):
                pieces[index].append(result)
        return [join_rows(own) for own in pieces]

    def generate(self, contexts: Any, return_logprobs: bool = False, **kwargs: Any) -> list[list[dict]]:
        """For each context, a dict for each sequence. `kwargs` go to transformers' generate."""
        name = self._model(kwargs)
        contexts = read_contexts(contexts)
        jobs = [
            {**kwargs, "contexts": contexts[own.start : own.stop], "return_logprobs": return_logprobs}
            for own in self._shares(name, contexts)
        ]
        return [result for results in self._ask(name, "generate", jobs) for result in results]

    def update(self, contexts: Any, candidates: Any = None, **kwargs: Any) -> list[Any]:
        """Run `perform_update` in each LLM process, on its share, and return their results.

        The arguments are not checked, since scripts also send commands such as "save" this way.
        """
        name = self._model(kwargs)
        if self._plugins[name].updater is None:
            lamorel_logger.warning("update() does nothing, since the Caller was given no updater.")
            return [None]
        jobs = []
        for share in self._shares(name, contexts):
            own = None if candidates is None else list(candidates[share.start : share.stop])
            ids = {"contexts": list(share), "candidates": _positions(own, share)} if self._v3 else list(share)
            texts = list(contexts[share.start : share.stop])
            jobs.append({**kwargs, "contexts": texts, "candidates": own, "_current_batch_ids": ids})
        results = self._ask(name, "update", jobs)
        return results if len(contexts) else []

    def close(self, llm_to_call: str | None = None) -> None:
        """Stop the processes of one model, or of all."""
        if llm_to_call is not None:
            refuse_unknown([llm_to_call], self._plugins, "llm_to_call")
        for name in list(self._servers) if llm_to_call is None else [llm_to_call]:
            for rank in self._servers.pop(name, []):
                send(pack(Request("close")), rank, self._timeout)

    def get_rl_dist_group(self) -> Any:
        """The process group of the RL processes."""
        return self._rl_group

    def _model(self, kwargs: dict[str, Any]) -> str:
        """Take the name of the model that a call is for out of `kwargs`, and check it."""
        name = kwargs.pop("llm_to_call", None) if self._v3 else None
        if name is None and len(self._plugins) > 1:
            raise UsageError(f"There are several models, so pass llm_to_call: one of {list(self._plugins)}.")
        name = next(iter(self._plugins)) if name is None else name
        refuse_unknown([name], self._plugins, "llm_to_call")
        if name not in self._servers:
            raise UsageError(
                "The model's processes have stopped: it was closed, or an earlier call broke off."
            )
        return name

    def _shares(self, name: str, contexts: Any) -> list[range]:
        return shares(len(contexts), len(self._servers[name]))

    def _ask(self, name: str, kind: Any, jobs: list[dict[str, Any]]) -> list[Any]:
        """Send a job to each of the model's processes, even an empty one, and return their answers."""
        packed = [pack(Request(kind, job)) for job in jobs]
        ranks = self._servers.pop(name)  # if the exchange breaks off, later answers would be out of step
        for rank, request in zip(ranks, packed, strict=True):
            send(request, rank, self._timeout)
        answers = [receive(rank, self._timeout) for rank in ranks]
        self._servers[name] = ranks
        if failures := [answer for answer in answers if isinstance(answer, Failure)]:
            raise root_cause(failures).error()
        return answers


def _positions(candidates: list[Any] | None, share: range) -> list[list[int] | None]:
    """The `candidates` entry of v0.3's `_current_batch_ids`."""
    if candidates is None:
        return [None] * len(share)
    return [list(range(len(own))) if hasattr(own, "__len__") else None for own in candidates]


def _by_model(settings: Settings, updater: Any, heads: Any, initializer: Any) -> dict[str, Plugins]:
    """Check the Caller's arguments, and sort them by the name of their model."""
    if not any(settings.replicas.values()):
        raise UsageError("A Caller needs an LLM process, and lamorel_args.distributed_setup_args has none.")
    if not isinstance(settings, SettingsV3):
        return {UNNAMED: Plugins(updater, heads or {}, initializer)}
    given = {
        "custom_updater": updater,
        "custom_module_functions": heads,
        "custom_model_initializer": initializer,
    }
    for argument, by_name in given.items():
        if by_name and not (isinstance(by_name, Mapping) and set(by_name) <= set(settings.llm_configs)):
            raise UsageError(
                f"With a v0.3 config, {argument} is a dict whose keys are among the models' names, "
                f"{list(settings.llm_configs)}. It is {by_name!r:.80}."
            )
    updater, heads, initializer = (by_name or {} for by_name in given.values())
    return {
        name: Plugins(updater.get(name), heads.get(name) or {}, initializer.get(name))
        for name in settings.replicas
    }
