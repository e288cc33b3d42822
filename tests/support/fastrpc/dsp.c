/* The DSP of the stand-in: loads skeletons, and calls them as FastRPC's mod_table.c does, on a stack of 16 KB. */
#include "messages.h"
#include "qurt.h"

typedef union {
    struct {
        char *data;
        size_t bytes;
    } buffer;
    uint64_t handle;
} argument;
typedef int invoke_function(uint64_t handle, uint32_t call, argument *arguments);

typedef struct {
    uint32_t type, offset, address, physical, file_bytes, memory_bytes, flags, alignment;
} segment;
typedef struct {
    uint32_t name, value, bytes;
    uint8_t info, other;
    uint16_t section;
} symbol;
typedef struct {
    uint32_t place, info, addend;
} relocation;
enum { LOAD = 1, DYNAMIC = 2, WEAK = 2, ABSOLUTE = 6, GLOBAL_DATA = 33, JUMP_SLOT = 34, RELATIVE = 35 };
enum { CALL_TABLE_BYTES = 2, HASH = 4, NAMES = 5, SYMBOLS = 6, DATA_TABLE = 7, DATA_TABLE_BYTES = 8, CALL_TABLE = 23, TAGS };

static const void *exported(const char *name) {
    for (const export *x = EXPORTS; x < EXPORTS + sizeof EXPORTS / sizeof *EXPORTS; ++x)
        if (same_text(x->name, name)) return x->address;
    return NULL;
}

static int relocate(char *base, const uint32_t tags[], uint32_t table, uint32_t bytes) {
    for (const relocation *x = (void *)(base + table); (char *)x < base + table + bytes; ++x) {
        const symbol *wanted = (symbol *)(base + tags[SYMBOLS]) + (x->info >> 8);
        const char *name = base + tags[NAMES] + wanted->name;
        const uint32_t kind = x->info & 0xFF;
        const char *target = kind == RELATIVE ? base : wanted->section ? base + wanted->value : exported(name);
        if (kind != RELATIVE && kind != ABSOLUTE && kind != GLOBAL_DATA && kind != JUMP_SLOT) return note("relocation", kind), 0;
        if (!target && wanted->info >> 4 != WEAK) return say("undefined "), say(name), say("\n"), 0;
        *(uint32_t *)(base + x->place) = (uintptr_t)target + x->addend;
    }
    return 1;
}

static invoke_function *load(const char *path, const char *function) {
    const long file = call(SYS_OPENAT, CURRENT_FOLDER, (long)path, 0, 0, 0);
    uint32_t header[13], tags[TAGS] = {0}, end = 0;
    if (call(SYS_READ, file, (long)header, sizeof header, 0, 0) != sizeof header || header[4] != (164u << 16 | 3)) return NULL;
    const char *image = (char *)call(SYS_MMAP, 0, 1 << 26, 1, PRIVATE, file);
    const segment *first = (segment *)(image + header[7]), *last = first + (header[11] & 0xFFFF);
    for (const segment *x = first; x < last; ++x)
        if (x->type == LOAD) end = x->address + x->memory_bytes;
    char *base = (char *)call(SYS_MMAP, 0, (long)end, READ_WRITE_RUN, ANONYMOUS, -1);
    for (const segment *x = first; x < last; ++x) {
        if (x->type == LOAD) memcpy(base + x->address, image + x->offset, x->file_bytes);
        for (const uint32_t *entry = (uint32_t *)(image + x->offset); x->type == DYNAMIC && *entry; entry += 2)
            if (*entry < TAGS) tags[*entry] = entry[1];
    }
    call(SYS_MUNMAP, (long)image, 1 << 26, 0, 0, 0), call(SYS_CLOSE, file, 0, 0, 0, 0);
    if (!tags[HASH] || !relocate(base, tags, tags[DATA_TABLE], tags[DATA_TABLE_BYTES]) ||
        !relocate(base, tags, tags[CALL_TABLE], tags[CALL_TABLE_BYTES]))
        return NULL;
    const symbol *symbols = (symbol *)(base + tags[SYMBOLS]);
    for (uint32_t i = 0; i < ((uint32_t *)(base + tags[HASH]))[1]; ++i)
        if (symbols[i].section && same_text(base + tags[NAMES] + symbols[i].name, function))
            return (invoke_function *)(base + symbols[i].value);
    return NULL;
}

