/* Linux's system calls under qemu-hexagon, and memory that shows stray accesses. */
#include <stddef.h>
#include <stdint.h>

enum { SYS_OPENAT = 56, SYS_CLOSE = 57, SYS_READ = 63, SYS_WRITE = 64, SYS_EXIT = 93 };
enum { SYS_MUNMAP = 215, SYS_MMAP = 222, SYS_MPROTECT = 226, CURRENT_FOLDER = -100, PAGE = 1 << 16 };
enum { READ_WRITE = 3, READ_WRITE_RUN = 7, SHARED = 1, PRIVATE = 2, ANONYMOUS = 0x22 };

static long call(long number, long a, long b, long c, long d, long e) {
    register long r0 __asm__("r0") = a, r1 __asm__("r1") = b, r2 __asm__("r2") = c, r3 __asm__("r3") = d;
    register long r4 __asm__("r4") = e, r5 __asm__("r5") = 0, r6 __asm__("r6") = number;
    __asm__ volatile("trap0(#1)" : "+r"(r0) : "r"(r1), "r"(r2), "r"(r3), "r"(r4), "r"(r5), "r"(r6) : "memory");
    return r0;
}

void *memcpy(void *to, const void *from, size_t bytes);
void *memset(void *to, int value, size_t bytes);
size_t strlen(const char *text);

static int same_text(const char *a, const char *b) {
    while (*a && *a == *b) ++a, ++b;
    return *a == *b;
}

static void say(const char *text) { call(SYS_WRITE, 2, (long)text, (long)strlen(text), 0, 0); }

/* Writes the line at once, since the host appends to the same log. */
static void note(const char *what, uint32_t number) {
    char line[64], *first = line + sizeof line;
    const char *end = what;
    *--first = 0, *--first = '\n';
    do *--first = (char)('0' + number % 10);
    while (number /= 10);
    *--first = ' ';
    while (*end) end++;
    while (end > what) *--first = *--end;
    say(first);
}

static void leave(const char *why) { say(why), say("\n"), call(SYS_EXIT, 1, 0, 0, 0, 0); }

static int blocks_in_use;

/* The page before a block may not be touched, so a stack that overflows is a crash. The one before that has its size. */
static void *allocate(size_t bytes) {
    const long whole = (long)((bytes + PAGE - 1) / PAGE + 2) * PAGE;
    long *start = (long *)call(SYS_MMAP, 0, whole, READ_WRITE, ANONYMOUS, -1);
    char *block = (char *)start + 2 * PAGE;
    *start = whole;
    call(SYS_MPROTECT, (long)start + PAGE, PAGE, 0, 0, 0);
    ++blocks_in_use;
    return memset(block, 0xA5, bytes);
}

static void release(void *block) {
    if (!block) return;
    long *start = (long *)((char *)block - 2 * PAGE);
    call(SYS_MUNMAP, (long)start, *start, 0, 0, 0);
    --blocks_in_use;
}
