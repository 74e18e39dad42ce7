"""A model that also sees or hears, in parts: its encoders, its language model and its head.

Its own code joins those, since where a picture's tokens go depends on the data.
"""

from torch import Tensor, nn
from transformers import PreTrainedModel

from qfx.bridges.transformers import stand_ins, with_cache
from qfx.bridges.transformers.decoder import Embedded
from qfx.bridges.transformers.model import is_empty
from qfx.capturing.dynamic_axes import Axes
from qfx.capturing.failure import CaptureError
from qfx.capturing.flat import Flat
from qfx.data.calls import Call
from qfx.errors import Error
from qfx.ir.module import Module
from qfx.ir.types import Anything

_INPUTS = {Embedded.ids, Embedded.mask, Embedded.positions}


def language_model(model: Anything) -> nn.Module | None:
    if not (isinstance(model, PreTrainedModel) and model.can_generate()):
        return None
    composite = model.config.get_text_config() is not model.config
    found = model.get_decoder() if composite and not model.config.is_encoder_decoder else None
    return found if isinstance(found, PreTrainedModel) and found is not model else None


def capture(model: nn.Module, call: Call, _: Axes) -> Module:
    """The language model, with its cache."""
    flat = Flat(model, call)
    given = {k: x for k, x in flat.build(flat.example()).items() if not is_empty(x)}
    own = {name: x for name, x in given.items() if name in _INPUTS and isinstance(x, Tensor)}
    try:
        if odd := given.keys() - own.keys() - {"use_cache", "return_dict"}:
            raise Error(f"it is given {min(odd)}.")
        with stand_ins.standing_in(stand_ins.usual(model)):
            return with_cache(model, Embedded, own, {})
    except (Error, KeyError) as error:
        raise CaptureError(f"No graph can keep its cache: {error}") from error
