//! Finds the table in a sink library, and says what is wrong with a file that has none.

use std::error::Error;
use std::fs::File;
use std::io::Read;
use std::mem::offset_of;
use std::path::{Path, PathBuf};

use fabtrace_dispatch::StartError;
use fabtrace_sink::abi::{Table, VERSION};
use libc::Elf64_Ehdr;
use libloading::os::unix::Library;

/// Loads the library for good: its threads and thread-local destructors may outlive the sink.
pub(crate) fn load(path: &Path) -> Result<Table, StartError> {
    let name = path.display();
    // The loader would search for a bare name everywhere but in the current folder.
    let path = path.canonicalize().unwrap_or_else(|_| PathBuf::from(path));
    let unloadable = |why: &dyn Error| {
        StartError::new(
            format!("cannot load {name}: {why}"),
            "name a sink's shared library in FABTRACE_SINKS",
        )
    };
    if is_cut_short(&path) {
        let cause = format!("{name} is cut short");
        return Err(StartError::new(cause, "copy or build it again"));
    }
    let flags = libc::RTLD_NOW | libc::RTLD_LOCAL | libc::RTLD_NODELETE;
    // SAFETY: the user asked for this library's code to run in the process.
    let library = unsafe { Library::open(Some(&path), flags) }
        .map_err(|error| unloadable(error.source().unwrap_or(&error)))?;
    // SAFETY: the symbol is data, so its address is the pointer.
    let table = *unsafe { library.get::<*const Table>("fabtrace_sink") }.map_err(|_| {
        StartError::new(
            format!("{name} is not a fabtrace sink: it does not export `fabtrace_sink`"),
            "define it as fabtrace_sink.h declares it, or use `export_sink!` in Rust",
        )
    })?;
    // SAFETY: the table of every version starts with that version.
    let version = unsafe { table.cast::<u32>().read() };
    if version != VERSION {
        return Err(StartError::new(
            format!(
                "{name} is made for version {version} of the sink interface, \
                 and this release has version {VERSION}"
            ),
            "build it against this release",
        ));
    }
    // SAFETY: a table of this version has this layout.
    let table = unsafe { table.read() };
    if table.record.is_none() {
        let cause = format!("the `fabtrace_sink` in {name} has no `record` function");
        return Err(StartError::new(cause, "give it one"));
    }
    Ok(table)
}

/// Whether an ELF file ends before its section headers, which come last. The loader would map
/// what is missing and die of SIGBUS.
fn is_cut_short(path: &Path) -> bool {
    let mut header = [0; size_of::<Elf64_Ehdr>()];
    let read = File::open(path).and_then(|mut file| {
        file.read_exact(&mut header)?;
        file.metadata()
    });
    let sections = header[offset_of!(Elf64_Ehdr, e_shoff)..].first_chunk();
    let sections = sections.copied().map_or(0, u64::from_ne_bytes);
    header.starts_with(b"\x7fELF\x02") && read.is_ok_and(|file| file.len() <= sections)
}
