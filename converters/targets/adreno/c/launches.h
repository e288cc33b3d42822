/* Runs the model. */
#include "entries.h"
#include "state.h"

#define EDGE_COUNT (MODEL_INPUT_COUNT + MODEL_OUTPUT_COUNT) /* Inputs and outputs come first among the allocations. */

/* A driver may hold launches back until it is flushed, and Android resets a GPU that one batch keeps for seconds. */
#define LAUNCHES_IN_A_BATCH 8

static void forget_event(model *self, int number) {
    if (self->launches[number].event) self->cl.ReleaseEvent(self->launches[number].event);
    self->launches[number].event = NULL;
}

/* After a failure, enqueue_launches does nothing and read_flag returns false, so the program runs to its end. */
typedef struct {
    model *self;
    model_error *error;
    const handle *edges; /* The inputs' buffers, and then the outputs'. */
    const void *const *inputs; /* The inputs in host memory, or null. */
    int entry, code, launched;
} run_state;

static int32_t bind_edges(run_state *run, int number) {
    const launch *plan = &LAUNCHES[number];
    int32_t status = 0;
    for (int n = 0; n < plan->argument_count && !status; ++n) {
        const int object = ARGUMENTS[plan->first_argument + n];
        if (object < EDGE_COUNT)
            status = run->self->cl.SetKernelArg(run->self->launches[number].kernel, (uint32_t)n, sizeof(handle),
                                                &run->edges[object]);
    }
    return status;
}

static void enqueue_launches(run_state *run, int first, int end) {
    model *self = run->self;
    for (int i = first; i < end && !run->code; ++i) {
        forget_event(self, i);
        int32_t status = bind_edges(run, i);
        if (!status)
            status = self->cl.EnqueueNDRangeKernel(self->queue, self->launches[i].kernel, 1, NULL,
                                                   &self->launches[i].items, &self->launches[i].group_size, 0, NULL,
                                                   self->timed ? &self->launches[i].event : NULL);
        if (!status && ++run->launched % LAUNCHES_IN_A_BATCH == 0) status = self->cl.Flush(self->queue);
        if (status) run->code = opencl_failed(run->error, status, "launch", LAUNCHES[i].name);
    }
}

/* Waits for the launches so far, and reads the one byte in an allocation. */
static int read_flag(run_state *run, int flag) {
    model *self = run->self;
    unsigned char value = 0;
    if (run->code) return 0;
    if (ENTRY_COUNT > 1 && flag == SELECTOR && run->entry >= 0) return run->entry;
    if (run->inputs && flag < MODEL_INPUT_COUNT) return *(const unsigned char *)run->inputs[flag];
    const handle buffer = flag < EDGE_COUNT ? run->edges[flag] : self->memory[flag];
    const int32_t status = self->cl.EnqueueReadBuffer(self->queue, buffer, 1, 0, 1, &value, 0, NULL, NULL);
    if (status) run->code = opencl_failed(run->error, status, "read", "a condition");
    return status ? 0 : value;
}

/* Enqueues the model's launches, loops and conditionals. Its generated body is at the end of this file. */
static void run_program(run_state *run);

#include "reset.h"

static int clear_state(model *self, model_error *error) {
    static const uint32_t zero = 0;
    for (int i = 0; i < COUNT_OF(STATE); ++i) {
        const size_t bytes = ALLOCATIONS[STATE[i]].width;
        if (!bytes) continue;
        const int32_t status =
            self->cl.EnqueueFillBuffer(self->queue, self->memory[STATE[i]], &zero, bytes % 4 ? 1 : 4, 0, bytes, 0, NULL, NULL);
        if (status) return opencl_failed(error, status, "clear", "the state");
    }
    self->has_state = 1;
    return MODEL_OK;
}

static int enqueue_program(model *self, int entry, const handle *edges, const void *const inputs[], model_error *error) {
    for (int i = 0; i < COUNT_OF(LAUNCHES); ++i) forget_event(self, i); /* A launch that is skipped takes no time. */
    run_state run = {self, error, edges, inputs, entry, self->has_state ? MODEL_OK : clear_state(self, error), 0};
    run_program(&run);
    return run.code;
}

