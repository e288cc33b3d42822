/* The CRC-32 of zlib, by which the code knows its own weights. */
#include <stddef.h>
#include <stdint.h>

/* It takes eight bytes a step: table[k][b] is the remainder of the byte b with k zero bytes after it. */
static uint32_t crc32_of(const void *data, size_t bytes) {
    uint32_t table[8][256], crc = 0xFFFFFFFFu;
    for (uint32_t byte = 0; byte < 256; ++byte) {
        uint32_t rest = byte;
        for (int k = 0; k < 8; ++k) {
            for (int bit = 0; bit < 8; ++bit) rest = rest >> 1 ^ (rest & 1 ? 0xEDB88320u : 0);
            table[k][byte] = rest;
        }
    }
    const uint8_t *next = data;
    for (; bytes >= 8; bytes -= 8, next += 8)
        crc = table[7][next[0] ^ (crc & 255)] ^ table[6][next[1] ^ (crc >> 8 & 255)] ^
              table[5][next[2] ^ (crc >> 16 & 255)] ^ table[4][next[3] ^ crc >> 24] ^ table[3][next[4]] ^
              table[2][next[5]] ^ table[1][next[6]] ^ table[0][next[7]];
    for (; bytes; --bytes, ++next) crc = table[0][*next ^ (crc & 255)] ^ crc >> 8;
    return ~crc;
}
