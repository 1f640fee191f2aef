//! Jobs on machines with no shared folder, `fabtrace watch`, a real Prometheus and a real Alertmanager.

use std::collections::BTreeMap;
use std::fs;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use support::{Child, limit, program, repository, wait_until};

use crate::rig::Cluster;
use crate::trainer::{self, order};

const ALERTMANAGER: &str = "127.0.0.1:9093";
const PROMETHEUS: &str = "127.0.0.1:9090";
/// A job's id is its user's text.
const HANG: &str = r#"hang $(touch pwned) "\"#;

/// The labels of Alertmanager's alerts, by job.
type Firing = BTreeMap<String, Value>;

struct Monitoring {
    cluster: Cluster,
    watch: Child,
    _servers: [Child; 2],
}

impl Monitoring {
    fn start(cluster: Cluster) -> Option<Self> {
        let (prometheus, alertmanager) =
            (program("prometheus")?, program("prometheus-alertmanager")?);
        let write = |name, text: &str| fs::write(cluster.sandbox.path().join(name), text).unwrap();
        let shipped =
            |name| fs::read_to_string(repository().join("dashboards").join(name)).unwrap();
        // Only the pace and the Alertmanager differ from the shipped file.
        let config = (shipped("prometheus.yml")
            .replace("scrape_interval: 5s", "scrape_interval: 1s"))
        .replace("evaluation_interval: 15s", "evaluation_interval: 1s");
        let alerting =
            format!("alerting: {{alertmanagers: [static_configs: [targets: ['{ALERTMANAGER}']]]}}");
        write("prometheus.yml", &(config + &alerting));
        write("rules.yml", &shipped("rules.yml"));
        write(
            "alertmanager.yml",
            "{route: {receiver: nobody}, receivers: [name: nobody]}",
        );
        let servers = [
            Child::spawn(cluster.command(alertmanager).args([
                "--config.file=alertmanager.yml",
                "--storage.path=silences",
                "--cluster.listen-address=",
                &format!("--web.listen-address={ALERTMANAGER}"),
            ])),
            Child::spawn(cluster.command(prometheus).args([
                "--config.file=prometheus.yml",
                "--storage.tsdb.path=data",
                &format!("--web.listen-address={PROMETHEUS}"),
            ])),
        ];
        let drain = r#"printf '%s|%s\n' "$FINDING_JOB_ID" "$FINDING_NODE" >>drained"#;
        let flags = [
            "watch",
            "--grace=5s",
            "--interval=3s",
            "--linger=15s",
            "--",
            "sh",
            "-c",
            drain,
        ];
        let watch = Child::spawn(&mut cluster.fabtrace(&flags));
        Some(Self {
            cluster,
            watch,
            _servers: servers,
        })
    }

    fn logged(&self, event: &str) -> Vec<Value> {
        let log = self.watch.stdout();
        let lines = log
            .split_inclusive('\n')
            .filter(|line| line.ends_with('\n'));
        let lines = lines.map(|line| serde_json::from_str::<Value>(line).unwrap());
        lines.filter(|line| line["event"] == event).collect()
    }

    fn json(&self, program: &str, words: &[&str]) -> Option<Vec<Value>> {
        serde_json::from_str(&Child::run(self.cluster.command(program).args(words)).stdout).ok()
    }

    fn firing(&self) -> Option<Firing> {
        let url = format!("--alertmanager.url=http://{ALERTMANAGER}");
        let alerts = self.json("amtool", &[&url, "--output=json", "alert", "query"])?;
        let labels = alerts.into_iter().map(|mut alert| alert["labels"].take());
        Some(
            labels
                .map(|it| (it["job_id"].as_str().unwrap_or("").to_owned(), it))
                .collect(),
        )
    }

    #[track_caller]
    fn wait_for(&self, what: &str, is_met: impl Fn(&Firing) -> bool) -> Firing {
        let deadline = Instant::now() + 2 * limit();
        loop {
            let firing = match self.firing() {
                Some(firing) if is_met(&firing) => return firing,
                other => other,
            };
            let log = self.watch.stdout();
            assert!(Instant::now() < deadline, "{what}: {firing:#?}\n{log}");
            std::thread::sleep(Duration::from_millis(500));
        }
    }

    /// Waits for a job's alert to have exactly these labels, besides its id and severity.
    #[track_caller]
    fn expect(&self, job: &str, labels: Value) {
        let firing = self.wait_for(job, |firing| firing.contains_key(job));
        let mut found = firing[job].as_object().unwrap().clone();
        found.retain(|name, _| !["job_id", "severity"].contains(&name.as_str()));
        assert_eq!(Value::from(found), labels, "{}", self.watch.stdout());
    }

    fn diagnose(&self, job: &str) -> Value {
        let done = Child::run(
            &mut self
                .cluster
                .fabtrace(&["diagnose", "--json", "--job-id", job]),
        );
        serde_json::from_str(&done.stdout).expect(&done.stderr)
    }
}

