/* A language model's entry points. The includer defines MODEL_RECORD, which has a language_context `language`; NAMED,
 * which gives the names of its functions; and CODE, those of its codes. */
#ifndef MODEL_LONG_ROPE_AFTER
#define MODEL_LONG_ROPE_AFTER MODEL_CONTEXT_LENGTH
#endif

static int check_tokens(const int32_t tokens[], int count, int has_embeddings, ERROR_RECORD *error) {
    for (int i = 0; i < count; ++i) {
        if (has_embeddings && tokens[i] == -1) continue;
        if (tokens[i] < 0 || tokens[i] >= MODEL_VOCABULARY)
            return fail(error, CODE(BAD_ARGUMENT), 0, "%d is no token of a vocabulary of %d", (int)tokens[i], MODEL_VOCABULARY);
#ifdef MODEL_TAKES_ONLY_EMBEDDINGS
        return fail(error, CODE(BAD_ARGUMENT), 0, "the model has no embedding table, so it takes no token ids");
#endif
    }
    return CODE(OK);
}

/* Runs prefill or decode on `count` tokens at `position`. The whole prompt ends at `end`. */
static int run_chunk(MODEL_RECORD *self, const int32_t chunk[], int32_t position, int32_t count, int32_t end, float logits[],
                     ERROR_RECORD *error) {
    const unsigned char entry = count > 1 ? MODEL_ENTRY_PREFILL : MODEL_ENTRY_DECODE;
    const void *inputs[MODEL_INPUT_COUNT] = {[MODEL_INPUT_COUNT - 1] = &entry};
    void *outputs[MODEL_OUTPUT_COUNT] = {[MODEL_LOGITS_OUTPUT] = logits};
    (void)chunk, (void)position, (void)end;
#ifdef MODEL_TOKENS_INPUT
    inputs[MODEL_TOKENS_INPUT] = chunk;
#endif
#ifdef MODEL_POSITION_INPUT
    inputs[MODEL_POSITION_INPUT] = &position;
#endif
#ifdef MODEL_COUNT_INPUT
    inputs[MODEL_COUNT_INPUT] = &count;
#endif
#ifdef MODEL_PROMPT_END_INPUT
    inputs[MODEL_PROMPT_END_INPUT] = &end;
#endif
#ifdef MODEL_EMBEDDINGS_INPUT
    inputs[MODEL_EMBEDDINGS_INPUT] = self->language.chunk;
#endif
    return NAMED(run)(self, inputs, outputs, error);
}

#ifdef MODEL_EMBEDDING_WIDTH
/* Puts the embedding for a position into the chunk, and advances `given` if it comes from there. */
static void place_embedding(language_context *context, int position, int slot, const float **given) {
    const size_t bytes = sizeof *context->chunk;
    const int is_new = position >= context->length;
    memcpy(context->chunk[slot], is_new ? *given : context->rows[position], bytes);
    if (is_new && MAY_REPLAY) memcpy(context->rows[position], *given, bytes);
    if (is_new) *given += MODEL_EMBEDDING_WIDTH;
}

static int reserve_embeddings(language_context *context, int count) {
    if (!MAY_REPLAY || count <= context->row_count) return 1;
    count = 2 * count < MODEL_CONTEXT_LENGTH ? 2 * count : MODEL_CONTEXT_LENGTH;
    void *const larger = realloc(context->rows, (size_t)count * sizeof *context->rows);
    if (larger) context->rows = larger, context->row_count = count;
    return larger != NULL;
}
#endif

