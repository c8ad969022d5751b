"""An LLM process: it loads its model, and answers its RL processes until they close it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from sayso.compat.lamorel.building import build_wrapper
from sayso.compat.lamorel.data_parallel import Synchronised, servers_of
from sayso.compat.lamorel.plugins import Plugins, lamorel_logger
from sayso.compat.lamorel.rpc import NO_TIMEOUT, Groups, Request, pack, receive, send
from sayso.compat.lamorel.settings import GpuCleanup, ModelV2, Settings, model_ranks
from sayso.compat.lamorel.wrapper import Wrapper
from sayso.distributed.failure import Failure, broke_exchange

Update = dict[str, Any]  # the arguments of perform_update


def serve(settings: Settings, groups: Groups, plugins: Plugins) -> None:
    """Load this process's model, and answer calls until every client has closed."""
    assert groups.model is not None
    count, ranks = settings.distributed_setup_args.n_rl_processes, model_ranks(settings)[groups.model]
    clients = [client for client in range(count) if dist.get_rank() in servers_of(client, count, ranks)]
    wrapper, module = build_wrapper(settings, groups, plugins)
    synchronised = Synchronised(module, groups.replicas)
    if plugins.updater is not None:
        plugins.updater.set_llm_module(synchronised)
    model, layout = wrapper.settings, wrapper.lm.layout
    lamorel_logger.info(
        "Rank %d serves %s on %s (layout %s).", dist.get_rank(), model.model_path, wrapper.device, layout
    )
    cleanup = model.parallelism if isinstance(model, ModelV2) else model
    Server(wrapper, synchronised, plugins.updater, clients, cleanup).run()


@dataclass
class Server:
    """Answers each RL process on its own, but takes updates together with the other replicas."""

    wrapper: Wrapper
    module: Synchronised
    updater: Any
    clients: list[int]  # the ranks of the RL processes that have not closed
    cleanup: GpuCleanup

    def run(self) -> None:
        for client in self.clients:
            send(pack(None), client, NO_TIMEOUT)  # ready
        while updates := self._serve_until_updates():
            self._update_together(updates)

    def _serve_until_updates(self) -> list[tuple[int, Update]]:
        """Answer the clients in turn, until each has closed or asks for an update."""
        updates: dict[int, Update] = {}
        while waiting := [client for client in self.clients if client not in updates]:
            for client in waiting:
                request: Request = receive(client, NO_TIMEOUT)
                if request.kind == "close":
                    self.clients.remove(client)
                elif request.kind == "update":
                    updates[client] = request.arguments
                else:
                    work = self._heads if request.kind == "heads" else self._generate
                    send(self._attempt(partial(work, **request.arguments)), client, NO_TIMEOUT)
        return sorted(updates.items())

    def _heads(self, **arguments: Any) -> Any:
        results = self.module.module(arguments.pop("module_function_keys"), **arguments)
        # A copy, since pickling a view would send all of the tensor behind it.
        return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), results)

    def _generate(self, **arguments: Any) -> Any:
        return getattr(self.module.module, "generate", self.wrapper.generate)(**arguments)

    def _update_together(self, updates: list[tuple[int, Update]]) -> None:
        """Run the clients' updates. All replicas take the same number of turns, however many they serve."""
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
                send(answer, client, NO_TIMEOUT)

    def _own_or_borrowed(self, client: int | None, update: Update) -> Update:
        """A replica without contexts repeats another's with weight zero, so its optimiser stays in step."""
        group = self.module.group
        busy = [pair for pair in group.gather((client, update)) if pair[1]["contexts"]]
        choices = [other for owner, other in busy if owner == client] or [other for _, other in busy]
        return update if update["contexts"] else choices[group.rank % len(choices)]

    def _update(self, update: Update, weight: float) -> Any:
        with self.module.updating(weight):
            return self.updater.perform_update(**update)

    def _attempt(self, work: Callable[[], Any]) -> bytes:
        """The pickled result of `work`, or its pickled failure."""
        try:
            return pack(work())
        except Exception as error:
            if broke_exchange(error):
                raise
            return pack(Failure.of(error, f"The LLM process of rank {dist.get_rank()}").with_original(error))
        finally:
            self._clean_up_gpus()

    def _clean_up_gpus(self) -> None:
        if self.cleanup.synchronize_gpus_after_scoring:
            for gpu in self.wrapper.gpus:
                torch.cuda.synchronize(gpu)
        if self.cleanup.empty_cuda_cache_after_scoring and self.wrapper.gpus:
            torch.cuda.empty_cache()
