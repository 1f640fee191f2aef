/* A sink that writes what it is given to the file OUT. Macros make it misbehave. */
#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include <fabtrace_sink.h>

#ifndef VERSION
#define VERSION FABTRACE_SINK_VERSION
#endif
#ifndef IN_OPEN
#define IN_OPEN
#endif
#ifndef IN_RECORD
#define IN_RECORD
#endif
#ifndef RECORD
#define RECORD record
#endif

static const char *open_out(void **state) {
    IN_OPEN;
    *state = fopen(OUT, "a");
    return NULL;
}

const char *record(void *out, const struct fabtrace_record *r) {
    if (r->kind == FABTRACE_PROCESS)
        return NULL;
    IN_RECORD;
    fprintf(out, "%" PRIu32 " from %" PRIu32 " at %" PRIu64 "\n", r->kind, r->source, r->time_ns);
    return NULL;
}

static void close_out(void *out) {
    fputs("closed\n", out);
    fclose(out);
}

const struct fabtrace_sink fabtrace_sink = {VERSION, open_out, NULL, RECORD, NULL, close_out};
