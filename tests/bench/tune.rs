//! `oxccl tune`, and what the library does with its profiles. No test here depends on a time.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use crate::command::{OXCCL, Outcome, bench, clean, run};
use crate::launchers::{launch, torchrun};

const WARNING: &str = "is not used, and the defaults apply";

fn tune(flags: &str, cache: &Path) -> Command {
    let mut command = clean(OXCCL);
    command.args("tune -T 120 -e 1K --collective gather".split(' ')).args(flags.split_whitespace());
    command.env("OXCCL_CACHE_DIR", cache).current_dir(cache);
    command
}

fn read(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()).collect()
}

fn written_by(mut command: Command, cache: &TempDir) -> Value {
    command.args(["--output", "profile"]);
    run(command).passes();
    read(cache.path().join("profile"))
}

fn choice(collective: &str, (from, to): (usize, usize), how: &str) -> Value {
    let [algorithm, protocol, channels, registered] = Vec::from_iter(how.split(' '))[..] else {
        panic!("{how}")
    };
    json!({
        "collective": collective, "from": from, "to": to, "algorithm": algorithm,
        "protocol": protocol, "channels": channels.parse::<u8>().unwrap(), "registered": registered,
    })
}

/// For two ranks. It gives small all-reduces a choice that no costs would.
static PROFILE: LazyLock<Value> = LazyLock::new(|| {
    let cache = tempdir().unwrap();
    let mut profile = written_by(tune("", cache.path()), &cache);
    profile["choices"] = json!([choice("allreduce", (1000, 2000), "two-shot LL 1 staged")]);
    profile
});

fn logged(flags: &str, profile: &Path) -> Command {
    let mut command = bench(flags);
    command.envs([("NCCL_DEBUG", "INFO"), ("NCCL_DEBUG_SUBSYS", "TUNING,INIT")]);
    command.env("OXCCL_TUNING", profile);
    command
}

fn is_tuned(outcome: &Outcome) -> bool {
    let lines = Vec::from_iter(outcome.stderr.lines().filter(|it| it.contains("1024 Bytes ->")));
    let tuned = lines.iter().filter(|line| line.contains("two-shot proto LL")).count();
    assert!(!lines.is_empty() && [0, lines.len()].contains(&tuned), "{}", outcome.stderr);
    tuned > 0
}

#[test]
fn the_library_finds_the_profile_and_runs_what_tuning_chose() {
    let cache = tempdir().unwrap();
    let run = |flags: &str| {
        let flags = format!("--collective all_reduce,all_gather -e 16K -f 4 --json times {flags}");
        let mut command = tune(&flags, cache.path());
        command.env("OXCCL_COSTS_OF", "nvlink");
        (run(command).passes(), read(cache.path().join("times")))
    };
    let (outcome, tuned) = run("--verbose");
    let [profile] = &files_in(&cache.path().join("tuning"))[..] else { panic!("not one file") };
    assert!(outcome.stdout.ends_with(&format!("# Profile: {}\n", profile.display())));
    assert_eq!(outcome.rows().len(), 3 * (3 + 2));
    for text in ["Gain on plain", "Gain on in-place", "two-shot LL ", "RING", "direct two-step"] {
        assert!(outcome.stdout.contains(text), "no '{text}' in:\n{}", outcome.stdout);
    }

    let before = fs::read(profile).unwrap();
    let (_, checked) = run("--check");
    assert_eq!(fs::read(profile).unwrap(), before);
    let choices = |times: &Value, side: &str| {
        let trials = times["results"].as_array().unwrap().iter();
        let trials = trials.flat_map(|point| point[side].as_array().unwrap().clone());
        Vec::from_iter(
            trials.map(|it| ["algorithm", "protocol", "registered"].map(|at| it[at].clone())),
        )
    };
    assert_eq!(choices(&checked, "before"), choices(&tuned, "after"));
}

#[test]
fn it_runs_under_a_launcher_and_on_threads_but_not_across_hosts() {
    let cache = tempdir().unwrap();
    let ranks = launch(3, &torchrun(3), |_| tune("", cache.path()));
    let printed = Vec::from_iter(ranks.into_iter().map(|it| !it.passes().stdout.is_empty()));
    assert_eq!(printed, [true, false, false]);
    run(tune("-t 2", cache.path())).passes();

    let hosts = format!("{} NCCL_HOSTID={{}}", torchrun(2));
    launch(2, &hosts, |_| tune("", cache.path())).remove(0).fails(1, "tune one host");
    run(tune("--ranks 1", cache.path())).fails(1, "two or more ranks");
    let ranks = files_in(&cache.path().join("tuning")).into_iter().map(read);
    let ranks = BTreeSet::from_iter(ranks.map(|it| it["machine"]["ranks"].as_u64().unwrap()));
    assert_eq!(ranks, [2, 3].into());
}

