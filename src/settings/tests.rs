//! Settings read from a made-up environment, home directory and /etc.

mod docs;
mod files;
mod values;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use proptest::test_runner::{Config, RngSeed};

use super::*;

struct Machine {
    root: tempfile::TempDir,
}

/// Everything that `Settings::read` would act on or say.
#[derive(Debug, PartialEq)]
struct Outcome {
    settings: Result<Settings>,
    log: log::LogConfig,
    warnings: Vec<String>,
    unused: Option<String>,
}

impl Machine {
    fn new() -> Self {
        let machine = Self { root: tempfile::tempdir().unwrap() };
        for folder in ["home", "etc"] {
            std::fs::create_dir(machine.path(folder)).unwrap();
        }
        machine
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) -> &Self {
        std::fs::write(self.path(name), content).unwrap();
        self
    }

    fn read(&self, environment: &[(&str, &str)]) -> Outcome {
        self.read_bytes(environment.iter().map(|(name, value)| (name.as_bytes(), value.as_bytes())))
    }

    fn read_bytes<'a>(&self, environment: impl Iterator<Item = (&'a [u8], &'a [u8])>) -> Outcome {
        let owned = |bytes| OsStr::from_bytes(bytes).to_owned();
        let environment = environment
            .map(|(name, value)| (owned(name), owned(value)))
            .chain([("HOME".into(), self.path("home").into())]);
        let sources = Sources::gather(environment, &self.path("etc"));
        let mut reader = Reader::new(&sources);
        let log = log_config(&mut reader);
        let settings = Settings::from_reader(&mut reader);
        let unused: Vec<_> = unused::find(&sources).filter(|name| !name.is_foreign()).collect();
        let unrooted = |text: &String| text.replace(self.root.path().to_str().unwrap(), "");
        Outcome {
            log,
            warnings: reader.warnings.iter().map(unrooted).collect(),
            unused: (!unused.is_empty()).then(|| unrooted(&unused::describe(&unused))),
            settings: reader.finish().map(|()| settings),
        }
    }
}

impl Outcome {
    /// The settings, where there was nothing to say about them.
    #[track_caller]
    fn clean(self) -> Settings {
        assert_eq!((&self.warnings[..], self.unused), (&[][..], None));
        self.settings.unwrap()
    }
}

fn read(environment: &[(&str, &str)]) -> Outcome {
    Machine::new().read(environment)
}

fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
