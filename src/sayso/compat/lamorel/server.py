"""An LLM process: it loads its model, and answers its RL processes until they close it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from sayso.compat.lamorel.building import build_wrapper
from sayso.compat.lamorel.copies import Synchronised
from sayso.compat.lamorel.generation import generate
from sayso.compat.lamorel.links import FOR_EVER, Groups, Raised, Request, pack, receive, send
from sayso.compat.lamorel.plugins import Plugins, lamorel_logger
from sayso.compat.lamorel.settings import Housekeeping, ModelV2, Settings, model_ranks
from sayso.compat.lamorel.shares import servers_of
from sayso.compat.lamorel.wrapper import Wrapper
from sayso.distributed.failure import broke_exchange

Update = dict[str, Any]  # the arguments of perform_update


def serve(settings: Settings, groups: Groups, plugins: Plugins) -> None:
    assert groups.model is not None
    count, ranks = settings.distributed_setup_args.n_rl_processes, model_ranks(settings)[groups.model]
    clients = [client for client in range(count) if dist.get_rank() in servers_of(client, count, ranks)]
    wrapper, module = build_wrapper(settings, groups, plugins)
    synchronised = Synchronised(module, groups.copies)
    if plugins.updater is not None:
        plugins.updater.set_llm_module(synchronised)
    model, layout = wrapper.settings, wrapper.policy.layout
    lamorel_logger.info(
        "Rank %d serves %s on %s (layout %s).", dist.get_rank(), model.model_path, wrapper.device, layout
    )
    housekeeping = model.parallelism if isinstance(model, ModelV2) else model
    Server(wrapper, synchronised, plugins.updater, clients, housekeeping).run()


class Server:
    def __init__(
        self,
        wrapper: Wrapper,
        module: Synchronised,
        updater: Any,
        clients: list[int],
        housekeeping: Housekeeping,
    ) -> None:
        self.wrapper = wrapper
        self.module = module
        self.updater = updater
        self.clients = clients
        self.housekeeping = housekeeping

    def run(self) -> None:
        for client in self.clients:
            send(pack(None), client, FOR_EVER)  # ready
        while updates := self._serve_until_updates():
            self._update_together(updates)

    def _serve_until_updates(self) -> list[tuple[int, Update]]:
        """Answers the clients in turn, until each has closed or asks for an update."""
        updates: dict[int, Update] = {}
        while waiting := [client for client in self.clients if client not in updates]:
            for client in waiting:
                request: Request = receive(client, FOR_EVER)
                if request.kind == "close":
                    self.clients.remove(client)
                elif request.kind == "update":
                    updates[client] = request.arguments
                else:
                    work = self._heads if request.kind == "heads" else partial(generate, self.wrapper)
                    send(self._attempt(partial(work, **request.arguments)), client, FOR_EVER)
        return sorted(updates.items())

    def _heads(self, **arguments: Any) -> Any:
        results = self.module.module(arguments.pop("module_function_keys"), **arguments)
        # A copy, since pickling a view would send all of the tensor behind it.
        return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), results)

    def _update_together(self, updates: list[tuple[int, Update]]) -> None:
        """All copies take the same number of turns, whatever the number of their clients."""
        group = self.module.group
        sizes = group.gather([len(update["contexts"]) for _, update in updates])
        for turn in range(max(map(len, sizes))):
            client, update = updates[turn] if turn < len(updates) else (None, {"contexts": []})
            counts = [own[turn] if turn < len(own) else 0 for own in sizes]
            if any(counts) and not all(counts):
                update = self._own_or_borrowed(client, update)
            weight = counts[group.rank] / sum(counts) if any(counts) else None
            answer = pack(None) if weight is None else self._attempt(partial(self._update, update, weight))
            if client is not None:
                send(answer, client, FOR_EVER)

    def _own_or_borrowed(self, client: int | None, update: Update) -> Update:
        """A copy with no share repeats another's at no weight, to keep the script's optimiser in step."""
        group = self.module.group
        busy = [pair for pair in group.gather((client, update)) if pair[1]["contexts"]]
        choices = [other for owner, other in busy if owner == client] or [other for _, other in busy]
        return update if update["contexts"] else choices[group.rank % len(choices)]

    def _update(self, update: Update, weight: float) -> Any:
        with self.module.gradients(weight):
            return self.updater.perform_update(**update)

    def _attempt(self, work: Callable[[], Any]) -> bytes:
        try:
            return pack(work())
        except Exception as error:
            if broke_exchange(error):
                raise
            return pack(Raised.of(error))
        finally:
            self._tidy_gpus()

    def _tidy_gpus(self) -> None:
        if self.housekeeping.synchronize_gpus_after_scoring:
            for gpu in self.wrapper.gpus:
                torch.cuda.synchronize(gpu)
        if self.housekeeping.empty_cuda_cache_after_scoring and self.wrapper.gpus:
            torch.cuda.empty_cache()
