"""Opens a language model that is exported as several files, or that takes embeddings, as one decoder."""

from pathlib import Path

from converters.diagnostics import Code, ConversionError, error
from converters.formats.exports import language_files_with
from converters.importers.decoder_inputs import EMBEDDINGS_INPUT, EXPORT
from converters.importers.embedding_source import EmbeddingSource
from converters.importers.encoder_decoder import EncoderDecoderSource, reads_an_encoder
from converters.importers.formats import open_source
from converters.importers.source import FileSource


def as_language_model(source: FileSource, path: Path) -> FileSource:
    """Returns the whole language model that the file at `path` belongs to. `source` is that file, opened."""
    if source.onnx_file is None:
        raise ConversionError(error(Code.NOT_A_DECODER, 'Option "llm" takes ONNX models only.', EXPORT))
    files = language_files_with(path.name, [x.name for x in path.parent.iterdir()])

    def opened(name: str) -> FileSource:
        return source if name == path.name else open_source(path.with_name(name))

    decoder = opened(files.decoder).with_whole_caches()
    if files.encoder and reads_an_encoder(decoder):
        first = opened(files.first_decoder) if files.first_decoder else None
        return EncoderDecoderSource(opened(files.encoder), first, decoder, path.parent)
    if any(one.name == EMBEDDINGS_INPUT for one in decoder.inputs):
        return EmbeddingSource(opened(files.embedder) if files.embedder else None, decoder)
    return decoder
