"""`attn_implementation="monojog"`."""

import warnings
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from monojog.torch._function import scaled_dot_product_attention

NAME = "monojog"

# Arguments by which some models change attention in ways that we do not follow.
_UNSUPPORTED = ("s_aux", "head_mask")
_SUPPORT: dict[type, bool] = {}


def register() -> None:
    if find_spec("transformers") is None:
        return
    try:
        from transformers import AttentionInterface, AttentionMaskInterface

    except ImportError:
        # Before 4.53, transformers cannot take a mask function, and its own error says that the name is unknown.
        return
    AttentionInterface.register(NAME, attention)
    AttentionMaskInterface.register(NAME, mask)


def mask(*arguments: Any, **options: Any) -> Any:
    """Masks are made as for "sdpa": bool, or None where plain causal or full attention says it all.

    A model that does not support "sdpa" may use the mask in code of its own, which needs it additive and whole.
    """
    from transformers.masking_utils import eager_mask, sdpa_mask

    make = sdpa_mask if _supports_sdpa(type(options.get("config"))) else eager_mask
    return make(*arguments, **options)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _supports_sdpa(config_class: type) -> bool:
    """Asks the models that take this config. An unknown one gets the additive mask, which is always right."""
    from transformers import PreTrainedModel

    if config_class not in _SUPPORT:
        waiting, models = [PreTrainedModel], []
        while waiting:
            models.append(waiting.pop())
            waiting += models[-1].__subclasses__()
        models = [model for model in models if getattr(model, "config_class", None) is config_class]
        _SUPPORT[config_class] = bool(models) and all(model._supports_sdpa for model in models)
        if models and not any(model._supports_sdpa or model._supports_attention_backend for model in models):
            warnings.warn(f"models with a {config_class.__name__} may keep their own attention code", stacklevel=2)
    return _SUPPORT[config_class]


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    output_attentions: bool | None = False,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes [batch, heads, tokens, size], and gives [batch, tokens, heads, size]."""
    for name in _UNSUPPORTED:
        if others.get(name) is not None:
            raise NotImplementedError(f'attn_implementation="{NAME}" does not support {name}')
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    # With no mask, a single query sees the whole cache, and several start at its beginning.
    is_causal = bool(is_causal and attention_mask is None and query.shape[2] > 1)

    mask = None if attention_mask is None else attention_mask[..., : key.shape[2]]
    if position_bias is not None and mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, position_bias, -torch.inf)
    elif position_bias is not None:
        mask = position_bias if mask is None else mask + position_bias

    wants_weights = bool(output_attentions or getattr(getattr(module, "config", None), "output_attentions", False))
    results = scaled_dot_product_attention(
        query,
        key,
        value,
        mask,
        dropout,
        is_causal,
        scaling,
        True,
        softcap=softcap,
        return_weights=wants_weights or None,
    )
    output, weights = results if wants_weights else (results, None)
    return output.transpose(1, 2).contiguous(), None if weights is None else weights.to(output.dtype)
