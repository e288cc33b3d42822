/* The includer defines ERROR_RECORD, and DRIVER_STATUS as the name of its field for what a driver returned. */
#include <stdarg.h>
#include <stdio.h>

static __attribute__((format(printf, 4, 5))) int fail(ERROR_RECORD *error, int code, int status, const char *format, ...) {
    if (error) {
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(error->message, sizeof error->message, format, arguments);
        va_end(arguments);
        error->code = code;
        error->DRIVER_STATUS = status;
    }
    return code;
}
