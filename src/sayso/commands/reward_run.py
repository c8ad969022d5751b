"""A run of a reward model, as the classifier that `env.kwargs.reward` needs."""

import functools
import os
import tempfile

from sayso.errors import UsageError
from sayso.runs.checkpoints import WEIGHTS
from sayso.runs.folder import RunFolder
from sayso.runs.source import find_source


def classifier_folder(name: str) -> str:
    """A folder with the last checkpoint of the run `name`, until the process ends. Any other name is kept."""
    if not (run := RunFolder(name)).exists():
        return name
    return _exported(os.path.abspath(name), str(run.checkpoint().state["files"][WEIGHTS])).name


@functools.cache
def _exported(run: str, weights_digest: str) -> tempfile.TemporaryDirectory[str]:
    from sayso.commands.load import language_policy
    from sayso.model.hub import reading

    source = find_source(run, [{"model.precision": "float32", "model.device": "cpu"}])
    if "heads.score.weight" not in source.tensor_names():
        raise UsageError(f"env.kwargs.reward: the run {run} has trained no reward model")
    policy, folder = language_policy(source), tempfile.TemporaryDirectory(prefix="sayso-reward-")
    with reading("reward model", run):
        policy.for_export(adapter=False).save_pretrained(folder.name)
        policy.lm.tokenizer.save_pretrained(folder.name)
    return folder
