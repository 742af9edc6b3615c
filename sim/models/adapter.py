"""A peft model's adapter, apart from its base model. peft is imported only when one is used."""

import json
import re
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedbound.sim.compute.devices import seeded
from fedbound.sim.errors import InputError
from fedbound.sim.models.trainable import trained_parameters

_BASE = "base_model_name_or_path"
_NAME_ON_A_HUB = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# These settings of an adapter do not change what it computes in use.
_INCIDENTAL = {_BASE, "revision", "inference_mode", "peft_version", "auto_mapping", "lora_dropout"}


def is_peft(module: nn.Module) -> bool:
    """Return whether it is a `peft.PeftModel`, which it cannot be unless peft has been imported."""
    return isinstance(module, getattr(sys.modules.get("peft"), "PeftModel", ()))


def adapter_config(module: Any) -> dict[str, Any] | None:
    """Return peft's adapter_config.json, or None unless one adapter holds all that is trained."""
    if not is_peft(module) or len(module.active_adapters) != 1:
        return None
    held = {tensor.data_ptr() for tensor in adapter_tensors(module).values()}
    # peft stores the prompt that a prompt encoder computes, and not the encoder's parameters.
    if any(
        parameter.data_ptr() not in held and not name.startswith("prompt_encoder.")
        for name, parameter in trained_parameters(module).items()
    ):
        return None
    config = _settings(module) | {"inference_mode": True}
    base = str(config.get(_BASE) or "")
    if not _NAME_ON_A_HUB.fullmatch(base) or Path(base).exists():  # a release holds no path
        config[_BASE] = None
    return config


def adapter_tensors(module: Any) -> dict[str, Tensor]:
    """Return the active adapter's tensors, under the names that peft's files give them."""
    from peft import get_peft_model_state_dict

    name = module.active_adapters[0]
    return get_peft_model_state_dict(module, adapter_name=name, save_embedding_layers=False)


def with_adapter(module: Any, config: dict[str, Any], tensors: dict[str, Tensor]) -> nn.Module:
    """Put an adapter on a base model, or into a peft model with the same settings, in place."""
    try:
        import peft
    except ImportError:
        raise InputError('it is an adapter, which needs peft: pip install ".[text]"') from None
    if config.get("megatron_config"):  # peft would import whatever module the file names
        raise InputError("its adapter is for Megatron, which only peft itself loads")
    if not is_peft(module):
        settings: Any = peft.PeftConfig.from_peft_type(**config)
        settings.base_model_name_or_path = getattr(module, "name_or_path", None) or None
        with seeded(0, torch.device("cpu")):  # its first weights must not move the caller's draws
            module = peft.get_peft_model(module, settings)
    else:
        own = _settings(module)
        if odd := sorted(
            k for k in own.keys() & config.keys() - _INCIDENTAL if own[k] != config[k]
        ):
            raise InputError(f"its adapter differs in {', '.join(odd)}; give the base model alone")
    if unmatched := adapter_tensors(module).keys() ^ tensors.keys():
        raise InputError(f"only one of them has {min(unmatched)}")
    peft.set_peft_model_state_dict(module, tensors, module.active_adapters[0])
    return module


def _settings(module: Any) -> dict[str, Any]:
    """Return the active adapter's config as JSON holds it, with its sets in order."""
    return json.loads(json.dumps(module.active_peft_config.to_dict(), default=sorted))
