"""A `Caller`'s calls for a score and a value, beside the same calls on `sayso.load`, on GLAM's prompts.

    python benchmarks/lamorel_heads.py MODEL [rl_script_args.rounds=2] [rl_script_args.prompts=16]

The sides are warm and take turns. A figure is the processor time of both of Lamorel's processes, as the
median over the rounds of its ratio to that of `sayso.load`.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import hydra
import torch
from omegaconf import OmegaConf

import sayso
from lamorel import BaseModuleFunction, BaseUpdater, Caller

DATA = json.loads(Path(__file__).with_name("glam_prompts.json").read_text())


def critic(size):
    """GLAM's value head."""
    layers = [torch.nn.Linear(size, 1024), torch.nn.Sigmoid(), torch.nn.Linear(1024, 1024)]
    return torch.nn.Sequential(*layers, torch.nn.Sigmoid(), torch.nn.Linear(1024, 1))


def first_position(minibatch, contexts):
    """The position that predicts a candidate's first token."""
    is_whole_row = "decoder_input_ids" not in minibatch and "past_key_values" not in minibatch
    return len(contexts[0]["input_ids"]) if is_whole_row else 0


class Value(BaseModuleFunction):
    def initialize(self):
        self.layers = critic(self.llm_config.hidden_size)

    def forward(self, outputs, minibatch, tokenized_contexts):
        states = outputs["decoder_hidden_states" if "decoder_input_ids" in minibatch else "hidden_states"]
        return self.layers(states[-1][:, first_position(minibatch, tokenized_contexts), :])


class Score(BaseModuleFunction):
    """A script's own sum of log-probabilities."""

    def forward(self, outputs, minibatch, tokenized_contexts):
        first = first_position(minibatch, tokenized_contexts)
        tokens = minibatch.get("decoder_input_ids", minibatch.get("input_ids"))[:, first + 1 :]
        logprobs = outputs["logits"][:, first:-1, :].log_softmax(-1).gather(2, tokens[..., None])[..., 0]
        return logprobs.masked_fill(tokens == 0, 0).sum(-1)


def summed_loss(scores, values):
    return values.square().sum() - torch.stack(scores).log_softmax(-1)[:, 0].sum()


class Updater(BaseUpdater):
    def perform_update(self, contexts, candidates, _current_batch_ids, score=None):
        if not hasattr(self, "optimizer"):
            self.optimizer = torch.optim.Adam(self._llm_module.parameters(), lr=1e-6, fused=True)
        if score:
            results = self._llm_module([score, "value"], contexts, candidates, require_grad=True)
            values = torch.stack([result["value"][0] for result in results])
            (summed_loss([result[score] for result in results], values) / len(contexts)).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return time.process_time()


@hydra.main(version_base=None)
def main(config):
    caller = Caller(config.lamorel_args, Updater(), {"score": Score(), "value": Value()})
    lm = sayso.load(config.lamorel_args.llm_args.model_path, special_tokens=False, precision="float32")
    lm.add_head("value", critic(lm.hidden_size))
    optimizer, size = lm.optimizer(lr=1e-6), config.rl_script_args.prompts

    def loss(out, indices):
        return summed_loss(out.scores, out.heads["value"]), len(indices)

    def seconds(call, number, size=size):
        prompts = DATA["prompts"][number * size :][:size]
        before = caller.update([None])[0] + time.process_time()
        call(prompts, [DATA["actions"]] * size)
        return caller.update([None])[0] + time.process_time() - before

    keys = ("__score", "score")
    jobs = {
        "scoring": [
            torch.no_grad()(lm.forward),
            *(partial(caller.custom_module_fns, [k, "value"]) for k in keys),
        ],
        "updating": [
            partial(lm.update, loss=loss, optimizer=optimizer),
            *(partial(caller.update, score=key) for key in keys),
        ],
    }
    for job, calls in jobs.items():
        for call in calls:
            seconds(call, 0, size=2)
        rounds = [[seconds(call, number) for call in calls] for number in range(config.rl_script_args.rounds)]
        built_in, own = (statistics.median(each[side] / each[0] for each in rounds) for side in (1, 2))
        base = statistics.median(each[0] for each in rounds)
        print(
            f"{job}: sayso.load {base:.2f} s, built-in score {built_in:.2f}×, own score {own:.2f}×",
            flush=True,
        )


def launch(model, *overrides):
    llm_args = {"model_path": model, "minibatch_size": 24, "pre_encode_inputs": True}
    script = {"path": os.path.abspath(__file__), "rounds": 2, "prompts": 16}
    with tempfile.TemporaryDirectory() as folder:
        config = {"lamorel_args": {"llm_args": llm_args, "log_level": "warning"}, "rl_script_args": script}
        OmegaConf.save(config, Path(folder, "config.yaml"))
        flags = ["--config-path", folder, "--config-name", "config"]
        subprocess.run(
            [sys.executable, "-m", "lamorel_launcher.launch", *flags, *overrides], cwd=folder, check=True
        )


if __name__ == "__main__":
    main() if "RANK" in os.environ else launch(*sys.argv[1:])
