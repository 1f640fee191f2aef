//! Files that version 1 wrote from [`troubled_rank`]. Every later release must read them alike.

use fabtrace_records::{Liveness, Reason};
use miniz_oxide::inflate::decompress_to_vec_zlib;

use crate::damage::load;
use crate::script::{record, troubled_rank};

pub(crate) const DUMP: &[u8] = include_bytes!("../samples/dump-v1.ftrec");

pub(crate) fn live() -> Vec<u8> {
    decompress_to_vec_zlib(include_bytes!("../samples/live-v1.ftrec.zlib")).unwrap()
}

#[test]
fn version_1_is_still_read() {
    let expected = record(troubled_rank());
    let (live, dump) = (load(&live()).unwrap(), load(DUMP).unwrap());
    assert_eq!(
        (live.moment.liveness, dump.moment.liveness),
        (Liveness::Unknown, Liveness::Running)
    );
    assert_eq!(dump.moment.reason, Reason::Error);
    for mut sample in [live, dump] {
        let (process, moment) = (sample.process, sample.moment);
        assert_eq!(
            (process.host.as_str(), process.pid, process.rank),
            ("node-7", 4242, 3)
        );
        assert_eq!((moment.errors, moment.stalls), (1, 1));
        assert_eq!(
            sample.settings[0],
            ("FABTRACE_SINKS".into(), "recorder".into())
        );
        (sample.process, sample.moment, sample.settings) =
            (expected.process, expected.moment, vec![]);
        assert_eq!(sample, expected);
    }
}
