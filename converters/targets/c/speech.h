/* Transcribes with Whisper, window by window, as transformers does. The includer defines Whisper's special tokens, and
 * MODEL_RECORD, NAMED and CODE as for language.h. */
#include <stdio.h>

#define SAMPLES_PER_FRAME (MODEL_SAMPLE_RATE / 100)
#define SAMPLES_PER_TIMESTAMP (MODEL_SAMPLE_RATE / 50)

typedef struct {
    MODEL_RECORD *self;
    const model_speech_config *config;
    NAMED(error) *error;
    const named_token *language, *task; /* Their tokens are -1 for a model that knows only English. */
    int has_timestamps, is_cancelled, prompt_count, count;
    size_t window_start, window_length; /* In samples. */
    int32_t tokens[MODEL_CONTEXT_LENGTH + 4];
    float logits[MODEL_VOCABULARY];
    char text[3 * MODEL_LONGEST_TOKEN * MODEL_CONTEXT_LENGTH + 4];
} transcription_state;

static int refuse_speech(NAMED(error) *error, int code, const char *message, const char *subject) {
    if (error) {
        *error = (NAMED(error)){.code = code};
        snprintf(error->message, sizeof error->message, "%s%.100s", message, subject);
    }
    return code;
}

static const named_token *find_named(const named_token *listed, const char *name) {
    while (listed->name && strcmp(listed->name, name)) ++listed;
    return listed->name ? listed : NULL;
}

static void forbid_range(float logits[], int32_t first, int32_t end) {
    for (int32_t token = first; token < end && token < MODEL_VOCABULARY; ++token) logits[token] = -INFINITY;
}

static int is_timestamp(int32_t token) { return token >= FIRST_TIMESTAMP; }

/* True if the tokens end in the timestamp that closes a segment. */
static int ends_segment(const int32_t answer[], int count) {
    return count > 1 && is_timestamp(answer[count - 1]) && !is_timestamp(answer[count - 2]);
}

/* A segment is a timestamp, some text and a later timestamp. The next starts with a timestamp of its own. */
static void apply_timestamp_rules(float logits[], const int32_t answer[], int count) {
    int32_t latest = FIRST_TIMESTAMP;
    for (int i = 0; i < count; ++i) latest = is_timestamp(answer[i]) ? answer[i] : latest;
    logits[FIRST_TIMESTAMP - 1] = -INFINITY;
    if (!count) {
        forbid_range(logits, 0, FIRST_TIMESTAMP);
        forbid_range(logits, LATEST_FIRST_TIMESTAMP + 1, MODEL_VOCABULARY);
    } else if (ends_segment(answer, count)) {
        forbid_range(logits, 0, END_OF_TEXT);
        forbid_range(logits, FIRST_TIMESTAMP, latest);
    } else {
        forbid_range(logits, FIRST_TIMESTAMP, is_timestamp(answer[count - 1]) ? MODEL_VOCABULARY : latest + 1);
    }
    float best_text = -INFINITY;
    double timestamps = 0; /* Their probability together, relative to the likeliest other token's. */
    for (int32_t token = 0; token < FIRST_TIMESTAMP; ++token) best_text = logits[token] > best_text ? logits[token] : best_text;
    for (int32_t token = FIRST_TIMESTAMP; token < MODEL_VOCABULARY; ++token) timestamps += weight_of(logits[token], best_text, 1);
    if (timestamps > 1) forbid_range(logits, 0, FIRST_TIMESTAMP);
}

static int detect_language(transcription_state *work) {
    const int code = NAMED(decode)(work->self, MODEL_START_TOKEN, work->logits, work->error);
    work->language = LANGUAGES;
    for (const named_token *other = LANGUAGES; !code && other->name; ++other)
        if (work->logits[other->token] > work->logits[work->language->token]) work->language = other;
    return code;
}

