#include "model.h"

#include "calls.h"
#include "firmware.h"

#define STACK_BYTES (64 << 10)
#define DEFAULT_BUS_PRIORITY 255
#define DEFAULT_TRACE_ID 0xFFFE
enum { RPC_OK = 0, RPC_NO_MEMORY = 2, RPC_BAD_CALL = 14 };

typedef struct session session;

typedef struct {
    qurt_object may_run;
    session *owner;
    int part;
    unsigned thread;
    void *stack;
} worker;

/* The workers do all the steps. FastRPC's own thread only waits, since its stack is small. */
struct session {
    qurt_object step_done, run_done;
    worker workers[MOST_THREADS];
    int threads, is_closing, entry;
    const void *weights, *inputs[MODEL_INPUT_COUNT + 1];
    void *workspace, *outputs[MODEL_OUTPUT_COUNT + 1];
    uint32_t *ticks;
};

static uint32_t clock_ticks(void) {
    uint64_t ticks;
    __asm__ volatile("%0 = c31:30" : "=r"(ticks));
    return (uint32_t)ticks;
}

/* True for the steps of the other entry points, which do nothing and need no barrier. */
static int is_idle(const session *all, int step) {
#ifdef MODEL_ENTRIES
    static const int steps[][2] = {MODEL_STEPS_BY_ENTRY};
    return step < steps[all->entry][0] || step >= steps[all->entry][1];
#else
    return (void)all, (void)step, 0;
#endif
}

static void work(void *argument) {
    worker *self = argument;
    session *all = self->owner;
    for (qurt_sem_down(&self->may_run); !all->is_closing; qurt_sem_down(&self->may_run)) {
        void *scratch = (char *)all->workspace + MODEL_WORKSPACE_BYTES + self->part * MODEL_SCRATCH_BYTES;
        for (int step = 0; step < MODEL_STEP_COUNT; ++step) {
            if (self->part == 0) all->ticks[step] = 0;
            if (is_idle(all, step)) continue;
            const uint32_t start = clock_ticks();
            model_run_part(step, self->part, all->threads, all->weights, all->workspace, scratch, all->inputs, all->outputs);
            qurt_barrier_wait(&all->step_done);
            if (self->part == 0) all->ticks[step] = clock_ticks() - start;
        }
        qurt_sem_add(&all->run_done, 1);
    }
    qurt_thread_exit(0);
}

static int start_worker(session *all) {
    worker *self = &all->workers[all->threads];
    const int priority = qurt_thread_get_priority(qurt_thread_get_id());
    thread_attributes attributes = {.name = "lowerdeck",
                                    .priority = (uint16_t)(priority < 1 ? 1 : priority > 254 ? 254 : priority),
                                    .bus_priority = DEFAULT_BUS_PRIORITY,
                                    .trace_id = DEFAULT_TRACE_ID,
                                    .stack_bytes = STACK_BYTES,
                                    .stack = __wrap_malloc(STACK_BYTES)};
    if (!attributes.stack) return 0;
    *self = (worker){.owner = all, .part = all->threads, .stack = attributes.stack};
    qurt_sem_init_val(&self->may_run, 0);
    if (!qurt_thread_create(&self->thread, &attributes, work, self)) return 1;
    qurt_sem_destroy(&self->may_run);
    __wrap_free(self->stack);
    return 0;
}

/* Requests HVX and the highest clocks. The DSP may still sleep between runs. */
static int vote_for_power(session *all) {
    const clock_vote highest = {.is_set = 1, .target = HIGHEST_CORNER, .least = HIGHEST_CORNER, .most = HIGHEST_CORNER};
    power_request requests[3];
    __builtin_memset(requests, 0, sizeof requests);
    requests[0].type = POWER_CLIENT_CLASS, requests[0].value = COMPUTE_CLIENT;
    requests[1].type = POWER_HVX, requests[1].value = 1;
    requests[2].type = POWER_CLOCKS;
    requests[2].clocks.is_scaling_set = requests[2].clocks.is_scaling_on = 1;
    requests[2].clocks.mode = PERFORMANCE_MODE;
    requests[2].clocks.core = requests[2].clocks.bus = highest;
    int is_granted = 1;
    for (int i = 0; i < 3; ++i) is_granted &= !HAP_power_set(all, &requests[i]);
    return is_granted;
}