static int enqueue_with_copies(model *self, const void *const inputs[], void *const outputs[], model_error *error) {
    int32_t status;
    const int entry = selected_entry(inputs);
    if (entry >= ENTRY_COUNT) return fail(error, MODEL_BAD_ARGUMENT, 0, NO_SUCH_ENTRY);
    const size_t *read = BYTES_READ[entry], *written = BYTES_WRITTEN[entry];
    for (int i = 0; i < MODEL_OUTPUT_COUNT; ++i) /* Checked first, so that a refused call leaves the state alone. */
        if (written[i] && !(outputs && outputs[i])) return fail(error, MODEL_BAD_ARGUMENT, 0, "output %d is null", i);
    for (int i = 0; i < MODEL_INPUT_COUNT - (ENTRY_COUNT > 1); ++i) { /* No kernel reads the selector. */
        if (!read[i]) continue;
        if (!inputs || !inputs[i]) return fail(error, MODEL_BAD_ARGUMENT, 0, "input %d is null", i);
        status = self->cl.EnqueueWriteBuffer(self->queue, self->memory[i], 0, 0, read[i], inputs[i], 0, NULL, NULL);
        if (status) return opencl_failed(error, status, "write", "an input");
    }
    const int code = enqueue_program(self, entry, self->memory, inputs, error);
    if (code) return code;
    for (int i = 0, n = MODEL_INPUT_COUNT; i < MODEL_OUTPUT_COUNT; ++i, ++n) {
        if (!written[i]) continue;
        status = self->cl.EnqueueReadBuffer(self->queue, self->memory[n], 1, 0, written[i], outputs[i], 0, NULL, NULL);
        if (status) return opencl_failed(error, status, "read", "an output");
    }
    return MODEL_OK;
}

int model_run(model *self, const void *const inputs[], void *const outputs[], model_error *error) {
    if (!self) return fail(error, MODEL_BAD_ARGUMENT, 0, "model_run was given no model");
    const int code = enqueue_with_copies(self, inputs, outputs, error);
    /* Also after a failure: the queue may still read the inputs. */
    const int32_t status = self->cl.Finish(self->queue);
    return code || !status ? code : opencl_failed(error, status, "finish", "the run");
}

/* Returns what is wrong with a caller's buffer, or null. */
static const char *fault_of(model *self, const handle *edges, int number, size_t needed) {
    const int is_output = number >= MODEL_INPUT_COUNT;
    const handle buffer = edges[number];
    handle context = NULL;
    uint32_t type = 0;
    uint64_t flags = 0;
    size_t bytes = 0;
    if (!buffer) return "is null";
    self->cl.GetMemObjectInfo(buffer, CL_MEM_TYPE, sizeof type, &type, NULL);
    self->cl.GetMemObjectInfo(buffer, CL_MEM_CONTEXT, sizeof context, &context, NULL);
    self->cl.GetMemObjectInfo(buffer, CL_MEM_FLAGS, sizeof flags, &flags, NULL);
    self->cl.GetMemObjectInfo(buffer, CL_MEM_SIZE, sizeof bytes, &bytes, NULL);
    if (type != CL_MEM_OBJECT_BUFFER || context != self->context) return "is not a buffer in the model's context";
    if (bytes < needed) return "is too small";
    if (flags & CL_MEM_WRITE_ONLY) return "is write-only";
    if (is_output && (flags & CL_MEM_READ_ONLY)) return "is read-only";
    for (int other = 0; is_output && other < number; ++other)
        if (edges[other] == buffer) return "is given twice";
    return NULL;
}

int model_enqueue(model *self, void *const inputs[], void *const outputs[], model_error *error) {
    if (!self) return fail(error, MODEL_BAD_ARGUMENT, 0, "model_enqueue was given no model");
    handle edges[EDGE_COUNT + 1] = {0};
    int entry = 0;
#ifdef MODEL_ENTRIES
    run_state selecting = {self, error, edges, NULL, -1, MODEL_OK, 0};
    edges[SELECTOR] = inputs ? inputs[SELECTOR] : NULL;
    entry = fault_of(self, edges, SELECTOR, 1) ? ENTRY_COUNT : read_flag(&selecting, SELECTOR);
    if (selecting.code) return selecting.code;
    if (entry >= ENTRY_COUNT) return fail(error, MODEL_BAD_ARGUMENT, 0, NO_SUCH_ENTRY);
#endif
    for (int i = 0; i < EDGE_COUNT; ++i) {
        const int is_output = i >= MODEL_INPUT_COUNT, number = is_output ? i - MODEL_INPUT_COUNT : i;
        void *const *given = is_output ? outputs : inputs;
        const size_t needed = is_output ? BYTES_WRITTEN[entry][number] : BYTES_READ[entry][number];
        if (!needed) continue;
        edges[i] = given ? given[number] : NULL;
        const char *fault = fault_of(self, edges, i, needed);
        if (fault) return fail(error, MODEL_BAD_ARGUMENT, 0, "%s %d %s", is_output ? "output" : "input", number, fault);
    }
    const int code = enqueue_program(self, entry, edges, NULL, error);
    const int32_t status = self->cl.Flush(self->queue);
    return code || !status ? code : opencl_failed(error, status, "flush", "the run");
}
