"""Which kind of text model a module is. Only the module is asked, on texts that are nobody's."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from fedbound.sim.compute.devices import full_precision, raise_if_out_of_memory, seeded
from fedbound.sim.data.formats.tokens import ABSENT, IDS, MASK, Padding
from fedbound.sim.errors import InputError
from fedbound.sim.models.copies import copied, home_of
from fedbound.sim.models.text import Text
from fedbound.sim.models.user_module import close, first_sentence

TRIAL_LENGTH = 4  # short enough for any model


def takes_tokens(module: nn.Module | None) -> bool:
    """Return whether it is a text model of transformers, or peft's wrapper of one."""
    if getattr(module, "main_input_name", None) != IDS:
        return False
    inner: Any = getattr(module, "get_base_model", lambda: module)()
    return IDS in inspect.signature(inner.forward).parameters  # that name is also the default


def generates(module: nn.Module) -> bool:
    """Return whether it is, or holds, a model of transformers that writes text."""
    return any(getattr(part, "can_generate", bool)() for part in module.modules())


def setting(module: nn.Module, name: str) -> Any:
    """Return a value from the config of the outermost transformers model in a module, or None."""
    configs = (part.config for part in module.modules() if hasattr(part, "config"))
    return getattr(next(configs, None), name, None)


def examined(module: nn.Module) -> tuple[Text, Tensor]:
    """Return the module's kind, and its outputs for three trial texts.

    It is a language model if it has a logit for each token of its vocabulary at each position. Such
    a model is causal if no output depends on a later token.
    """
    if setting(module, "is_encoder_decoder"):
        raise InputError(
            "the model has an encoder and a decoder, which fedbound does not train. Give a causal "
            "or masked language model, or a classifier."
        )
    vocabulary = _vocabulary(module)
    parameters = inspect.signature(module.forward).parameters
    takes_mask = MASK in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    text = Text(vocabulary=vocabulary, padding=_padding(module, vocabulary), takes_mask=takes_mask)
    home = home_of(module)
    trial, rows = copied(module, home).eval(), trial_texts(text, 3).to(home)

    def logits(rows: Tensor) -> Tensor:
        try:
            with seeded(0, home), full_precision(), torch.enable_grad():
                found = text.logits(trial, rows)
            if not (found.is_floating_point() and len(found) == len(rows) and found.ndim <= 3):
                raise ValueError(f"it returns {found.dtype} of shape {tuple(found.shape)}")
        except Exception as error:
            raise_if_out_of_memory(error)
            raise InputError(
                f"the model fails on {len(rows)} short texts ({first_sentence(error)}). It is "
                "called as module(input_ids, attention_mask=…), and should return logits for each "
                "text or for each token."
            ) from error
        return found

    text = text.model_copy(update={"per_token": logits(rows).ndim == 3})
    outputs, shorter, changed = logits(rows), rows.clone(), rows.clone()
    shorter[0, :, 2:], changed[..., 2:] = ABSENT, rows.roll(1, 0)[..., 2:]
    padded, alone = logits(shorter)[0], logits(shorter[[0, 0]])[0]
    language = text.per_token and (outputs.shape[-1] == vocabulary or generates(module))
    found = {
        "pads": close(padded[: len(alone)] if text.per_token else padded, alone),
        "language_model": language,
        "causal": language and close(logits(changed)[:, :2], outputs[:, :2], 1e-5),
    }
    return text.model_copy(update=found), outputs


def trial_texts(text: Text, count: int) -> Tensor:
    """Return made-up rows of one length, which hold no padding token."""
    words = torch.arange(text.vocabulary)
    words = words[words != text.padding.token] if text.padding.token is not None else words
    places = torch.arange(count * TRIAL_LENGTH).view(TRIAL_LENGTH, count).T
    return words[(len(words) // 2 + places) % len(words)][:, None]


def _vocabulary(module: nn.Module) -> int:
    """Return the rows of the module's input embedding, which is its first unless it says which."""
    says: Any = next((part for part in module.modules() if takes_tokens(part)), None)
    layers = (module if says is None else says.get_input_embeddings()).modules()
    if (found := next((one for one in layers if isinstance(one, nn.Embedding)), None)) is None:
        raise InputError(f"the model has no nn.Embedding, so it cannot take {IDS}.")
    return found.num_embeddings


def _padding(module: nn.Module, vocabulary: int) -> Padding:
    token = setting(module, "pad_token_id")
    if not (isinstance(token, int) and 0 <= token < vocabulary):
        return Padding()
    marks = (setting(module, name) for name in ("bos_token_id", "eos_token_id"))
    starts, ends = (token in (mark if isinstance(mark, list) else [mark]) for mark in marks)
    return Padding(token, starts, ends)
