//! The table of settings.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use crate::parse;

/// What a wrong value costs.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// It decides how data moves, so a wrong value fails `init`.
    Transport,
    /// It decides what is observed, so a wrong value gives a warning and the default.
    Sink,
}

/// One row of the table.
#[derive(Debug)]
pub struct Declaration {
    /// The variable's name after `FABTRACE_`.
    pub suffix: &'static str,
    /// Whether `OFI_NCCL_` and the same suffix is read when ours is unset.
    pub aliased: bool,
    /// What a wrong value costs.
    pub scope: Scope,
    /// The default, spelled as a user would.
    pub default: &'static str,
    /// What it means.
    pub doc: &'static str,
    pub(crate) apply: fn(&mut Settings, &str) -> Result<(), String>,
}

/// How NVTX ranges are grouped into domains.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NvtxDimension {
    /// A few domains per connection.
    PerComm,
    /// One domain per device rail.
    PerDev,
}

/// Where the Perfetto sink sends its packets.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PerfettoBackend {
    /// A file per process.
    File,
    /// The host's `traced` service.
    System,
    /// Both of them.
    Both,
}

/// How the `log` sink spells an event.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LogFormat {
    /// A line for people.
    Text,
    /// A JSON object per line.
    Json,
}

macro_rules! settings {
    (@aliased) => { false };
    (@aliased aliased) => { true };
    ($(
        $(#[doc = $doc:literal])+
        $scope:ident $suffix:literal $(($alias:ident))? $field:ident: $ty:ty = $default:literal, $parse:expr;
    )+) => {
        /// The value of every setting.
        #[derive(Debug, Clone, PartialEq)]
        pub struct Settings {
            $($(#[doc = $doc])+ pub $field: $ty,)+
        }

        impl Default for Settings {
            fn default() -> Self {
                Self { $($field: ($parse)($default).expect("the default parses"),)+ }
            }
        }

        /// Every setting, in the order of the reference page.
        pub const DECLARATIONS: &[Declaration] = &[$(Declaration {
            suffix: $suffix,
            aliased: settings!(@aliased $($alias)?),
            scope: Scope::$scope,
            default: $default,
            doc: concat!($($doc),+).trim_ascii_start(),
            apply: |settings, text| {
                settings.$field = ($parse)(text)?;
                Ok(())
            },
        },)+];
    };
}

const KIB: usize = 1 << 10;
const GIB: usize = 1 << 30;

settings! {
    /// Comma list of `recorder`, `nvtx`, `lttng`, `perfetto`, `prometheus`, `log` or paths of sink
    /// libraries; or `none`.
    Sink "SINKS" sinks: Vec<String> = "recorder,nvtx", parse::list;
    /// Folder for traces, dumps and scrape targets. A whole job may share one. It is made only
    /// when needed.
    Sink "DIR" dir: PathBuf = "./fabtrace", parse::path;
    /// Let other users read the job's dumps and clues, as far as the umask allows.
    Sink "SHARE_DUMPS" share_dumps: bool = "off", parse::switch;
    /// Folder for live recorder files and control sockets, private to the user. `auto` is
    /// `/dev/shm/fabtrace-UID`.
    Sink "RUN_DIR" run_dir: Option<PathBuf> = "auto", parse::unless(&["auto"], parse::path);
    /// Marks the records of one launch on one host. `fabtrace run` sets it, to tell its own ranks
    /// from others.
    Sink "RUN_ID" run_id: String = "none", parse::text;
    /// Names the job, in at most 47 bytes. `auto` takes the id from Slurm, PBS, LSF or torchrun.
    Sink "JOB_ID" job_id: Option<String> = "auto", parse::unless(&["auto"], parse::text);
    /// How long a request may stay open before it is reported as a stall. A stall fails nothing.
    Sink "STALL_AFTER" stall_after: Duration = "30s", parse::duration(Duration::from_millis(100));
    /// Size of each process's recorder file.
    Sink "RECORDER_SIZE" recorder_size: usize = "8MiB", parse::size(1024 * KIB..=GIB);
    /// Size of each queue between a traffic thread and a sink that formats or writes. Events that
    /// find it full are dropped and counted.
    Sink "QUEUE_SIZE" queue_size: usize = "4MiB", parse::size(4 * KIB..=GIB);
    /// Ask NCCL when each kernel begins and ends, which a diagnosis needs inside a host and under
    /// CUDA graphs. `auto` does so with NCCL 2.31 or later, if a sink that wants operations is on
    /// from the start. With an earlier NCCL, use `on` only in jobs without CUDA graphs.
    Sink "KERNEL_EVENTS" kernel_events: Option<bool> = "auto", parse::unless(&["auto"], parse::switch);
    /// `PER_COMM` groups NVTX ranges by connection, `PER_DEV` by device rail.
    Sink "NVTX_TRACE_DIMENSION" (aliased) nvtx_dimension: NvtxDimension = "PER_COMM",
        parse::choice(&[("PER_COMM", NvtxDimension::PerComm), ("PER_DEV", NvtxDimension::PerDev)]);
    /// `file` writes a trace per process, `system` feeds a running `traced`, `both` does both.
    Sink "PERFETTO_BACKEND" perfetto_backend: PerfettoBackend = "file", parse::choice(&[
        ("file", PerfettoBackend::File),
        ("system", PerfettoBackend::System),
        ("both", PerfettoBackend::Both),
    ]);
    /// Size at which a process's Perfetto trace stops growing.
    Sink "PERFETTO_MAX_SIZE" perfetto_max_size: usize = "1GiB", parse::size(64 * KIB..=1024 * GIB);
    /// Each process serves metrics on the first free port from here up; or `off`.
    Sink "PROMETHEUS_ADDR" prometheus_addr: Option<SocketAddr> = "127.0.0.1:9464",
        parse::unless(&["off"], parse::address);
    /// Folder for the files that lead Prometheus to each process. `auto` is `FABTRACE_DIR`.
    Sink "PROMETHEUS_TARGET_DIR" prometheus_target_dir: Option<PathBuf> = "auto",
        parse::unless(&["auto"], parse::path);
    /// Folder for node_exporter's textfile collector; or `off`.
    Sink "PROMETHEUS_TEXTFILE_DIR" prometheus_textfile_dir: Option<PathBuf> = "off",
        parse::unless(&["off"], parse::path);
    /// `text` or `json` lines from the `log` sink.
    Sink "LOG_FORMAT" log_format: LogFormat = "text",
        parse::choice(&[("text", LogFormat::Text), ("json", LogFormat::Json)]);
    /// Which events the `log` sink writes, as a `tracing` env filter.
    Sink "LOG_FILTER" log_filter: String = "trace", parse::text;

    /// Rails per device, 1 to 4; a lone interface gets that many endpoints. `auto` follows the
    /// topology.
    Transport "FORCE_NUM_RAILS" (aliased) force_num_rails: Option<usize> = "auto",
        parse::unless(&["auto", "0"], parse::integer(1..=4));
    /// On tcp, give every rail but the first a thread that copies its data, and a lone interface
    /// four rails. Each thread takes a core while large messages flow. `auto` is on where the host
    /// has a GPU and a rank has 8 CPUs.
    Transport "PROGRESS_THREADS" progress_threads: Option<bool> = "auto",
        parse::unless(&["auto"], parse::switch);
    /// Largest message sent without waiting for the receiver's control message; or `off`.
    Transport "EAGER_MAX_SIZE" (aliased) eager_max_size: Option<usize> = "8KiB",
        parse::unless(&["off", "-1"], parse::size(0..=64 * KIB));
    /// A message is striped over rails in segments of at least this size.
    Transport "MIN_STRIPE_SIZE" (aliased) min_stripe_size: usize = "128KiB", parse::size(128..=GIB);
    /// Go on without a rail that fails, and stripe by the rails' measured speeds. `auto` is on where
    /// a device has several NICs. Set it alike on all ranks.
    Transport "FAILOVER" failover: Option<bool> = "auto", parse::unless(&["auto"], parse::switch);
    /// How long a host may stay unreachable, or a running peer have no rail that works, before
    /// its connections fail. Without failover, one dead rail is enough. A slow or stopped peer never times out.
    Transport "TIMEOUT" timeout: Duration = "60s", parse::duration(Duration::from_secs(1));
    /// Interfaces that the tcp provider must not use, unless libfabric's own variable names them.
    /// They are still used if nothing else matches `NCCL_SOCKET_IFNAME`, and so is loopback when it
    /// is all there is.
    Transport "EXCLUDE_TCP_IF" (aliased) exclude_tcp_if: Vec<String> = "lo,docker0", parse::list;
    /// Network latency reported to NCCL, in microseconds. `auto` goes by the provider and the
    /// EC2 instance type. Set it alike on all ranks, since they choose their protocol by it.
    Transport "NET_LATENCY" (aliased) net_latency: Option<usize> = "auto",
        parse::unless(&["auto"], parse::integer(0..=1_000_000));
    /// The EC2 instance type to tune for on EFA, such as `p5.48xlarge`. `auto` asks the host.
    Transport "FORCE_PRODUCT_NAME" (aliased) product_name: Option<String> = "auto",
        parse::unless(&["auto"], parse::text);
    /// Register GPU memory by address even where dmabuf works.
    Transport "DISABLE_DMABUF" (aliased) disable_dmabuf: bool = "off", parse::switch;
    /// Skip the read that makes received data visible to the GPU.
    Transport "GDR_FLUSH_DISABLE" (aliased) gdr_flush_disable: bool = "off", parse::switch;
    /// Register each buffer anew, even if an open registration covers it.
    Transport "MR_CACHE_DISABLE" (aliased) mr_cache_disable: bool = "off", parse::switch;
}
