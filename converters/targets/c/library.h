#include <dlfcn.h>
#include <stddef.h>

/* The library that the caller names, or else the first of the usual ones that loads; or null. */
static void *open_library(const char *given, const char *const usual[], size_t count) {
    void *library = given ? dlopen(given, RTLD_NOW) : NULL;
    for (size_t i = 0; !given && !library && i < count; ++i) library = dlopen(usual[i], RTLD_NOW);
    return library;
}
