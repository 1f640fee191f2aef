//! Reads the Python stack of another process.

use std::{fmt, fs, io, panic};

use fabtrace_clues::{Frame, Stack, Unread};
use py_spy::config::{Config, LockingStrategy};
use py_spy::{PythonSpy, StackTrace};

/// The process runs on while it is read, so a reading can be torn.
const TRIES: usize = 3;
/// The innermost frames that are kept.
const MAX_FRAMES: usize = 128;
/// How many children are looked at for a worker of a data loader.
const MAX_WORKERS: usize = 16;

/// The interpreter of one process.
pub(crate) struct Python(Box<PythonSpy>);

/// One reading.
#[derive(Debug)]
pub(crate) struct Reading {
    /// That of the thread that does the process's work.
    pub(crate) stack: Stack,
    /// Whether any thread holds the interpreter's lock.
    pub(crate) is_locked: bool,
}

impl fmt::Debug for Python {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Python").field(&self.0.pid).finish()
    }
}

impl Python {
    pub(crate) fn of(pid: u32) -> Result<Self, Unread> {
        let why = |error: io::Error| match error.kind() {
            io::ErrorKind::PermissionDenied => Unread::Forbidden,
            _ => Unread::Unknown,
        };
        let maps = fs::read(format!("/proc/{pid}/maps")).map_err(why)?;
        let maps = String::from_utf8_lossy(&maps);
        let mut files = maps.lines().filter_map(|line| line.rsplit('/').next());
        if !files.any(|file| file.contains("python")) {
            return Err(Unread::NotPython);
        }
        // Opening it takes the same right as reading does, and says plainly when that is lacking.
        fs::File::open(format!("/proc/{pid}/mem")).map_err(why)?;
        let config = Config {
            blocking: LockingStrategy::NonBlocking,
            collect_thread_names: false,
            full_filenames: true,
            ..Config::default()
        };
        let spy = persist(|| PythonSpy::new(pid.cast_signed(), &config).ok());
        spy.map(|spy| Self(Box::new(spy))).ok_or(Unread::Unknown)
    }

    pub(crate) fn read(&mut self) -> Option<Reading> {
        let threads = persist(|| self.0.get_stack_traces().ok())?;
        Some(Reading {
            is_locked: threads.iter().any(|thread| thread.owns_gil),
            // The interpreter lists its newest thread first.
            stack: working_thread(threads.iter().rev().map(stack_of).collect())?,
        })
    }

    /// If `stack` waits for a data loader, puts the frames of a worker that is loading on top.
    pub(crate) fn follow_loader(&self, stack: &mut Stack) {
        let waits = |frame: &Frame| frame.function.ends_with("_try_get_data");
        if !stack.0.iter().any(waits) {
            return;
        }
        let pid = self.0.pid;
        let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"));
        let children = children.unwrap_or_default();
        let mut workers = children.split_whitespace().take(MAX_WORKERS);
        let loading = workers.find_map(|child| {
            let Stack(mut frames) = Self::of(child.parse().ok()?).ok()?.read()?.stack;
            // A worker was forked, so beyond its loop are its parent's frames.
            frames.truncate(frames.iter().position(|f| f.function == "_worker_loop")?);
            Some(Stack(frames)).filter(has_user_code)
        });
        stack.0.splice(..0, loading.into_iter().flat_map(|it| it.0));
    }
}

fn persist<T>(mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    (0..TRIES).find_map(|_| panic::catch_unwind(panic::AssertUnwindSafe(&mut attempt)).ok()?)
}

fn stack_of(thread: &StackTrace) -> Stack {
    let frames = thread.frames.iter().take(MAX_FRAMES).map(|frame| Frame {
        file: frame.filename.clone(),
        function: frame.name.clone(),
        line: frame.line.try_into().unwrap_or_default(),
    });
    Stack(frames.collect())
}

fn has_user_code(stack: &Stack) -> bool {
    stack.user_frames().next().is_some()
}

/// Picks among threads, the oldest first: the main one, unless it has handed the work to another.
fn working_thread(mut threads: Vec<Stack>) -> Option<Stack> {
    threads.retain(|thread| !thread.0.is_empty());
    let at = threads.iter().position(has_user_code).unwrap_or(0);
    let mut chosen = (at < threads.len()).then(|| threads.remove(at))?;
    // A backward pass runs its Python parts on a thread that `threading` did not start.
    if chosen.0[0].is_in("torch/autograd/") {
        let is_native = |thread: &Stack| !thread.0.iter().any(|frame| frame.is_in("threading.py"));
        let backward = threads.into_iter().find(is_native);
        chosen
            .0
            .splice(..0, backward.into_iter().flat_map(|it| it.0));
    }
    Some(chosen)
}

#[cfg(test)]
mod tests {
    use super::*;

    const THREADING: &str = "/usr/lib/python3.12/threading.py";

    fn chosen(threads: &[&[&str]]) -> Vec<String> {
        let frame = |file: &&str| Frame {
            file: file.to_string(),
            ..Frame::default()
        };
        let threads = threads.iter().map(|t| Stack(t.iter().map(frame).collect()));
        let Stack(frames) = working_thread(threads.collect()).unwrap();
        frames.into_iter().map(|frame| frame.file).collect()
    }

    #[test]
    fn the_thread_that_does_the_work_is_chosen() {
        let logger: &[&str] = &["log.py", THREADING];
        assert_eq!(chosen(&[&["train.py"], logger]), ["train.py"]);
        assert_eq!(chosen(&[&[THREADING], &[], logger]), logger);
        let backward = "/v/site-packages/torch/autograd/graph.py";
        assert_eq!(
            chosen(&[&[backward, "train.py"], logger, &["hook.py"]]),
            ["hook.py", backward, "train.py"]
        );
    }
}
