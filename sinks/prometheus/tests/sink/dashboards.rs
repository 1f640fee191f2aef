//! The files in `dashboards/`, read by their real readers.

use std::process::Command;

use crate::succeeds;

fn in_repository(program: &str) -> Command {
    let mut command = Command::new(program);
    command.current_dir(support::repository());
    command
}

#[test]
fn promtool_passes_the_configuration_the_rules_and_their_tests() {
    for arguments in [
        ["check", "config", "dashboards/prometheus.yml"],
        ["check", "rules", "dashboards/rules.yml"],
        ["test", "rules", "sinks/prometheus/tests/rules.test.yml"],
    ] {
        succeeds(in_repository("promtool").args(arguments), "");
    }
}

#[test]
fn the_dashboards_fit_grafanas_schema() {
    let mut node = in_repository("node");
    node.env("NODE_PATH", "target/tools/node/node_modules")
        .arg("sinks/prometheus/tests/grafana-schema.js")
        .args(["dashboards/overview.json", "dashboards/rails.json"]);
    succeeds(&mut node, "");
}
