/* How threads share a step. */
#include "scalar.h"

/* Part `index` of `count`. */
typedef struct {
    int index, count;
} share;

#define WHOLE ((share){0, 1})

/* Of `total` things, a part takes those from its first up to its end. Earlier parts take what is left over. */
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

/* The same in whole units. The last unit also takes the remainder, so a range is empty, a unit or more, or all. */
INLINE range range_of_part(int total, int unit, share part) {
    if (__builtin_constant_p(part.count) && part.count == 1) return (range){0, total};
    const int units = maximum_i32(total / unit, 1), first = first_of_part(units, part), end = end_of_part(units, part);
    return (range){first == units ? total : first * unit, end == units ? total : end * unit};
}
