//! Files that are cut, torn, foreign or newer, and a seeded fuzzer.

use std::os::unix::fs::FileExt;
use std::{env, fs};

use fabtrace_records::{Gap, LoadError, Loss, Part, Recording};
use fabtrace_sink::event::Direction;
use miniz_oxide::deflate::compress_to_vec_zlib;
use miniz_oxide::inflate::decompress_to_vec_zlib;
use rustix::fs::{CWD, Mode, mkfifoat};
use tempfile::NamedTempFile;

use crate::samples;
use crate::script::{Process, open, record, send, troubled_rank};

/// Rows of the directory, as in `docs/reference/file-formats.md`.
const REQUESTS: usize = 9;
const RING: usize = 11;

pub(crate) fn load(bytes: &[u8]) -> Result<Recording, LoadError> {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    Recording::load(file.path())
}

fn dump(recording: &Recording) -> Vec<u8> {
    let file = NamedTempFile::new().unwrap();
    recording.save(file.path()).unwrap();
    fs::read(&file).unwrap()
}

fn losses(recording: &Recording) -> Vec<(Part, Loss)> {
    Vec::from_iter(recording.gaps.iter().map(|gap| (gap.part, gap.loss)))
}

/// The byte at which a live file's table begins.
fn table(live: &[u8], row: usize) -> usize {
    8 * usize::from_le_bytes(live[8 * (16 + 8 * row)..][..8].try_into().unwrap())
}

fn blocks(dump: &[u8]) -> Vec<Vec<u8>> {
    let (mut rest, mut blocks) = (&dump[16..], Vec::new());
    while let Some(len) = rest.split_off(..4) {
        let len = u32::from_le_bytes(len.try_into().unwrap()) as usize;
        blocks.push(decompress_to_vec_zlib(rest.split_off(..len).unwrap()).unwrap());
    }
    blocks
}

fn pack(blocks: &[Vec<u8>]) -> Vec<u8> {
    let mut dump = samples::DUMP[..16].to_vec();
    for block in blocks {
        let packed = compress_to_vec_zlib(block, 0);
        dump.extend((packed.len() as u32).to_le_bytes());
        dump.extend(packed);
    }
    dump
}

#[test]
fn what_cannot_be_read_at_all_gets_a_clear_message() {
    let message = |bytes: &[u8]| load(bytes).unwrap_err().to_string();
    assert_eq!(message(b"PK\x03\x04"), "it is not a fabtrace recorder file");
    for mut bytes in [samples::live(), samples::DUMP.to_vec()] {
        for len in [0, 5, 12, 16, 24] {
            assert!(message(&bytes[..len]).starts_with("it is cut short"));
        }
        bytes[8] = 3;
        assert!(message(&bytes).starts_with("it has format version 3"));
    }
}

#[test]
fn pipes_folders_and_huge_files_are_refused_at_once() {
    let temp = tempfile::tempdir().unwrap();
    let [pipe, huge] = ["pipe", "huge"].map(|name| temp.path().join(name));
    mkfifoat(CWD, &pipe, Mode::RWXU).unwrap();
    assert!(matches!(Recording::load(&pipe), Err(LoadError::Foreign)));
    assert!(matches!(
        Recording::load(temp.path()),
        Err(LoadError::Foreign)
    ));
    fs::write(&huge, samples::DUMP).unwrap();
    let file = fs::File::options().write(true).open(&huge).unwrap();
    file.set_len((1 << 30) + 1).unwrap();
    assert!(matches!(Recording::load(&huge), Err(LoadError::TooLarge)));
}

#[test]
fn a_dump_cut_anywhere_gives_what_came_before_and_says_so() {
    let whole = load(samples::DUMP).unwrap();
    let mut partial = 0;
    for len in (0..samples::DUMP.len() - 8).step_by(3) {
        let Ok(cut) = load(&samples::DUMP[..len]) else {
            assert_eq!(partial, 0, "a shorter file gave a result");
            continue;
        };
        partial += 1;
        assert_eq!((cut.process, cut.gaps[0].loss), (whole.process, Loss::Cut));
        assert!(whole.connections.starts_with(&cut.connections));
        assert!(
            cut.records
                .iter()
                .eq(whole.records.iter().take(cut.records.len()))
        );
    }
    assert!(partial > samples::DUMP.len() / 6);
}

#[test]
fn damage_to_a_block_of_a_dump_costs_only_that_block() {
    let sends = (0..15_000).flat_map(|msg| send(1, msg));
    let whole = record([open(1, Direction::Send)].into_iter().chain(sends));
    let mut bytes = dump(&whole);
    let middle = bytes.len() * 2 / 3;
    bytes[middle] ^= 0x10;
    let damaged = load(&bytes).unwrap();
    assert_eq!(losses(&damaged), [(Part::Records, Loss::Torn)]);
    assert_eq!(damaged.connections, whole.connections);
    assert!((20_000..30_000).contains(&damaged.records.len()));
}

