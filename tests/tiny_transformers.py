"""Runs in PyTorch's environment, and saves tiny seeded models of transformers: tiny_transformers.py FOLDER NAME..."""

import sys
from pathlib import Path

import tokenizers
import torch
import transformers as tf

WORDS = 96
TOKENS = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYERS = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = TOKENS | LAYERS | {"num_key_value_heads": 2, "max_position_embeddings": 128}
BOTH_SIDES = TOKENS | {"d_model": 64, "decoder_start_token_id": 1}
for side in ("encoder", "decoder"):
    BOTH_SIDES |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 96}
LONG_ROPE = {
    "type": "longrope",
    "short_factor": [1 + n / 16 for n in range(8)],
    "long_factor": [2.0 + 3 * n for n in range(8)],
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
IMAGES = LAYERS | {"image_size": 32, "patch_size": 8}

MODELS = {
    "llama": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**DECODER)),
    "mistral": lambda: tf.MistralForCausalLM(tf.MistralConfig(**DECODER, sliding_window=24)),
    "gemma3": lambda: tf.Gemma3ForCausalLM(
        tf.Gemma3TextConfig(
            **DECODER, head_dim=16, sliding_window=24, layer_types=["sliding_attention", "full_attention"]
        )
    ),
    "gpt2": lambda: tf.GPT2LMHeadModel(tf.GPT2Config(**TOKENS, n_embd=64, n_layer=2, n_head=4, n_positions=128)),
    "phi3": lambda: tf.Phi3ForCausalLM(
        tf.Phi3Config(**DECODER, original_max_position_embeddings=32, rope_scaling=dict(LONG_ROPE))
    ),
    "lfm2": lambda: tf.Lfm2ForCausalLM(
        tf.Lfm2Config(
            **DECODER | {"num_hidden_layers": 3},
            layer_types=["conv", "full_attention", "conv"],
            block_auto_adjust_ff_dim=False,
        )
    ),
    "mixtral": lambda: tf.MixtralForCausalLM(tf.MixtralConfig(**DECODER, **EXPERTS)),
    "gpt_oss": lambda: tf.GptOssForCausalLM(tf.GptOssConfig(**DECODER, **EXPERTS, head_dim=16, sliding_window=24)),
    "bloom": lambda: tf.BloomForCausalLM(tf.BloomConfig(**TOKENS, hidden_size=64, n_layer=2, n_head=4)),
    "llava": lambda: tf.LlavaForConditionalGeneration(
        tf.LlavaConfig(
            vision_config=tf.CLIPVisionConfig(**IMAGES), text_config=tf.LlamaConfig(**DECODER), image_token_index=3
        )
    ),
    "t5": lambda: tf.T5ForConditionalGeneration(
        tf.T5Config(**TOKENS, d_model=64, d_kv=16, d_ff=96, num_layers=2, num_heads=4, decoder_start_token_id=0)
    ),
    "bart": lambda: tf.BartForConditionalGeneration(
        tf.BartConfig(**BOTH_SIDES, max_position_embeddings=128, forced_eos_token_id=None)
    ),
    "whisper": lambda: tf.WhisperForConditionalGeneration(
        tf.WhisperConfig(**BOTH_SIDES, max_source_positions=50, max_target_positions=64, begin_suppress_tokens=None)
    ),
    "bert": lambda: tf.BertForSequenceClassification(tf.BertConfig(**TOKENS, **LAYERS, max_position_embeddings=128)),
    "vit": lambda: tf.ViTForImageClassification(tf.ViTConfig(**IMAGES)),
}


def seeded(name):
    """The default weights are so small that attention is uniform, and a wrong position would not show."""
    torch.manual_seed(0)
    model = MODELS[name]().eval()
    for key, weight in model.named_parameters():
        if weight.ndim > 1:
            is_t5_query = key.endswith(".q.weight")  # T5 does not scale its scores.
            weight.data.normal_(0, 1.0 if "relative_attention_bias" in key else 0.04 if is_t5_query else 0.15)
        else:
            weight.data += 0.1 * torch.randn_like(weight)
    return model


def save(name, folder):
    seeded(name).save_pretrained(folder)
    words = ["<pad>", "<s>", "</s>", "<unk>", *(f"w{n}" for n in range(4, WORDS))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: n for n, x in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), words, strict=False))
    tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    if name == "whisper":
        tf.WhisperFeatureExtractor(chunk_length=1).save_pretrained(folder)


if __name__ == "__main__":
    for name in sys.argv[2:]:
        save(name, Path(sys.argv[1], name))
