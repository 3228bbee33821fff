"""Tiny models of images and texts, with seeded weights and a tokenizer of a few words."""

import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

WORDS = ["<pad>", "<unk>", "<start>", "a", "photo", "of", "cat", "dog", "bird", "red", ",", "<end>"]
PROMPTS = ["a cat", "a photo of a dog", "a red bird"]
_SIZES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def tokenizer(**options):
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    words.normalizer, words.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    ends = [(token, WORDS.index(token)) for token in ("<start>", "<end>")]
    words.post_processor = processors.TemplateProcessing("<start> $A <end>", special_tokens=ends)
    special = {"pad_token": "<pad>", "unk_token": "<unk>", "bos_token": "<start>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<end>", **special, **options
    )


def saved(folder, family="CLIP", *, with_tokenizer=True):
    """Give the network, its tokenizer and its image processor, which the folder then holds."""
    torch.manual_seed(0)
    ids = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": len(WORDS) - 1}
    text = _SIZES | ids | {"vocab_size": len(WORDS), "max_position_embeddings": 64}
    vision = _SIZES | {"image_size": 32, "patch_size": 8}
    config = getattr(transformers, f"{family}Config")(text_config=text, vision_config=vision)
    network = getattr(transformers, f"{family}Model")(config).eval()
    network.logit_scale.data.fill_(2.0)
    if family.startswith("Siglip"):
        network.logit_bias.data.fill_(-1.0)
    words = tokenizer(model_input_names=["input_ids"]) if family == "Siglip" else tokenizer()
    processor = transformers.SiglipImageProcessor(size={"height": 32, "width": 32})
    for part in (network, processor, *([words] if with_tokenizer else [])):
        part.save_pretrained(folder)
    return network, words, processor
