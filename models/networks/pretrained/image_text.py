"""Models that embed both images and texts, as CLIP and SigLIP do."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gradsight.explain.backend.wrapper import Wrapper
from gradsight.explain.state import evaluating
from gradsight.models.errors import LabelError, QuestionError, reason, shorten
from gradsight.models.files.hub import has_vocabulary

_SIGLIP_TOKENS = 64
_TEXTS_A_PASS = 32
_TEXT_LAYERS = ("text_model", "text_projection")
_SCORING = ("logit_scale", "logit_bias")


def is_siglip(config: Any) -> bool:
    return bool(config.model_type.startswith("siglip"))


class TextReader:
    """A folder's tokenizer, or why it has none. That matters only once a text is given."""

    def __init__(self, folder: Path, config: Any) -> None:
        from transformers import AutoTokenizer

        self._tokenizer: Any = None
        self._fault = "it was saved without its tokenizer. Call its processor's save_pretrained too"
        self._most_tokens: int = getattr(config.get_text_config(), "max_position_embeddings", 512)
        # SigLIP reads its last position, which in training was always that of a fully padded text.
        self._padding: dict[str, Any] = {"padding": True}
        if is_siglip(config):
            self._most_tokens = min(self._most_tokens, _SIGLIP_TOKENS)
            self._padding = {"padding": "max_length", "max_length": self._most_tokens}
        # Without a vocabulary, transformers would make a tokenizer that knows no word.
        if not has_vocabulary(folder):
            return
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(
                folder, local_files_only=True, trust_remote_code=False
            )
        except Exception as error:
            self._fault = f"its tokenizer does not load ({reason(error)})"
            if find_spec("sentencepiece") is None:
                self._fault += ". Run pip install 'gradsight[transformers]'"

    def __deepcopy__(self, memo: object) -> Self:
        """Share the tokenizer among the copies of a network, since a vocabulary is large."""
        return self

    def ids(self, text: str) -> tuple[int, ...]:
        """Give a text's tokens, and refuse one that the model would not read whole."""
        if self._tokenizer is None:
            raise QuestionError(f"The model cannot read text, since {self._fault}.")
        ids = self._tokenizer(text, verbose=False)["input_ids"]
        if len(ids) > self._most_tokens:
            raise QuestionError(
                f"{shorten(text)!r} has {len(ids)} tokens, and the model reads at most "
                f"{self._most_tokens}. Shorten it."
            )
        if not self._tokenizer.decode(ids, skip_special_tokens=True).strip():
            raise QuestionError(
                f"The model's tokenizer knows no word of {shorten(text)!r}. Write it in the "
                "language that the model was trained on."
            )
        return tuple(ids)

    def vectors(self, network: Any, texts: Sequence[str]) -> Tensor:
        """Embed texts that `ids` accepts, as rows of length 1."""
        rows = []
        for start in range(0, len(texts), _TEXTS_A_PASS):
            some = list(texts[start : start + _TEXTS_A_PASS])
            tokens = self._tokenizer(some, return_tensors="pt", **self._padding).to(network.device)
            with evaluating(network), torch.no_grad():
                found = network.get_text_features(tokens["input_ids"], tokens.get("attention_mask"))
            rows.append(found.pooler_output)
        return F.normalize(torch.cat(rows), dim=1)


class ImageTower(Wrapper):
    """The image side of the model. The text side stays at hand for questions."""

    def __init__(self, network: nn.Module, reader: TextReader) -> None:
        super().__init__(network)
        self.reader = reader

    def forward(self, images: Tensor) -> Any:
        network: Any = self.wrapped
        return network.get_image_features(pixel_values=images)

    def embed_text(self, text: str) -> Tensor:
        self.reader.ids(text)
        return self.reader.vectors(self.wrapped, [text])[0]


class PromptedClassifier(nn.Module):
    """The image side under a linear head, whose rows are the prompts' scaled vectors.

    Its logits are the model's own `logits_per_image`. It takes the text side out of `network`.
    """

    def __init__(self, network: Any, reader: TextReader, prompts: Sequence[str]) -> None:
        super().__init__()
        _check_prompts(network, reader, prompts)
        # The head is part of the model's digest. Worked out in float64, it rounds to the same
        # float32 on other processors and with other numbers of threads.
        for name, layer in network.named_children():
            if name in _TEXT_LAYERS:
                layer.double()
        rows = reader.vectors(network, prompts) * network.logit_scale.detach().double().exp()
        self.encoder = network
        self.head = nn.Linear(rows.shape[1], len(rows))
        bias = getattr(network, "logit_bias", torch.zeros(1))
        self.head.load_state_dict({"weight": rows, "bias": bias.expand(len(rows))})
        for name in (*_TEXT_LAYERS, *_SCORING):
            if hasattr(network, name):
                delattr(network, name)

    def forward(self, images: Tensor) -> Tensor:
        vectors = self.encoder.get_image_features(pixel_values=images).pooler_output
        logits: Tensor = self.head(F.normalize(vectors, dim=1))
        return logits


def _check_prompts(network: Any, reader: TextReader, prompts: Sequence[str]) -> None:
    if not hasattr(network, "logit_scale"):
        raise LabelError(
            f"A {type(network).__name__} does not score texts as CLIP and SigLIP do, so it takes "
            "no prompts. Leave them out, and ask with text."
        )
    if len(prompts) == 1 and not is_siglip(network.config):
        raise LabelError(
            "This model's probabilities are a softmax over its prompts, so one alone always gets "
            "100%. Give two or more; or leave them out, and ask with text."
        )
    seen: dict[tuple[int, ...], str] = {}
    for prompt in prompts:
        if (ids := reader.ids(prompt)) in seen:
            raise LabelError(
                f"The prompts {shorten(seen[ids])!r} and {shorten(prompt)!r} are the same to the "
                "model's tokenizer. Leave one out, or reword it."
            )
        seen[ids] = prompt
