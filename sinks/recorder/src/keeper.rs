//! Keeps the live file in its place and its copy fresh, and says once what falls short.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use fabtrace_records::{COPY_LAG, Depth, LiveFile, Remains};

/// After renewing the copy, wait this many times as long as that took, up to [`COPY_LAG`].
const REST: u32 = 200;

pub(super) struct Keeper {
    file: Arc<LiveFile>,
    renewal_due: Instant,
    said: BTreeSet<News>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum News {
    Restored,
    Lost,
    ShortOfRoom,
    NoCopy,
    NoArea,
    NothingRemains,
}

impl Keeper {
    pub(super) fn new(file: Arc<LiveFile>) -> Self {
        let mut keeper = Self {
            file,
            renewal_due: Instant::now(),
            said: BTreeSet::new(),
        };
        keeper.report_remains();
        keeper
    }

    /// Call it once a heartbeat.
    pub(super) fn tend(&mut self) {
        match self.file.restore() {
            Ok(false) => self.renew_if_due(),
            Ok(true) => self.say(News::Restored, |dir| {
                format!("the recorder's file in {dir} was removed or cut short, and is back, whole")
            }),
            Err(error) => self.say(News::Lost, |dir| {
                format!(
                    "the recorder's file in {dir} is gone, and cannot be made again: {error}; until \
                     it can, `fabtrace diagnose`, `snapshot` and `top` miss this process"
                )
            }),
        }
        self.report_remains();
    }

    fn renew_if_due(&mut self) {
        let began = Instant::now();
        if began >= self.renewal_due {
            self.file.renew();
            self.renewal_due = began + COPY_LAG.min(began.elapsed() * REST);
        }
    }

    fn report_remains(&mut self) {
        let Some(Remains { area, copy }) = self.file.remains() else {
            return;
        };
        const ENLARGE: &str = "enlarge it (in Docker, with --shm-size) or set FABTRACE_RUN_DIR";
        const NO_AREA: &str = "the recorder's System V shared memory was refused or removed";
        match (area, copy) {
            (true, Some(Depth::Everything)) => {}
            (true, Some(Depth::Tables)) => self.say(News::ShortOfRoom, |dir| {
                format!(
                    "{dir} has little room, so the recorder leaves that to the job and keeps its \
                     record in System V shared memory; to read all of it from outside this \
                     container, {ENLARGE}"
                )
            }),
            (true, None) => self.say(News::NoCopy, |dir| {
                format!(
                    "{dir} has no room for a copy of the record, which stays whole in System V \
                     shared memory; to read it from outside this container, {ENLARGE}"
                )
            }),
            (false, Some(depth)) => self.say(News::NoArea, |dir| {
                let lost = match depth {
                    Depth::Everything => "up to the last second",
                    Depth::Tables => "the events, and up to the last second of the tables",
                };
                format!("{NO_AREA}, so after a kill its file in {dir} will lack {lost}")
            }),
            (false, None) => self.say(News::NothingRemains, |dir| {
                format!(
                    "{NO_AREA}, and {dir} has no room for a copy, so after a kill the record \
                     will be gone; {ENLARGE}"
                )
            }),
        }
    }

    /// Gives the warning that `words` makes of the run folder's name, unless it was given before.
    fn say(&mut self, news: News, words: impl FnOnce(&str) -> String) {
        if self.said.insert(news) {
            tracing::warn!("{}", words(&self.file.run_dir().path().to_string_lossy()));
        }
    }
}
