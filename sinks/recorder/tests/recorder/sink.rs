//! The running sink: its file, its copies and its leftovers.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime};
use std::{fs, thread};

use fabtrace_records::{Liveness, Reason, Recording};
use fabtrace_sink::Event;
use fabtrace_sink::event::Direction::Send;
use fabtrace_sink::event::WaitFor;
use fabtrace_testkit::{Warnings, soon};
use support::wait_for;

use crate::damage::load;
use crate::script::{Process, emit, event, open, send, troubled_rank};

#[test]
fn the_file_is_private_allocated_and_names_its_running_process() {
    let process = Process::recording();
    let metadata = fs::metadata(process.live_path()).unwrap();
    assert_eq!((metadata.mode() & 0o777, metadata.len()), (0o600, 1 << 20));
    let first = process.live();
    assert_eq!(first.process, process.context.process);
    assert_eq!(first.moment.liveness, Liveness::Running);
    assert!((first.settings).contains(&("FABTRACE_RECORDER_SIZE".into(), "1MiB".into())));
    wait_for("a heartbeat", || {
        (process.live().moment.heartbeat_ns > first.moment.heartbeat_ns).then_some(())
    });
}

#[test]
fn a_copy_made_with_cp_does_not_claim_that_the_process_is_dead() {
    let process = Process::recording();
    let copy = process.temp.path().join("copy.ftrec");
    fs::copy(process.live_path(), &copy).unwrap();
    let moment = Recording::load(&copy).unwrap().moment;
    assert_eq!(
        (moment.liveness, moment.silence_ns()),
        (Liveness::Unknown, 0)
    );
}

#[test]
fn the_file_itself_holds_all_that_the_area_does_as_the_ring_turns() {
    let process = Process::recording();
    let mut source = process.emit(troubled_rank());
    for sends in [0..1, 1..100, 100..20_000, 20_000..20_001] {
        emit(&mut source, sends.flat_map(|msg| send(3, msg)));
        let (mut copy, live) = (load(&process.live_bytes()).unwrap(), process.live());
        assert_eq!(copy.moment.overwritten_ns, live.moment.overwritten_ns);
        // Heartbeats go on between the readings.
        (copy.moment, copy.paces) = (live.moment, live.paces.clone());
        assert_eq!(copy, live);
    }
}

#[test]
fn switching_off_with_work_open_leaves_nothing_and_it_can_start_again() {
    let process = Process::recording();
    let mut source = process.emit([open(1, Send), send(1, 0)[0]]);
    process.stop();
    assert_eq!(
        fs::read_dir(process.temp.path().join("run"))
            .unwrap()
            .count(),
        0
    );
    assert!(!process.temp.path().join("out").exists());

    process.start();
    emit(&mut source, [open(1, Send), send(1, 0)[1]]);
    emit(&mut source, send(1, 1));
    let counters = process.live().totals[0].counters;
    assert_eq!((counters.posted, counters.completed), (1, 1));
}

#[test]
fn a_reader_sees_only_whole_records_and_requests_while_writers_run() {
    let (process, done) = (Process::recording(), AtomicBool::new(false));
    let write = |conn| {
        let mut source = process.emit([open(conn, Send)]);
        for msg in (0..20_000_000).take_while(|_| !done.load(Relaxed)) {
            emit(
                &mut source,
                [event!(SendStart {
                    conn,
                    msg,
                    op: msg,
                    bytes: msg
                })],
            );
            emit(&mut source, [send(conn, msg)[1]]);
        }
    };
    let check = |recording: &Recording| {
        assert!((recording.requests.iter()).all(|r| (r.op, r.bytes) == (r.msg, r.msg)));
        let mut last = [None; 2];
        for record in recording.records.iter() {
            let Event::SendStart(e) = record.event else {
                continue;
            };
            assert_eq!((e.op, e.bytes), (e.msg, e.msg));
            if record.time_ns > recording.moment.overwritten_ns {
                let last = last[e.conn as usize].replace(e.msg);
                assert!(last.is_none_or(|last| last + 1 == e.msg), "{last:?}, {e:?}");
            }
        }
    };
    thread::scope(|scope| {
        let _writers = [0, 1].map(|conn| scope.spawn(move || write(conn)));
        let reader = scope.spawn(|| {
            wait_for("a wrap", || {
                (process.live().moment.overwritten_ns > 0).then_some(())
            });
            (0..10).for_each(|_| check(&process.live()));
        });
        let outcome = reader.join();
        done.store(true, Relaxed);
        outcome.unwrap();
    });
}

