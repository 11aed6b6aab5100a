//! The stored form of a tuning profile, which docs/tune.md describes.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::machine::TunedMachine;
use crate::algo::{Collective, DirectForm, TunedChoice, TunedRange, TunedRanges};
use crate::{os, settings};

const FORMAT: &str = "oxccl-tuning";
/// Raised when a field changes its meaning or goes away, but not when one is added.
const FORMAT_VERSION: u32 = 1;
const RELEASE: &str = env!("CARGO_PKG_VERSION");
/// Of a message that quotes the file.
const LONGEST_REASON: usize = 400;

/// All that every version of the format has.
#[derive(Deserialize)]
struct TuningHead {
    format: String,
    format_version: u32,
}

#[derive(Deserialize)]
pub struct TuningFile {
    oxccl_version: String,
    machine: TunedMachine,
    choices: Vec<StoredChoice>,
}

#[derive(Serialize, Deserialize)]
struct StoredChoice {
    collective: String,
    from: u64,
    /// `null` has no end. A line that lacks the field is damaged.
    #[serde(deserialize_with = "Option::deserialize")]
    to: Option<u64>,
    algorithm: String,
    protocol: String,
    channels: u8,
    registered: String,
}

fn refusal(reason: String) -> io::Error {
    let printable = reason.chars().map(|it| if it.is_control() { ' ' } else { it });
    io::Error::other(String::from_iter(printable.take(LONGEST_REASON)))
}

/// A release that only mends keeps the speed of the kernels.
fn series(release: &str) -> &str {
    release.rsplit_once('.').map_or(release, |(series, _)| series)
}

impl TuningFile {
    pub fn new(machine: TunedMachine, ranges: &TunedRanges) -> Self {
        let stored = |collective: Collective| {
            ranges[collective as usize].iter().map(move |it| StoredChoice::of(collective, it))
        };
        let choices = Collective::ALL.into_iter().flat_map(stored).collect();
        Self { oxccl_version: RELEASE.into(), machine, choices }
    }

    pub fn read(path: &Path) -> io::Result<Self> {
        let text = settings::read_text(path)?;
        let text = text.trim_start_matches('\u{feff}');
        let damaged = |error| refusal(format!("it is damaged: {error}"));
        let TuningHead { format, format_version } = serde_json::from_str(text).map_err(damaged)?;
        if (format.as_str(), format_version) != (FORMAT, FORMAT_VERSION) {
            return Err(refusal(format!(
                "its format is {format} {format_version}, and this release reads {FORMAT} \
                 {FORMAT_VERSION}"
            )));
        }
        serde_json::from_str(text).map_err(damaged)
    }

    /// Fails if the profile is stale, for another machine, or contradicts itself.
    pub fn ranges_for(&self, machine: &TunedMachine) -> io::Result<TunedRanges> {
        if series(&self.oxccl_version) != series(RELEASE) {
            let then = &self.oxccl_version;
            return Err(refusal(format!(
                "it is stale: oxccl {then} wrote it, and this is {RELEASE}"
            )));
        }
        if self.machine != *machine {
            return Err(refusal(format!(
                "it was measured with {}",
                self.machine.differences(machine)
            )));
        }
        let mut all = TunedRanges::default();
        for (number, stored) in (1..).zip(&self.choices) {
            let damaged = |why| refusal(format!("it is damaged: choice {number} has {why}"));
            let (collective, range) = stored.read(machine).map_err(damaged)?;
            let earlier = &mut all[collective as usize];
            if range.from > range.to || earlier.last().is_some_and(|last| last.to >= range.from) {
                return Err(damaged("sizes that do not rise".into()));
            }
            earlier.push(range);
        }
        Ok(all)
    }

    /// Fails where [`Self::write`] would for lack of rights, and makes the folder.
    pub fn try_writing(path: &Path) -> io::Result<()> {
        fs::remove_file(create_beside(&resolve(path)?)?.0)
    }

    /// A reader sees the old profile or the new one, even after a crash.
    pub fn write(&self, path: &Path) -> io::Result<()> {
        let lines: Result<Vec<_>, _> = self.choices.iter().map(serde_json::to_string).collect();
        let lines = Vec::from_iter(lines?.iter().map(|line| format!("\n    {line}"))).join(",");
        let machine = serde_json::to_string_pretty(&self.machine)?.replace('\n', "\n  ");
        let text = format!(
            "{{\n  \"format\": \"{FORMAT}\",\n  \"format_version\": {FORMAT_VERSION},\n  \
             \"oxccl_version\": \"{}\",\n  \"machine\": {machine},\n  \"choices\": [{lines}\n  ]\n}}\n",
            self.oxccl_version
        );
        os::check_file_size(text.len() as u64)?;
        let target = resolve(path)?;
        let (temporary, mut file) = create_beside(&target)?;
        file.write_all(text.as_bytes())
            .and_then(|()| file.sync_all())
            .and_then(|()| fs::rename(&temporary, target))
            .inspect_err(|_| drop(fs::remove_file(&temporary)))
    }
}

/// A rename would replace a link, or a device, and not write to it.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    match fs::metadata(path) {
        Ok(metadata) if metadata.is_file() => fs::canonicalize(path),
        Ok(_) => Err(io::Error::other("it is no plain file")),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(path.into()),
        Err(error) => Err(error),
    }
}

/// Hosts that share a folder may write at once, so each has a file of its own.
fn create_beside(target: &Path) -> io::Result<(PathBuf, File)> {
    target.parent().map_or(Ok(()), fs::create_dir_all)?;
    let temporary = target.with_file_name(format!(".oxccl-tuning-{:016x}", fastrand::u64(..)));
    File::create_new(&temporary).map(|file| (temporary, file))
}

impl StoredChoice {
    fn of(collective: Collective, &TunedRange { from, to, choice }: &TunedRange) -> Self {
        Self {
            collective: collective.name().into(),
            from,
            to: (to != u64::MAX).then_some(to),
            algorithm: choice.algorithm_name().into(),
            protocol: choice.protocol_name().into(),
            channels: choice.channels,
            registered: choice.form.name().into(),
        }
    }

    fn read(&self, machine: &TunedMachine) -> Result<(Collective, TunedRange), String> {
        let channels = self.channels;
        if !(1..=machine.channels).contains(&channels.into()) {
            return Err(format!("{channels} channels, and not 1 to {}", machine.channels));
        }
        let all = || TunedChoice::all_with(channels);
        let collective = named("collective", &self.collective, Collective::ALL, Collective::name)?;
        let choice = TunedChoice {
            is_ll: named("protocol", &self.protocol, all(), TunedChoice::protocol_name)?.is_ll,
            form: named("registered", &self.registered, DirectForm::ALL, DirectForm::name)?,
            ..named("algorithm", &self.algorithm, all(), TunedChoice::algorithm_name)?
        };
        Ok((collective, TunedRange { from: self.from, to: self.to.unwrap_or(u64::MAX), choice }))
    }
}

/// In any letter case.
fn named<T: Copy>(
    field: &str,
    name: &str,
    all: impl IntoIterator<Item = T>,
    name_of: fn(T) -> &'static str,
) -> Result<T, String> {
    let found = all.into_iter().find(|&it| name_of(it).eq_ignore_ascii_case(name.trim()));
    found.ok_or_else(|| format!("an unknown {field}, {name:?}"))
}