static int append_tokens(MODEL_RECORD *self, const int32_t tokens[], const float *embeddings, int count, float logits[],
                         ERROR_RECORD *error) {
    if (!self || !tokens || !logits || count < 1) return fail(error, CODE(BAD_ARGUMENT), 0, "there are no tokens, or a pointer is null");
    language_context *const context = &self->language;
    int code = check_tokens(tokens, count, embeddings != NULL, error);
    if (code) return code;
    if (count > MODEL_CONTEXT_LENGTH - context->length)
        return fail(error, CODE(OVERFLOW), 0, "the context has %d of %d tokens, and no room for %d more", context->length,
                    MODEL_CONTEXT_LENGTH, count);
#ifdef MODEL_START_TOKEN
    if (!context->is_encoded) return fail(error, CODE(BAD_ARGUMENT), 0, "the encoder has been given no source");
#endif
    const int length = context->length, end = length + count, is_long = end > MODEL_LONG_ROPE_AFTER;
#ifdef MODEL_EMBEDDING_WIDTH
    if (embeddings && !reserve_embeddings(context, end)) return fail(error, CODE(OUT_OF_MEMORY), 0, "no memory to keep the embeddings");
#endif
    const int start = !MAY_REPLAY ? length : is_long == context->is_long ? context->taken : 0;
    if (MAY_REPLAY) memcpy(context->tokens + length, tokens, (size_t)count * sizeof *tokens);
    context->taken = 0; /* It stays so after a failure, which leaves the state unknown. */
    for (int position = start; position < end; position += MODEL_PREFILL_CHUNK) {
        const int own = end - position < MODEL_PREFILL_CHUNK ? end - position : MODEL_PREFILL_CHUNK;
        int32_t chunk[MODEL_PREFILL_CHUNK] = {0};
        memcpy(chunk, MAY_REPLAY ? context->tokens + position : tokens + (position - length), (size_t)own * sizeof *tokens);
#ifdef MODEL_EMBEDDING_WIDTH
        for (int i = 0; i < own; ++i)
            if (chunk[i] < 0) place_embedding(context, position + i, i, &embeddings);
#endif
        if ((code = run_chunk(self, chunk, position, own, end, logits, error))) return code;
    }
    context->length = context->taken = end, context->is_long = is_long;
    return CODE(OK);
}

int NAMED(prefill)(MODEL_RECORD *self, const int32_t tokens[], int count, float logits[], ERROR_RECORD *error) {
    return append_tokens(self, tokens, NULL, count, logits, error);
}

#ifdef MODEL_EMBEDDING_WIDTH
int NAMED(prefill_embeddings)(MODEL_RECORD *self, const int32_t tokens[], const float embeddings[], int count, float logits[],
                              ERROR_RECORD *error) {
    return append_tokens(self, tokens, embeddings, count, logits, error);
}
#endif

int NAMED(decode)(MODEL_RECORD *self, int32_t token, float logits[], ERROR_RECORD *error) {
    return append_tokens(self, &token, NULL, 1, logits, error);
}

/* No kernel reads the cache beyond the length, and recurrent state starts anew at position 0, so nothing is cleared. */
int NAMED(rewind)(MODEL_RECORD *self, int length, ERROR_RECORD *error) {
    if (!self || length < 0 || length > self->language.length)
        return fail(error, CODE(BAD_ARGUMENT), 0, "the context has %d tokens, so it can't be rewound to %d", NAMED(length)(self), length);
#ifdef MODEL_IS_RECURRENT
    if (length < self->language.taken) self->language.taken = 0;
#else
    if (length < self->language.taken) self->language.taken = length;
#endif
    self->language.length = length;
    return CODE(OK);
}

void NAMED(reset)(MODEL_RECORD *self) { NAMED(rewind)(self, 0, NULL); }

int NAMED(length)(const MODEL_RECORD *self) { return self ? self->language.length : 0; }

#ifdef MODEL_START_TOKEN
int NAMED(encode)(MODEL_RECORD *self, const MODEL_SOURCE_TYPE source[], int count, ERROR_RECORD *error) {
    if (!self || !source || count < 1) return fail(error, CODE(BAD_ARGUMENT), 0, "the source is empty, or a pointer is null");
    if (count > MODEL_SOURCE_CAPACITY || count < MODEL_SOURCE_LEAST)
        return fail(error, count < MODEL_SOURCE_LEAST ? CODE(BAD_ARGUMENT) : CODE(OVERFLOW), 0,
                    "the source has %d elements, and the encoder takes %d", count, MODEL_SOURCE_CAPACITY);
    const unsigned char entry = MODEL_ENTRY_ENCODE;
    const void *inputs[MODEL_INPUT_COUNT] = {[MODEL_INPUT_COUNT - 1] = &entry};
#ifdef MODEL_SOURCE_LENGTH_INPUT
    const int32_t length = count;
    inputs[MODEL_SOURCE_LENGTH_INPUT] = &length;
    if (check_tokens(source, count, 0, error)) return CODE(BAD_ARGUMENT);
#endif
    MODEL_SOURCE_TYPE *const padded = calloc(MODEL_SOURCE_CAPACITY, sizeof *source);
    if (!padded) return fail(error, CODE(OUT_OF_MEMORY), 0, "no memory to pad the source");
    inputs[MODEL_SOURCE_INPUT] = memcpy(padded, source, (size_t)count * sizeof *source);
    NAMED(reset)(self);
    const int code = NAMED(run)(self, inputs, (void *[MODEL_OUTPUT_COUNT]){0}, error);
    self->language.is_encoded = !code;
    free(padded);
    return code;
}
#endif
