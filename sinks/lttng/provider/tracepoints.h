/* The tracepoints. lttng-ust reads this file many times, each time to derive something else. */
#undef LTTNG_UST_TRACEPOINT_PROVIDER
#define LTTNG_UST_TRACEPOINT_PROVIDER fabtrace

#undef LTTNG_UST_TRACEPOINT_INCLUDE
#define LTTNG_UST_TRACEPOINT_INCLUDE "tracepoints.h"

#if !defined(FABTRACE_TRACEPOINTS_H) || defined(LTTNG_UST_TRACEPOINT_HEADER_MULTI_READ)
#define FABTRACE_TRACEPOINTS_H

#include <lttng/tracepoint.h>

#define NUMBER(type, name, word) lttng_ust_field_integer(type, name, (type)words[word])
#define TEXT(name, word) lttng_ust_field_string(name, (const char *)&words[word])
/* A string and not an enumeration, because a filter can name only the number of one of those. */
#define CHOICE(name, word, ...) lttng_ust_field_string(name, name_of(words[word], __VA_ARGS__))
#define name_of(index, ...) (((const char *const[]){__VA_ARGS__})[index])

#define EVENT(name, fields)                                                                        \
    LTTNG_UST_TRACEPOINT_EVENT(                                                                    \
        fabtrace, name, LTTNG_UST_TP_ARGS(uint64_t, time_ns, const uint64_t *, words),             \
        LTTNG_UST_TP_FIELDS(fields lttng_ust_field_integer(uint64_t, time_ns, time_ns)))
#include "events.inc"
#undef EVENT

#endif

#include <lttng/tracepoint-event.h>
