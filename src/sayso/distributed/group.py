"""The process group of a run, and its collectives on Python objects. A group of one imports no torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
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
TIMEOUT = 600.0  # seconds
_joined: list["Group"] = []


class Group:
    """The workers of one run. All of them must make the same calls on it, in the same order."""

    def __init__(self, info: RankInfo, cpu_group: "ProcessGroup | None", watchdog: "Watchdog | None") -> None:
        self.rank, self.size, self.is_main = info.rank, info.size, info.rank == 0
        self.info = info
        self.cpu_group = cpu_group  # gloo, for objects and CPU tensors
        self.gpu_group: ProcessGroup | None = None  # None stands for torch's default group
        self._watchdog = watchdog

    @classmethod
    def alone(cls) -> "Group":
        """A group of this process only."""
        return cls(RankInfo(), None, None)

    def another(self, timeout: float) -> "Group":
        """The same workers with connections of their own, for the collectives of a second thread."""
        if self.size == 1:
            return Group.alone()
        import torch.distributed as dist

        with self.exchange():
            cpu_group = dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout))
        return Group(self.info, cpu_group, self._watchdog)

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
        """Wrap collective calls, so that a long wait or a broken connection names the worker at fault."""
        if self._watchdog:
            self._watchdog.count_exchange()
        try:
            yield
        except RuntimeError as error:
            if self._watchdog and broke_exchange(error):
                raise self._watchdog.explain(error) from None
            raise

    def devices(self, requested: Devices = "auto") -> Devices:
        """This worker's part of a machine's devices, for `load(device=...)`.

        "auto" and "cuda" give each worker one GPU. A list is divided among the machine's workers in
        equal blocks, and a worker with several splits its model over them.
        """
        if self.size == 1 or str(requested) == "cpu":
            return requested
        import torch

        workers = self.info.local_size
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
        own = listed[self.info.local_rank * each :][:each]
        if own[0].startswith("cuda:") and torch.cuda.is_available():
            torch.cuda.set_device(own[0])  # NCCL works on the current device
        return own[0] if each == 1 else own


@contextmanager
def join(timeout: float = TIMEOUT) -> Iterator[Group]:
    """Join the group that the environment describes, or a group of one. A nested call gives the same group.

    `timeout` is the longest that a worker waits for another, in seconds.
    """
    if _joined or not launched():
        yield _joined[0] if _joined else Group.alone()
        return
    from sayso.distributed.rendezvous import process_group

    info = find_rank_info()
    with process_group(info, timeout) as (cpu_group, watchdog):
        _joined.append(Group(info, cpu_group, watchdog))
        try:
            yield _joined[0]
        finally:
            _joined.clear()
