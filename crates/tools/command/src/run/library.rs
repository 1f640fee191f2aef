//! Finds the library that belongs to this command.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::Context;

/// The library's name once installed.
pub(super) const INSTALLED: &str = "libnccl-net-fabtrace.so";
/// Its name in Cargo's output folder.
const BUILT: &str = "libnccl_net_fabtrace.so";

/// The library that was installed or built with this command, or else one on the loader's path.
pub(crate) fn find_library() -> anyhow::Result<PathBuf> {
    let command = env::current_exe().context("cannot tell where this command is")?;
    let bin = command.parent().unwrap_or(Path::new("/"));
    let prefix = bin.parent().unwrap_or(bin);

    // The wheel has a folder of its own, which can go on the loader's path without bringing a
    // conda environment's other libraries along.
    let installed = ["lib/fabtrace", "lib"].map(|lib| prefix.join(lib).join(INSTALLED));
    let built = [bin.join("deps").join(BUILT), bin.join(BUILT)];
    let loader_path = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let elsewhere = env::split_paths(&loader_path)
        .filter(|dir| dir.is_absolute())
        .chain(["/usr/local/lib", "/usr/lib"].map(PathBuf::from))
        .map(|dir| dir.join(INSTALLED));

    let mut places = installed.into_iter().chain(built).chain(elsewhere);
    places.find(|path| path.is_file()).with_context(|| {
        format!(
            "cannot find {INSTALLED} in {lib} or on LD_LIBRARY_PATH.\n\
             `cargo install` gives only the command. To get the library too, run `pip install` on \
             the same git URL or on a wheel, or run `make install PREFIX={prefix}` in a checkout.",
            lib = prefix.join("lib").display(),
            prefix = prefix.display(),
        )
    })
}
