/* What the two halves of the stand-in send each other, through the DSP's standard input and output.
 *
 * A request is one of these words, and then as below. Text and bytes come after their length. An answer starts with a
 * status.
 *
 *     OPEN    the skeleton's path, its function's name, the URI     -> a handle
 *     CLOSE   a handle
 *     MAP     a file's path, its length                              -> an address
 *     UNMAP   an address, its length
 *     INVOKE  a handle, the call; for each buffer its address and length, and with the address 0, an input's bytes
 *                                                                    -> the bytes of each output with the address 0
 */
enum { OPEN, CLOSE, MAP, UNMAP, INVOKE };
enum { CANT_LOAD = 0x80000406, MOST_BUFFERS = 16 };

#define BUFFERS_IN(call) ((call) >> 16 & 0xFF)
#define BUFFERS_OUT(call) ((call) >> 8 & 0xFF)
