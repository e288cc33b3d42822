/* Stands in for Qualcomm's libcdsprpc.so. Its DSP is dsp.c, under QEMU.
 *
 * FASTRPC_DSP is the command that starts that, FASTRPC_ARCH what it claims to be, and FASTRPC_LOG a file for what both
 * halves do. With FASTRPC_NO_MMAP it refuses fastrpc_mmap, as a v66 is reported to. Shared memory that is not mapped for
 * good is mapped during a call. Any other buffer is copied, and its copy is gone after the call. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "messages.h"

typedef union {
    struct {
        char *data;
        size_t bytes;
    } buffer;
    uint64_t handle;
} argument;

enum { BAD_PARAMETER = 14, CONNECTION_RESET = 104, MOST_BLOCKS = 32, COMPUTE_DOMAIN = 3 };

static struct block {
    char *data;
    size_t bytes;
    int file;
    uint32_t on_dsp;
} blocks[MOST_BLOCKS];
static int dsp = -1, is_unsigned, is_broken;

static int open_log(void) { return open(getenv("FASTRPC_LOG") ?: "/dev/null", O_WRONLY | O_CREAT | O_APPEND, 0600); }

static void note(const char *what, size_t number) {
    const int log = open_log();
    dprintf(log, "%s %zu\n", what, number);
    close(log);
}

static void start_dsp(void) {
    int ends[2];
    if (dsp >= 0 || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)) return;
    if (fork() == 0) {
        dup2(ends[1], 0), dup2(ends[1], 1), dup2(open_log(), 2);
        execl("/bin/sh", "sh", "-c", getenv("FASTRPC_DSP"), NULL);
        _exit(1);
    }
    close(ends[1]);
    dsp = ends[0];
}

static void put(const void *data, size_t bytes) { is_broken |= send(dsp, data, bytes, MSG_NOSIGNAL) != (ssize_t)bytes; }
static void put_word(uint32_t word) { put(&word, 4); }
static void put_text(const char *text) { put_word(strlen(text) + 1), put(text, strlen(text) + 1); }
static void get(void *data, size_t bytes) { is_broken |= bytes && recv(dsp, data, bytes, MSG_WAITALL) != (ssize_t)bytes; }

static uint32_t get_word(void) {
    uint32_t word;
    get(&word, 4);
    return is_broken ? CONNECTION_RESET : word;
}

static struct block *block_at(const void *data) {
    for (struct block *x = blocks; x < blocks + MOST_BLOCKS; ++x)
        if (x->data ? (char *)data >= x->data && (char *)data < x->data + x->bytes : !data) return x;
    return NULL;
}

void *rpcmem_alloc(int heap, uint32_t flags, int bytes) {
    struct block *unused = block_at(NULL);
    const int file = memfd_create("rpcmem", MFD_CLOEXEC);
    if (heap != 25 || flags > 1 || bytes <= 0 || !unused || ftruncate(file, bytes)) return close(file), NULL;
    *unused = (struct block){mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0), bytes, file, 0};
    return memset(unused->data, 0xA5, bytes);
}

int rpcmem_to_fd(void *data) { return block_at(data) ? block_at(data)->file : -1; }

void rpcmem_free(void *data) {
    struct block *x = block_at(data);
    note(x->on_dsp ? "freed while mapped" : "freed", x->bytes);
    munmap(x->data, x->bytes), close(x->file);
    *x = (struct block){0};
}

static int map(struct block *x) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", getpid(), x->file);
    put_word(MAP), put_text(path), put_word(x->bytes);
    const int status = get_word();
    if (!status) x->on_dsp = get_word();
    return status;
}

static int unmap(struct block *x) {
    put_word(UNMAP), put_word(x->on_dsp), put_word(x->bytes);
    x->on_dsp = 0;
    return get_word();
}

int fastrpc_mmap(int domain, int file, void *data, int offset, size_t bytes, int flags) {
    struct block *x = block_at(data);
    if (domain != COMPUTE_DOMAIN || dsp < 0 || !x || x->file != file || x->on_dsp || offset || flags) return BAD_PARAMETER;
    if (getenv("FASTRPC_NO_MMAP") || bytes != x->bytes || bytes % 4096) return BAD_PARAMETER;
    note("mapped", bytes);
    return map(x);
}

int fastrpc_munmap(int domain, int file, void *data, size_t bytes) {
    struct block *x = block_at(data);
    return domain != COMPUTE_DOMAIN || !x || x->file != file || !x->on_dsp || bytes != x->bytes ? BAD_PARAMETER : unmap(x);
}

int remote_handle64_control(uint64_t handle, uint32_t request, const uint32_t *data, uint32_t bytes) {
    if (!handle || request != 1 || bytes != 8 || data[0] != 1) return BAD_PARAMETER;
    return note("latency", data[1]), 0;
}

int remote_session_control(uint32_t request, const int *data, uint32_t bytes) {
    if (request != 2 || bytes != 8 || data[0] != COMPUTE_DOMAIN || dsp >= 0) return BAD_PARAMETER;
    is_unsigned = data[1];
    return 0;
}

int remote_handle_control(uint32_t request, uint32_t *data, uint32_t bytes) {
    enum { HAS_DOMAIN = 0, HAS_UNSIGNED_DOMAIN = 1, ARCH = 6 };
    if (request != 2 || bytes != 12 || data[0] != COMPUTE_DOMAIN) return BAD_PARAMETER;
    const uint32_t arch = 0x8C00 | strtoul(getenv("FASTRPC_ARCH") ?: "73", NULL, 16);
    data[2] = data[1] == ARCH ? arch : data[1] == HAS_DOMAIN || data[1] == HAS_UNSIGNED_DOMAIN;
    return 0;
}

static int find_skeleton(const char *name, char path[4096]) {
    for (const char *folder = getenv("DSP_LIBRARY_PATH") ?: getenv("ADSP_LIBRARY_PATH"); folder; folder = strchr(folder, ';'), folder += !!folder) {
        snprintf(path, 4096, "%.*s/%s", (int)strcspn(folder, ";"), folder, name);
        if (!access(path, R_OK)) return 1;
    }
    return 0;
}

int remote_handle64_open(const char *uri, uint64_t *handle) {
    char name[128], function[128], path[4096];
    if (sscanf(uri, "file:///%127[^?]?%127[^&]", name, function) != 2 || !strstr(uri, "&_dom=cdsp")) return BAD_PARAMETER;
    if (!is_unsigned || !find_skeleton(name, path)) return CANT_LOAD;
    start_dsp();
    put_word(OPEN), put_text(path), put_text(function), put_text(uri);
    const int status = get_word();
    if (!status) *handle = get_word();
    return status;
}

int remote_handle64_close(uint64_t handle) { return put_word(CLOSE), put_word(handle), get_word(); }

static uint32_t address_on_dsp(const argument *given) {
    const struct block *x = given->buffer.data ? block_at(given->buffer.data) : NULL;
    return x && x->on_dsp ? x->on_dsp + (given->buffer.data - x->data) : 0;
}

int remote_handle64_invoke(uint64_t handle, uint32_t call, argument *arguments) {
    const uint32_t inputs = BUFFERS_IN(call), all = inputs + BUFFERS_OUT(call);
    if (all > MOST_BUFFERS || (call & 0xFF)) return BAD_PARAMETER;
    struct block *passing[MOST_BUFFERS] = {0};
    for (uint32_t i = 0; i < all; ++i) {
        struct block *x = arguments[i].buffer.data ? block_at(arguments[i].buffer.data) : NULL;
        if (x && !x->on_dsp && !map(x)) passing[i] = x;
    }
    put_word(INVOKE), put_word(handle), put_word(call);
    for (uint32_t i = 0; i < all; ++i) {
        put_word(address_on_dsp(&arguments[i])), put_word(arguments[i].buffer.bytes);
        if (address_on_dsp(&arguments[i])) continue;
        note("copied", arguments[i].buffer.bytes);
        if (i < inputs) put(arguments[i].buffer.data, arguments[i].buffer.bytes);
    }
    const int status = get_word();
    for (uint32_t i = inputs; i < all; ++i)
        if (!address_on_dsp(&arguments[i])) get(arguments[i].buffer.data, arguments[i].buffer.bytes);
    for (uint32_t i = 0; i < all; ++i)
        if (passing[i]) unmap(passing[i]);
    return is_broken ? CONNECTION_RESET : status;
}
