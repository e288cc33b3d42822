/* Chooses tokens as transformers' logits processors do. The includer defines the generation config: lists of tokens
 * that end in -1, and numbers. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

static int is_in_vocabulary(int32_t token) { return token >= 0 && token < MODEL_VOCABULARY; }

static void forbid_listed(float logits[], const int32_t *listed) {
    for (; *listed >= 0; ++listed) logits[*listed] = -INFINITY;
}

int model_is_stop_token(int32_t token) {
    const int32_t *listed = STOP_TOKENS;
    while (*listed >= 0 && *listed != token) ++listed;
    return *listed >= 0;
}

void model_constrain(float logits[], const int32_t tokens[], int count, int generated, int is_last) {
    const int has_forced_bos = FORCED_BOS_TOKEN >= 0 && count - generated == 1;
#if NO_REPEAT_NGRAM_SIZE
    for (int before = NO_REPEAT_NGRAM_SIZE - 1, at = before; at < count; ++at)
        if (is_in_vocabulary(tokens[at]) && !memcmp(tokens + at - before, tokens + count - before, (size_t)before * sizeof *tokens))
            logits[tokens[at]] = -INFINITY;
#endif
    (void)tokens;
    if (count < MIN_LENGTH || generated < MIN_NEW_TOKENS) forbid_listed(logits, STOP_TOKENS);
    if (generated == has_forced_bos) forbid_listed(logits, SUPPRESSED_AT_BEGIN);
    forbid_listed(logits, SUPPRESSED_TOKENS);
    const int32_t forced = is_last && FORCED_EOS_TOKEN >= 0 ? FORCED_EOS_TOKEN : count == 1 ? FORCED_BOS_TOKEN : -1;
    for (int32_t token = 0; forced >= 0 && token < MODEL_VOCABULARY; ++token) logits[token] = token == forced ? 0 : -INFINITY;
}

/* A token that occurs several times is penalized once. */
static void penalize_repeats(float logits[], const int32_t tokens[], int count, float penalty) {
    uint8_t seen[MODEL_VOCABULARY / 8 + 1] = {0};
    for (int i = 0; i < count; ++i) {
        const int32_t token = tokens[i];
        if (!is_in_vocabulary(token) || seen[token / 8] >> token % 8 & 1) continue;
        seen[token / 8] |= (uint8_t)(1 << token % 8);
        logits[token] = logits[token] < 0 ? logits[token] * penalty : logits[token] / penalty;
    }
}

typedef struct {
    float logit;
    int32_t token;
} candidate_token;

static int is_likelier(candidate_token a, candidate_token b) {
    return a.logit > b.logit || (a.logit == b.logit && a.token < b.token);
}

static void sift_down(candidate_token heap[], int count, int at) {
    const candidate_token moved = heap[at];
    for (int child; (child = 2 * at + 1) < count; at = child) {
        child += child + 1 < count && is_likelier(heap[child + 1], heap[child]);
        if (!is_likelier(heap[child], moved)) break;
        heap[at] = heap[child];
    }
    heap[at] = moved;
}

/* Moves the likeliest of the heap's `count` tokens to its end. */
static void pop_likeliest(candidate_token heap[], int count) {
    const candidate_token top = heap[0];
    heap[0] = heap[count - 1];
    sift_down(heap, count - 1, 0);
    heap[count - 1] = top;
}

static double weight_of(float logit, float best, float temperature) { return exp(((double)logit - best) / temperature); }

/* Applies top-k and top-p. A heap sorts only the tokens that are kept. Returns 0 if memory is short. */
static int keep_likeliest(const model_sampler *sampler, float logits[], float best) {
    const int all = MODEL_VOCABULARY, has_top_k = sampler->top_k > 0 && sampler->top_k < all;
    if (!has_top_k && sampler->top_p >= 1) return 1;
    candidate_token *const heap = malloc((size_t)all * sizeof *heap);
    if (!heap) return 0;
    for (int32_t token = 0; token < all; ++token) heap[token] = (candidate_token){logits[token], token};
    for (int at = all / 2; at-- > 0;) sift_down(heap, all, at);

    int left = all; /* The tokens from here on are sorted, with the likeliest last. */
    while (has_top_k && left && heap[0].logit > -INFINITY && (all - left < sampler->top_k || heap[0].logit == heap[left].logit))
        pop_likeliest(heap, left--);
    int dropped = has_top_k ? left : 0;
    if (sampler->top_p < 1) {
        double total = 0, mass = 0;
        for (int at = dropped; at < all; ++at) total += weight_of(heap[at].logit, best, sampler->temperature);
        int at = all;
        do {
            if (at == left) pop_likeliest(heap, left--);
            mass += weight_of(heap[--at].logit, best, sampler->temperature);
        } while (at > dropped && mass < sampler->top_p * total);
        dropped = at;
    }
    for (int at = 0; at < dropped; ++at) logits[heap[at].token] = -INFINITY;
    free(heap);
    return 1;
}

/* Returns SplitMix64's next number, scaled to lie from 0 to below 1. */
static double next_uniform(uint64_t *state) {
    uint64_t x = *state += 0x9E3779B97F4A7C15u;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9u;
    x = (x ^ x >> 27) * 0x94D049BB133111EBu;
    return (double)((x ^ x >> 31) >> 11) * 0x1p-53;
}

static int are_valid_settings(const model_sampler *x) {
    return x->temperature >= 0 && x->temperature < INFINITY && x->top_k >= 0 && x->top_p >= 0 && x->top_p <= 1 &&
           x->min_p >= 0 && x->min_p <= 1 && x->repetition_penalty > 0 && x->repetition_penalty < INFINITY;
}

int32_t model_sample(model_sampler *sampler, float logits[], const int32_t tokens[], int count) {
    if (!sampler || !logits || (count > 0 && !tokens) || !are_valid_settings(sampler)) return -1;
    penalize_repeats(logits, tokens, count, sampler->repetition_penalty);
    int32_t chosen = 0;
    for (int32_t token = 0; token < MODEL_VOCABULARY; ++token) {
        if (isnan(logits[token])) return -1;
        if (logits[token] > logits[chosen]) chosen = token;
    }
    const float best = logits[chosen];
    if (isinf(best)) return -1;
    const double drawn = next_uniform(&sampler->seed);
    if (sampler->temperature == 0) {
        for (int32_t token = 0; token < MODEL_VOCABULARY; ++token) logits[token] = token == chosen;
        return chosen;
    }
    if (!keep_likeliest(sampler, logits, best)) return -1;
    double total = 0, mass = 0;
    for (int32_t token = 0; token < MODEL_VOCABULARY; ++token) {
        const double weight = logits[token] > -INFINITY ? weight_of(logits[token], best, sampler->temperature) : 0;
        total += logits[token] = weight < sampler->min_p ? 0 : (float)weight;
    }
    for (int32_t token = 0; token < MODEL_VOCABULARY; ++token) {
        if (logits[token] > 0 && mass <= drawn * total) chosen = token;
        mass += logits[token];
        logits[token] = (float)(logits[token] / total);
    }
    return chosen;
}
