"""Loading the language model of a run, with its reference and its new heads."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from sayso.config.schema import Config, ModelConfig
from sayso.distributed.group import Group
from sayso.distributed.parallel import load_parallel
from sayso.model import LanguageModel, ValueHead
from sayso.model.hub import at_revision, read_model
from sayso.policies.base import seeded


def load_models(
    config: Config,
    group: Group,
    heads: Callable[[LanguageModel], Mapping[str, nn.Module]],
    reference: bool,
    replaced: Mapping[str, Any],
) -> tuple[LanguageModel, LanguageModel | None]:
    """The policy's model and, if asked, its reference. `replaced` overrides arguments of `sayso.load`."""
    arguments = config.model.model_dump(exclude={"checkpoint"})
    arguments |= {"model": arguments.pop("name"), "device": group.devices(config.model.device), **replaced}
    shard, offload = config.distributed.shard, config.distributed.offload
    with seeded(config):
        if config.model.pretrained == "embeddings":
            arguments |= _with_pretrained_embeddings(config.model)
        return load_parallel(
            group, shard=shard, offload=offload, reference=reference, heads=heads, **arguments
        )


def value_head(hidden_size: int, config: Config) -> nn.Module:
    """The critic that `policy.value_head` names."""
    with seeded(config):
        if config.policy.value_head == "glam":
            return glam_head(hidden_size, 1).append(nn.Flatten(-2))
        return ValueHead(hidden_size)


def glam_head(inputs: int, outputs: int) -> nn.Sequential:
    """The three-layer head of the GLAM paper."""
    return nn.Sequential(
        nn.Linear(inputs, 1024), nn.Sigmoid(), nn.Linear(1024, 1024), nn.Sigmoid(), nn.Linear(1024, outputs)
    )


@torch.no_grad()
def _with_pretrained_embeddings(settings: ModelConfig) -> dict[str, Any]:
    """`load`'s arguments for a model whose weights are random, except for its token embeddings."""
    name = at_revision(settings.name, settings.revision)
    new, trained = (
        read_model(name, torch.float32, pretrained, settings.trust_remote_code)
        for pretrained in (False, True)
    )
    if trained.get_output_embeddings().weight is not trained.get_input_embeddings().weight:
        # flan-t5's config ties the two, but as a vocabulary head its embeddings give logits in the thousands.
        head = new.get_output_embeddings()
        head.weight = nn.Parameter(torch.empty_like(head.weight))
        head.reset_parameters()
    new.get_input_embeddings().weight.copy_(trained.get_input_embeddings().weight)
    return {"model": new, "tokenizer": name, "pretrained": True, "revision": None}