/// The verifier does not know the direct shortcut.
#[test]
fn every_choice_is_right_on_the_kernels() {
    let cache = tempdir().unwrap();
    let mut command = tune("--ranks 3", cache.path());
    command.env("NCCL_MIN_CTAS", "2");
    let mut profile = written_by(command, &cache);
    let mut ways = vec!["RING Simple 1 staged".to_owned()];
    for staged in ["one-shot LL 2", "one-shot Simple 1", "two-shot LL 1", "two-shot Simple 2"] {
        ways.extend(
            ["staged", "chunked", "one-step", "two-step"].map(|it| format!("{staged} {it}")),
        );
    }
    // Each way gets a size of a few packs, and one of several chunks.
    let sizes =
        [0, 48 << 10].into_iter().flat_map(|base| (1..=ways.len()).map(move |it| base + 48 * it));
    let sizes = Vec::from_iter(sizes.zip(ways.iter().cycle()));
    let names = "allreduce reduce reducescatter broadcast allgather alltoall gather scatter";
    let each = |name| sizes.iter().map(move |&(size, way)| choice(name, (size, size), way));
    profile["choices"] = names.split(' ').flat_map(each).collect();
    let path = cache.path().join("profile");
    fs::write(&path, profile.to_string()).unwrap();

    let list = Vec::from_iter(sizes.iter().map(|it| it.0.to_string())).join(",");
    let collectives =
        "all_reduce,reduce,reduce_scatter,broadcast,all_gather,alltoall,gather,scatter";
    let flags = format!("--collective {collectives} --sizes {list} -n 1 -w 0 -r 1 -R");
    for (registration, is_direct) in [(0, false), (1, true)] {
        let mut command = logged(&format!("--ranks 3 {flags} {registration}"), &path);
        command.env("NCCL_MIN_CTAS", "2");
        let log = run(command).passes().stderr;
        assert_eq!(!log.contains(" 0 with no staging"), is_direct);
        assert!(log.contains("Broadcast: 48 Bytes -> Algo RING"));
        assert!(!log.lines().any(|it| it.contains("Reduce") && it.contains("RING")));
        for (size, way) in sizes.iter().filter(|it| it.0 > 48 << 10 && !it.1.starts_with("RING")) {
            let [algorithm, protocol, channels, _] = Vec::from_iter(way.split(' '))[..] else {
                panic!()
            };
            let (protocol, last) = (protocol.to_uppercase(), channels.parse::<u8>().unwrap() - 1);
            let line = format!(
                "AllReduce: {size} Bytes -> Algo {algorithm} proto {protocol} channel{{Lo..Hi}}={{0..{last}}}"
            );
            assert!(log.contains(&line), "no '{line}'");
        }
    }
}

#[test]
fn all_ranks_follow_rank_0_whatever_they_see() {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("good"), PROFILE.to_string()).unwrap();
    fs::write(folder.path().join("bad"), "{").unwrap();
    for (names, wanted) in
        [(["good", "bad"], true), (["good", "none"], true), (["none", "good"], false)]
    {
        let ranks = launch(2, &torchrun(2), |rank| {
            let mut command = logged("--sizes 1K", names[rank].as_ref());
            command.current_dir(folder.path());
            command
        });
        for outcome in ranks.into_iter().map(Outcome::passes) {
            assert_eq!((is_tuned(&outcome), outcome.stderr.contains(WARNING)), (wanted, false));
        }
    }
}

#[test]
fn a_profile_may_be_saved_as_editors_save_it() {
    let folder = tempdir().unwrap();
    let text = format!("\u{feff}{:#}\n\n", *PROFILE).replace('\n', "\r\n");
    let wide = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    for bytes in [text.replace("two-shot", "Two-Shot").into_bytes(), wide] {
        fs::write(folder.path().join("profile"), bytes).unwrap();
        assert!(is_tuned(&run(logged("--sizes 1K", &folder.path().join("profile"))).passes()));
    }
}

