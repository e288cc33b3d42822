/* Times each kernel, and checks the outputs against sample.bin.
 *
 *     benchmark [--run-all] FOLDER [RUNS] [LIBRARY]
 *
 * LIBRARY is the driver, if it is not in its usual place. Exits 0 if the outputs are right, 1 on an error, 2 on wrong
 * usage, 3 on a mismatch.
 *
 * sample.bin holds each input, then for each output: its kind (one of "biuf"), the bytes of an element, the source
 * model's elements, and as float32 the error allowed in each.
 *
 * With --run-all it checks nothing: inputs.bin holds a 32-bit count and so many sets of inputs, and it writes their
 * outputs to outputs.bin. It then exits 4 if there is no device to run on. */
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static const size_t INPUT_BYTES[] = {MODEL_INPUT_BYTES 0}, OUTPUT_BYTES[] = {MODEL_OUTPUT_BYTES 0};

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static _Noreturn void stop(const char *message) {
    fprintf(stderr, "error: %s\n", message);
    exit(1);
}

/* The next bytes of the file, or zeros if there is no file. */
static void *take(FILE *file, size_t bytes) {
    void *data = calloc(bytes + 1, 1);
    if (!data) stop("out of memory");
    if (file && fread(data, 1, bytes, file) != bytes) stop("the file of samples is too short");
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

static FILE *open_in(const char *folder, const char *name, const char *mode) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return fopen(path, mode);
}

static void *inputs[MODEL_INPUT_COUNT + 1], *outputs[MODEL_OUTPUT_COUNT + 1];

static void take_inputs(FILE *file) {
    for (int i = 0; i < MODEL_INPUT_COUNT; ++i) free(inputs[i]), inputs[i] = take(file, INPUT_BYTES[i]);
}

static void run_once(bundle *self) {
    bundle_error error;
    if (run_bundle(self, (const void *const *)inputs, outputs, &error)) stop(error.message);
}

/* Afterwards, the outputs and the state are those of a model's first run. */
static void time_runs(bundle *self, int runs) {
    static float seconds[KERNEL_COUNT + 1];
    double fastest = INFINITY;
    for (int run = 0; run < runs; ++run) {
        const double start = now();
        run_once(self);
        fastest = fmin(fastest, now() - start);
        for (int i = 0; i < KERNEL_COUNT; ++i) seconds[i] = fminf(run ? seconds[i] : INFINITY, kernel_seconds(self, i));
    }
    for (int i = 0; i < KERNEL_COUNT; ++i) printf("%10.3f ms  %s\n", seconds[i] * 1e3, kernel_name(i));
    printf("%10.3f ms  whole run, the fastest of %d\n", fastest * 1e3, runs);
#ifdef MODEL_STATE_BYTES
    reset_bundle(self);
    run_once(self);
#endif
}

static int check_sample(bundle *self, const char *folder, int runs) {
    FILE *sample = open_in(folder, "sample.bin", "rb");
    int all_match = 1;
    take_inputs(sample);
    time_runs(self, runs);
    if (!sample) puts("outputs not checked: there is no sample.bin, so the inputs were zeros");
    for (int i = 0; sample && i < MODEL_OUTPUT_COUNT; ++i) all_match &= output_matches(sample, i, outputs[i]);
    if (sample) fclose(sample);
    return all_match;
}

static void run_all(bundle *self, const char *folder, int runs) {
    FILE *given = open_in(folder, "inputs.bin", "rb"), *made = open_in(folder, "outputs.bin", "wb");
    uint32_t count;
    if (!given || !made || !fread(&count, sizeof count, 1, given)) stop("inputs.bin or outputs.bin can't be opened");
    for (uint32_t sample = 0; sample < count; ++sample) {
        take_inputs(given);
        if (sample == 0) time_runs(self, runs);
        else run_once(self);
        for (int i = 0; i < MODEL_OUTPUT_COUNT; ++i) fwrite(outputs[i], 1, OUTPUT_BYTES[i], made);
    }
    fclose(given);
    if (ferror(made) || fclose(made)) stop("outputs.bin can't be written");
}

int main(int count, char **arguments) {
    const int runs_all = count > 1 && !strcmp(arguments[1], "--run-all");
    count -= runs_all, arguments += runs_all;
    const int runs = count > 2 ? atoi(arguments[2]) : 10;
    if (count < 2 || count > 4 || runs < 1)
        return fprintf(stderr, "usage: benchmark [--run-all] FOLDER [RUNS] [LIBRARY]\n"), 2;

    bundle *self;
    bundle_error error;
    const double start = now();
    const int code = open_bundle(arguments[1], count > 3 ? arguments[3] : NULL, &self, &error);
    if (code) return fprintf(stderr, "error: %s\n", error.message), runs_all && code == NO_DEVICE ? 4 : 1;
    printf("%s: ready in %.2f s, ", device_name(self), now() - start);
    print_details(self);

    int all_match = 1;
    for (int i = 0; i < MODEL_OUTPUT_COUNT; ++i) outputs[i] = take(NULL, OUTPUT_BYTES[i]);
    if (runs_all) run_all(self, arguments[1], runs);
    else all_match = check_sample(self, arguments[1], runs);
    for (int i = 0; i < MODEL_INPUT_COUNT; ++i) free(inputs[i]);
    for (int i = 0; i < MODEL_OUTPUT_COUNT; ++i) free(outputs[i]);
    close_bundle(self);
    return all_match ? 0 : 3;
}
