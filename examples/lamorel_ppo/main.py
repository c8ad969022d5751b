"""PPO with LoRA on BabyAI-Text, written for Lamorel v0.2. It imports nothing from sayso.

python -m lamorel_launcher.launch --config-path examples/lamorel_ppo --config-name config
"""

from pathlib import Path

import babyai_text  # noqa: F401 (it registers the levels)
import gym
import hydra
import numpy as np
import torch
from accelerate import Accelerator
from babyai.paral_env_simple import ParallelEnv
from peft import LoraConfig, get_peft_model
from torch.distributions import Categorical
from transformers import set_seed

from lamorel import BaseModelInitializer, BaseModuleFunction, BaseUpdater, Caller, lamorel_init

lamorel_init()
accelerator = Accelerator()


class ValueHead(BaseModuleFunction):
    def __init__(self, llm_args):
        super().__init__()
        self.llm_args = llm_args

    def initialize(self):
        size = self.llm_config.to_dict()[self.llm_config.attribute_map.get("hidden_size", "hidden_size")]
        self.layer = torch.nn.Linear(size, 1).to(self.device)

    def forward(self, forward_outputs, minibatch, tokenized_contexts, **kwargs):
        if self.llm_args.model_type == "seq2seq":
            states = forward_outputs["decoder_hidden_states"][-1][:, 0]
        else:
            position = 0 if self.llm_args.pre_encode_inputs else len(tokenized_contexts[0]["input_ids"])
            states = forward_outputs["hidden_states"][-1][:, position]
        return self.layer(states.to(self.device, torch.float32))[:, 0].cpu()


class AddLora(BaseModelInitializer):
    def __init__(self, args):
        self.args = args

    def initialize_model(self, model):
        lora = LoraConfig(r=self.args.lora_r, lora_alpha=self.args.lora_alpha)
        model._modules["_LLM_model"] = get_peft_model(model._modules["_LLM_model"], lora)
        if self.args.loading_path:
            saved = torch.load(Path(self.args.loading_path, "model.checkpoint"))
            model.load_state_dict({k.removeprefix("module."): v for k, v in saved.items()}, strict=False)
        return model.eval()


def policy_and_values(results):
    scores = torch.stack([result["__score"] for result in results])
    return Categorical(logits=scores), torch.stack([result["value"][0] for result in results])


class PPOUpdater(BaseUpdater):
    def __init__(self, args):
        self.args = args

    def perform_update(self, contexts, candidates, _current_batch_ids, **kwargs):
        args = self.args
        trained = {name: p for name, p in self._llm_module.named_parameters() if p.requires_grad}
        if not hasattr(self, "optimizer"):
            self.optimizer = torch.optim.Adam(trained.values(), lr=args.lr)
        actions, logprobs, advantages, returns = (
            kwargs[name][_current_batch_ids] for name in ("actions", "logprobs", "advantages", "returns")
        )
        for _ in range(args.ppo_epochs):
            results = self._llm_module(["__score", "value"], contexts, candidates, require_grad=True)
            policy, values = policy_and_values(results)
            ratios = (policy.log_prob(actions) - logprobs).exp()
            clipped = ratios.clamp(1 - args.clip_eps, 1 + args.clip_eps)
            gain = torch.min(ratios * advantages, clipped * advantages) + args.entropy_coef * policy.entropy()
            loss = (args.value_loss_coef * (values - returns) ** 2 - gain).mean()
            self.optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained.values(), args.max_grad_norm)
            self.optimizer.step()
        if accelerator.process_index == 1:  # the first LLM process
            torch.save(trained, Path(args.output_dir, "model.checkpoint"))
        return {"loss": loss.item()}


def prompts_of(observations, infos):
    return [
        f"Goal: {observation['mission']}\nObservation: {', '.join(info['descriptions'])}\nAction:"
        for observation, info in zip(observations, infos, strict=True)
    ]


def estimate_advantages(rewards, dones, values, args):
    """`values` has one more step than the others."""
    advantages, following = torch.zeros_like(rewards), 0.0
    for step in reversed(range(len(rewards))):
        discount = args.gamma * ~dones[step]
        error = rewards[step] + discount * values[step + 1] - values[step]
        advantages[step] = following = error + discount * args.lam * following
    return advantages


@hydra.main(config_path="config", config_name="config", version_base=None)
def main(config):
    args = config.rl_script_args
    set_seed(args.seed)
    heads = {"value": ValueHead(config.lamorel_args.llm_args)}
    caller = Caller(config.lamorel_args, PPOUpdater(args), heads, AddLora(args))
    levels = [gym.make(args.task) for _ in range(args.number_envs)]
    for index, level in enumerate(levels):
        level.seed(100 * args.seed + index)
    envs = ParallelEnv(levels)
    names = [" " + name.replace("_", " ") for name in args.action_space]

    def ask(prompts):
        return policy_and_values(caller.score(prompts, [names] * len(prompts), ["value"]))

    prompts = prompts_of(*envs.reset())
    for epoch in range(args.epochs):
        contexts, steps = [], []
        for _ in range(args.steps_per_epoch // len(envs)):
            policy, values = ask(prompts)
            actions = policy.sample()
            observations, rewards, dones, infos = envs.step(actions.numpy())
            outcome = 20 * torch.tensor(rewards, dtype=torch.float32), torch.tensor(dones)
            steps.append((actions, policy.log_prob(actions), values, *outcome))
            contexts += prompts
            prompts = prompts_of(observations, infos)
        actions, logprobs, values, rewards, dones = map(torch.stack, zip(*steps, strict=True))
        advantages = estimate_advantages(rewards, dones, [*values, ask(prompts)[1]], args)
        columns = {
            "actions": actions,
            "logprobs": logprobs,
            "advantages": advantages,
            "returns": advantages + values,
        }
        results = caller.update(
            contexts, [names] * len(contexts), **{k: v.flatten() for k, v in columns.items()}
        )
        loss = np.mean([result["loss"] for result in results])
        print(f"epoch {epoch}: loss {loss:.4f}, {int((rewards > 0).sum())} successes")


if __name__ == "__main__":
    main()
