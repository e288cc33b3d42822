"""Runs in PyTorch's environment, and saves tiny seeded models of transformers: tiny_transformers.py FOLDER NAME...

Each goes into FOLDER/NAME, and what transformers computes with it into FOLDER/NAME.npz. "llama.gguf" is a file.
"""

import sys
from pathlib import Path

import gguf
import numpy as np
import tokenizers
import torch
import transformers as tf

WORDS, PROMPT_TOKENS, NEW_TOKENS = 96, 40, 8  # The prompt is longer than the windows and the original context.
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
WHISPER_FEATURES = tf.WhisperFeatureExtractor(chunk_length=1)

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
    "mamba": lambda: tf.MambaForCausalLM(tf.MambaConfig(**TOKENS, hidden_size=64, num_hidden_layers=2, state_size=4)),
    "qwen3_5": lambda: tf.Qwen3_5ForCausalLM(
        tf.Qwen3_5TextConfig(
            **DECODER,
            head_dim=16,
            layer_types=["linear_attention", "full_attention"],
            **{f"linear_{kind}_head_dim": 16 for kind in ("key", "value")},
            **{f"linear_num_{kind}_heads": 2 for kind in ("key", "value")},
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
    (model := seeded(name)).save_pretrained(folder)
    words = ["<pad>", "<s>", "</s>", "<unk>", *(f"w{n}" for n in range(4, WORDS))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: n for n, x in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), words, strict=False))
    tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    if name == "whisper":
        WHISPER_FEATURES.save_pretrained(folder)
    return model


def save_gguf(path):
    """Writes the Llama with 8-bit matrices, and returns the model that transformers makes of that file."""
    model, writer = seeded("llama"), gguf.GGUFWriter(path, "llama")
    config = model.config
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(WORDS)
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(["<pad>", "<s>", "</s>", "ab", *map(chr, range(33, 33 + WORDS - 4))])
    writer.add_token_types([3, 3, 3, *[1] * (WORDS - 3)])
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    names, eight_bits = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2), gguf.GGMLQuantizationType.Q8_0
    for key, weight in model.state_dict().items():
        kind = eight_bits if weight.ndim > 1 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(names.get_name(key, [".weight"]), gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tf.AutoModelForCausalLM.from_pretrained(path.parent, gguf_file=path.name, dtype=torch.float32)


def results(model):
    """Returns inputs and their logits. A generative model continues greedily, each time on the whole sequence."""
    ids, name = torch.randint(4, WORDS, (1, PROMPT_TOKENS)), model.main_input_name
    given = {"pixel_values": torch.randn(1, 3, 32, 32), "input_features": 0.1 * torch.randn(1, 12000)}.get(name, ids)
    inputs = {name: given}
    if name == "input_features":
        inputs[name] = WHISPER_FEATURES(given[0].numpy(), sampling_rate=16000, return_tensors="pt")[name]
    if not model.can_generate():
        inputs |= {"attention_mask": torch.ones_like(ids), "token_type_ids": ids % 2} if given is ids else {}
        return inputs | {"logits": model(**inputs).logits}
    source = inputs if model.config.is_encoder_decoder else {}
    tokens = torch.randint(4, WORDS, (1, PROMPT_TOKENS))
    for _ in range(NEW_TOKENS):
        logits = model(**source, **{"decoder_input_ids" if source else "input_ids": tokens}, use_cache=False).logits[0]
        tokens = torch.cat([tokens, logits[-1].argmax().reshape(1, 1)], dim=1)
    found = {"prompt": tokens[0, :PROMPT_TOKENS], "new": tokens[0, PROMPT_TOKENS:]}
    return found | {"logits": logits[PROMPT_TOKENS - 1 :]} | ({"source": given[0]} if source else {})


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for name in sys.argv[2:]:
        path = Path(sys.argv[1], name)
        np.savez(f"{path}.npz", **results(save_gguf(path) if path.suffix == ".gguf" else save(name, path)))
