//! A light NVTX profiler, and the reader of what it records.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use support::Sandbox;

use crate::c_library;

/// A library for `NVTX_INJECTION64_PATH`.
#[derive(Debug)]
pub struct Recorder(Sandbox);

/// One range or mark.
#[derive(Debug, Clone)]
pub struct Shown {
    /// The name of its domain.
    pub domain: String,
    /// Its name.
    pub name: String,
    /// Its payload.
    pub bytes: Option<u64>,
}

/// What was recorded.
#[derive(Debug, Default)]
pub struct Timeline {
    /// A line for each call, with names in place of handles.
    pub calls: Vec<String>,
    /// The ranges and marks.
    pub shown: Vec<Shown>,
}

impl Recorder {
    /// Builds the library.
    pub fn build() -> Self {
        let this = Self(Sandbox::new());
        fs::create_dir(this.0.dir()).unwrap();
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/nvtx_recorder.c");
        let out = format!("-DOUT={:?}", this.0.dir());
        c_library(&source, &this.library(), &[&out]);
        this
    }

    /// The path of the library.
    pub fn library(&self) -> PathBuf {
        self.0.path().join("librecorder.so")
    }

    /// Reads what every process recorded. Each range must have ended once, in its own domain and
    /// before that was destroyed, and each domain must have been destroyed.
    pub fn timeline(&self) -> Timeline {
        let mut timeline = Timeline::default();
        for path in self.0.files("nvtx") {
            timeline.read(&fs::read_to_string(path).unwrap());
        }
        timeline
    }
}

impl Timeline {
    fn read(&mut self, text: &str) {
        let mut domains = HashMap::new();
        for line in text.lines() {
            let words = Vec::from_iter(line.split('\t'));
            if let ["create", id, name] = words[..] {
                domains.insert(id, (name, HashMap::new()));
                self.calls.push(format!("{name}: create"));
                continue;
            }
            let (domain, open) = domains.get_mut(words[1]).expect("the domain is alive");
            match words[..] {
                [call @ ("start" | "mark"), _, id, name, colour, bytes] => {
                    open.extend((call == "start").then_some((id, name)));
                    let call = format!("{domain}: {call} {name} #{colour} {bytes}");
                    self.calls.push(call.trim_end().to_owned());
                    self.shown.push(Shown {
                        domain: (*domain).to_owned(),
                        name: name.to_owned(),
                        bytes: bytes.parse().ok(),
                    });
                }
                ["end", _, id] => {
                    let name = open.remove(id).expect("the range is open in this domain");
                    self.calls.push(format!("{domain}: end {name}"));
                }
                ["destroy", id] => {
                    assert!(open.is_empty(), "{open:?} never ended in {domain}");
                    self.calls.push(format!("{domain}: destroy"));
                    domains.remove(id);
                }
                _ => panic!("not a valid call: {line}"),
            }
        }
        assert!(domains.is_empty(), "never destroyed: {domains:?}");
    }
}
