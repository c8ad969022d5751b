"""Sampling on a vLLM server, which gets the policy's LoRA adapter after every update."""

import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from sayso.config.schema import Config
from sayso.distributed.group import Group
from sayso.distributed.tensors import full_tensor
from sayso.errors import SaysoError, UsageError
from sayso.files import DRAFT_PREFIX, writing
from sayso.model import LanguageModel
from sayso.model.hub import adapter_base
from sayso.model.samples import Drawn, Sampling
from sayso.model.types import Ids
from sayso.policies.base import Policy
from sayso.policies.language import LanguagePolicy
from sayso.policies.vllm_client import VllmClient, connect

PROBE = "If you go one step on and open the red door, what is behind it? I see a room with two keys."
PROBE_TOKENS = 24
LEAST_CHANGE = 1e-4  # of the probe's log-probabilities, on average, that a reload must show


def check_server(config: Config) -> None:
    """Refuse settings that a server cannot sample for, and a server that is not there."""
    model = config.model
    if not (model.lora or model.adapter or adapter_base(model.name)):
        raise UsageError(
            "rollout.server cannot load full weights, only a LoRA adapter. Set model.lora.rank, "
            "or train all weights without the server."
        )
    with connect(str(config.rollout.server), config.distributed.timeout) as client:
        client.check_health()


class Server:
    """Keeps a server's adapter equal to a model's, and samples there. Every worker makes the same calls."""

    def __init__(self, client: VllmClient, lm: LanguageModel, config: Config, group: Group) -> None:
        if lm.is_encoder_decoder:
            raise UsageError(f"rollout.server needs a causal model, and {config.model.name} has an encoder")
        self.client, self.lm, self.config, self.group = client, lm, config, group
        self.prefix = f"sayso-{group.broadcast(secrets.token_hex(4))}-"  # runs may share a server
        # A folder with this prefix is removed by the next command, should this one be killed.
        self.folder = Path(str(config.output), f"{DRAFT_PREFIX}adapters").resolve()
        self.adapter: str | None = None  # the one that is loaded
        # Distinct tokens, also where the tokenizer knows few of these words.
        ids = [*lm.encode(PROBE)[0], *range(min(PROBE_TOKENS, len(lm.tokenizer)))]
        self.probe = list(dict.fromkeys(ids))[:PROBE_TOKENS]
        self.agreed: tuple[Tensor, Tensor] | None = None  # both scores of the probe, when both had last moved

    def follow(self, version: int) -> None:
        """Load the model's present adapter, and check that the server then scores as the model does."""
        # A name for each version keeps the server from reusing the keys and values of older weights.
        old, new = self.adapter, f"{self.prefix}{version}"
        if new == old:
            return
        self._save(self.folder / new)
        if self.group.is_main:
            self.client.load_adapter(new, str(self.folder / new))
        self.adapter = self.group.broadcast(new)
        if old and self.group.is_main:
            self.client.unload_adapter(old)
            shutil.rmtree(self.folder / old)
        self._compare(version)
        if old is None and self.config.policy.temperature != 1:
            self._check_temperature()

    def sample(self, prompts: Sequence[Ids], seeds: Sequence[int], sampling: Sampling) -> list[Drawn]:
        """A reply to each prompt: its tokens, and the server's log-probabilities of them."""
        window = self.lm.window or torch.inf
        settings = {
            "model": self.adapter,
            "temperature": sampling.temperature,
            "stop_token_ids": list(sampling.end_tokens),
            **({"stop": list(sampling.stop), "skip_special_tokens": False} if sampling.stop else {}),
        }
        requests = []
        for prompt, seed in zip(prompts, seeds, strict=True):
            most = min(sampling.max_new_tokens, window - len(prompt))
            requests.append(settings | {"prompt": list(prompt), "seed": seed, "max_tokens": most})
        return self.client.sample(requests)

    def close(self) -> None:
        if self.adapter and self.group.is_main:
            with suppress(SaysoError):  # the run may be ending because the server has
                self.client.unload_adapter(self.adapter, timeout=2)
        if self.group.is_main:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _save(self, folder: Path) -> None:
        from peft import get_peft_model_state_dict

        model = self.lm.model
        own = get_peft_model_state_dict(model, dict(model.named_parameters()), save_embedding_layers=False)
        with self.group.exchange():
            weights = {name: full_tensor(weight).cpu().contiguous() for name, weight in own.items()}
        if self.group.is_main:
            with writing(folder):
                model.active_peft_config.save_pretrained(folder)
                save_file(weights, folder / "adapter_model.safetensors")

    @torch.no_grad()
    def _logprobs(self, context: Sequence[int], tokens: Sequence[int], temperature: float = 1.0) -> Tensor:
        out = self.lm.forward([context], [[tokens]], temperature=temperature, heads=())
        return out.token_logprobs[0][0].cpu()

    def _compare(self, version: int) -> None:
        own = self._logprobs(self.probe[:1], self.probe[1:])
        if not self.group.is_main:
            return
        served = torch.tensor(self.client.score(str(self.adapter), self.probe))
        own_before, served_before = self.agreed = self.agreed or (own, served)
        # One update may change less than the two sides differ by rounding, so changes add up until they show.
        if (change := _gap(own, own_before)) > max(LEAST_CHANGE, 3 * _gap(own_before, served_before)):
            if _gap(served, served_before) < change / 4:
                raise SaysoError(
                    f"{self.client.name} took the adapter of update {version}, but the reload did nothing: "
                    f"the trainer's log-probabilities have moved by {change:.2g}, and its own have not."
                )
            self.agreed = own, served
        # The second test tells apart models that find all tokens about equally likely.
        if _gap(own, served) > self.config.rollout.max_gap or (own - served).std() > 0.7 * own.std():
            raise SaysoError(
                f"{self.client.name} serves another model: its log-probabilities are {_gap(own, served):.2g} "
                f"from the trainer's, after {version} updates. It must serve {self.config.model.name}."
            )

    def _check_temperature(self) -> None:
        temperature = self.config.policy.temperature
        request = {
            "model": self.adapter,
            "prompt": self.probe,
            "max_tokens": 8,
            "temperature": temperature,
            "seed": 0,
        }
        ((tokens, served),) = self.group.broadcast(
            self.client.sample([request]) if self.group.is_main else []
        )
        raw, tempered = (
            _gap(self._logprobs(self.probe, tokens, t), torch.tensor(served)) for t in (1.0, temperature)
        )
        if tempered > 2 * raw + LEAST_CHANGE:
            raise UsageError(
                f"{self.client.name} reports log-probabilities from before policy.temperature applies. "
                "Start it with --logprobs-mode processed_logprobs."
            )


@contextmanager
def open_server(policy: Policy, config: Config, group: Group) -> Iterator[None]:
    """Let a policy sample on `rollout.server`. Afterwards the server holds no adapter of this run."""
    assert isinstance(policy, LanguagePolicy)
    with connect(str(config.rollout.server), config.distributed.timeout) as client:
        policy.server = Server(client, policy.lm, config, group)
        with closing(policy.server):
            yield


def _gap(first: Tensor, second: Tensor) -> float:
    return float((first - second).abs().mean())