#[test]
fn a_stale_or_damaged_profile_gets_one_warning_and_the_defaults() {
    let with = |pointer: &str, value: Value| {
        let mut profile = PROFILE.clone();
        *profile.pointer_mut(pointer).unwrap() = value;
        Some(profile.to_string())
    };
    let (text, first) = (PROFILE.to_string(), &PROFILE["choices"][0]);
    for (content, reason) in [
        (None, "No such file"),
        (Some(text[..text.len() / 2].into()), "it is damaged: EOF"),
        (Some(text.replace("\"to\"", "\"too\"")), "missing field `to`"),
        (Some(text.clone() + &" ".repeat(1 << 20)), "larger than 1 MiB"),
        (with("/format_version", json!(2)), "its format is oxccl-tuning 2"),
        (with("/oxccl_version", json!("0.0.1")), "it is stale"),
        (with("/machine/device", json!("gfx942")), r#"with device "gfx942", not "host""#),
        (with("/machine/ranks", json!(8)), "with ranks 8, not 2"),
        (with("/choices/0/channels", json!(0)), "choice 1 has 0 channels"),
        (with("/choices/0/algorithm", json!("TREE")), "an unknown algorithm"),
        (with("/choices", json!([first, first])), "choice 2 has sizes that do not rise"),
    ] {
        let folder = tempdir().unwrap();
        let path = folder.path().join("profile");
        content.into_iter().for_each(|content| fs::write(&path, content).unwrap());
        let outcome = run(logged("--sizes 1K --split", &path)).fails(0, reason);
        assert_eq!((is_tuned(&outcome), outcome.stderr.matches(WARNING).count()), (false, 1));
    }
}

#[test]
fn in_a_shared_folder_other_machines_profiles_are_passed_over_in_silence() {
    let cache = tempdir().unwrap();
    run(tune("", cache.path())).passes();
    fs::write(&files_in(&cache.path().join("tuning"))[0], PROFILE.to_string()).unwrap();
    fs::create_dir(cache.path().join("proc")).unwrap();
    fs::write(cache.path().join("proc/cpuinfo"), "model name : Another\n").unwrap();
    let root = cache.path().to_str().unwrap();
    for (variable, wanted) in [
        (("OXCCL_SYSFS_ROOT", "/"), true),
        (("OXCCL_SYSFS_ROOT", root), false),
        (("NCCL_MIN_CTAS", "2"), false),
        (("NCCL_PROTO", "Simple"), false),
        (("OXCCL_TUNING", "none"), false),
    ] {
        let mut command = logged("--sizes 1K", "".as_ref());
        command.envs([("OXCCL_CACHE_DIR", root), variable]);
        let outcome = run(command).passes();
        assert_eq!(
            (is_tuned(&outcome), outcome.stderr.contains("WARN")),
            (wanted, false),
            "{variable:?}"
        );
    }
}

#[test]
fn writing_replaces_the_file_whole_and_keeps_links_and_what_was_not_measured() {
    let cache = tempdir().unwrap();
    let at = |name| cache.path().join(name);
    let gather = |sizes| choice("gather", sizes, "one-shot LL 1 chunked");
    let mut old = PROFILE.clone();
    old["choices"] = json!([PROFILE["choices"][0], gather((1, 1 << 20))]);
    fs::write(at("real"), old.to_string()).unwrap();
    fs::hard_link(at("real"), at("old")).unwrap();
    symlink("real", at("profile")).unwrap();
    let written = written_by(tune("-b 4K -e 4K", cache.path()), &cache);
    let choices = written["choices"].as_array().unwrap();
    assert_eq!(choices[..2], [PROFILE["choices"][0].clone(), gather((1, 2048))]);
    assert_eq!(choices.last(), Some(&gather((8193, 1 << 20))));
    assert!(at("profile").is_symlink() && files_in(cache.path()).len() == 3);
    assert_eq!(fs::read_to_string(at("old")).unwrap(), old.to_string());

    let _socket = std::os::unix::net::UnixListener::bind(at("socket")).unwrap();
    run(tune("--output socket", cache.path())).fails(1, "it is no plain file");
    let outcome =
        run(tune("--output real/below", cache.path())).fails(1, "cannot write the profile");
    assert!(outcome.rows().is_empty());
    let mut command = tune("", cache.path());
    command.env("OXCCL_TUNING", "none");
    run(command).fails(1, "name the profile with --output");
}
