"""Models and tokenizers by name or folder, for the command. No code from there is run."""

import sys

import torch
import transformers
from torch import nn

from qfx.errors import Error, summary
from qfx.ir.types import Anything

_SAFELY = {"trust_remote_code": False}


def load_model(name: str, dtype: torch.dtype, pretrained: bool) -> nn.Module:
    """In the class that its config names, so that it keeps its head."""
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name, **_SAFELY)
        cls = getattr(transformers, next(iter(config.architectures or ()), ""), None)
        if not (isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)):
            raise ValueError(f"its architecture, {config.architectures}, is not the library's own")
        if pretrained:
            return cls.from_pretrained(name, config=config, dtype=dtype)
        return nn.Module.to(cls(config), dtype)
    except Exception as error:  # Downloads fail in many ways.
        raise Error(
            f"transformers could not load {name!r}: {summary(error)} Check the name."
        ) from error


def load_tokenizer(name: str, *, padding: bool = True) -> Anything:
    """With `padding`, it is set to pad on the right."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **_SAFELY)
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # It makes one up, for a bare config.
            raise ValueError("it has no vocabulary")
    except Exception as error:
        raise Error(
            f"Cannot load a tokenizer from {name!r}: {summary(error)} Name one with --tokenizer."
        ) from error
    if not padding:
        return tokenizer
    if tokenizer.pad_token is None:  # The mask hides it, so any token will do.
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
    tokenizer.padding_side = "right"
    return tokenizer
