"""Reads Perfetto traces with the official protos, and prints what they hold as one JSON object.

It fails on what the trace processor would call an import error: a track or name that was never
declared, or an end with no slice open.

    pftrace.py FILE...
"""

import json
import pathlib
import sys
from collections import Counter, defaultdict

from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TracePacket, TrackEvent


def events(trace, tracks):
    """Yields each track event's time, name, arguments and message, and fills in `tracks`."""
    sequences = {}
    for packet in trace.packet:
        if packet.sequence_flags & TracePacket.SEQ_INCREMENTAL_STATE_CLEARED:
            sequences[packet.trusted_packet_sequence_id] = ({}, {})
        if packet.HasField("track_descriptor"):
            tracks[packet.track_descriptor.uuid] = packet.track_descriptor
        if packet.sequence_flags & TracePacket.SEQ_NEEDS_INCREMENTAL_STATE:
            names, keys = sequences[packet.trusted_packet_sequence_id]
            names.update({name.iid: name.name for name in packet.interned_data.event_names})
            keys.update({key.iid: key.name for key in packet.interned_data.debug_annotation_names})
        if packet.HasField("track_event"):
            event = packet.track_event
            assert event.track_uuid in tracks, f"no track for {event}"
            assert packet.timestamp > 0, f"no time for {event}"
            args = {
                keys[arg.name_iid]: getattr(arg, arg.WhichOneof("value"))
                for arg in event.debug_annotations
            }
            yield packet.timestamp, names[event.name_iid] if event.name_iid else None, args, event


def main(paths):
    trace = Trace.FromString(b"".join(pathlib.Path(path).read_bytes() for path in paths))
    tracks, stacks, arrow_starts, counters = {}, defaultdict(list), {}, {}
    slices, holds, arrows, rows = defaultdict(Counter), Counter(), Counter(), Counter()

    def count(name, args):
        slices[name].update(count=1, bytes=args.get("bytes", 0))
        slices[name].update(unfinished=int(args.get("outcome") == "unfinished"))

    for _, name, args, event in sorted(events(trace, tracks), key=lambda found: found[0]):
        stack, track = stacks[event.track_uuid], tracks[event.track_uuid]
        assert not track.parent_uuid or track.parent_uuid in tracks, f"no parent for {track}"
        if event.type == TrackEvent.TYPE_COUNTER:
            assert track.HasField("counter"), f"not a counter: {track}"
            seen = counters.setdefault(track.name, {"most": 0})
            seen.update(last=event.counter_value, most=max(seen["most"], event.counter_value))
        elif event.type == TrackEvent.TYPE_SLICE_END:
            begun, given = stack.pop()
            count(begun, given | args)
        else:
            rows[track.name] += 1
            if stack:
                holds[f"{stack[0][0]} > {name}"] += 1
            if event.type == TrackEvent.TYPE_SLICE_BEGIN:
                stack.append((name, args))
            else:
                count(name, args)
        arrow_starts.update(dict.fromkeys(event.flow_ids, name))
        for arrow in event.terminating_flow_ids:
            # In order of time, so an arrow that points backwards has no start.
            arrows[f"{arrow_starts.pop(arrow, 'nothing')} > {name}"] += 1

    processes = {track.process.pid: track.process.process_name for track in tracks.values()}
    summary = {
        "processes": sorted(name for pid, name in processes.items() if pid),
        "rows": rows,
        "slices": slices,
        "open": sum(len(stack) for stack in stacks.values()),
        "holds": holds,
        "arrows": arrows,
        "counters": counters,
    }
    print(json.dumps(summary))


if __name__ == "__main__":
    main(sys.argv[1:])
