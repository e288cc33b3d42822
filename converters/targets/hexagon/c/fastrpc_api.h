/* The part of libcdsprpc.so that is used, loaded at run time. It follows remote.h and rpcmem.h of qualcomm/fastrpc. */
#include "calls.h"
#include "library.h"

enum { COMPUTE_DOMAIN = 3, CONTROL_UNSIGNED_DOMAIN = 2, CONTROL_CAPABILITY = 2, CAPABILITY_ARCH = 6 };
enum { CONTROL_LATENCY = 1, KEEP_CPU_AWAKE = 1, LATENCY_MICROSECONDS = 100 };
enum { SYSTEM_HEAP = 25, CACHED = 1, MAP_FOR_GOOD = 0 }; /* A static mapping, whose caches calls maintain. */

#define FASTRPC_FUNCTIONS(F)                                      \
    F(int, remote_session_control, uint32_t, void *, uint32_t)    \
    F(int, remote_handle_control, uint32_t, void *, uint32_t)     \
    F(int, remote_handle64_open, const char *, uint64_t *)        \
    F(int, remote_handle64_invoke, uint64_t, uint32_t, rpc_argument *) \
    F(int, remote_handle64_close, uint64_t)                       \
    F(void *, rpcmem_alloc, int, uint32_t, int)                   \
    F(int, rpcmem_to_fd, void *)                                  \
    F(void, rpcmem_free, void *)

/* Older drivers lack these. */
#define OPTIONAL_FUNCTIONS(F)                                     \
    F(int, remote_handle64_control, uint64_t, uint32_t, void *, uint32_t) \
    F(int, fastrpc_mmap, int, int, void *, int, size_t, int)      \
    F(int, fastrpc_munmap, int, int, void *, size_t)

typedef struct {
#define DECLARE(result, name, ...) result (*name)(__VA_ARGS__);
    FASTRPC_FUNCTIONS(DECLARE)
    OPTIONAL_FUNCTIONS(DECLARE)
#undef DECLARE
} fastrpc;

/* Returns what is missing, or null. The library stays loaded, since it keeps threads running. */
static const char *load_fastrpc(fastrpc *rpc, const char *given) {
    static const char *const usual[] = {"libcdsprpc.so", "libcdsprpc.so.1", "/vendor/lib64/libcdsprpc.so",
                                        "/vendor/lib/libcdsprpc.so"};
    void *library = open_library(given, usual, sizeof usual / sizeof *usual);
    if (!library) return given ? given : usual[0];
#define LOAD(result, name, ...) \
    if (!(*(void **)&rpc->name = dlsym(library, #name))) return #name;
    FASTRPC_FUNCTIONS(LOAD)
#undef LOAD
#define LOAD(result, name, ...) *(void **)&rpc->name = dlsym(library, #name);
    OPTIONAL_FUNCTIONS(LOAD)
#undef LOAD
    return NULL;
}
