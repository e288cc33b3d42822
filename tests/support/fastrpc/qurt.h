/* The firmware's threads and power votes. Threads take turns, and one runs until it has to wait. */
#include "system.h"

enum { MOST_THREADS = 32, HVX_UNITS = 4, LONGEST_WAIT = 1000000 };

static struct thread {
    uint64_t registers[8]; /* r16 to r27, then the stack pointer, the frame pointer and the return address. */
    void (*function)(void *), *argument;
    enum { UNUSED, RUNNING, ENDED } state;
} threads[MOST_THREADS] = {{.state = RUNNING}}, *current = threads;

void switch_registers(uint64_t *saved, const uint64_t *restored);
__asm__(".text\nswitch_registers:\n"
        "memd(r0+#0) = r17:16\n memd(r0+#8) = r19:18\n memd(r0+#16) = r21:20\n memd(r0+#24) = r23:22\n"
        "memd(r0+#32) = r25:24\n memd(r0+#40) = r27:26\n memw(r0+#48) = r29\n memd(r0+#56) = r31:30\n"
        "r17:16 = memd(r1+#0)\n r19:18 = memd(r1+#8)\n r21:20 = memd(r1+#16)\n r23:22 = memd(r1+#24)\n"
        "r25:24 = memd(r1+#32)\n r27:26 = memd(r1+#40)\n r29 = memw(r1+#48)\n r31:30 = memd(r1+#56)\n jumpr r31");

/* To the thread before, so that the last part of a step runs first. */
static void yield(void) {
    struct thread *own = current;
    do current = threads + (current - threads + MOST_THREADS - 1) % MOST_THREADS;
    while (current->state != RUNNING);
    switch_registers(own->registers, current->registers);
}

#define WAIT_UNTIL(condition)                 \
    for (int turn = 0; !(condition); yield()) \
        if (++turn > LONGEST_WAIT) leave("deadlock")

static void thread_exit(int status) { (void)status, current->state = ENDED, yield(); }
static void enter_thread(void) { current->function(current->argument), thread_exit(0); }

static unsigned start_thread(char *stack, uint32_t bytes, void (*function)(void *), void *argument) {
    struct thread *x = threads;
    while (x->state != UNUSED) ++x;
    *x = (struct thread){.function = function, .argument = argument, .state = RUNNING};
    x->registers[6] = (uintptr_t)(stack + bytes) & ~7u;
    x->registers[7] = (uint64_t)(uintptr_t)enter_thread << 32;
    return (unsigned)(x - threads);
}

/* It reads the attributes by their offsets, apart from any declaration of them. */
static int thread_create(unsigned *id, const char *attributes, void (*function)(void *), void *argument) {
    const uint16_t priority = *(const uint16_t *)(attributes + 18);
    const uint32_t bytes = *(const uint32_t *)(attributes + 24);
    if (priority < 1 || priority > 255) return 1;
    note("thread", bytes);
    *id = start_thread(*(char *const *)(attributes + 28), bytes, function, argument);
    return 0;
}

static int thread_join(unsigned id, int *status) {
    WAIT_UNTIL(threads[id].state == ENDED);
    threads[id].state = UNUSED;
    return *status = 0;
}

static unsigned thread_id(void) { return (unsigned)(current - threads); }
static int thread_priority(unsigned id) { return (void)id, 192; }
static int hvx_units(void) { return HVX_UNITS << 8; }
static int succeed(void) { return 0; }

static void semaphore_init(uint32_t *count, unsigned short value) { *count = value; }
static int semaphore_add(uint32_t *count, unsigned more) { return *count += more, 0; }

static int semaphore_down(volatile uint32_t *count) {
    WAIT_UNTIL(*count);
    return --*count, 0;
}

typedef volatile struct {
    uint32_t size, waiting, round;
} barrier;

static int barrier_init(barrier *x, unsigned size) { return x->size = size, x->waiting = x->round = 0; }

static int barrier_wait(barrier *x) {
    const uint32_t round = x->round;
    if (++x->waiting == x->size) x->waiting = 0, ++x->round;
    WAIT_UNTIL(x->round != round);
    return 0;
}

static int power_set(void *client, const uint8_t *request) {
    enum { HVX = 2, CLIENT_CLASS = 3, CLOCKS = 12 };
    if (request[0] == HVX) note("hvx power", request[8]);
    if (request[0] == CLIENT_CLASS) note("client class", request[8]);
    if (request[0] == CLOCKS && request[16]) note("core corner", request[20]);
    if (request[0] == CLOCKS && request[36]) note("bus corner", request[40]);
    return !client;
}

static int power_destroy_client(void *client) { return note("votes dropped", !!client), 0; }

typedef struct {
    const char *name;
    const void *address;
} export;

static const export EXPORTS[] = {{"__wrap_malloc", allocate},
                                 {"__wrap_free", release},
                                 {"qurt_thread_create", thread_create},
                                 {"qurt_thread_join", thread_join},
                                 {"qurt_thread_exit", thread_exit},
                                 {"qurt_thread_get_id", thread_id},
                                 {"qurt_thread_get_priority", thread_priority},
                                 {"qurt_hvx_get_units", hvx_units},
                                 {"qurt_sem_init_val", semaphore_init},
                                 {"qurt_sem_add", semaphore_add},
                                 {"qurt_sem_down", semaphore_down},
                                 {"qurt_sem_destroy", succeed},
                                 {"qurt_barrier_init", barrier_init},
                                 {"qurt_barrier_wait", barrier_wait},
                                 {"qurt_barrier_destroy", succeed},
                                 {"HAP_power_set", power_set},
                                 {"HAP_power_destroy_client", power_destroy_client}};