/* Fills `tokens` with the prompt and the answer for the window that was encoded. */
static int decode_window(transcription_state *work, model_sampler *sampler) {
    int32_t *const tokens = work->tokens;
    int count = 0;
    tokens[count++] = MODEL_START_TOKEN;
    if (work->language->token >= 0) tokens[count++] = work->language->token, tokens[count++] = work->task->token;
    if (!work->has_timestamps) tokens[count++] = FIRST_TIMESTAMP - 1;
    const int prompt_count = work->prompt_count = count;
    int code = CODE(OK);
    do {
        const int taken = NAMED(length)(work->self);
        if ((code = NAMED(prefill)(work->self, tokens + taken, count - taken, work->logits, work->error))) break;
        model_constrain(work->logits, tokens, count, count - prompt_count, count + 1 == MODEL_CONTEXT_LENGTH);
        if (work->has_timestamps) apply_timestamp_rules(work->logits, tokens + prompt_count, count - prompt_count);
        tokens[count] = model_sample(sampler, work->logits, tokens, count);
        if (tokens[count] < 0) code = refuse_speech(work->error, CODE(BAD_ARGUMENT), "the logits are NaN or infinite", "");
    } while (!code && !model_is_stop_token(tokens[count]) && ++count < MODEL_CONTEXT_LENGTH);
    work->count = count;
    return code;
}

static void give_segment(transcription_state *work, const int32_t tokens[], int count) {
    size_t start = 0, end = work->window_length, length = 0;
    model_text stream = {0};
    for (int i = 0; i < count; ++i) {
        if (work->has_timestamps && is_timestamp(tokens[i]))
            *(i ? &end : &start) = (size_t)(tokens[i] - FIRST_TIMESTAMP) * SAMPLES_PER_TIMESTAMP;
        if (tokens[i] >= END_OF_TEXT) continue;
        model_text_add(&stream, tokens[i]);
        memcpy(work->text + length, stream.text, stream.length);
        length += stream.length;
    }
    strcpy(work->text + length, model_text_end(&stream));
    const double rate = MODEL_SAMPLE_RATE, offset = (double)work->window_start;
    const model_segment given = {(offset + (double)start) / rate, (offset + (double)end) / rate, work->text, work->language->name};
    if (!work->is_cancelled) work->is_cancelled = work->config->take(&given, work->config->user);
}

/* Gives out the window's whole segments. Returns the samples to the next window, which are fewer if speech was cut off. */
static size_t give_segments(transcription_state *work) {
    const int32_t *const answer = work->tokens + work->prompt_count;
    const int count = work->count - work->prompt_count;
    int start = 0;
    for (int at = 1; work->has_timestamps && at < count; ++at)
        if (is_timestamp(answer[at - 1]) && is_timestamp(answer[at])) give_segment(work, answer + start, at - start), start = at;
    if (start && !ends_segment(answer, count)) return (size_t)(answer[start - 1] - FIRST_TIMESTAMP) * SAMPLES_PER_TIMESTAMP;
    give_segment(work, answer + start, count - start);
    return MODEL_SOURCE_CAPACITY;
}

int NAMED(transcribe)(MODEL_RECORD *self, const float samples[], size_t count, const model_speech_config *config, NAMED(error) *error) {
    if (!self || !samples || !count || !config || !config->take)
        return refuse_speech(error, CODE(BAD_ARGUMENT), "there are no samples, or a pointer is null", "");
    const char *const code_of_language = config->language ? config->language : DEFAULT_LANGUAGE;
    const char *const name_of_task = config->task ? config->task : DEFAULT_TASK;
    const named_token *const language = find_named(LANGUAGES, code_of_language), *const task = find_named(TASKS, name_of_task);
    if (*code_of_language && !language) return refuse_speech(error, CODE(BAD_ARGUMENT), "the model has no language ", code_of_language);
    if (!task) return refuse_speech(error, CODE(BAD_ARGUMENT), "the model has no task ", name_of_task);
    transcription_state *const work = calloc(1, sizeof *work);
    if (!work) return refuse_speech(error, CODE(OUT_OF_MEMORY), "out of memory", "");
    work->self = self, work->config = config, work->error = error, work->language = language, work->task = task;
    work->has_timestamps = config->with_timestamps || count - count % SAMPLES_PER_FRAME > MODEL_SOURCE_CAPACITY;

    model_sampler sampler = MODEL_SAMPLER_DEFAULTS;
    int code;
    do {
        const size_t left = count - work->window_start;
        work->window_length = left < MODEL_SOURCE_CAPACITY ? left : MODEL_SOURCE_CAPACITY;
        code = NAMED(encode)(self, samples + work->window_start, (int)work->window_length, error);
        if (!code && !work->language) code = detect_language(work);
        if (!code) code = decode_window(work, &sampler);
        if (!code) work->window_start += give_segments(work);
    } while (!code && !work->is_cancelled && work->window_start + SAMPLES_PER_FRAME <= count);
    free(work);
    return code;
}
