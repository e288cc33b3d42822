/* Stands in for a C library under qemu-hexagon. A program starts in `run`, which gets the argument count. */
#include <stdint.h>

enum { SYS_READ = 63, SYS_WRITE = 64, SYS_EXIT = 93, SYS_MMAP = 222, SYS_MPROTECT = 226 };
enum { EXIT_NO_MEMORY = 2, EXIT_SHORT_INPUT, EXIT_SHORT_OUTPUT, EXIT_MODEL_FAILED };
enum { PROT_READ = 1, PROT_READ_WRITE = 3, MAP_SHARED = 1, MAP_PRIVATE_ANONYMOUS = 0x22 };

static long system_call(long number, long a, long b, long c, long d, long e) {
    register long r0 __asm__("r0") = a, r1 __asm__("r1") = b, r2 __asm__("r2") = c, r3 __asm__("r3") = d;
    register long r4 __asm__("r4") = e, r5 __asm__("r5") = 0, r6 __asm__("r6") = number;
    __asm__ volatile("trap0(#1)" : "+r"(r0) : "r"(r1), "r"(r2), "r"(r3), "r"(r4), "r"(r5), "r"(r6) : "memory");
    return r0;
}

static void leave(int status) { system_call(SYS_EXIT, status, 0, 0, 0, 0); }

/* QEMU counts packets in control register c20, a name that the assembler refuses. */
static uint32_t packets(void) {
    register uint32_t r0 __asm__("r0");
    __asm__ volatile(".word 0x6a14c000" : "=r"(r0) : : "memory");
    return r0;
}

static void transfer(long number, int file, const void *data, uint32_t bytes, int failure) {
    for (uint32_t done = 0; done < bytes;) {
        const long moved = system_call(number, file, (long)data + (long)done, (long)(bytes - done), 0, 0);
        if (moved <= 0) leave(failure);
        done += (uint32_t)moved;
    }
}

__asm__(".globl _start\n_start:\n r0 = memw(r29)\n r29 = and(r29, #-128)\n jump run");
