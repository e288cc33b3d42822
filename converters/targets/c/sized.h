/* Between tensors of their true shapes and the padded ones that the kernels take. */
#include <stddef.h>
#include <stdint.h>

typedef struct {
    int32_t least, most;
} size_range;

typedef struct {
    int32_t capacity;
    int size; /* Its place among the sizes, or -1 if it is fixed. */
} padded_axis;

typedef struct {
    size_t bytes, staged_at;
    int rank; /* Up to the last open axis, so 0 if it has none. */
    padded_axis axes[MOST_PADDED_RANK];
} padded_tensor;

static const size_range SIZE_RANGES[] = {SIZE_RANGE_ROWS{0, 0}};
static const int32_t CHECK_LIMITS[] = {CHECK_LIMIT_ROWS};
static const padded_tensor OWN_INPUTS[] = {OWN_INPUT_ROWS{0, 0, 0, {{0, 0}}}};
static const padded_tensor OWN_OUTPUTS[] = {OWN_OUTPUT_ROWS{0, 0, 0, {{0, 0}}}};

#define CHECK_COUNT ((int)(sizeof CHECK_LIMITS / sizeof *CHECK_LIMITS))

/* The arguments of a plain run. */
typedef struct {
    const void *inputs[MODEL_INPUT_COUNT + 1];
    void *outputs[MODEL_OUTPUT_COUNT];
    int32_t output_sizes[MODEL_OUTPUT_SIZE_COUNT + 1], checks[CHECK_COUNT];
} sized_run;

static size_t extent_of(padded_axis axis, const int32_t sizes[]) {
    return (size_t)(axis.size < 0 ? axis.capacity : sizes[axis.size]);
}

/* A row is the last open axis with all that lies inside it. */
static size_t row_count(const padded_tensor *tensor, const int32_t sizes[]) {
    size_t count = 1;
    for (int axis = 0; axis < tensor->rank - 1; ++axis) count *= extent_of(tensor->axes[axis], sizes);
    return count;
}

static size_t stride_of(const padded_tensor *tensor, int axis) {
    size_t stride = tensor->bytes;
    for (int outer = 0; outer <= axis && stride; ++outer) stride /= (size_t)tensor->axes[outer].capacity;
    return stride;
}

static size_t row_bytes(const padded_tensor *tensor, const int32_t sizes[]) {
    return stride_of(tensor, tensor->rank - 1) * extent_of(tensor->axes[tensor->rank - 1], sizes);
}

static size_t padded_place(const padded_tensor *tensor, const int32_t sizes[], size_t row) {
    size_t place = 0;
    for (int axis = tensor->rank - 2; axis >= 0; --axis) {
        const size_t extent = extent_of(tensor->axes[axis], sizes);
        place += row % extent * stride_of(tensor, axis);
        row /= extent;
    }
    return place;
}

/* From the last row to the first, so that it also works in place. */
static void spread_rows(char *padded, const char *dense, const padded_tensor *tensor, const int32_t sizes[]) {
    const size_t bytes = row_bytes(tensor, sizes);
    size_t end = tensor->bytes;
    for (size_t row = bytes ? row_count(tensor, sizes) : 0; row-- > 0;) {
        const size_t place = padded_place(tensor, sizes, row);
        __builtin_memmove(padded + place, dense + row * bytes, bytes);
        __builtin_memset(padded + place + bytes, 0, end - place - bytes);
        end = place;
    }
    __builtin_memset(padded, 0, end);
}

static void close_up_rows(char *data, const padded_tensor *tensor, const int32_t sizes[]) {
    const size_t bytes = row_bytes(tensor, sizes), count = row_count(tensor, sizes);
    for (size_t row = 1; row < count; ++row)
        __builtin_memmove(data + row * bytes, data + padded_place(tensor, sizes, row), bytes);
}

/* Each of these returns -1 if there is none. */
static int first_bad_size(const int32_t sizes[]) {
    for (int i = 0; i < MODEL_SIZE_COUNT; ++i)
        if (sizes[i] < SIZE_RANGES[i].least || sizes[i] > SIZE_RANGES[i].most) return i;
    return -1;
}

static int first_failed_check(const sized_run *run) {
    for (int i = 0; i < CHECK_COUNT; ++i)
        if (run->checks[i] > CHECK_LIMITS[i]) return i;
    return -1;
}

/* `staging` has STAGING_BYTES. A null input stays null, for the plain run to refuse. */
static void prepare_run(sized_run *run, char *staging, const int32_t sizes[], const void *const inputs[],
                        void *const outputs[]) {
    for (int i = 0; i < MODEL_OWN_INPUT_COUNT; ++i) {
        const padded_tensor *tensor = &OWN_INPUTS[i];
        run->inputs[i] = inputs[i];
        if (!tensor->rank || (!inputs[i] && row_count(tensor, sizes) && row_bytes(tensor, sizes))) continue;
        spread_rows(staging + tensor->staged_at, inputs[i], tensor, sizes);
        run->inputs[i] = staging + tensor->staged_at;
    }
    run->inputs[MODEL_OWN_INPUT_COUNT] = sizes;
    for (int i = 0; i < MODEL_OWN_OUTPUT_COUNT; ++i) run->outputs[i] = outputs[i];
    run->outputs[MODEL_OWN_OUTPUT_COUNT] = run->output_sizes; /* Where there are none, the checks take that place. */
    run->outputs[MODEL_OUTPUT_COUNT - 1] = run->checks;
}

static void finish_run(const sized_run *run, int32_t output_sizes[]) {
    for (int i = 0; i < MODEL_OWN_OUTPUT_COUNT; ++i)
        if (OWN_OUTPUTS[i].rank) close_up_rows(run->outputs[i], &OWN_OUTPUTS[i], run->output_sizes);
    for (int i = 0; output_sizes && i < MODEL_OUTPUT_SIZE_COUNT; ++i) output_sizes[i] = run->output_sizes[i];
}
