/* The provider library, which src/provider.rs loads. */
#define _GNU_SOURCE
#define LTTNG_UST_TRACEPOINT_CREATE_PROBES
#define LTTNG_UST_TRACEPOINT_DEFINE
#include "tracepoints.h"

#include <dlfcn.h>
#include <lttng/ust-fork.h>
#include <pthread.h>

#define EVENT(name, fields)                                                                        \
    static void fire_##name(uint64_t time_ns, const uint64_t *words) {                             \
        lttng_ust_do_tracepoint(fabtrace, name, time_ns, words);                                   \
    }
#include "events.inc"
#undef EVENT

/* A row per kind, in order. */
const struct {
    const int *enabled;
    void (*fire)(uint64_t time_ns, const uint64_t *words);
} fabtrace_tracepoints[] = {
#define EVENT(name, fields) {&lttng_ust_tracepoint_fabtrace___##name.state, fire_##name},
#include "events.inc"
#undef EVENT
};

static __thread sigset_t mask_before_fork;

static void before_fork(void) { lttng_ust_before_fork(&mask_before_fork); }
static void after_fork_in_parent(void) { lttng_ust_after_fork_parent(&mask_before_fork); }
static void after_fork_in_child(void) { lttng_ust_after_fork_child(&mask_before_fork); }

/* Called once. `dump` is called whenever a session asks for this process's state. */
void fabtrace_start(void (*dump)(void *data, void *session)) {
    /* Other threads may still be tracing while one exits. */
    tracepoint_disable_destructors();

    /*
     * A child that lttng-ust does not know of inherits its locks, which its exit then waits for,
     * and its sockets, which hide the parent's death. liblttng-ust-fork does the same as this, and
     * doing it twice would deadlock.
     */
    if (!dlopen("liblttng-ust-fork.so.1", RTLD_LAZY | RTLD_NOLOAD))
        pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);

    /* lttng-ust calls a probe only if it has the tracepoint's signature, spelled exactly so. */
    lttng_ust_tracepoint_provider_register("lttng_ust_statedump", "start", (void (*)(void))dump,
                                           NULL, "struct lttng_ust_session *, session");
}
