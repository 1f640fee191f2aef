//! Builds the logger, since stable Rust cannot define a variadic function.

fn main() {
    println!("cargo::rerun-if-changed=src/log.c");
    cc::Build::new()
        .file("src/log.c")
        .compile("fabtrace_driver_log");
}
