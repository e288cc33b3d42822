/* The part of OpenCL 1.2 that is used, loaded at run time: Android's NDK has neither its headers nor its library. */
#include <stdint.h>

#include "library.h"

typedef void *handle; /* Any OpenCL object. */
typedef struct {
    uint32_t channel_order, channel_type;
} image_format;
typedef struct {
    uint32_t type;
    size_t width, height, depth, array_size, row_pitch, slice_pitch;
    uint32_t mip_levels, samples;
    handle buffer;
} image_description;

enum {
    CL_MEM_OBJECT_ALLOCATION_FAILURE = -4, CL_OUT_OF_HOST_MEMORY = -6, CL_INVALID_BUFFER_SIZE = -61,
    CL_DEVICE_TYPE_CPU = 2, CL_DEVICE_TYPE_GPU = 4, CL_DEVICE_TYPE_ACCELERATOR = 8, CL_QUEUE_PROFILING_ENABLE = 2,
    CL_MEM_READ_WRITE = 1, CL_MEM_READ_ONLY = 4, CL_MEM_COPY_HOST_PTR = 32,
    CL_DEVICE_MAX_WORK_ITEM_SIZES = 0x1005, CL_DEVICE_IMAGE2D_MAX_WIDTH = 0x1011, CL_DEVICE_IMAGE2D_MAX_HEIGHT = 0x1012,
    CL_DEVICE_MAX_MEM_ALLOC_SIZE = 0x1010, CL_DEVICE_NAME = 0x102B, CL_DRIVER_VERSION = 0x102D,
    CL_DEVICE_VERSION = 0x102F, CL_DEVICE_EXTENSIONS = 0x1030, CL_QUEUE_CONTEXT = 0x1090, CL_QUEUE_DEVICE = 0x1091,
    CL_QUEUE_PROPERTIES = 0x1093, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE = 1, CL_MEM_WRITE_ONLY = 2,
    CL_MEM_OBJECT_BUFFER = 0x10F0, CL_MEM_TYPE = 0x1100, CL_MEM_FLAGS = 0x1101, CL_MEM_SIZE = 0x1102,
    CL_MEM_CONTEXT = 0x1106, CL_CONTEXT_DEVICES = 0x1081, CL_SIGNED_INT32 = 0x10D9,
    CL_RGBA = 0x10B5, CL_SIGNED_INT8 = 0x10D7, CL_UNSIGNED_INT8 = 0x10DA, CL_HALF_FLOAT = 0x10DD, CL_FLOAT = 0x10DE,
    CL_MEM_OBJECT_IMAGE2D = 0x10F1, CL_PROGRAM_BINARY_SIZES = 0x1165, CL_PROGRAM_BINARIES = 0x1166,
    CL_PROGRAM_BUILD_LOG = 0x1183, CL_KERNEL_WORK_GROUP_SIZE = 0x11B0,
    CL_PROFILING_COMMAND_START = 0x1282, CL_PROFILING_COMMAND_END = 0x1283
};

#define OPENCL_FUNCTIONS(F)                                                                                        \
    F(int32_t, GetPlatformIDs, uint32_t, handle *, uint32_t *)                                                     \
    F(int32_t, GetDeviceIDs, handle, uint64_t, uint32_t, handle *, uint32_t *)                                     \
    F(int32_t, GetDeviceInfo, handle, uint32_t, size_t, void *, size_t *)                                          \
    F(handle, CreateContext, const intptr_t *, uint32_t, const handle *, void *, void *, int32_t *)                \
    F(handle, CreateCommandQueue, handle, handle, uint64_t, int32_t *)                                             \
    F(handle, CreateBuffer, handle, uint64_t, size_t, const void *, int32_t *)                                     \
    F(handle, CreateImage, handle, uint64_t, const image_format *, const image_description *, const void *,        \
      int32_t *)                                                                                                   \
    F(handle, CreateProgramWithSource, handle, uint32_t, const char **, const size_t *, int32_t *)                 \
    F(handle, CreateProgramWithBinary, handle, uint32_t, const handle *, const size_t *, const unsigned char **,   \
      int32_t *, int32_t *)                                                                                        \
    F(int32_t, BuildProgram, handle, uint32_t, const handle *, const char *, void *, void *)                       \
    F(int32_t, GetProgramInfo, handle, uint32_t, size_t, void *, size_t *)                                         \
    F(int32_t, GetProgramBuildInfo, handle, handle, uint32_t, size_t, void *, size_t *)                            \
    F(handle, CreateKernel, handle, const char *, int32_t *)                                                       \
    F(int32_t, SetKernelArg, handle, uint32_t, size_t, const void *)                                               \
    F(int32_t, GetKernelWorkGroupInfo, handle, handle, uint32_t, size_t, void *, size_t *)                         \
    F(int32_t, EnqueueWriteBuffer, handle, handle, uint32_t, size_t, size_t, const void *, uint32_t, const handle *, \
      handle *)                                                                                                    \
    F(int32_t, EnqueueReadBuffer, handle, handle, uint32_t, size_t, size_t, void *, uint32_t, const handle *,      \
      handle *)                                                                                                    \
    F(int32_t, EnqueueFillBuffer, handle, handle, const void *, size_t, size_t, size_t, uint32_t, const handle *,  \
      handle *)                                                                                                    \
    F(int32_t, EnqueueNDRangeKernel, handle, handle, uint32_t, const size_t *, const size_t *, const size_t *,     \
      uint32_t, const handle *, handle *)                                                                          \
    F(int32_t, GetEventProfilingInfo, handle, uint32_t, size_t, void *, size_t *)                                  \
    F(int32_t, GetContextInfo, handle, uint32_t, size_t, void *, size_t *)                                         \
    F(int32_t, GetCommandQueueInfo, handle, uint32_t, size_t, void *, size_t *)                                    \
    F(int32_t, GetMemObjectInfo, handle, uint32_t, size_t, void *, size_t *)                                       \
    F(int32_t, RetainContext, handle)                                                                              \
    F(int32_t, RetainCommandQueue, handle)                                                                         \
    F(int32_t, Flush, handle)                                                                                      \
    F(int32_t, Finish, handle)                                                                                     \
    F(int32_t, ReleaseEvent, handle)                                                                               \
    F(int32_t, ReleaseKernel, handle)                                                                              \
    F(int32_t, ReleaseProgram, handle)                                                                             \
    F(int32_t, ReleaseMemObject, handle)                                                                           \
    F(int32_t, ReleaseCommandQueue, handle)                                                                        \
    F(int32_t, ReleaseContext, handle)

typedef struct {
#define DECLARE(result, name, ...) result (*name)(__VA_ARGS__);
    OPENCL_FUNCTIONS(DECLARE)
#undef DECLARE
} opencl;

/* Returns what is missing, or null. The library stays loaded, since drivers keep threads running. */
static const char *load_opencl(opencl *cl, const char *given) {
    static const char *const usual[] = {"libOpenCL.so", "libOpenCL.so.1", "/vendor/lib64/libOpenCL.so",
                                        "/system/vendor/lib64/libOpenCL.so", "/vendor/lib/libOpenCL.so"};
    void *library = open_library(given, usual, sizeof usual / sizeof *usual);
    if (!library) return given ? given : usual[0];
#define LOAD(result, name, ...) \
    if (!(*(void **)&cl->name = dlsym(library, "cl" #name))) return "cl" #name;
    OPENCL_FUNCTIONS(LOAD)
#undef LOAD
    return NULL;
}
