//! `oxccl metrics`, and the counters behind it.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use serde_json::Value;

use crate::job::{Job, Layout, SETTLE, assert_says};
use crate::protocol::{HUGE, LARGE, Op, Request};
use crate::slow::Scenario;
use crate::status::{Background, command, oxccl};

const MONITORING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/packaging/monitoring");

fn metrics(job: &Job, rank: usize) -> String {
    let (code, text) = command(&[&"metrics", &format!("--pid={}", job.pid(rank))]);
    assert_eq!(code, 0);
    text
}

/// The sum of the series of that name that have the label.
fn total(text: &str, name: &str, label: &str) -> f64 {
    let series = text.lines().filter(|line| line.starts_with(&format!("oxccl_{name}{{")));
    let values = series.filter(|line| line.contains(label)).filter_map(|it| it.rsplit_once(' '));
    values.map(|(_, value)| value.parse::<f64>().unwrap()).sum()
}

#[test]
fn calls_bytes_and_waits_are_counted() {
    for layout in Layout::BOTH {
        let first = ("OXCCL_FIRST_SEQUENCE", &*u64::MAX.wrapping_sub(2).to_string());
        let mut job = Job::start(2, layout, &[first]);
        job.request(0, Request::run(Op::Sum(LARGE)));
        sleep(SETTLE);
        let running = total(&metrics(&job, 0), "call_seconds_total", "");
        assert!(running > 0.0, "a call counts while it waits");
        job.request(1, Request::run(Op::Sum(LARGE)));
        job.all_finish();
        // More than the kernels' log holds.
        job.all_succeed(|_| Request::Run(vec![Op::Sum(10); 600]));
        job.all_succeed(|_| Request::run(Op::AllGather(7)));
        job.all_succeed(|rank| Request::Run(vec![Op::Send(1 - rank, 5), Op::Receive(1 - rank, 5)]));
        let text = metrics(&job, 0);
        let counted = |kind| {
            ["calls_total", "call_bytes_total"].map(|it| total(&text, it, &format!("\"{kind}\"")))
        };
        assert_eq!(counted("allreduce"), [601.0, (4 * (LARGE + 6000)) as f64]);
        assert_eq!([counted("allgather"), counted("sendrecv")], [[1.0, 28.0], [2.0, 40.0]]);
        let waited = total(&text, "wait_seconds_total", "peer=\"1\"");
        assert!(waited > 0.1 && waited <= total(&text, "call_seconds_total", ""), "{text}");
        for name in ["link_sent", "link_received", "port_sent", "port_received"] {
            let times = total(&text, &format!("{name}_bytes_total"), "") / (4 * LARGE) as f64;
            let expected = if layout == Layout::OneHost { 0.0..0.1 } else { 1.0..1.3 };
            assert!(expected.contains(&times), "{name}: {text}");
        }
        job.all_succeed(|rank| Request::run([Op::Send, Op::Receive][rank](1 - rank, HUGE)));
        let sent = total(&metrics(&job, 0), "call_bytes_total", "sendrecv");
        assert_eq!(sent, (40 + 4 * HUGE) as f64);
        let is_busy = total(&text, "port_busy_seconds_total", "port=\"lo\"") > 0.0;
        assert_eq!(is_busy, layout != Layout::OneHost);
    }
}

#[test]
#[ignore = "needs a GPU or the HIP stand-in"]
fn graph_replays_are_counted() {
    let mut job = Job::start(2, Layout::OneHost, &[]);
    job.all_succeed(|_| Request::Capture(Op::Sum(100)));
    (0..5).for_each(|_| job.all_succeed(|_| Request::Replay(0)));
    let text = metrics(&job, 1);
    assert_eq!(["calls_total", "call_bytes_total"].map(|it| total(&text, it, "")), [5.0, 2000.0]);
    assert!(total(&text, "call_seconds_total", "") > 0.0);
}

/// Returns the server, and its address.
fn serve(job: &Job) -> (Background, String) {
    let pids = job.ranks.iter().map(|&rank| format!("--pid={}", job.pid(rank)));
    let mut command = oxccl();
    command.args(["metrics", "--listen", "0"]).args(pids).stderr(Stdio::piped());
    let (mut server, mut line) = (Background(command.spawn().unwrap()), String::new());
    BufReader::new(server.0.stderr.take().unwrap()).read_line(&mut line).unwrap();
    let address = line.split_once("http://").unwrap().1.split_once('/').unwrap().0;
    (server, address.into())
}

