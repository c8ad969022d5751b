"""Touches what GLAM's training script and Lamorel's examples touch, in the ways that they do."""

import distutils
import json
import os
import sys
from pathlib import Path

import babyai.utils as utils
import babyai_text  # noqa: F401
import gym
import hydra
import numpy as np
import scipy.signal  # noqa: F401
import sentencepiece  # noqa: F401
import torch
from accelerate import Accelerator
from babyai.paral_env_simple import ParallelEnv
from babyai.rl.utils import DictList
from babyai.rl.utils.supervised_losses import ExtraInfoCollector  # noqa: F401
from colorama import Fore  # noqa: F401
from transformers import top_k_top_p_filtering

from lamorel import BaseModuleFunction, BaseUpdater, Caller, lamorel_init, lamorel_logger

lamorel_init()
lamorel_init()
accelerator = Accelerator()


class RawScore(BaseModuleFunction):
    """Sums raw logits, with 1 for each padded position."""

    def forward(self, forward_outputs, minibatch, tokenized_contexts, **kwargs):
        tokens = minibatch["decoder_input_ids"][:, 1:]
        logits = forward_outputs["logits"][:, :-1].gather(2, tokens[..., None])[..., 0]
        return logits.masked_fill(tokens == 0, 1.0).sum(-1).cpu()


class NextToken(BaseModuleFunction):
    def initialize(self):
        size = self.llm_config.to_dict()[self.llm_config.attribute_map["hidden_size"]]
        self.unused = torch.nn.Linear(size, 1).to(self.device)

    def forward(self, forward_outputs, minibatch, tokenized_contexts, **kwargs):
        return forward_outputs["logits"][:, -1]


class Updater(BaseUpdater):
    def perform_update(self, contexts, candidates, _current_batch_ids, **kwargs):
        module = self._llm_module
        if not hasattr(self, "optimizer"):
            self.optimizer = torch.optim.Adam(module.parameters(), kwargs["lr"])
        if "save" in kwargs:
            os.mkdir("last")
            torch.save(module.state_dict(), "last/model.checkpoint")
            torch.save(self.optimizer.state_dict(), "last/optimizer.checkpoint")
            distutils.dir_util.copy_tree("last", "backup")
            return accelerator.process_index
        if "load" in kwargs:
            module.load_state_dict(torch.load(Path(kwargs["load"], "model.checkpoint")))
            module.module._LLM_model.load_state_dict({}, strict=False)
            return self.optimizer.load_state_dict(torch.load(Path(kwargs["load"], "optimizer.checkpoint")))
        results = module(["score"], contexts=contexts, candidates=candidates, require_grad=True)
        policy = torch.distributions.Categorical(logits=torch.stack([result["score"] for result in results]))
        loss = -policy.log_prob(kwargs["exps"]["action"][_current_batch_ids]).mean()
        loss.backward()
        self.optimizer.step()
        if accelerator.process_index == 1:
            module.module(["score"], contexts=contexts, candidates=candidates, require_grad=False)
        return {"loss": loss.item()}


@hydra.main(config_path="config", config_name="config")
def main(config):
    args = config.rl_script_args
    caller = Caller(config.lamorel_args, Updater(), {"score": RawScore(), "lm_head": NextToken()})
    levels = [gym.make(args.name_environment) for _ in range(args.number_envs)]
    for index, level in enumerate(levels):
        level.seed(100 * args.seed + index)
    observations, infos = ParallelEnv(levels).reset()
    exps = DictList()
    exps.prompt = np.array(
        [o["mission"] + i["descriptions"][0] for o, i in zip(observations, infos, strict=True)]
    )
    exps.subgoal = np.array([list(args.action_space)] * len(levels))
    exps.action = torch.tensor([2, 0], device=accelerator.state.device)
    batch = exps[np.array([1, 0])]

    def scores():
        results = caller.custom_module_fns(
            module_function_keys=["score"], contexts=exps.prompt, candidates=exps.subgoal
        )
        return [result["score"].tolist() for result in results]

    seen = {"before": scores(), "saver": caller.update([None], [[None]], save=True, lr=args.lr)}
    seen["losses"] = [
        caller.update(batch.prompt, batch.subgoal, exps=dict(batch))[0]["loss"] for _ in range(2)
    ]
    seen["trained"] = scores()
    caller.update([None], None, load="backup")
    logits = caller.custom_module_fns(["lm_head"], contexts=["go"], minibatch_size=1)[0]["lm_head"]
    seen |= {
        "loaded": scores(),
        "kept": int(top_k_top_p_filtering(logits, top_k=5).isfinite().sum()),
        "summary": list(map(float, utils.synthesize([1, 3]).values())),
        "processes": [accelerator.process_index, config.lamorel_args.accelerate_args.num_processes],
        "path": sys.path[0],
    }
    caller.close()
    lamorel_logger.info("The script is through.")
    Path("seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main()
