//! Settings as people type them, through `init`.

use fabtrace_driver::{NcclResult, Table, log};
use support::{Program, Rank, limit, recv_checked, send_filled};

use crate::common::*;

fn works(rank: &Rank) {
    let (mut sender, mut receiver) = rank.net().pair(0, limit()).unwrap();
    // With no receive posted, this completes only if it goes eagerly.
    send_filled(&mut sender, 16 << 10, 1);
    recv_checked(&mut receiver, 16 << 10, 1);
}

#[test]
fn case_spaces_quotes_commas_and_carriage_returns_do_not_matter() {
    let program = Program::new(|rank| {
        works(rank);
        assert_eq!(log::warnings(), [""; 0]);
    });
    let job = (program.job(1))
        .env("FABTRACE_SINKS", "\" Perfetto , LOG,\"\r")
        .env("FABTRACE_LOG_FORMAT", "'Json'")
        .env("FABTRACE_EAGER_MAX_SIZE", " 16kib\r")
        .env("FABTRACE_TIMEOUT", "5 S")
        .env("FABTRACE_MR_CACHE_DISABLE", "On,")
        .run();
    assert_eq!(
        ["pftrace", "jsonl"].map(|kind| job.files(kind).len()),
        [1, 1]
    );
}

#[test]
fn a_wrong_transport_setting_fails_init_with_what_is_allowed() {
    let program = Program::new(|rank| {
        let plugin = rank.plugin();
        let code = plugin.init(1).unwrap_err().code();
        assert_eq!(code, Some(NcclResult::INVALID_ARGUMENT));
        if let Table::V12(table) = plugin.table() {
            // SAFETY: NCCL does this after an `init` that failed.
            let finalized = unsafe { table.tail.finalize.unwrap()(std::ptr::null_mut()) };
            assert_eq!(finalized, NcclResult::SUCCESS);
        }
        let words = ["FABTRACE_FORCE_NUM_RAILS", "nine", "1 to 4"];
        assert_eq!(warnings_with(&words).len(), 1, "{:?}", log::warnings());
    });
    let job = program.job(2).version(0, 6);
    let mut job = job.env("FABTRACE_FORCE_NUM_RAILS", "nine").start();
    for finished in job.succeed() {
        assert_eq!(finished.stderr.lines().count(), 1, "{finished:?}");
    }
}

#[test]
fn a_wrong_sink_setting_and_unknown_names_only_warn() {
    let program = Program::new(|rank| {
        works(rank);
        let expected: [&[&str]; 3] = [
            &["FABTRACE_RECORDER_SIZE", "lots"],
            &["FABTRACE_TIMEOTU", "did you mean FABTRACE_TIMEOUT?"],
            &["perfeto", "did you mean perfetto?"],
        ];
        let warnings = log::warnings();
        assert_eq!(
            expected.map(|words| warnings_with(words).len()),
            [1; 3],
            "{warnings:#?}"
        );
        assert_eq!(warnings.len(), 3, "{warnings:#?}");
    });
    (program.job(1))
        .env("FABTRACE_SINKS", "recorder,perfeto")
        .env("FABTRACE_RECORDER_SIZE", "lots")
        .env("FABTRACE_TIMEOTU", "5s")
        .env("FABTRACE_EAGER_MAX_SIZE", "16K")
        .run();
}
