/* Splits a step's work among threads. */
#include "scalar.h"

/* Part `index` of `count`. */
typedef struct {
    int index, count;
} share;

#define WHOLE ((share){0, 1})

/* A part takes the iterations from first_of_part up to end_of_part. Earlier parts take the remainder. */
static __attribute__((noinline, const, unused)) int first_of_part(int total, share part) {
    if (part.index == 0) return 0;
    if (part.index == part.count) return total;
    const int each = total / part.count;
    return each * part.index + minimum_i32(part.index, total - each * part.count);
}

INLINE int end_of_part(int total, share part) { return first_of_part(total, (share){part.index + 1, part.count}); }

typedef struct {
    int first, end;
} range;

/* Splits in whole units. The last unit includes the remainder, so a range is empty, at least a unit, or everything. */
INLINE range range_of_part(int total, int unit, share part) {
    if (__builtin_constant_p(part.count) && part.count == 1) return (range){0, total};
    const int units = maximum_i32(total / unit, 1), first = first_of_part(units, part), end = end_of_part(units, part);
    return (range){first == units ? total : first * unit, end == units ? total : end * unit};
}
