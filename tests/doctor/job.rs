//! Starts the command once for each rank, as a launcher would, and reads its matrix.

use std::process::{Child, Command, Stdio};

use serde_json::Value;

use crate::Outcome;

/// Brief, and patient with a busy machine.
pub const BRIEF: &str = "--pairs-only --seconds 0 --pair-timeout 20";

/// The ranks meet on an abstract socket that no other test's will find.
pub fn start(size: usize, commands: impl IntoIterator<Item = Command>) -> Vec<Child> {
    let id = fastrand::u64(..).to_string();
    let start = |(rank, mut command): (usize, Command)| {
        let numbers = [("RANK", rank), ("WORLD_SIZE", size), ("LOCAL_WORLD_SIZE", size)];
        command.envs(numbers.map(|(name, number)| (name, number.to_string())));
        command.env("TORCHELASTIC_RUN_ID", &id).stdout(Stdio::piped()).stderr(Stdio::piped());
        command.spawn().unwrap()
    };
    commands.into_iter().enumerate().map(start).collect()
}

/// Rank 0's outcome. The others must print no report, and exit as it does.
pub fn finish(ranks: Vec<Child>) -> Outcome {
    let outputs = Vec::from_iter(ranks.into_iter().map(|rank| rank.wait_with_output().unwrap()));
    for output in &outputs[1..] {
        assert!(output.stdout.is_empty() && output.status == outputs[0].status, "{outputs:?}");
    }
    let stdout = String::from_utf8(outputs[0].stdout.clone()).unwrap();
    println!("{stdout}{}", String::from_utf8_lossy(&outputs[0].stderr));
    Outcome { code: outputs[0].status.code(), stdout }
}

pub fn launch(commands: impl IntoIterator<Item = Command>) -> Outcome {
    let commands = Vec::from_iter(commands);
    finish(start(commands.len(), commands))
}

/// A word for each sender, with `.` for a test that passed, `X` for a failure and `-` for none.
pub fn reach(report: &Value, rail: usize) -> String {
    let mark = |cell: &Value| cell.as_f64().map_or('-', |rate| if rate > 0.0 { '.' } else { 'X' });
    let rows = report["pairs"]["rails"][rail]["gigabits"].as_array().unwrap().iter();
    let rows = rows.map(|row| String::from_iter(row.as_array().unwrap().iter().map(mark)));
    Vec::from_iter(rows).join(" ")
}

/// Each as "id rail hosts reaches".
pub fn faults(report: &Value) -> Vec<String> {
    let word = |it: &Value| {
        format!("{} {} {} {}", it["id"].as_str().unwrap(), it["rail"], it["hosts"], it["reaches"])
    };
    report["pairs"]["faults"].as_array().unwrap().iter().map(word).collect()
}
