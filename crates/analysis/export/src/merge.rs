//! Puts the records of one process, from any number of files, in order and without repeats.

use std::collections::VecDeque;

use fabtrace_sink::Record;

/// How many records are held back, so that those of a source that was written late can pass them.
/// A sink takes a few thousand from one source before it turns to the next.
const WINDOW: usize = 1 << 15;
/// More queues than this are worth clearing of the empty ones.
const FEW_QUEUES: usize = 8;

pub(crate) type Records<'a> = Box<dyn Iterator<Item = Record> + 'a>;

struct File<'a> {
    id: usize,
    records: Records<'a>,
    latest_ns: u64,
}

/// The records that are held back of one source of one file.
struct Queue {
    file: usize,
    source: u32,
    records: VecDeque<Record>,
}

/// Records in order of time. Those of one source of one file always keep their order.
pub(crate) struct Merge<'a> {
    files: Vec<File<'a>>,
    several: bool,
    queues: Vec<Queue>,
    held: usize,
    /// The records given out with the latest time, and their files.
    current: Vec<(usize, Record)>,
}

impl<'a> Merge<'a> {
    pub(crate) fn new(files: Vec<Records<'a>>) -> Self {
        let files = files.into_iter().enumerate();
        let files: Vec<_> = files
            .map(|(id, records)| File {
                id,
                records,
                latest_ns: 0,
            })
            .collect();
        Self {
            several: files.len() > 1,
            files,
            queues: Vec::new(),
            held: 0,
            current: Vec::new(),
        }
    }

    /// Fills the window, always from the file that is furthest behind.
    fn fill(&mut self) {
        while self.held < WINDOW {
            let Some(at) = (0..self.files.len()).min_by_key(|&at| self.files[at].latest_ns) else {
                return;
            };
            let file = &mut self.files[at];
            let Some(record) = file.records.next() else {
                self.files.remove(at);
                continue;
            };
            file.latest_ns = record.time_ns;
            let (file, source) = (file.id, record.source);
            match self
                .queues
                .iter_mut()
                .find(|queue| (queue.file, queue.source) == (file, source))
            {
                Some(queue) => queue.records.push_back(record),
                None => self.queues.push(Queue {
                    file,
                    source,
                    records: [record].into(),
                }),
            }
            self.held += 1;
        }
    }

    fn pop(&mut self) -> Option<(usize, Record)> {
        self.fill();
        if self.queues.len() > FEW_QUEUES {
            self.queues.retain(|queue| !queue.records.is_empty());
        }
        let fronts = self
            .queues
            .iter_mut()
            .filter_map(|queue| Some((queue.records.front()?.time_ns, queue)));
        let (_, queue) = fronts.min_by_key(|&(time_ns, _)| time_ns)?;
        self.held -= 1;
        Some((queue.file, queue.records.pop_front()?))
    }

    /// Whether another file has given this record already.
    fn is_repeat(&mut self, file: usize, record: &Record) -> bool {
        if self.current.len() >= WINDOW
            || self
                .current
                .last()
                .is_some_and(|(_, last)| last.time_ns != record.time_ns)
        {
            self.current.clear();
        }
        let repeat = self
            .current
            .iter()
            .any(|(other, given)| *other != file && given.event == record.event);
        if !repeat {
            self.current.push((file, *record));
        }
        repeat
    }
}

impl Iterator for Merge<'_> {
    type Item = Record;

    fn next(&mut self) -> Option<Record> {
        loop {
            let (file, record) = self.pop()?;
            if !(self.several && self.is_repeat(file, &record)) {
                return Some(record);
            }
        }
    }
}
