/* A language model's entry points. The includer defines MODEL_RECORD, which has a field `length`; NAMED, which gives the
 * names of its functions; and CODE, those of its codes. */
int NAMED(prefill)(MODEL_RECORD *self, const int32_t tokens[], int count, float logits[], ERROR_RECORD *error) {
    if (!self || !tokens || !logits || count < 1) return fail(error, CODE(BAD_ARGUMENT), 0, "there are no tokens, or a pointer is null");
    for (int i = 0; i < count; ++i)
        if (tokens[i] < 0 || tokens[i] >= MODEL_VOCABULARY)
            return fail(error, CODE(BAD_ARGUMENT), 0, "%d is no token of a vocabulary of %d", (int)tokens[i], MODEL_VOCABULARY);
    if (count > MODEL_CONTEXT_LENGTH - self->length)
        return fail(error, CODE(OVERFLOW), 0, "the context has %d of %d tokens, and no room for %d more", self->length,
                    MODEL_CONTEXT_LENGTH, count);
    for (int done = 0; done < count; done += MODEL_PREFILL_CHUNK) {
        const int32_t position = self->length + done, own = count - done < MODEL_PREFILL_CHUNK ? count - done : MODEL_PREFILL_CHUNK;
        const unsigned char entry = own > 1 ? MODEL_ENTRY_PREFILL : MODEL_ENTRY_DECODE;
        int32_t chunk[MODEL_PREFILL_CHUNK] = {0};
        memcpy(chunk, tokens + done, (size_t)own * sizeof *tokens);
        const int code = NAMED(run)(self, (const void *[]){chunk, &position, &own, &entry}, (void *[]){logits}, error);
        if (code) return code;
    }
    self->length += count;
    return CODE(OK);
}

int NAMED(decode)(MODEL_RECORD *self, int32_t token, float logits[], ERROR_RECORD *error) {
    return NAMED(prefill)(self, &token, 1, logits, error);
}

/* No kernel reads the cache beyond the length, so nothing needs to be cleared. */
void NAMED(reset)(MODEL_RECORD *self) {
    if (self) self->length = 0;
}

int NAMED(length)(const MODEL_RECORD *self) { return self ? self->length : 0; }
