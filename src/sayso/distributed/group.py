"""The workers of one run, as each of them sees the rest."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from sayso.distributed.failure import broke_exchange
from sayso.distributed.ranks import RankInfo, find_rank_info, launched
from sayso.errors import UsageError

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from sayso.distributed.watchdog import Watchdog

__all__ = ["TIMEOUT", "Group", "join", "launched"]

T = TypeVar("T")
Devices = str | int | list[Any]
TIMEOUT = 600.0
_joined: list["Group"] = []


class Group:
    """Every worker must make the same calls in the same order."""

    def __init__(self, place: RankInfo, cpu_group: "ProcessGroup | None", watch: "Watchdog | None") -> None:
        self.rank, self.size, self.is_main = place.rank, place.size, place.rank == 0
        self.place = place
        self.cpu_group = cpu_group  # gloo, for objects and CPU tensors
        self.gpu_group: ProcessGroup | None = None  # the default group, unless the team is a part of it
        self._watch = watch

    @classmethod
    def alone(cls) -> "Group":
        return cls(RankInfo(), None, None)

    def gather(self, obj: T) -> list[T]:
        """Every worker's object, by rank, on every worker."""
        if self.size == 1:
            return [obj]
        import torch.distributed as dist

        gathered: list[Any] = [None] * self.size
        with self.exchange():
            dist.all_gather_object(gathered, obj, self.cpu_group)
        return gathered

    def barrier(self) -> None:
        """Wait until every worker has come this far."""
        if self.size > 1:
            import torch.distributed as dist

            with self.exchange():
                dist.barrier(self.cpu_group)

    def broadcast(self, obj: T, source: int = 0) -> T:
        """The object of worker `source`, on every worker."""
        if self.size == 1:
            return obj
        import torch.distributed as dist

        box = [obj]
        with self.exchange():
            dist.broadcast_object_list(box, group=self.cpu_group, group_src=source)
        return obj if self.rank == source else box[0]

    @contextmanager
    def exchange(self) -> Iterator[None]:
        """Surrounds collective calls, so that a wait or a break in them names the worker at fault."""
        if self._watch:
            self._watch.advance()
        try:
            yield
        except RuntimeError as error:
            if self._watch and broke_exchange(error):
                raise self._watch.explain(error) from None
            raise

    def devices(self, requested: Devices = "auto") -> Devices:
        """This worker's part of a machine's devices, for `load(device=...)`.

        "auto" and "cuda" give each worker one GPU. A list is divided among the machine's workers in
        equal blocks, and a worker with several splits its model over them.
        """
        if self.size == 1 or str(requested) == "cpu":
            return requested
        import torch

        workers = self.place.local_size
        if str(requested) in ("auto", "cuda", "gpu"):
            found = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
            if not found and requested == "auto":
                return "cpu"
            if len(found) < workers:
                raise UsageError(
                    f"{workers} workers on this machine need a GPU each, but it has {len(found)} "
                    f"({', '.join(found) or 'none'}). Lower `workers`, or set the device to cpu."
                )
            listed = found[:workers]
        else:
            from sayso.model.devices import resolve

            names = requested if isinstance(requested, list | tuple) else [requested]
            listed = [str(resolve(name)[0]) for name in names]
        each, spare = divmod(len(listed), workers)
        if spare or not each:
            raise UsageError(
                f"The devices {listed} do not divide among this machine's {workers} workers. "
                "List the same number for each, or change `workers`."
            )
        own = listed[self.place.local_rank * each :][:each]
        if own[0].startswith("cuda:") and torch.cuda.is_available():
            torch.cuda.set_device(own[0])  # NCCL works on the current device
        return own[0] if each == 1 else own


@contextmanager
def join(timeout: float = TIMEOUT) -> Iterator[Group]:
    """The team that the environment describes, or a team of one. Joining again gives the same team.

    `timeout` is the longest that a worker waits for another, in seconds.
    """
    if _joined or not launched():
        yield _joined[0] if _joined else Group.alone()
        return
    from sayso.distributed.rendezvous import watched_group

    place = find_rank_info()
    with watched_group(place, timeout) as (cpu_group, watch):
        _joined.append(Group(place, cpu_group, watch))
        try:
            yield _joined[0]
        finally:
            _joined.clear()
