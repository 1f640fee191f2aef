//! Link options of the plugin library, and the alias that it embeds.

use std::env;
use std::error::Error;
use std::path::PathBuf;

const ALIAS: &str = "src/nccl/alias.c";

fn main() -> Result<(), Box<dyn Error>> {
    // NCCL closes the library after its last communicator, but our threads, exit handler and fork
    // handler last as long as the process.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");

    println!("cargo::rerun-if-changed={ALIAS}");
    let mut build = cc::Build::new();
    // Zig complains when it is asked for its version, though nothing is wrong.
    build.cargo_warnings(false);
    let compiler = build.debug(false).pic(true).try_get_compiler()?;
    let status = (compiler.to_command())
        .args([
            "-shared",
            "-nostdlib",
            "-Wl,-soname,libnccl-net.so",
            ALIAS,
            "-o",
        ])
        .arg(PathBuf::from(env::var("OUT_DIR")?).join("alias.so"))
        .status()?;
    if !status.success() {
        return Err(format!("{ALIAS} does not compile").into());
    }
    Ok(())
}
