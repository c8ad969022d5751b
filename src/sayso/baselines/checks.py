"""Settings and environments that a baseline cannot work with."""

from sayso.config.schema import Config
from sayso.envs.contract import View
from sayso.errors import UsageError
from sayso.runs.folder import RunFolder


def check_baseline(config: Config) -> None:
    kind, algorithm = config.policy.kind, config.algorithm
    model = config.model
    if model.pretrained == "embeddings" and (model.quantize or RunFolder(model.name).exists()):
        raise UsageError("model.pretrained=embeddings takes neither model.quantize nor a run as model.name")
    if kind in ("random", "bot"):
        return
    if (kind == "drrn") != (algorithm.name == "drrn"):
        raise UsageError(
            "policy.kind=drrn and algorithm.name=drrn need each other. The recipe drrn has both."
        )
    if kind != "language" and algorithm.name == "ilql":
        raise UsageError(f"ilql needs policy.kind=language, not {kind}")
    if kind != "language" and algorithm.kl:
        raise UsageError(f"policy.kind={kind} has no reference to stay near. Set algorithm.kl=0.")
    if kind == "symbolic" and config.data.path:
        raise UsageError("policy.kind=symbolic reads the grid, which data.path does not hold")


def check_baseline_view(config: Config, view: View) -> None:
    kind = config.policy.kind
    if kind != "language" and view.actions is None:
        raise UsageError(
            f'policy.kind={kind} chooses from info["actions"], which {config.env.id} does not give'
        )
    if kind == "symbolic" and not hasattr(view.info.get("image"), "shape"):
        raise UsageError(f'policy.kind=symbolic reads minigrid\'s info["image"], which {config.env.id} lacks')