#[test]
fn what_a_later_release_adds_to_a_dump_is_passed_over() {
    let mut blocks = blocks(samples::DUMP);
    blocks[0].extend([200, 2, 1, 1]);
    blocks[1].extend([200, 1, 1, 0, 5]);
    blocks.insert(1, vec![200, 1, 2, 3]);
    let mut newer = load(&pack(&blocks)).unwrap();
    assert_eq!(
        losses(&newer),
        [(Part::File, Loss::Newer), (Part::Records, Loss::Newer)]
    );
    newer.gaps.clear();
    assert_eq!(newer, load(samples::DUMP).unwrap());
}

#[test]
fn a_cut_live_file_keeps_the_tables_before_the_cut() {
    let live = samples::live();
    let cut = load(&live[..table(&live, REQUESTS) + 100]).unwrap();
    assert_eq!(cut.requests, load(&live).unwrap().requests);
    let lacking = [Part::Requests, Part::Connections, Part::Records];
    assert_eq!(losses(&cut), lacking.map(|part| (part, Loss::Cut)));
}

#[test]
fn a_kill_in_mid_write_costs_only_that_entry() {
    let process = Process::recording();
    let _source = process.emit(troubled_rank());
    let (whole, mut live) = (process.live(), process.live_bytes());
    // The version of the request's cell says "writing", and a record lies past its chunk's end.
    let (request, chunk) = (table(&live, REQUESTS), table(&live, RING));
    live[request] -= 1;
    live[chunk + 400..][..64].fill(0xff);
    let torn = load(&live).unwrap();
    let (part, loss, count) = (Part::Requests, Loss::Torn, 1);
    assert_eq!(
        (torn.requests, torn.gaps),
        (vec![], vec![Gap { part, loss, count }])
    );
    assert_eq!(
        (torn.records, torn.connections),
        (whole.records, whole.connections)
    );
}

/// Whatever the bytes, a recording that loads can be used, saved and loaded again.
fn exercise(loaded: Result<Recording, LoadError>, thoroughly: bool) -> bool {
    let Ok(recording) = loaded else { return false };
    assert_eq!(recording.records.iter().count(), recording.records.len());
    assert!(recording.age_ns(0) >= recording.age_ns(u64::MAX));
    if thoroughly {
        assert_eq!(
            load(&dump(&recording)).unwrap().requests,
            recording.requests
        );
    }
    true
}

fn fuzz(mut case: impl FnMut(&mut fastrand::Rng) -> Result<Recording, LoadError>) {
    let rounds = env::var("TEST_FUZZ_ROUNDS").map_or(1500, |rounds| rounds.parse().unwrap());
    let loaded = (0..rounds).filter(|&seed| {
        let attempt = || exercise(case(&mut fastrand::Rng::with_seed(seed)), seed % 50 == 0);
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(attempt))
            .unwrap_or_else(|_| panic!("seed {seed} failed"))
    });
    assert!(
        loaded.count() as u64 > rounds / 2,
        "too few cases got past the header"
    );
}

#[test]
fn fuzzed_live_files_never_panic() {
    fuzz_live(&samples::live());
    fuzz_live(&samples::live_2());
}

fn fuzz_live(live: &[u8]) {
    let words = live.as_chunks::<8>().0;
    let near_data = |&at: &usize| words[at.saturating_sub(1)..=at] != [[0; 8]; 2];
    let targets = Vec::from_iter((0..words.len()).filter(near_data));
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, live).unwrap();
    let put = |at: usize, word: [u8; 8]| file.as_file().write_all_at(&word, at as u64 * 8).unwrap();
    fuzz(|rng| {
        let count = rng.usize(1..12);
        let hit = Vec::from_iter((0..count).map(|_| targets[rng.usize(..targets.len())]));
        for &at in &hit {
            let (old, bit) = (u64::from_le_bytes(words[at]), 1 << rng.u32(..64));
            let choices = [
                0,
                u64::MAX,
                bit,
                bit - 1,
                old ^ bit,
                old / 2,
                rng.u64(..600),
            ];
            put(at, rng.choice(choices).unwrap().to_le_bytes());
        }
        let loaded = Recording::load(file.path());
        hit.into_iter().for_each(|at| put(at, words[at]));
        loaded
    });
}

/// Most changes go in beneath the checksums, or they would never reach the decoder.
#[test]
fn fuzzed_dumps_never_panic() {
    fn mutate(bytes: &mut Vec<u8>, rng: &mut fastrand::Rng) {
        let at = rng.usize(..=bytes.len());
        let end = bytes.len().min(at + rng.usize(..3));
        let new = match rng.u8(..3) {
            0 => vec![0xff; rng.usize(..12)],
            _ => Vec::from_iter((at..end).map(|_| rng.u8(..) >> rng.u8(..8))),
        };
        bytes.splice(at..end, new);
    }
    let whole = blocks(samples::DUMP);
    fuzz(|rng| {
        let mut blocks = whole.clone();
        for _ in 0..rng.usize(1..6) {
            mutate(&mut blocks[rng.usize(..whole.len())], rng);
        }
        let mut bytes = pack(&blocks);
        if rng.u8(..4) == 0 {
            mutate(&mut bytes, rng);
        }
        load(&bytes)
    });
}
