//! The flight recorder: keeps the latest events and all open work in a live file.
//!
//! The threads that emit events write shared memory themselves. The sink has three more. One only
//! beats, so that no slow disk can make a healthy process look frozen. One looks after the file in
//! the run folder, which is local. The last saves dumps, perhaps on a file server.

#![forbid(unsafe_code)]

mod copier;
mod cores;
mod keeper;
mod tap;

use std::sync::{Arc, mpsc};
use std::thread::Thread;
use std::time::Instant;

use fabtrace_dispatch::{Context, Output, StartError, Tap, clock};
use fabtrace_guest::spawn;
use fabtrace_records::{HEARTBEAT, LiveFile, Store, Writer, leftovers};
use fabtrace_rundir::RunDir;
use fabtrace_sink::Interest;

use self::copier::{Command, Copier};
use self::keeper::Keeper;
use self::tap::{RecorderTap, StalledSetUps};

struct Recorder {
    store: Arc<Store>,
    set_ups: StalledSetUps,
    commands: mpsc::Sender<Command>,
    copier: Thread,
}

/// Starts the sink.
pub fn start(context: &Context) -> Result<Arc<dyn Output>, StartError> {
    let dir = RunDir::create(&fabtrace_rundir::locate(&context.settings))
        .map_err(|error| StartError::new(error, "set FABTRACE_RUN_DIR to a folder of your own"))?;
    leftovers::prune(&dir);
    let file = Arc::new(create_file(context, &dir)?);
    let store = Arc::clone(file.store());

    let (heart, mut keeper) = (Arc::clone(&store), Keeper::new(Arc::clone(&file)));
    let beat = move || heart.beat(clock::now_ns(), clock::wall_ns());
    let beating = repeat("fabtrace-beat", beat)?;
    let keeping = repeat("fabtrace-keep", move || keeper.tend())?;

    let (commands, inbox) = mpsc::channel();
    let set_ups = StalledSetUps::default();
    let copier = Copier::new(context, file, set_ups.clone());
    let copy = move || {
        copier.run(&inbox);
        drop((beating, keeping));
    };
    let copier = spawn("fabtrace-record", copy).map_err(StartError::no_thread)?;
    let copier = copier.thread().clone();
    store.wake_on_trouble(copier.clone());
    Ok(Arc::new(Recorder {
        store,
        set_ups,
        commands,
        copier,
    }))
}

fn create_file(context: &Context, dir: &RunDir) -> Result<LiveFile, StartError> {
    let (stem, size) = (context.file_stem(), context.settings.recorder_size);
    let settings: Vec<_> = (context.effective.iter())
        .map(|setting| (setting.name.as_str(), setting.value.as_str()))
        .collect();
    let now = (clock::now_ns(), clock::wall_ns());
    LiveFile::create(dir, &stem, size, context.process, &settings, now).map_err(|error| {
        let dir = dir.path().display();
        StartError::new(
            format!("cannot make a file of {size} bytes in {dir}: {error}"),
            "make room there, or set FABTRACE_RUN_DIR or a smaller FABTRACE_RECORDER_SIZE",
        )
    })
}

/// Starts a thread that does `work` once a heartbeat, until the result is dropped.
fn repeat(
    name: &str,
    mut work: impl FnMut() + Send + 'static,
) -> Result<mpsc::Sender<()>, StartError> {
    let (running, ended) = mpsc::channel();
    let run = move || {
        while ended.recv_timeout(HEARTBEAT) == Err(mpsc::RecvTimeoutError::Timeout) {
            work();
        }
    };
    spawn(name, run).map_err(StartError::no_thread)?;
    Ok(running)
}

impl Recorder {
    fn ask(&self, command: fn(mpsc::Sender<()>) -> Command, deadline: Instant) {
        let (done, wait) = mpsc::channel();
        if self.commands.send(command(done)).is_ok() {
            self.copier.unpark();
            // A copy that is stuck is left behind.
            let _ = wait.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        }
    }
}

impl Output for Recorder {
    fn interest(&self) -> Interest {
        Writer::INTEREST
    }

    fn tap(&self, source: u32) -> Box<dyn Tap> {
        let writer = Writer::new(&self.store, source);
        Box::new(RecorderTap::new(writer, self.set_ups.clone()))
    }

    fn flush(&self, deadline: Instant) {
        self.ask(Command::Flush, deadline);
    }

    fn stop(&self, deadline: Instant) {
        if fabtrace_guest::exiting() {
            self.store.mark_exited();
        }
        self.ask(Command::Stop, deadline);
    }

    fn dropped(&self) -> u64 {
        self.store.dropped()
    }
}
