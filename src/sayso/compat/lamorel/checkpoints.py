"""Loading weights that were saved with Lamorel, also under older versions of transformers and PEFT."""

import os
import pickle
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from sayso.errors import UsageError

if TYPE_CHECKING:
    from sayso.model import LanguageModel

_MODEL, _HEADS = "_LLM_model.", "_module_functions."
# Constants that transformers used to save.
_REMOVED = re.compile(r"\.(attn\.bias|attention\.bias|masked_bias|causal_mask|inv_freq|position_ids)$")
# bitsandbytes saves these beside a 4-bit weight, but loads only the weight.
_SCALES = re.compile(r"\.weight\.((nested_)?(absmax|quant_map)|quant_state\.\w+)$")


def modernise(module: nn.Module, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename saved weights to the names that `module` has today. Unknown ones stay, for loading to report."""
    current = module.state_dict(keep_vars=True)
    weights = {}
    for name, tensor in saved.items():
        wrapped = re.sub(r"\.(weight|bias)$", r".base_layer.\1", name)  # PEFT before 0.6 had no base_layer
        if name in current and _SCALES.search(name):
            if not torch.equal(tensor.cpu(), current[name].cpu()):
                raise UsageError(f"The checkpoint's {name} comes from another 4-bit model than this one.")
        elif name in current or not _REMOVED.search(name):
            weights[wrapped if name not in current and wrapped in current else name] = tensor
    tied = defaultdict(list)
    for name, tensor in current.items():
        tied[id(tensor)].append(name)
    for names in tied.values():  # a file made from named_parameters() has one name for a tied weight
        given = [name for name in names if name in weights]
        for other in given[1:]:
            if not torch.equal(weights[given[0]].cpu(), weights[other].cpu()):
                raise UsageError(
                    f"{given[0]} and {other} differ in the checkpoint, but are tied in this model."
                )
        weights |= {name: weights[given[0]] for name in names if given}
    return weights


def modernise_in_place(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """`modernise` as a hook of `load_state_dict`, which passes a copy of its caller's dict."""
    own = {name.removeprefix(prefix): state.pop(name) for name in list(state) if name.startswith(prefix)}
    state.update({prefix + name: tensor for name, tensor in modernise(module, own).items()})


def load_checkpoint(path: str | os.PathLike[str], lm: "LanguageModel") -> dict[str, dict[str, Tensor]]:
    """Load the model's weights from a file that an updater saved, and return each head's state dict by key.

    `lm` must be built as the script built its model, with the same adapter if it had one.
    """
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UsageError(f"{path} is damaged or holds more than tensors, so it is not unpickled.") from None
    except (OSError, RuntimeError, EOFError) as error:
        raise UsageError(f"Cannot read the checkpoint {path}: {error}") from None
    model: dict[str, Tensor] = {}
    heads: dict[str, dict[str, Tensor]] = {}
    for key, tensor in saved.items() if isinstance(saved, Mapping) else [(type(saved).__name__, None)]:
        name = str(key).removeprefix("module.")
        if not name.startswith((_MODEL, _HEADS)) or not isinstance(tensor, Tensor):
            raise UsageError(f"{path} is not a checkpoint of a Lamorel model: it holds {key!r}.")
        if name.startswith(_MODEL):
            model[name.removeprefix(_MODEL)] = tensor
        else:
            head, _, rest = name.removeprefix(_HEADS).partition(".")
            heads.setdefault(head, {})[rest] = tensor
    weights = modernise(lm.model, model)
    _check_fit(path, weights, lm.model)
    lm.model.load_state_dict(weights, strict=False)
    return heads


def _check_fit(path: str | os.PathLike[str], weights: Mapping[str, Tensor], model: nn.Module) -> None:
    """Refuse weights that do not fit the model. Frozen ones may be absent, as in an adapter's file."""
    current = model.state_dict()
    for name, tensor in weights.items():
        if name not in current or current[name].shape != tensor.shape:
            raise UsageError(f"{path} has {name} {list(tensor.shape)}, which this model lacks.")
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and name not in weights:
            raise UsageError(f"{path} lacks {name}, which this model trains.")
