//! Builds the C programs of this folder. The unit tests of `src/transport/net` use it too.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

pub const VERSIONS: RangeInclusive<u32> = 6..=12;

/// Our transport `name` as a plugin, which Cargo builds beside the tests.
pub fn exported(name: &str) -> PathBuf {
    let path = env::current_exe().unwrap().with_file_name(format!("liboxccl_{name}_plugin.so"));
    assert!(path.exists(), "{} has not been built", path.display());
    path
}

/// A folder of plugins for one test.
pub struct Kit(pub tempfile::TempDir);

impl Kit {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn compile(&self, source: &str, version: u32, flags: &[&str]) -> PathBuf {
        let output = self.0.path().join(format!("{source}-v{version}"));
        if !output.exists() {
            let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/plugins");
            let mut cc = Command::new("cc");
            cc.args(["-std=gnu11", "-Wall", "-Wextra", "-Wshadow", "-Werror", "-pthread"]);
            // Each version leaves some of them out.
            cc.args(["-Wno-unused-parameter", "-Wno-unused-function", "-Wno-unused-variable"]);
            cc.arg(format!("-DVERSION={version}")).arg(folder.join(source)).args(flags);
            assert!(cc.args(["-ldl", "-o"]).arg(&output).status().unwrap().success());
        }
        output
    }

    /// A copy of the test plugin, with state of its own and the `options` that faults.h lists.
    pub fn plugin(&self, version: u32, options: &str) -> String {
        let built = self.compile("plugin.c", version, &["-shared", "-fPIC"]);
        let copy = self.0.path().join(format!("v{version}+{options}+.so"));
        if !copy.exists() {
            fs::copy(built, &copy).unwrap();
        }
        copy.to_str().unwrap().into()
    }

    /// Our socket plugin, with every table but one hidden.
    pub fn socket_plugin(&self, version: u32) -> String {
        let path = format!("-DPLUGIN={:?}", exported("socket"));
        let flags = ["-shared", "-fPIC", &path];
        self.compile("one_version.c", version, &flags).to_str().unwrap().into()
    }
}