#[test]
fn each_fault_gives_one_alert_that_names_its_culprit_and_clears_and_checkpoints_give_none() {
    let program = trainer::program();
    let Some(mut all) = Cluster::new(5, 2).and_then(Monitoring::start) else {
        return;
    };
    let start = |all: &Monitoring, id, machines: &[usize], nic, in_pods| {
        let job = trainer::job(&program, id, machines.len());
        let mut job = all.cluster.place(job, machines, nic, in_pods).start();
        trainer::warm_up(&mut job);
        job
    };
    let mut healthy = start(&all, "healthy", &[0, 1, 2, 3], "net0", false);
    order(&healthy, 0, "checkpoint");
    let straggler = start(&all, "straggler", &[0, 1, 2, 3], "net0", false);
    order(&straggler, 3, "dawdle");
    all.cluster.hosts.shape(1, 1, 20);
    let _slow = start(&all, "slow", &[0, 1, 2, 3], "net1", false);
    all.expect("straggler", json!({
        "alertname": "FabtraceStraggler", "kind": "straggler", "rank": "3", "host": "node4", "node": "node4",
    }));
    all.expect("slow", json!({
        "alertname": "FabtraceSlowRail", "kind": "slow_rail", "rank": "1", "host": "node2", "node": "node2",
        "nic": "net1",
    }));
    order(&straggler, 3, "work");
    all.cluster.hosts.run_on(1, "tc qdisc del dev net1 root");

    // The roll call that shows the hang also tells the watch which ranks the last machine has.
    let _vanished = start(&all, "vanished", &[0, 0, 4, 4], "net0", false);
    wait_until("the agents to see the job", || {
        all.diagnose("vanished")["verdict"] == "healthy"
    });
    let mut hang = start(&all, HANG, &[0, 1, 2, 3], "net0", false);
    order(&hang, 2, "hang");
    all.expect(HANG, json!({
        "alertname": "FabtraceStall", "kind": "never_posted", "rank": "2", "host": "node3", "node": "node3",
    }));
    assert_eq!(all.diagnose(HANG)["findings"][0]["culprit"]["rank"], 2);
    let top = Child::run(&mut all.cluster.fabtrace(&["top", "--job-id", HANG]))
        .success()
        .stdout;
    assert!(
        top.contains("on 4 hosts, job hang") && top.contains("The job hangs"),
        "{top}"
    );
    order(&hang, 2, "work");
    all.wait_for("the hang to clear", |firing| !firing.contains_key(HANG));
    order(&hang, 0, "leave");
    hang.succeed();

    let killed = start(&all, "killed", &[0, 1, 2, 3], "net0", true);
    wait_until("the agents to see the job", || {
        all.diagnose("killed")["verdict"] == "healthy"
    });
    order(&killed, 1, "die");
    all.cluster.pull_plug(4);
    all.expect("killed", json!({
        "alertname": "FabtraceErrors", "kind": "died", "rank": "1", "host": "worker-1", "node": "node2",
        "pod": "worker-1-x7k2p",
    }));
    all.expect(
        "vanished",
        json!({
            "alertname": "FabtraceStall", "kind": "no_record", "host": "node5", "node": "node5",
        }),
    );
    // One look knows less than the watch, and needs no more.
    let report = all.diagnose("vanished");
    assert_eq!(
        report["findings"][0]["culprit"]["host"], "node5",
        "{report:#}"
    );
    assert!(
        report["notes"]
            .to_string()
            .contains("The agent of 10.0.0.5 gave no usable answer")
    );

    all.wait_for("all alerts to clear", BTreeMap::is_empty);
    order(&healthy, 0, "leave");
    healthy.succeed();
    std::thread::sleep(Duration::from_secs(5));

    let log = all.watch.stdout();
    let query = [
        "query",
        "-o",
        "json",
        "instant",
        &format!("http://{PROMETHEUS}"),
        "last_over_time(ALERTS[1h])",
    ];
    assert_eq!(all.json("promtool", &query).unwrap().len(), 5, "{log}");
    let counts = ["raised", "cleared", "command", "agent_silent"].map(|it| all.logged(it).len());
    assert_eq!(counts, [5, 5, 5, 1], "{log}");
    let sandbox = &all.cluster.sandbox;
    let drained = fs::read_to_string(sandbox.path().join("drained")).unwrap();
    assert!(
        drained.contains(&format!("{HANG}|node3\n")) && drained.contains("killed|node2\n"),
        "{drained}"
    );
    assert!(!sandbox.path().join("pwned").exists());
    for raised in all.logged("raised") {
        let folder = raised["evidence"].as_str().unwrap();
        let again = Child::run(&mut sandbox.fabtrace(&["diagnose", "--json", folder])).stdout;
        let finding = serde_json::from_str::<Value>(&again).unwrap()["findings"][0].take();
        assert_eq!(
            (&finding["kind"], &finding["culprit"]["node"]),
            (&raised["kind"], &raised["node"])
        );
        let page = fs::read_to_string(format!("{folder}/report.html")).unwrap();
        assert!(page.contains(raised["host"].as_str().unwrap()));
    }
}
