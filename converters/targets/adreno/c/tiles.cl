/* Multiplies by weights in the source's packed layout. A tile is four terms, each for four outputs. */

/* A field is converted where it lies, and its place goes into the scale, which saves most shifts. It is taken from one
 * word at a time, since older Adreno compilers are reported to miscompute bit operations on an int4. */
INLINE float field_at(int word, int first_bit, uint mask) { return (float)((uint)word >> (first_bit & 16) & mask << (first_bit & 15)); }

INLINE float4 weights_at(int4 words, int first_bit, uint mask, float4 scales, float4 offsets) {
    const float4 fields = (float4)(field_at(words.x, first_bit, mask), field_at(words.y, first_bit, mask),
                                   field_at(words.z, first_bit, mask), field_at(words.w, first_bit, mask));
    return mad(fields, scales * (1.0f / (float)(1 << (first_bit & 15))), offsets);
}

INLINE float16 tile_of_nibbles(int4 words, int first_bit, float4 scales, float4 offsets) {
    return (float16)(weights_at(words, first_bit, 15, scales, offsets), weights_at(words, first_bit + 4, 15, scales, offsets),
                     weights_at(words, first_bit + 8, 15, scales, offsets), weights_at(words, first_bit + 12, 15, scales, offsets));
}

INLINE float16 tile_of_bytes(int4 words, float4 scales, float4 offsets) {
    return (float16)(weights_at(words, 0, 255, scales, offsets), weights_at(words, 8, 255, scales, offsets),
                     weights_at(words, 16, 255, scales, offsets), weights_at(words, 24, 255, scales, offsets));
}

INLINE float16 tile_of_rows(float4 a, float4 b, float4 c, float4 d) {
    return (float16)(a.x, b.x, c.x, d.x, a.y, b.y, c.y, d.y, a.z, b.z, c.z, d.z, a.w, b.w, c.w, d.w);
}

INLINE float4 add_tile_products(float4 totals, float4 terms, float16 tile) {
    totals = mad((float4)terms.x, tile.s0123, totals);
    totals = mad((float4)terms.y, tile.s4567, totals);
    totals = mad((float4)terms.z, tile.s89ab, totals);
    return mad((float4)terms.w, tile.scdef, totals);
}

INLINE float add_dot(float total, float4 a, float4 b) { return mad(a.w, b.w, mad(a.z, b.z, mad(a.y, b.y, mad(a.x, b.x, total)))); }
