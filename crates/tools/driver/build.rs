//! Builds the logger, since stable Rust cannot define a variadic function.

fn main() {
    println!("cargo::rerun-if-changed=src/log.c");
    let mut build = cc::Build::new();
    // Zig complains when it is asked for its version, so that is done once, quietly.
    build.cargo_warnings(false).get_compiler();
    build.cargo_warnings(true);
    build.file("src/log.c").compile("fabtrace_driver_log");
}
