/* Times each kernel, and checks the outputs against sample.bin.
 *
 *     benchmark FOLDER [RUNS] [OPENCL_LIBRARY]
 *
 * Exits 0 if the outputs are right, 1 on an error, 2 on wrong usage, 3 on a mismatch.
 *
 * sample.bin holds each input, then for each output: its kind (one of "biuf"), the bytes of an element, the source
 * model's elements, and as float32 the error allowed in each. */
#define _POSIX_C_SOURCE 200809L
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "model.h"

static const size_t INPUT_BYTES[] = {MODEL_INPUT_BYTES 0}, OUTPUT_BYTES[] = {MODEL_OUTPUT_BYTES 0};

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static void stop(const char *message) {
    fprintf(stderr, "error: %s\n", message);
    exit(1);
}

/* The next bytes of the file, or zeros if there is no file. */
static void *take(FILE *file, size_t bytes) {
    void *data = calloc(bytes + 1, 1);
    if (!data) stop("out of memory");
    if (file && fread(data, 1, bytes, file) != bytes) stop("sample.bin is too short");
    return data;
}

static double number_at(const unsigned char *element, int kind, size_t size) {
    uint64_t bits = 0;
    float real;
    memcpy(&bits, element, size);
    if (kind == 'i') return (double)((int64_t)(bits << (64 - 8 * size)) >> (64 - 8 * size));
    if (kind != 'f') return (double)bits;
    if (size == 4) return memcpy(&real, element, size), real;
    const int exponent = (int)(bits >> 10 & 31), fraction = (int)(bits & 1023);
    const double magnitude = exponent == 31 ? (fraction ? NAN : INFINITY)
                             : exponent     ? ldexp(1024 + fraction, exponent - 25)
                                            : ldexp(fraction, -24);
    return bits >> 15 ? -magnitude : magnitude;
}

static int output_matches(FILE *sample, int number, const unsigned char *actual) {
    unsigned char *type = take(sample, 2), *expected = take(sample, OUTPUT_BYTES[number]);
    const size_t size = type[1];
    if (!size || size > 8 || (type[0] == 'f' && size != 2 && size != 4)) stop("sample.bin is another model's");
    const size_t count = OUTPUT_BYTES[number] / size;
    float *allowed = take(sample, count * sizeof(float));
    size_t wrong = 0;
    double largest = 0;
    for (size_t i = 0; i < count; ++i) {
        const double got = number_at(actual + i * size, type[0], size),
                     want = number_at(expected + i * size, type[0], size);
        if (!memcmp(actual + i * size, expected + i * size, size) || (isnan(got) && isnan(want))) continue;
        wrong += !(isfinite(want) && fabs(got - want) <= allowed[i] && (type[0] == 'f' || allowed[i] > 0));
        largest = fmax(largest, fabs(got - want));
    }
    printf("output %d: %s, %zu of %zu elements off, largest error %g\n", number, wrong ? "WRONG" : "ok", wrong, count,
           largest);
    free(type), free(expected), free(allowed);
    return !wrong;
}

int main(int count, char **arguments) {
    const int runs = count > 2 ? atoi(arguments[2]) : 10;
    if (count < 2 || count > 4 || runs < 1)
        return fprintf(stderr, "usage: benchmark FOLDER [RUNS] [OPENCL_LIBRARY]\n"), 2;
    const model_config config = {.folder = arguments[1],
                                 .cache_folder = arguments[1],
                                 .opencl_library = count > 3 ? arguments[3] : NULL,
                                 .timed = 1};
    model *self;
    model_error error;
    double start = now(), fastest = INFINITY;
    if (model_create(&config, &self, &error)) stop(error.message);
    printf("%s: ready in %.2f s, kernels %s\n", model_device_name(self), now() - start,
           model_was_cached(self) ? "from the cache" : "compiled");
    if (*model_dot_product(self)) printf("bytes are multiplied with %s\n", model_dot_product(self));

    char path[4096];
    snprintf(path, sizeof path, "%s/sample.bin", arguments[1]);
    FILE *sample = fopen(path, "rb");
    void *inputs[MODEL_INPUT_COUNT + 1] = {0}, *outputs[MODEL_OUTPUT_COUNT + 1] = {0};
    for (int i = 0; i < MODEL_INPUT_COUNT; ++i) inputs[i] = take(sample, INPUT_BYTES[i]);
    for (int i = 0; i < MODEL_OUTPUT_COUNT; ++i) outputs[i] = take(NULL, OUTPUT_BYTES[i]);

    static float seconds[MODEL_LAUNCH_COUNT + 1];
    for (int run = 0; run < runs; ++run) {
        start = now();
        if (model_run(self, (const void *const *)inputs, outputs, &error)) stop(error.message);
        fastest = fmin(fastest, now() - start);
        for (int i = 0; i < MODEL_LAUNCH_COUNT; ++i)
            seconds[i] = fminf(run ? seconds[i] : INFINITY, model_launch_seconds(self, i));
    }
    for (int i = 0; i < MODEL_LAUNCH_COUNT; ++i) printf("%10.3f ms  %s\n", seconds[i] * 1e3, model_launch_name(i));
    printf("%10.3f ms  whole run, the fastest of %d\n", fastest * 1e3, runs);

    int all_match = 1;
    if (!sample) puts("outputs not checked: there is no sample.bin, so the inputs were zeros");
    for (int i = 0; sample && i < MODEL_OUTPUT_COUNT; ++i) all_match &= output_matches(sample, i, outputs[i]);
    if (sample) fclose(sample);
    for (int i = 0; i < MODEL_INPUT_COUNT; ++i) free(inputs[i]);
    for (int i = 0; i < MODEL_OUTPUT_COUNT; ++i) free(outputs[i]);
    model_destroy(self);
    return all_match ? 0 : 3;
}
