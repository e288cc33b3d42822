"""What the host code does for a real phone's driver, and for an app that uses OpenCL itself."""

import re
import subprocess

import numpy as np
import pytest

import converters
from tests.support.checks import codes
from tests.support.marks import extended
from tests.support.models import Net, floats
from tests.support.opencl import STRICT, assert_right, benchmark, bundle, changed_driver

# Counts kernels by program, as a driver that runs out of memory would, and launches between flushes.
WATCHFUL_DRIVER = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#define REAL(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))
int clGetProgramInfo(void *, unsigned, size_t, void *, size_t *);
static int waiting;
int clBuildProgram(void *program, unsigned count, void *devices, const char *options, void *notify, void *data) {
    size_t kernels = 0;
    const int status = REAL(clBuildProgram)(program, count, devices, options, notify, data);
    clGetProgramInfo(program, 0x1167, sizeof kernels, &kernels, NULL);
    return printf("built %zu\n", kernels), status;
}
int clEnqueueNDRangeKernel(void *queue, void *kernel, unsigned rank, void *offset, void *items, void *group,
                           unsigned waits, void *events, void *event) {
    return ++waiting, REAL(clEnqueueNDRangeKernel)(queue, kernel, rank, offset, items, group, waits, events, event);
}
int clFlush(void *queue) { return printf("flushed %d\n", waiting), waiting = 0, REAL(clFlush)(queue); }
int clGetDeviceInfo(void *device, unsigned what, size_t size, void *value, size_t *given) {
    if (what == 0x1010 && getenv("LARGEST")) return *(unsigned long *)value = atol(getenv("LARGEST")), 0;
    return REAL(clGetDeviceInfo)(device, what, size, value, given);
}
"""


def test_kernels_are_built_in_groups_and_flushed_in_batches(tmp_path):
    net = Net()
    x = net.feed(floats(300))
    bundle(net, [net.Add(x, np.float32(number)) for number in range(1, 11)], tmp_path)
    assert_right(done := benchmark(tmp_path, driver := changed_driver(tmp_path, WATCHFUL_DRIVER)))
    assert re.findall(r"(?:built|flushed) \d+", done.stdout) == ["built 8", "built 2", "flushed 8"]
    assert "from the cache" in benchmark(tmp_path).stdout
    assert re.search(
        "takes 1200 bytes, and .* allocates 1000 at most", benchmark(tmp_path, driver, LARGEST="1000").stderr
    )


def test_a_tensor_over_the_allocation_limit_is_named(tmp_path):
    net = Net()
    wide = net.Conv(net.input("image", [1, 3, 2160, 3840]), floats(64, 3, 3, 3), pads=[1] * 4, name="widen")
    model = net.save(tmp_path / "model.onnx", net.Conv(wide, floats(3, 64, 3, 3), pads=[1] * 4))
    (found,) = converters.convert(model, "adreno", tmp_path, verify=False).diagnostics
    assert (found.severity, found.code, found.node) == ("warning", "large_allocation", "widen")
    assert "2.0 GiB" in found.message and "precision=fp16" in found.hint
    assert codes(converters.convert(model, "adreno", tmp_path, verify=False, precision="fp16"), "warning") == []


# It truncates what is written to an image of halves, as OpenCL allows.
TRUNCATING = """
static void write_truncated(write_only image2d_t image, int2 place, float4 x) {
    write_imagef(image, place, as_float4(as_uint4(x) & 0xFFFFE000u));
}
#undef write_imagef
#define write_imagef write_truncated
"""


@pytest.mark.extended
def test_halves_are_rounded_before_a_driver_can_truncate_them(tmp_path):
    net, values = Net(), floats(1, 8, 5, 5)
    x = net.MaxPool(net.feed(values), kernel_shape=[1, 2])
    bundle(net, net.MaxPool(x, kernel_shape=[2, 1]), tmp_path, precision="fp16")
    (tmp_path / "kernels.cl").write_text((tmp_path / "kernels.cl").read_text().replace("\n", "\n" + TRUNCATING, 1))
    largest = np.lib.stride_tricks.sliding_window_view(values, (2, 2), (2, 3)).max((4, 5))
    (actual,) = converters.run(tmp_path, net.feeds).values()
    np.testing.assert_array_equal(actual, largest.astype(np.float16))


APP = r"""
#include <stdio.h>
#include "model.h"
int clGetPlatformIDs(), clGetDeviceIDs(), clEnqueueReadBuffer(), clReleaseContext();
void *clCreateContext(), *clCreateCommandQueue(), *clCreateBuffer();
int main(int count, char **arguments) {
    void *platform, *device;
    float given[6] = {-1, 2, -3, 4, -5, 6}, found[6];
    clGetPlatformIDs(1, &platform, NULL);
    clGetDeviceIDs(platform, 0xFFFFFFFFul, 1, &device, NULL);
    void *context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    void *in = clCreateBuffer(context, 4ul | 32, sizeof given, given, NULL);
    void *out = clCreateBuffer(context, 1ul, sizeof found, NULL, NULL);
    void *small = clCreateBuffer(context, 1ul, 8ul, NULL, NULL);
    model_config config = {.folder = arguments[1], .queue = clCreateCommandQueue(context, device, 1ul, NULL)};
    model *self;
    model_error error;
    if (model_create(&config, &self, &error)) puts(error.message);
    config.context = count > 2 ? context : NULL;
    config.queue = count > 2 ? NULL : clCreateCommandQueue(context, device, 0ul, NULL);
    if (model_create(&config, &self, &error) || (config.queue && config.queue != model_queue(self))) return 1;
    void *wrong[][2] = {{in, small}, {out, in}, {out, out}, {NULL, out}};
    for (int i = 0; i < 4; ++i)
        if (model_enqueue(self, &wrong[i][0], &wrong[i][1], &error) == MODEL_BAD_ARGUMENT) puts(error.message);
    if (model_enqueue(self, &in, &out, &error)) return 1;
    clEnqueueReadBuffer(model_queue(self), out, 1, 0ul, sizeof found, found, 0, NULL, NULL);
    printf("%g %g\n", found[0], found[5]);
    given[5] = 7;
    if (model_run(self, (const void *[]){given}, (void *[]){found}, &error)) return 1;
    printf("%g\n", found[5]);
    model_destroy(self);
    return clReleaseContext(context);
}
"""


@pytest.mark.parametrize("arguments", [[], extended(["context"])])
def test_an_app_passes_its_own_queue_or_context_and_its_buffers(tmp_path, arguments):
    net = Net()
    bundle(net, net.Relu(net.feed(floats(6))), tmp_path)
    (tmp_path / "app.c").write_text(APP)
    subprocess.run(["gcc", *STRICT, "app.c", "model.c", "-l:libOpenCL.so.1", "-o", "app"], cwd=tmp_path, check=True)
    done = subprocess.run([tmp_path / "app", tmp_path, *arguments], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == [
        "the queue is out of order, and the kernels must run in order",
        "output 0 is too small",
        "output 0 is read-only",
        "output 0 is given twice",
        "input 0 is null",
        "0 6",
        "7",
    ]


THREADS = r"""
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <stdio.h>
#include "det/model.h"
#include "rec/model.h"
static pthread_barrier_t start;
#define USE(api) static void *use_##api(void *result) { \
    api *self; \
    api##_error error; \
    pthread_barrier_wait(&start); \
    if (api##_create(&(api##_config){.folder = #api}, &self, &error) || \
        api##_run(self, (const void *[]){&(float){1}}, &result, &error)) puts(error.message); \
    return api##_destroy(self), NULL; \
}
USE(det) USE(rec)
int main(void) {
    pthread_t threads[4];
    float results[4] = {0};
    pthread_barrier_init(&start, NULL, 4);
    for (int i = 0; i < 4; ++i) pthread_create(&threads[i], NULL, i % 2 ? use_rec : use_det, &results[i]);
    for (int i = 0; i < 4; ++i) pthread_join(threads[i], NULL), printf("%g ", results[i]);
}
"""


def test_threads_create_their_models_at_the_same_time(tmp_path):
    for prefix, factor in ("det", 2), ("rec", 3):
        net = Net()
        model = net.save(tmp_path / f"{prefix}.onnx", net.Mul(net.input("x", [1]), np.float32(factor)))
        converters.convert(model, "adreno", tmp_path / prefix, prefix=prefix, verify=False)
    (tmp_path / "app.c").write_text(THREADS)
    subprocess.run(["gcc", *STRICT, "app.c", "det/model.c", "rec/model.c", "-o", "app"], cwd=tmp_path, check=True)
    for _ in range(3):
        done = subprocess.run(["./app"], cwd=tmp_path, capture_output=True, text=True, check=False)
        assert (done.returncode, done.stdout) == (0, "2 3 2 3 "), done.stderr
