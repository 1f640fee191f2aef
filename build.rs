//! Link options of the plugin library.

fn main() {
    // NCCL closes the library after its last communicator, but our threads, exit handler and fork
    // handler last as long as the process.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