#[test]
fn a_stall_is_copied_and_so_is_its_good_end() {
    let (warnings, process) = (Warnings::capture(), Process::recording());
    let [start, end] = send(1, 0);
    let stall = event!(Stall {
        conn: 1,
        direction: Send
    });
    let mut source = process.emit([open(1, Send), start, stall]);
    let copy = process.copy("stall");
    assert_eq!(
        (copy.moment.reason, copy.moment.liveness),
        (Reason::Stall, Liveness::Running)
    );
    assert!(copy.requests[0].stalled);
    assert_eq!(copy.records.iter().last().unwrap().event, stall);

    emit(&mut source, [end]);
    assert!(!process.copy("recovered").is_troubled());
    let logged = warnings.only(&format!("{}-stall.ftrec", process.context.file_stem()));
    assert!(logged.contains("fabtrace diagnose"), "{logged}");
}

#[test]
fn a_stalled_accept_has_recovered_only_once_it_has_its_connection() {
    let (process, reason) = (Process::recording(), WaitFor::Connect);
    let stall = |msg| event!(Stall { msg, reason });
    let end = |msg| event!(WaitComplete { msg, reason });
    let mut source = process.emit([stall(1), stall(2)]);
    assert_eq!(process.copy("stall").stalls[0].event.reason, reason);

    // Neither another listener's peer nor a stall from before the recorder's time ends it.
    emit(&mut source, [open(7, Send), end(1), end(3)]);
    (0..2).for_each(|_| process.context.hub.flush(soon()));
    assert_eq!(process.files("out").len(), 1);

    emit(&mut source, [end(2)]);
    assert_eq!(process.copy("recovered").moment.stalls, 2);
}

#[test]
fn a_storm_of_errors_gives_one_file_with_the_first_of_them() {
    let process = Process::recording();
    let _source = process.emit((0..1000).map(|conn| event!(Error { conn })));
    process.context.hub.flush(soon());
    assert_eq!(process.files("out").len(), 1);
    let copy = process.copy("error");
    assert_eq!((copy.moment.errors, copy.gaps), (1000, vec![]));
    assert!(copy.errors.iter().map(|error| error.event.conn).eq(0..32));
}

#[test]
fn an_unwritable_folder_costs_one_warning() {
    let (warnings, process) = (Warnings::capture(), Process::recording());
    let out = process.temp.path().join("out");
    fs::write(&out, "").unwrap();
    for _ in 0..3 {
        process.emit(troubled_rank());
        process.context.hub.flush(soon());
    }
    let warning = warnings.only(out.to_str().unwrap());
    assert!(warning.contains("set FABTRACE_DIR"), "{warning}");
    assert_eq!(process.live().moment.errors, 3);
}

#[test]
fn a_run_folder_that_others_can_change_is_refused() {
    let process = Process::new();
    let run = process.temp.path().join("run");
    fs::create_dir(&run).unwrap();
    fs::set_permissions(&run, fs::Permissions::from_mode(0o777)).unwrap();
    let error = fabtrace_recorder::start(&process.context).err().unwrap();
    assert!(
        error
            .to_string()
            .contains("anyone may write to it; set FABTRACE_RUN_DIR")
    );
}

#[test]
fn the_oldest_leftovers_are_pruned_and_nothing_else() {
    let running = Process::recording();
    let run = running.temp.path().join("run");
    let age = |file: fs::File, hours: u64| {
        let then = SystemTime::now() - Duration::from_secs(3600 * hours);
        file.set_modified(then).unwrap();
    };
    age(fs::File::open(running.live_path()).unwrap(), 99);
    let leave = |name: &str, hours| age(fs::File::create(run.join(name)).unwrap(), hours);
    (1..=40).for_each(|hours| leave(&format!("{hours}.ftrec"), hours));
    leave("notes.txt", 99);
    leave("abandoned.ftrec-part", 1);

    let mut next = Process::new();
    next.context.settings.run_dir = Some(run.clone());
    next.start();
    assert_eq!(running.files("run").len(), 32 + 2);
    let names = ["32.ftrec", "33.ftrec", "notes.txt", "abandoned.ftrec-part"];
    assert_eq!(
        names.map(|name| run.join(name).exists()),
        [true, false, true, false]
    );
    assert!(running.live_path().exists());
}

#[test]
fn another_ranks_exit_leaves_the_file_of_one_that_is_still_exiting() {
    let temp = tempfile::tempdir().unwrap();
    let dir = fabtrace_rundir::RunDir::create(temp.path()).unwrap();
    let mut note = Recording::default();
    note.moment.liveness = Liveness::Exited;
    let path = temp.path().join("exiting.ftrec");
    note.save(&path).unwrap();
    let held = fs::File::open(&path).unwrap();
    held.lock().unwrap();
    fabtrace_records::leftovers::sweep_notes(&dir);
    assert!(path.exists());
    held.unlock().unwrap();
    fabtrace_records::leftovers::sweep_notes(&dir);
    assert!(!path.exists());
}
