//! Links the C++ library statically, so that the plugin loads on a host that has none.
//!
//! Perfetto's SDK asks for `-lstdc++`. The linker takes the first folder that has it in any form,
//! so it is given one that holds only the archive.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs, io, os};

const ARCHIVE: &str = "libstdc++.a";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rerun-if-env-changed=CXX");
    let Some(archive) = find_archive() else {
        println!("cargo::warning=no {ARCHIVE} was found, so the library will need libstdc++.so");
        return Ok(());
    };
    let folder = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let link = folder.join(ARCHIVE);
    if link.is_symlink() {
        fs::remove_file(&link)?;
    }
    os::unix::fs::symlink(archive, link)?;
    println!("cargo::rustc-link-search=native={}", folder.display());
    Ok(())
}

fn find_archive() -> Option<PathBuf> {
    let compilers = env::var_os("CXX").into_iter().chain(["c++".into()]);
    compilers.into_iter().find_map(|compiler| {
        let answer = Command::new(compiler)
            .arg(format!("-print-file-name={ARCHIVE}"))
            .output()
            .ok()?;
        // A compiler that has no such file repeats its name.
        let path = PathBuf::from(String::from_utf8(answer.stdout).ok()?.trim());
        path.is_absolute().then_some(path)
    })
}
