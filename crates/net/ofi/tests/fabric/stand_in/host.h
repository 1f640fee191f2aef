// What the stand-ins share: the traits of the host that they play, and a record of their calls.
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool has(const char *trait) { return strstr(getenv("STAND_IN_TRAITS"), trait) != NULL; }

__attribute__((format(printf, 1, 2))) static void record(const char *format, ...) {
    FILE *file = fopen("calls", "a");
    va_list arguments;
    va_start(arguments, format);
    vfprintf(file, format, arguments);
    va_end(arguments);
    fputc('\n', file);
    fclose(file);
}
