/* The bytes of each input and output that an entry point uses. A plain model has one entry point, whose number is 0. */
#include <stddef.h>

#ifdef MODEL_ENTRIES
enum { ENTRY_COUNT = MODEL_ENTRIES };
static const size_t BYTES_READ[][MODEL_INPUT_COUNT + 1] = {MODEL_INPUT_BYTES_BY_ENTRY};
static const size_t BYTES_WRITTEN[][MODEL_OUTPUT_COUNT + 1] = {MODEL_OUTPUT_BYTES_BY_ENTRY};
#else
enum { ENTRY_COUNT = 1 };
static const size_t BYTES_READ[][MODEL_INPUT_COUNT + 1] = {{MODEL_INPUT_BYTES 0}};
static const size_t BYTES_WRITTEN[][MODEL_OUTPUT_COUNT + 1] = {{MODEL_OUTPUT_BYTES 0}};
#endif

#define SELECTOR (MODEL_INPUT_COUNT - 1)
#define NO_SUCH_ENTRY "the last input is null, or selects no entry point"

/* Returns the entry point that inputs in host memory select, or ENTRY_COUNT or more if there is none. */
static inline int selected_entry(const void *const inputs[]) {
    if (ENTRY_COUNT == 1) return 0;
    return inputs && inputs[SELECTOR] ? *(const unsigned char *)inputs[SELECTOR] : ENTRY_COUNT;
}
