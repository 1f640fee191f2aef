//! Generates the tracepoint provider from the event table, and builds it into a shared library that
//! the crate embeds. Only that library links lttng-ust. Without lttng-ust's headers it is empty.
//!
//! `LTTNG_UST_PREFIX` may name a folder with lttng-ust's `include` and `lib`, for a cross compiler.

use std::error::Error;
use std::fmt::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Output;
use std::{env, fs};

use fabtrace_sink::{FieldType, Kind};

const PREFIX: &str = "LTTNG_UST_PREFIX";

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let library = out.join("provider.so");
    println!("cargo::rerun-if-changed=provider");
    println!("cargo::rerun-if-env-changed={PREFIX}");

    if !compile("provider/probe.c", &out, &library)?
        .status
        .success()
    {
        println!("cargo::rerun-if-changed=/usr/include");
        println!(
            "cargo::warning=lttng-ust 2.13 or later was not found: the lttng sink will be off"
        );
        return Ok(fs::write(library, [])?);
    }
    fs::write(out.join("events.inc"), events()?)?;
    let built = compile("provider/provider.c", &out, &library)?;
    if !built.status.success() {
        eprintln!("{}", String::from_utf8_lossy(&built.stderr));
        return Err("the LTTng provider does not compile".into());
    }
    Ok(())
}

fn compile(source: &str, out: &Path, library: &Path) -> Result<Output, Box<dyn Error>> {
    let compiler = cc::Build::new()
        .cargo_warnings(false)
        .debug(false)
        .pic(true)
        .includes([Path::new("provider"), out])
        .try_get_compiler()?;
    let mut command = compiler.to_command();
    command.args(["-shared", source, "-o"]).arg(library);
    if let Some(prefix) = env::var_os(PREFIX).map(PathBuf::from) {
        command.arg("-I").arg(prefix.join("include"));
        command.arg("-L").arg(prefix.join("lib"));
    }
    // If lld collects garbage, as it does under Zig, it drops the section that lists the tracepoints.
    command.args(["-Wl,--no-gc-sections", "-Wl,-z,defs", "-Wl,--as-needed"]);
    Ok(command
        .args(["-llttng-ust", "-llttng-ust-tracepoint", "-ldl", "-pthread"])
        .output()?)
}

/// A line `EVENT(name, fields)` per kind, in order. A field names its place in the word encoding.
fn events() -> Result<String, fmt::Error> {
    let mut out = String::new();
    for info in Kind::ALL.iter().map(|kind| kind.info()) {
        write!(out, "EVENT({},", info.name)?;
        let mut word = 0;
        for field in info.fields {
            let name = field.name;
            match field.ty {
                FieldType::Unsigned => write!(out, " NUMBER(uint64_t, {name}, {word})"),
                FieldType::Signed => write!(out, " NUMBER(int64_t, {name}, {word})"),
                FieldType::Flag => write!(out, " NUMBER(uint8_t, {name}, {word})"),
                FieldType::Text(_) => write!(out, " TEXT({name}, {word})"),
                FieldType::Choice(names) => {
                    write!(out, " CHOICE({name}, {word}, \"{}\")", names.join("\", \""))
                }
                #[allow(
                    unreachable_patterns,
                    reason = "Cargo may turn `exhaustive` on here too"
                )]
                other => panic!("{other:?} has no form in LTTng"),
            }?;
            word += field.ty.words();
        }
        writeln!(out, ")")?;
    }
    Ok(out)
}