/// The whole response, or nothing if there is none.
fn exchange(address: &str, request: &[u8]) -> String {
    let mut response = String::new();
    _ = TcpStream::connect(address).and_then(|mut server| {
        server.write_all(request)?;
        server.read_to_string(&mut response)
    });
    response
}

#[test]
fn the_server_is_on_loopback_escapes_labels_and_outlives_bad_clients() {
    let mut job = Job::start(2, Layout::OneHost, &[]);
    job.all_succeed(|_| Request::SplitBy(0, 0, "a\"b\\c\nd".into()));
    let (_server, address) = serve(&job);
    assert!(address.starts_with("127.0.0.1:"));
    let _silent = TcpStream::connect(&address).unwrap();
    assert_eq!(exchange(&address, &[0xff; 20_000]), "");
    assert_says(&exchange(&address, b"GET /other HTTP/1.1\r\n\r\n"), &["404"]);
    assert_says(&exchange(&address, b"POST /metrics HTTP/1.1\r\n\r\n"), &["405"]);
    let response = exchange(&address, b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n");
    assert_says(&response, &["200 OK", "\noxccl_processes 2\n", r#"name="a\"b\\c\nd""#]);
}

fn expressions(json: &Value) -> Vec<String> {
    match json {
        Value::Array(items) => items.iter().flat_map(expressions).collect(),
        Value::Object(fields) => match fields.get("expr") {
            Some(Value::String(expression)) => vec![expression.clone()],
            _ => fields.values().flat_map(expressions).collect(),
        },
        _ => Vec::new(),
    }
}

#[test]
#[ignore = "needs Prometheus: make metrics-test"]
fn by_hand_prometheus_scrapes_a_slow_job_and_fills_the_dashboard() {
    let promtool = |arguments: &[&str], input: &str| {
        let mut command = Command::new("promtool");
        command.current_dir(MONITORING).args(arguments).stdin(Stdio::piped());
        let mut child = command.spawn().unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        assert!(child.wait().unwrap().success(), "promtool {arguments:?}");
    };
    promtool(&["check", "rules", "alerts.yml"], "");
    promtool(
        &["test", "rules", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/health/alerts.yml")],
        "",
    );
    let job = Scenario::with_a_late_rank().run("10");
    promtool(&["check", "metrics"], &metrics(&job, 3));

    let ((_server, target), folder) = (serve(&job), tempfile::tempdir().unwrap());
    let config = format!(
        "global: {{scrape_interval: 1s, evaluation_interval: 1s}}\n\
         rule_files: [{MONITORING}/alerts.yml]\n\
         scrape_configs: [{{job_name: oxccl, static_configs: [{{targets: ['{target}']}}]}}]\n"
    );
    fs::write(folder.path().join("config.yml"), config).unwrap();
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let mut prometheus = Command::new("prometheus");
    prometheus.current_dir(&folder).stderr(Stdio::null());
    prometheus.args(["--config.file=config.yml", "--storage.tsdb.path=data"]);
    let _prometheus =
        Background(prometheus.args(["--web.listen-address", &address]).spawn().unwrap());
    let query = |expression: &str| {
        let encoded = String::from_iter(expression.bytes().map(|byte| format!("%{byte:02x}")));
        let request = format!("GET /api/v1/query?query={encoded} HTTP/1.0\r\n\r\n");
        let response = exchange(&address, request.as_bytes());
        let json = serde_json::from_str::<Value>(response.split_once("\r\n\r\n")?.1).ok()?;
        json["data"]["result"].as_array().cloned().filter(|series| !series.is_empty())
    };
    let eventually = |expression: &str| {
        let mut tries =
            (0..120).map(|at| (sleep(Duration::from_millis(at.min(1) * 500)), query(expression)));
        tries.find_map(|it| it.1).unwrap_or_else(|| panic!("{expression} gives nothing"))
    };
    let [alert] = &eventually("ALERTS")[..] else { panic!("more than one alert") };
    let labels = &alert["metric"];
    assert_eq!([&labels["alertname"], &labels["job_rank"]], ["OxcclSlowRank", "3"]);
    let dashboard = fs::read(format!("{MONITORING}/dashboard.json")).unwrap();
    let panels = expressions(&serde_json::from_slice(&dashboard).unwrap());
    assert!(panels.len() >= 10);
    // This job has no slow link.
    for expression in panels.iter().filter(|it| !it.contains("oxccl_slow_link_cost_ratio")) {
        eventually(&expression.replace("$__rate_interval", "10s").replace("$instance", ".*"));
    }
}
