//! The ranges and marks of a connection or a rail.

use crate::domain::Style;

macro_rules! labels {
    ($($label:ident $name:literal $colour:literal,)+) => {
        /// A range or mark, numbered by its place in [`STYLES`].
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        pub(crate) enum Label {
            $($label,)+
        }

        pub(crate) const STYLES: &[Style] = &[$(Style { name: $name, colour: $colour }),+];
    };
}

// Scripts written for aws-ofi-nccl know those up to `Flush`, with an alpha of zero.
labels! {
    Send "Send" 0xeb9234,
    Recv "Recv" 0x34eb37,
    Eager "Send_eager" 0x0000ff,
    Segment "Send_write_seg" 0xff0000,
    Control "Write_ctrl_start" 0x00ffff,
    ControlArrived "Send_ctrl_recv" 0x00ffff,
    SegmentArrived "Recv_segment_complete" 0xff0000,
    EagerArrived "Eager_recv" 0x0000ff,
    Flush "Flush" 0xa52a2a,
    Stall "Stall" 0xffd700,
    Error "Error" 0xff00ff,
    RailLost "Rail_lost" 0x8b0000,
    RailFenced "Rail_fenced" 0x808080,
    RailResent "Rail_resent" 0xff8c00,
    RailRestored "Rail_restored" 0x008000,
    RailReweighted "Rail_reweighted" 0x4682b4,
}
