//! Settings as people type them, and the page that lists them.

use std::fmt::Write;
use std::time::Duration;

use fabtrace_settings::{DECLARATIONS, Loaded, NvtxDimension, Origin, Scope, Settings};

fn load(name: &str, value: &str) -> Loaded {
    Loaded::from_vars([(format!("FABTRACE_{name}"), value)])
}

fn read(name: &str, value: &str) -> Settings {
    let loaded = load(name, value);
    assert!(
        loaded.errors.is_empty() && loaded.warnings.is_empty(),
        "{name}={value:?}: {loaded:?}"
    );
    loaded.settings
}

#[test]
fn sizes_are_read_in_any_usual_spelling() {
    for value in [
        "4096", "4K", "4k", "4KB", "4 KiB", "4kib", " \"4K\" ", "'4Ki',", "4K\r", "4.0K", "4096B",
    ] {
        assert_eq!(
            read("EAGER_MAX_SIZE", value).eager_max_size,
            Some(4096),
            "{value:?}"
        );
    }
    assert_eq!(read("MIN_STRIPE_SIZE", "1.5M").min_stripe_size, 3 << 19);
    for (value, expected) in [
        ("0", Some(0)),
        ("-1", None),
        ("OFF", None),
        ("", Some(8192)),
    ] {
        assert_eq!(read("EAGER_MAX_SIZE", value).eager_max_size, expected);
    }
}

#[test]
fn switches_durations_choices_and_lists_are_too() {
    for (value, expected) in [
        ("on", true),
        ("TRUE", true),
        ("1", true),
        ("Off\r", false),
        ("no", false),
    ] {
        assert_eq!(read("KERNEL_EVENTS", value).kernel_events, Some(expected));
    }
    for (value, millis) in [
        ("5s", 5000),
        ("500ms", 500),
        ("5", 5000),
        ("1.5 S", 1500),
        ("2min", 120_000),
    ] {
        assert_eq!(
            read("STALL_AFTER", value).stall_after,
            Duration::from_millis(millis)
        );
    }
    assert_eq!(
        read("NVTX_TRACE_DIMENSION", "per-dev").nvtx_dimension,
        NvtxDimension::PerDev
    );
    assert_eq!(
        read("SINKS", " \"log, ./My Sink.so ,,\"\r").sinks,
        ["log", "./My Sink.so"]
    );
    for value in ["9000", ":9000", "LocalHost:9000", "127.0.0.1:9000"] {
        assert_eq!(
            read("PROMETHEUS_ADDR", value).prometheus_addr,
            "127.0.0.1:9000".parse().ok()
        );
    }
}

#[test]
fn a_wrong_transport_setting_is_an_error_that_says_what_is_allowed() {
    let message = |name, value| load(name, value).errors[0].to_string();
    assert_eq!(
        message("FORCE_NUM_RAILS", "5"),
        "FABTRACE_FORCE_NUM_RAILS=\"5\" is not valid: it must be a whole number from 1 to 4, or auto"
    );
    for value in ["8Q", "1,024", "1.5", "-2", "65K", "1e3", "K"] {
        assert!(
            message("EAGER_MAX_SIZE", value).ends_with("a size from 0 to 64KiB, or off"),
            "{value}"
        );
    }
    assert!(message("TIMEOUT", "10ms").contains("a duration from 1s"));
}

#[test]
fn a_wrong_sink_setting_only_warns() {
    let loaded = load("LOG_FORMAT", "xml");
    assert!(loaded.errors.is_empty() && loaded.settings == Settings::default());
    assert_eq!(
        loaded.warnings,
        ["FABTRACE_LOG_FORMAT=\"xml\" is not valid: it must be text or json; using text"]
    );
}

#[test]
fn the_other_plugins_spelling_is_read_when_ours_is_unset() {
    let theirs = ("OFI_NCCL_FORCE_NUM_RAILS", "2");
    let loaded = Loaded::from_vars([theirs]);
    assert_eq!(loaded.settings.force_num_rails, Some(2));
    assert!(
        loaded
            .effective
            .iter()
            .any(|setting| setting.origin == Origin::Variable(theirs.0.into()))
    );
    let loaded = Loaded::from_vars([theirs, ("FABTRACE_FORCE_NUM_RAILS", "3")]);
    assert_eq!(
        (loaded.settings.force_num_rails, loaded.warnings.len()),
        (Some(3), 0)
    );
}

#[test]
fn each_variable_that_is_ignored_gets_a_line() {
    let vars = [
        ("FABTRACE_SINK", "log"),
        ("OFI_NCCL_PROTOCOL", "RDMA"),
        ("PATH", "/bin"),
        ("fabtrace_dir", "x"),
    ];
    assert_eq!(
        Loaded::from_vars(vars).warnings,
        [
            "FABTRACE_SINK is not a setting and is ignored; did you mean FABTRACE_SINKS?",
            "OFI_NCCL_PROTOCOL has no meaning in fabtrace and is ignored",
            "fabtrace_dir is not a setting and is ignored; did you mean FABTRACE_DIR?",
        ]
    );
}

#[test]
fn the_reference_page_is_current() {
    let mut page = include_str!("introduction.md").to_owned();
    for (scope, title) in [
        (Scope::Sink, "Observation"),
        (Scope::Transport, "Transport"),
    ] {
        write!(
            page,
            "\n## {title}\n\n| Variable | Default | Meaning |\n|---|---|---|\n"
        )
        .unwrap();
        for row in DECLARATIONS.iter().filter(|row| row.scope == scope) {
            let mark = if row.aliased { " †" } else { "" };
            writeln!(
                page,
                "| `FABTRACE_{}`{mark} | `{}` | {} |",
                row.suffix, row.default, row.doc
            )
            .unwrap();
        }
    }
    support::assert_current("docs/reference/settings.md", &page);
}
