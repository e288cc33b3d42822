"""The part of a manifest that describes a language model, and the names of its entry points and their tensors."""

from typing import Literal

from pydantic import BaseModel, Field

ENCODE, PREFILL, DECODE, RESET = "encode", "prefill", "decode", "reset"
TOKEN_IDS, POSITION, COUNT, LOGITS = "tokens", "position", "count", "logits"
SOURCE, SOURCE_LENGTH = "source", "source_length"  # What `encode` takes. Only tokens have a length.
EMBEDDINGS = "embeddings"  # A row for each token of a call. It is read where the token's id is `GIVEN_EMBEDDING`.
PROMPT_END = "prompt_end"  # The position after the whole prompt of which a call brings one chunk.
GIVEN_EMBEDDING = -1
PAST, PRESENT = "past_key_values.", "present."  # Where state is passed in and out, its two names start with these.


class EntryCost(BaseModel):
    """The cost of one call of an entry point, on the targets that emit code."""

    steps: int = Field(description="The number of steps, which on Adreno are kernel launches.")
    bytes_moved: int | None = Field(None, description="The memory traffic with a full context.")
    packets: int | None = Field(
        None, description="Hexagon packets under the emulator, at the longest verified context."
    )


class Encoder(BaseModel):
    """Describes what the entry point `encode` takes, which the decoder then attends to."""

    kind: Literal["tokens", "audio", "tensor"] = Field(
        description="Token ids in int32, mono samples from -1 to 1 in float32, or a float32 tensor such as an image."
    )
    input: str = Field(description="The name under which samples give it.")
    shape: list[int] = Field(description="The shape of `source`. Fewer tokens or samples are padded with zeros.")
    sample_rate: int | None = None
    start_token: int = Field(description="The token with which the decoder starts.")


class LanguageModel(BaseModel):
    """Describes a bundle that the option `llm` made."""

    context_length: int
    prefill_chunk: int = Field(description="The most tokens in one call of prefill.")
    vocabulary: int
    cache_elements_per_token: int
    token_input: str = Field(description="The name of the source's input of token ids.")
    logits_output: str = Field(description="The name of the source's output of logits.")
    stop_tokens: list[int] = Field([], description="The end-of-sequence tokens, from the files beside the model.")
    encoder: Encoder | None = None
    embedding_width: int | None = Field(None, description="Set if embeddings may be given in place of token ids.")
    takes_tokens: bool = Field(True, description="False if it has no embedding table, and so takes only embeddings.")
    is_recurrent: bool = Field(
        False, description="True if it has state beside the KV cache. A call then starts at 0, or where the last ended."
    )
    long_rope_after: int | None = Field(
        None, description="A longer sequence has other rotary angles for all its tokens, so it is taken in anew."
    )
    entries: dict[str, EntryCost] = {}
