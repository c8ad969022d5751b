"""Moving an agent's weights to and from a checkpoint's tensors."""

from collections.abc import Mapping

import torch
from torch import Tensor

from sayso.distributed.state import copy_into, full_tensor, local_part
from sayso.distributed.team import Team
from sayso.errors import UsageError
from sayso.training.agent import Agent
from sayso.training.checkpoints import WEIGHTS, Checkpoint
from sayso.training.seeds import derive


def copied(tensors: Mapping[str, Tensor], team: Team) -> dict[str, Tensor]:
    """Whole copies on the CPU of the leading worker. The others help, and keep nothing."""
    copies = {}
    for name, tensor in tensors.items():
        with team.exchange():
            whole = full_tensor(tensor)
        if team.leads:
            copies[name] = whole.to("cpu", copy=True).contiguous()
    return copies


def fingerprint(agent: Agent, team: Team) -> int:
    """Tells one starting model from another, whatever its precision or sharding."""
    corners = {
        name: local_part(weight).flatten()[: min(weight.shape[1], 16)].bfloat16().tolist()
        for name, weight in sorted(agent.parameters().items())
        if name.startswith("model.") and weight.dim() == 2 and weight.is_floating_point()
    }
    # A new adapter has random A and zero B, and changes nothing. A saved one shows in its B.
    telling = [x for name, x in corners.items() if "lora_" not in name or ("lora_B" in name and any(x))]
    return team.broadcast(derive(telling))


@torch.no_grad()
def restore_weights(agent: Agent, checkpoint: Checkpoint, team: Team) -> None:
    """Make the starting agent the checkpoint's."""
    if fingerprint(agent, team) != checkpoint.state["starting_model"]:
        raise UsageError(
            f"model.name no longer has the weights that {checkpoint.folder} was trained from. "
            "Keep the run's model and policy.kind."
        )
    agent.restore(checkpoint.state["agent"])
    if checkpoint.state["update"] == 0:
        return
    stored, own = checkpoint.tensors(WEIGHTS), agent.stored()
    misfits = stored.keys() ^ own.keys() or {name for name in own if own[name].shape != stored[name].shape}
    if misfits:
        raise UsageError(
            f"{checkpoint.folder / WEIGHTS} does not fit these settings: {len(misfits)} tensors differ, "
            f"{min(misfits)} among them"
        )
    for name, tensor in own.items():
        copy_into(tensor, stored[name])
