"""A run's model as a folder that plain transformers or PEFT loads."""

import json
import os
from pathlib import Path
from typing import Any

from sayso.config.loading import Override, listed, recorded
from sayso.config.schema import FORMAT, Config
from sayso.config.sharing import shareable
from sayso.errors import SaysoError, UsageError
from sayso.files import replacing, writing
from sayso.runs.checkpoints import WEIGHTS
from sayso.runs.folder import RunFolder, starting_run
from sayso.runs.source import POLICY_FILE, ModelSource, find_source, policy_settings, remember_export
from sayso.training import trained_rows


def export(
    run: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *overrides: Override | list[str],
    adapter: bool = False,
    checkpoint: str | int = "last",
    **settings: Any,
) -> Path:
    """Write the run's model, tokenizer and model card. Adapters are merged, or written alone if `adapter`."""
    RunFolder(run).settings()  # refuses anything but a run
    target = Path(folder).expanduser().resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UsageError(f"{target} is not an empty folder. Choose another, so that nothing is overwritten.")
    exact = {"model.precision": "float32", "model.device": "cpu"}
    source = find_source(run, [*listed(overrides, settings), exact], checkpoint)
    if adapter:
        _check_adapter(run, source.config)

    from safetensors import SafetensorError

    try:
        with writing(target), replacing(target) as draft:
            _write(source, draft, adapter)
    except SafetensorError as error:
        raise SaysoError(f"cannot write {target}: {error}") from error
    remember_export(target, RunFolder(run))
    return target


def _check_adapter(run: str | os.PathLike[str], config: Config) -> None:
    from sayso.model.hub import adapter_base, at_revision

    model, from_run = config.model, starting_run(config) is not None
    source = at_revision(model.name, model.revision)
    if not (model.lora or model.adapter or (not from_run and adapter_base(source))):
        raise UsageError(f"{run} trained no adapter. Export the whole model instead.")
    # PEFT would silently put the adapter on other weights than those that it was trained on.
    if from_run or model.pretrained is not True:
        raise UsageError(
            f"{run} trained its adapter on weights that PEFT cannot load. Export the whole model instead."
        )


def _write(source: ModelSource, folder: Path, adapter: bool) -> None:
    from safetensors.torch import save_file

    from sayso.commands.card import model_card
    from sayso.commands.load import language_policy

    agent = language_policy(source)
    agent.for_export(adapter).save_pretrained(folder)
    agent.lm.tokenizer.save_pretrained(folder)
    if agent.lm.heads:
        save_file(agent.lm.heads.state_dict(), folder / "sayso_heads.safetensors")
    shared = shareable(recorded(source.config))
    policy = {"format": FORMAT, "config": policy_settings(shared), "agent": agent.state()}
    policy["checkpoint"] = source.checkpoint and source.checkpoint.state["files"][WEIGHTS]
    if source.tools:
        policy["tools"] = source.tools
    (folder / POLICY_FILE).write_text(json.dumps(policy, indent=2), encoding="utf-8")
    trained_rows.write(folder, trained_rows.read(source.config.output, best=source.is_best))
    (folder / "README.md").write_text(model_card(source, shared, adapter, agent), encoding="utf-8")
