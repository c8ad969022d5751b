"""A run's model as a folder that plain transformers or PEFT loads."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from sayso.config.loading import plain
from sayso.config.schema import Config
from sayso.errors import SaysoError, UsageError
from sayso.runs.folder import RunFolder, starting_run
from sayso.runs.source import POLICY_FILE, POLICY_FORMAT, ModelSource, find_source


def export(
    run: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    adapter: bool = False,
    checkpoint: str | int = "last",
) -> Path:
    """Write the run's model, tokenizer and model card. Adapters are merged, or written alone if `adapter`."""
    target, config = Path(folder).expanduser().resolve(), RunFolder(run).config([{"output": run}])
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UsageError(f"{target} is not an empty folder. Choose another, so that nothing is overwritten.")
    if adapter:
        _check_adapter(run, config)
    origin = find_source(run, [{"model.precision": "float32", "model.device": "cpu"}], checkpoint)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".unfinished") as scratch:
            _write(origin, Path(scratch, "export"), adapter)
            Path(scratch, "export").replace(target)
    except OSError as error:
        raise SaysoError(f"cannot write {target}: {error}") from error
    return target


def _check_adapter(run: str | os.PathLike[str], config: Config) -> None:
    from sayso.model.hub import adapter_base

    model, from_run = config.model, starting_run(config) is not None
    if not (model.lora or model.adapter or (not from_run and adapter_base(model.name))):
        raise UsageError(f"{run} trained no adapter. Export the whole model instead.")
    # PEFT would silently put the adapter on other weights than those that it was trained on.
    if from_run or model.pretrained is not True:
        raise UsageError(
            f"{run} trained its adapter on weights that PEFT cannot load. Export the whole model instead."
        )


def _write(origin: ModelSource, folder: Path, adapter: bool) -> None:
    from safetensors.torch import save_file

    from sayso.commands.load import language_agent
    from sayso.model.merging import merged

    agent = language_agent(origin)
    (agent.lm.model if adapter else merged(agent.lm.model)).save_pretrained(folder)
    agent.lm.tokenizer.save_pretrained(folder)
    if agent.lm.heads:
        save_file(agent.lm.heads.state_dict(), folder / "sayso_heads.safetensors")
    kept: Any = {"prompt": True, "policy": True, "env": True, "model": {"special_tokens", "truncate"}}
    policy = {
        "format": POLICY_FORMAT,
        "config": plain(origin.config.model_dump(include=kept)),
        "agent": agent.state(),
    }
    (folder / POLICY_FILE).write_text(json.dumps(policy, indent=2))
    (folder / "README.md").write_text(_card(origin, adapter, agent.lm.is_encoder_decoder), encoding="utf-8")


def _card(origin: ModelSource, adapter: bool, encoder_decoder: bool) -> str:
    assert origin.checkpoint is not None
    config, state = origin.config, origin.checkpoint.state
    # A path on the trainer's machine means nothing to a reader, and the Hub refuses it as a base model.
    local = os.path.isabs(config.model.name)
    base = os.path.basename(config.model.name) if local else config.model.name
    loader = f"Auto{'Peft' if adapter else ''}ModelFor{'Seq2SeqLM' if encoder_decoder else 'CausalLM'}"
    library = "peft" if adapter else "transformers"
    lines = [
        "---",
        f"library_name: {library}",
        *([] if local else [f"base_model: {json.dumps(base)}"]),
        "tags: [sayso, reinforcement-learning]",
        "---",
        "",
        f"# `{base}`, trained with sayso",
        "",
        f"Trained by `{config.algorithm.name}` on `{config.env.id}` for {state['update']} updates "
        f"({state['steps']} steps), from seed {config.seed}. The base model's licence applies.",
        "",
        "```python",
        f"from {library} import {loader}",
        "",
        f'model = {loader}.from_pretrained("path/to/this/folder")',
        "```",
        "",
        f"`{POLICY_FILE}` holds the prompt and the rule that turns scores into a choice. "
        "`sayso.load_agent` applies both.",
        *(
            ["", "These are the imitating weights alone, without ILQL's guidance."]
            * (config.algorithm.name == "ilql")
        ),
    ]
    return "\n".join(lines) + "\n"
