//! What a timeline is drawn with, whatever the file format.

use fabtrace_sink::Value;

/// A named value on a slice.
pub type Arg<'a> = (&'static str, Value<'a>);

/// Takes tracks and the marks on them.
///
/// A track comes before its first mark, and may be repeated. The marks of one track are in order
/// of time and nest properly; those of different tracks are in any order.
pub trait Canvas {
    /// Describes a track.
    fn track(&mut self, track: &Track<'_>);
    /// Draws on a track.
    fn mark(&mut self, mark: &Mark<'_>);
}

/// One track. Siblings of one name are the lanes of one row.
#[derive(Debug, Clone, Copy)]
pub struct Track<'a> {
    /// Unique in the trace.
    pub id: u64,
    /// The track that holds it; 0 for a process, or for a track that stands alone.
    pub parent: u64,
    /// What it is called.
    pub name: &'a str,
    /// Its place among its siblings, lowest first.
    pub order: i32,
    /// What it holds.
    pub kind: TrackKind<'a>,
}

/// What a track holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TrackKind<'a> {
    /// The tracks of one process.
    Process {
        /// Unique in the trace.
        pid: u32,
        /// A remark to show beside the name; may be empty.
        label: &'a str,
    },
    /// Other tracks.
    Group,
    /// Slices and instants.
    Slices,
    /// A number of bytes.
    Bytes,
    /// A number of things.
    Count,
}

/// Something that happens on a track.
#[derive(Debug, Clone, Copy)]
pub struct Mark<'a> {
    /// The [`Track::id`].
    pub track: u64,
    /// Nanoseconds since 1970.
    pub time_ns: u64,
    /// What happens.
    pub shape: Shape,
    /// Details. Those of an end are added to its slice.
    pub args: &'a [Arg<'a>],
    /// The ids of arrows that start here.
    pub arrows_out: &'a [u64],
    /// The id of an arrow that ends here.
    pub arrow_in: Option<u64>,
}

/// What a mark does.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    /// Opens a slice of this name.
    Begin(&'static str),
    /// Closes the innermost slice.
    End,
    /// A moment of this name.
    Instant(&'static str),
    /// A counter's new value.
    Level(u64),
}

impl<'a> Mark<'a> {
    pub(crate) fn new(track: u64, time_ns: u64, shape: Shape, args: &'a [Arg<'a>]) -> Self {
        Self {
            track,
            time_ns,
            shape,
            args,
            arrows_out: &[],
            arrow_in: None,
        }
    }
}

/// Whether the argument of this name is an opaque id, which reads best in hexadecimal.
pub fn is_id(name: &str) -> bool {
    matches!(name, "conn" | "comm" | "op" | "span" | "parent")
}

impl<C: Canvas> Canvas for &mut C {
    fn track(&mut self, track: &Track<'_>) {
        (**self).track(track);
    }

    fn mark(&mut self, mark: &Mark<'_>) {
        (**self).mark(mark);
    }
}
