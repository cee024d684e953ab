"""Tiny randomly initialized Hugging Face models, saved to a directory."""

import string

import tokenizers
import torch
import transformers

VOCABULARY = ["<pad>", "</s>", "<unk>", *string.ascii_lowercase, *string.digits, *string.punctuation]
LAYER_SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def save_with_tokenizer(directory, model_class, config, seed=0):
    """The tokenizer has a token for each character."""
    token_ids = {token: index for index, token in enumerate(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(token_ids, "<unk>"))
    tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex("."), "isolated")
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "$A </s>", special_tokens=[("</s>", 1)]
    )
    special_tokens = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special_tokens).save_pretrained(
        directory
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        model_class(config).save_pretrained(directory)
    return directory


def save_bert(directory, seed=0):
    config = transformers.BertConfig(vocab_size=len(VOCABULARY), initializer_range=0.5, **LAYER_SIZES)
    return save_with_tokenizer(directory, transformers.BertModel, config, seed)


def save_t5(directory, model_class=transformers.T5ForConditionalGeneration):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=len(VOCABULARY), decoder_start_token_id=0, **sizes)
    return save_with_tokenizer(directory, model_class, config)


def save_siglip(directory, seed=0):
    config = transformers.SiglipConfig(
        text_config=LAYER_SIZES | {"vocab_size": len(VOCABULARY), "max_position_embeddings": 16},
        vision_config=LAYER_SIZES | {"image_size": 56, "patch_size": 8},
    )
    transformers.SiglipImageProcessorPil(size={"height": 56, "width": 56}).save_pretrained(directory)
    return save_with_tokenizer(directory, transformers.SiglipModel, config, seed)
