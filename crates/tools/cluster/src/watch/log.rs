//! One line of JSON on standard output for each change.

use std::io::{self, Write};
use std::net::SocketAddr;

use serde::Serialize;

use super::case::Alert;

#[derive(Debug, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub(super) enum Line<'a> {
    Started {
        address: SocketAddr,
    },
    Raised {
        #[serde(flatten)]
        alert: &'a Alert,
        /// Its folder, or else why there is none.
        evidence: Option<String>,
        error: Option<String>,
    },
    Cleared(&'a Alert),
    Command {
        #[serde(flatten)]
        alert: &'a Alert,
        error: Option<String>,
    },
    AgentSilent {
        node: &'a str,
        why: &'a str,
    },
    AgentBack {
        node: &'a str,
    },
    Undiagnosed {
        job_id: &'a str,
        why: &'a str,
    },
}

impl Line<'_> {
    /// The metrics go on if the log's reader has gone.
    pub(super) fn write(&self) {
        #[derive(Serialize)]
        struct Dated<'a> {
            time: f64,
            #[serde(flatten)]
            line: &'a Line<'a>,
        }
        if let Ok(line) = serde_json::to_string(&Dated {
            time: crate::now(),
            line: self,
        }) {
            let _ = writeln!(io::stdout(), "{line}");
        }
    }
}