static void transfer(long direction, void *data, uint32_t bytes) {
    for (long done = 0, moved; (uint32_t)done < bytes; done += moved)
        if ((moved = call(direction, direction == SYS_WRITE, (long)data + done, (long)bytes - done, 0, 0)) <= 0)
            call(SYS_EXIT, 0, 0, 0, 0, 0);
}

static void put_word(uint32_t word) { transfer(SYS_WRITE, &word, 4); }

static uint32_t get_word(void) {
    uint32_t word;
    return transfer(SYS_READ, &word, 4), word;
}

static char *get_text(char text[4096]) { return transfer(SYS_READ, text, get_word()), text; }

static struct module {
    invoke_function *invoke;
    uint64_t handle;
} modules[64];

static struct {
    const struct module *module;
    uint32_t call, status;
    argument arguments[MOST_BUFFERS];
} request;

static void serve(void *unused) {
    (void)unused;
    request.status = (uint32_t)request.module->invoke(request.module->handle, request.call, request.arguments);
}

static uint32_t invoke(const struct module *module, uint32_t method) {
    enum { STACK_BYTES = 16 << 10 };
    char *stack = allocate(STACK_BYTES);
    int status;
    request.module = module, request.call = method;
    thread_join(start_thread(stack, STACK_BYTES, serve, NULL), &status);
    release(stack);
    return request.status;
}

static void open_module(void) {
    static char path[4096], function[4096], uri[4096];
    static uint32_t count;
    struct module *module = &modules[++count];
    get_text(path), get_text(function), get_text(uri);
    uint32_t length = strlen(uri) + 1;
    request.arguments[0] = (argument){{(char *)&length, 4}}, request.arguments[1] = (argument){{uri, length}};
    const uint32_t status = (module->invoke = load(path, function)) ? invoke(module, 2 << 16 | 1) : CANT_LOAD;
    module->handle = request.arguments[2].handle;
    put_word(status);
    if (!status) put_word(count);
}

static void close_module(void) {
    struct module *module = &modules[get_word()];
    request.arguments[0].handle = module->handle, module->handle = 0;
    const uint32_t status = invoke(module, 1 << 24 | 1 << 4);
    note("blocks in use", (uint32_t)blocks_in_use);
    put_word(status);
}

static void map_file(void) {
    static char path[4096];
    const long file = call(SYS_OPENAT, CURRENT_FOLDER, (long)get_text(path), 2, 0, 0);
    const long address = call(SYS_MMAP, 0, (long)get_word(), READ_WRITE, SHARED, file);
    call(SYS_CLOSE, file, 0, 0, 0, 0);
    put_word(0), put_word((uint32_t)address);
}

static void unmap_file(void) {
    const uint32_t address = get_word(), bytes = get_word();
    put_word((uint32_t)call(SYS_MUNMAP, (long)address, (long)bytes, 0, 0, 0));
}

static void invoke_method(void) {
    const struct module *module = &modules[get_word()];
    const uint32_t method = get_word(), inputs = BUFFERS_IN(method), all = inputs + BUFFERS_OUT(method);
    argument copies[MOST_BUFFERS] = {0};
    for (uint32_t i = 0; i < all; ++i) {
        const uint32_t address = get_word(), bytes = get_word();
        if (!address) copies[i] = (argument){{allocate(bytes), bytes}};
        if (!address && i < inputs) transfer(SYS_READ, copies[i].buffer.data, bytes);
        request.arguments[i] = address ? (argument){{(char *)address, bytes}} : copies[i];
    }
    put_word(invoke(module, method));
    for (uint32_t i = 0; i < all; ++i) {
        if (i >= inputs) transfer(SYS_WRITE, copies[i].buffer.data, copies[i].buffer.bytes);
        release(copies[i].buffer.data);
    }
}

__attribute__((used)) static void run(void) {
    static void (*const handlers[])(void) = {
        [OPEN] = open_module, [CLOSE] = close_module, [MAP] = map_file, [UNMAP] = unmap_file, [INVOKE] = invoke_method};
    for (;;) handlers[get_word()]();
}

__asm__(".text\n.globl _start\n_start:\n r29 = and(r29, #-128)\n jump run");
