"""Playing while learning: with `rollout.lag`, a copy of the policy plays the batches ahead."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from sayso.algorithms.base import Algorithm
from sayso.config.loading import replaced
from sayso.config.schema import Config, DistributedConfig
from sayso.distributed.group import Group
from sayso.distributed.tensors import full_tensor
from sayso.errors import blame
from sayso.policies.base import Policy
from sayso.rollouts.records import Json
from sayso.rollouts.stored_batches import batch_from_json, batch_to_json
from sayso.runs.checkpoints import Checkpoint
from sayso.training.metrics import Metrics
from sayso.training.trainer import Played, Trainer


class LaggedTrainer(Trainer):
    """While a thread learns from batch u, the copy plays batch u + lag with the weights from before it.

    The two meet after every update, so timing decides nothing, and a checkpoint holds whole batches.
    It is learning that leaves the main thread, since environments and rewards may need signals.
    `load` builds the run's starting policy again.
    """

    def __init__(
        self,
        config: Config,
        algorithm: Algorithm,
        policy: Policy,
        group: Group,
        resources: ExitStack,
        load: Callable[[Config, Algorithm, Group], Policy],
    ) -> None:
        # The collectives of two threads would mix in one process group.
        playing = group.another(config.distributed.timeout)
        if config.distributed.shard:
            actor = load(replaced(config, "distributed", DistributedConfig()), algorithm, playing)
        else:
            with blame("copying the policy for rollout.lag"):
                actor = policy.playing_copy(group, playing)
        super().__init__(config, algorithm, policy, group, resources, (actor, playing))
        # Held as JSON, so that a resumed run learns from the same batches as an unbroken one.
        self.ahead: deque[Json] = deque()
        self.has_played = False  # in this process
        self.hooks = resources.enter_context(ExitStack())  # removed once the thread has ended
        self.thread = resources.enter_context(ThreadPoolExecutor(1, "sayso-learner"))
        self.thread_id = self.thread.submit(threading.get_ident).result()
        if torch.cuda.is_initialized():  # each thread has its own current device
            self.thread.submit(torch.cuda.set_device, torch.cuda.current_device())

    def _play_and_learn(self) -> tuple[Played, Metrics]:
        lag = self.config.rollout.lag
        # The first play runs alone: a reward may load its model then, which changes torch's default dtype.
        while len(self.ahead) < lag or not self.has_played:
            self._play_ahead()
        first, before = self.ahead[0], self.times["time_rollout"]
        played = Played(batch_from_json(first["batch"]), first["steps"], first["curve"])
        learning = self.thread.submit(self._learn, played.batch)
        try:
            if len(self.ahead) == lag:
                self._play_ahead()  # after the last update too, so that the run can be extended
            stats = learning.result()
        except BaseException:
            self.hooks.enter_context(register_module_forward_pre_hook(self._cancel_learning))
            raise
        self.ahead.popleft()
        both = self.times["time_overlap"] = min(self.times["time_rollout"] - before, self.times["time_learn"])
        self.times["time_rollout"] -= both
        self.times["time_learn"] -= both
        return played, stats

    def _cancel_learning(self, *_: object) -> None:
        """No signal reaches the thread, so its next call of any module ends the update."""
        if threading.get_ident() == self.thread_id:
            raise CancelledError

    def _play_ahead(self) -> None:
        steps = self.ahead[-1]["steps"] if self.ahead else self.steps
        played = self._play(self.update + len(self.ahead), steps)
        self.ahead.append(
            {"batch": batch_to_json(played.batch), "steps": played.steps, "curve": played.curve}
        )
        self.has_played = True

    @torch.no_grad()
    def _hand_over(self) -> None:
        own = self.actor.stored()
        for name, tensor in self.policy.stored().items():
            with self.group.exchange():
                own[name].copy_(full_tensor(tensor))
        self.actor.restore(self.policy.state())
        self.actor.version = self.update
        super()._hand_over()

    def resume(self, checkpoint: Checkpoint) -> None:
        self.ahead.extend(checkpoint.state.get("ahead", ()))
        super().resume(checkpoint)

    def _last_played(self) -> int:
        return super()._last_played() + len(self.ahead)

    def _state(self) -> dict[str, Any]:
        return super()._state() | {"ahead": list(self.ahead)}