/* Starts the workers. If the host has mapped both blocks statically, their addresses outlive this call. */
static load_answer load(session *all, const load_request *request, const void *weights, void *workspace) {
    if (((uintptr_t)weights | (uintptr_t)workspace) % MODEL_ALIGNMENT) return (load_answer){.outcome = MISALIGNED};
    all->weights = weights, all->workspace = workspace;
    const uint32_t has_power = (uint32_t)vote_for_power(all), units = (uint32_t)qurt_hvx_get_units() >> 8 & 0xFF;
    const uint32_t wanted = request->threads ? request->threads : units ? units : 1;
    while ((uint32_t)all->threads < wanted && all->threads < MOST_THREADS && start_worker(all)) ++all->threads;
    if (!all->threads) return (load_answer){.outcome = NO_THREADS};
    qurt_barrier_init(&all->step_done, (unsigned)all->threads);
    qurt_sem_init_val(&all->run_done, 0);
    return (load_answer){LOADED, (uint32_t)all->threads, has_power};
}

static int run(session *all, const rpc_argument *inputs, const rpc_argument *outputs) {
    const run_request *request = inputs->buffer.data;
    if (!all->threads || inputs->buffer.bytes < sizeof *request || request->entry >= ENTRY_COUNT) return RPC_BAD_CALL;
    all->entry = (int)request->entry;
    if (inputs->buffer.bytes != bytes_passed(INPUTS_BLOCK, all->entry) ||
        outputs->buffer.bytes != bytes_passed(OUTPUTS_BLOCK, all->entry))
        return RPC_BAD_CALL;
    for (int i = 0; i < MODEL_INPUT_COUNT; ++i) all->inputs[i] = (const char *)inputs->buffer.data + offset_of(INPUTS_BLOCK, i);
    for (int i = 0; i < MODEL_OUTPUT_COUNT; ++i) all->outputs[i] = (char *)outputs->buffer.data + offset_of(OUTPUTS_BLOCK, i);
    all->ticks = outputs->buffer.data;
#ifdef MODEL_STATE_BYTES
    if (!request->keeps_state) model_reset_state(all->workspace);
#endif
    for (int i = 0; i < all->threads; ++i) qurt_sem_add(&all->workers[i].may_run, 1);
    for (int i = 0; i < all->threads; ++i) qurt_sem_down(&all->run_done);
    return RPC_OK;
}

static void close_session(session *all) {
    all->is_closing = 1;
    for (int i = 0; i < all->threads; ++i) {
        int status;
        qurt_sem_add(&all->workers[i].may_run, 1);
        qurt_thread_join(all->workers[i].thread, &status);
        qurt_sem_destroy(&all->workers[i].may_run);
        __wrap_free(all->workers[i].stack);
    }
    if (all->threads) qurt_barrier_destroy(&all->step_done), qurt_sem_destroy(&all->run_done);
    if (all->weights && HAP_power_destroy_client) HAP_power_destroy_client(all);
    __wrap_free(all);
}

static int is_block(const rpc_argument *argument, int block) { return argument->buffer.bytes == bytes_of_block(block); }

__attribute__((visibility("default"))) int model_skel_handle_invoke(uint64_t handle, uint32_t call, rpc_argument *arguments) {
    session *all = (session *)(uintptr_t)handle;
    switch (call) {
    case CALL_OPEN:
        if (!(all = __wrap_malloc(sizeof *all))) return RPC_NO_MEMORY;
        __builtin_memset(all, 0, sizeof *all);
        arguments[2].handle = (uintptr_t)all;
        return RPC_OK;
    case CALL_CLOSE:
        close_session((session *)(uintptr_t)arguments[0].handle);
        return RPC_OK;
    case CALL_LOAD: {
        const load_request *request = arguments[0].buffer.data;
        load_answer *answer = arguments[3].buffer.data;
        if (all->weights || arguments[0].buffer.bytes != sizeof *request || arguments[3].buffer.bytes != sizeof *answer)
            return RPC_BAD_CALL;
        const int is_ours = request->fingerprint == FINGERPRINT && is_block(&arguments[1], WEIGHTS_BLOCK) &&
                            is_block(&arguments[2], WORKSPACE_BLOCK);
        *answer = is_ours ? load(all, request, arguments[1].buffer.data, arguments[2].buffer.data)
                          : (load_answer){.outcome = OTHER_MODEL};
        return RPC_OK;
    }
    case CALL_RUN:
        return run(all, &arguments[0], &arguments[1]);
    case CALL_RUN_UNMAPPED:
        if (!all->threads || !is_block(&arguments[1], WEIGHTS_BLOCK) || !is_block(&arguments[3], WORKSPACE_BLOCK))
            return RPC_BAD_CALL;
        all->weights = arguments[1].buffer.data, all->workspace = arguments[3].buffer.data;
        return run(all, &arguments[0], &arguments[2]);
    }
    return RPC_BAD_CALL;
}
