/* Compiles and links where lttng-ust 2.13 or later is installed. */
#include <lttng/tracepoint.h>
#include <lttng/ust-fork.h>

void (*const probe)(sigset_t *) = lttng_ust_before_fork;
