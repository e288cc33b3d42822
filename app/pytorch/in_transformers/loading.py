"""Loads a model in float32, without running any code of its own, and saves the files that go with it."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers

_COPIED = (
    *("generation_config.json", "config.json", "preprocessor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"),
)
_OLDER_TOKENIZERS = "vocab.txt", "vocab.json", "*.model"


def _model_class(config: Any, is_gguf: bool) -> Any:
    """Returns the class that the weights were saved from. A GGUF file names none."""
    named = getattr(transformers, next(iter(config.architectures or ()), ""), None)
    if named or not (is_gguf or config.architectures):
        return named or transformers.AutoModel
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def load(place: dict[str, Any]) -> tuple[Any, set[str]]:
    """Returns the model that `locate` found, and the names of the weights that its files lack."""
    keywords = {"revision": place.get("revision", "main"), "trust_remote_code": False}
    keywords |= {"gguf_file": place["gguf"]} if place["gguf"] else {}
    config = transformers.AutoConfig.from_pretrained(place["weights"], **keywords)
    if place["gguf"] and hasattr(transformers, "GgufConfig"):  # transformers 5 would keep the blocks, for its kernels.
        keywords["quantization_config"] = transformers.GgufConfig(dequantize=True)
    model, found = _model_class(config, bool(place["gguf"])).from_pretrained(
        place["weights"], dtype=torch.float32, attn_implementation="eager", output_loading_info=True, **keywords
    )
    return model.eval(), set(found["missing_keys"])


def save_companions(model: Any, place: dict[str, Any], out: Path) -> None:
    """Saves the configurations and the tokenizer. Those that the model's folder has are copied as they are."""
    folder, gguf = Path(place["folder"]), place["gguf"]
    model.config.to_json_file(out / "config.json")
    if model.can_generate():
        model.generation_config.to_json_file(out / "generation_config.json")
    is_older = not (folder / "tokenizer.json").is_file() and any(any(folder.glob(x)) for x in _OLDER_TOKENIZERS)
    if gguf or is_older:
        keywords = {"gguf_file": gguf} if gguf else {}
        transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **keywords).save_pretrained(out)
    if gguf:
        return
    if (path := folder / "processor_config.json").is_file():  # transformers 5 keeps the preprocessor's in there.
        parts = json.loads(path.read_bytes())
        if part := parts.get("feature_extractor") or parts.get("image_processor"):
            (out / "preprocessor_config.json").write_text(json.dumps(part))
    for name in _COPIED if model.can_generate() else _COPIED[1:]:
        if (folder / name).is_file():
            shutil.copyfile(folder / name, out / name)
