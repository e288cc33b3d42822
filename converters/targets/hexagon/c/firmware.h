/* The QuRT and HAP functions that the DSP's firmware exports. Declaring them here avoids needing the Hexagon SDK. */
#include <stddef.h>
#include <stdint.h>

/* The SDK links with --wrap for these, and some firmware has no plain malloc and free. */
void *__wrap_malloc(size_t bytes);
void __wrap_free(void *block);

typedef struct {
    uint64_t opaque[8];
} qurt_object; /* Larger than a semaphore or a barrier. */

typedef struct {
    char name[16];
    uint8_t partition, profiling_id;
    uint16_t priority;
    uint8_t flags, bus_priority;
    uint16_t trace_id;
    uint32_t stack_bytes;
    void *stack;
    uint32_t later_fields[8]; /* Zeros here make the thread joinable. */
} thread_attributes;
_Static_assert(offsetof(thread_attributes, stack) == 28, "QuRT's layout");

int qurt_thread_create(unsigned *thread, thread_attributes *attributes, void (*function)(void *), void *argument);
int qurt_thread_join(unsigned thread, int *status);
void qurt_thread_exit(int status);
unsigned qurt_thread_get_id(void);
int qurt_thread_get_priority(unsigned thread);
void qurt_sem_init_val(qurt_object *semaphore, unsigned short count);
int qurt_sem_add(qurt_object *semaphore, unsigned count);
int qurt_sem_down(qurt_object *semaphore);
void qurt_sem_destroy(qurt_object *semaphore);
int qurt_barrier_init(qurt_object *barrier, unsigned threads);
int qurt_barrier_wait(qurt_object *barrier);
int qurt_barrier_destroy(qurt_object *barrier);
int qurt_hvx_get_units(void); /* Bits 8 to 15 count the 128-byte units. */

enum { POWER_HVX = 2, POWER_CLIENT_CLASS = 3, POWER_CLOCKS = 12 };
enum { COMPUTE_CLIENT = 4, PERFORMANCE_MODE = 16, HIGHEST_CORNER = 255 };

typedef struct {
    uint8_t is_set, unused[3], target, least, most, reserved[13];
} clock_vote;

typedef struct {
    uint8_t type, unused[7];
    union {
        uint8_t value; /* Whether HVX is on, or the client's class. */
        struct {
            uint8_t is_scaling_set, is_scaling_on, mode, unused[5];
            clock_vote core, bus;
        } clocks;
        uint64_t whole[14];
    };
} power_request;
_Static_assert(sizeof(power_request) == 120 && offsetof(power_request, clocks.bus.target) == 40, "HAP's layout");

int HAP_power_set(void *client, power_request *request);
__attribute__((weak)) int HAP_power_destroy_client(void *client); /* Older firmware lacks it. */
