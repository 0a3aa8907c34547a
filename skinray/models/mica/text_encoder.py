"""The frozen text encoder, which runs once before training."""

import torch
from torch import Tensor

from skinray.errors import InputError


@torch.no_grad()
def embed_texts(encoder_name: str, texts: list[str]) -> list[Tensor]:
    """Return the token embeddings [tokens, width] of each of `texts`, without the special tokens."""
    import transformers

    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(encoder_name)
        encoder = transformers.AutoModel.from_pretrained(encoder_name).eval()
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"model.text_encoder: could not load {encoder_name}: {cause}") from error
    batch = tokenizer(texts, padding=True, truncation=True, return_special_tokens_mask=True, return_tensors="pt")
    word_masks = ~batch.pop("special_tokens_mask").bool()
    hidden_states = encoder(**batch).last_hidden_state
    return [states[mask].float() for states, mask in zip(hidden_states, word_masks, strict=True)]
