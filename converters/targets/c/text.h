/* Turns tokens into UTF-8. A token's bytes lie in TOKEN_BYTES, from its TOKEN_STARTS to the next token's. */
#include "vocabulary.h"

static void append_bytes(model_text *stream, const void *bytes, size_t count) {
    memcpy(stream->text + stream->length, bytes, count);
    stream->text[stream->length += count] = 0;
    stream->held_count = 0;
}

static void append_replacement(model_text *stream) { append_bytes(stream, "\xEF\xBF\xBD", 3); }

/* Returns the length of the UTF-8 character that this byte starts, or 0 if it starts none. */
static int character_length(unsigned char lead) {
    return lead < 0x80 ? 1 : lead < 0xC2 ? 0 : lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : lead < 0xF5 ? 4 : 0;
}

/* The second byte's range rules out overlong forms, surrogates, and numbers beyond U+10FFFF. */
static int continues_character(const model_text *stream, unsigned char byte) {
    const unsigned char lead = stream->held_count == 1 ? stream->held[0] : 0;
    return byte >= (lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80) && byte <= (lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF);
}

const char *model_text_add(model_text *stream, int32_t token) {
    stream->text[stream->length = 0] = 0;
    if (!is_in_vocabulary(token)) return stream->text;
    for (uint32_t at = TOKEN_STARTS[token]; at < TOKEN_STARTS[token + 1]; ++at) {
        const unsigned char byte = TOKEN_BYTES[at];
        const int is_dropped = DROPS_FIRST_SPACE && !stream->has_begun && byte == ' ';
        stream->has_begun = 1;
        if (is_dropped) continue;
        if (stream->held_count && !continues_character(stream, byte)) append_replacement(stream);
        stream->held[stream->held_count++] = byte;
        const int length = character_length(stream->held[0]);
        if (!length) append_replacement(stream);
        else if (length == stream->held_count) append_bytes(stream, stream->held, (size_t)length);
    }
    return stream->text;
}

const char *model_text_end(model_text *stream) {
    stream->text[stream->length = 0] = 0;
    if (stream->held_count) append_replacement(stream);
    return stream->text;
}
