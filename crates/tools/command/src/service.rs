//! What the commands that run for ever have in common.

use libc::c_int;

/// Makes room for many descriptors, and has the usual signals end the process. The first process of a
/// container would ignore them.
pub(crate) fn prepare() {
    extern "C" fn leave(_: c_int) {
        // SAFETY: it is signal-safe, and every line of output is written as it is made.
        unsafe { libc::_exit(0) }
    }
    crate::run::raise_descriptor_limit();
    for signal in [libc::SIGINT, libc::SIGTERM] {
        // SAFETY: the handler makes one signal-safe call.
        unsafe { libc::signal(signal, leave as *const () as libc::sighandler_t) };
    }
}
