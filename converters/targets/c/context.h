/* What the host knows of a language model's context. */
#if defined(MODEL_IS_RECURRENT) || defined(MODEL_LONG_ROPE_AFTER)
#define MAY_REPLAY 1 /* The whole context may have to be taken in again, so its tokens are kept. */
#else
#define MAY_REPLAY 0
#endif

typedef struct {
    int length;
    int taken; /* How many of the tokens the state on the device stands for. */
    int is_long, is_encoded;
    int32_t tokens[MAY_REPLAY * MODEL_CONTEXT_LENGTH + 1];
#ifdef MODEL_EMBEDDING_WIDTH
    float (*rows)[MODEL_EMBEDDING_WIDTH]; /* The embeddings that were given, by position, if they may be needed again. */
    int row_count;
    float chunk[MODEL_PREFILL_CHUNK][MODEL_EMBEDDING_WIDTH];
#endif
} language_context;

/* Once the state is cleared, it stands for no tokens and no source. */
static inline void forget_context(language_context *context) { context->length = context->taken = context->is_encoded = 0; }
