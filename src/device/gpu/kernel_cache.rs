//! Compiled kernels on disk. A file is a checksum of its key and its code, and then the code.

use std::fs::{self, DirBuilder, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use crate::os;

pub struct CacheEntry<'a> {
    folder: &'a Path,
    key: u64,
}

/// Another Rust release may hash differently, which costs only a miss.
fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl<'a> CacheEntry<'a> {
    /// `inputs` is everything that the code depends on.
    pub fn new(folder: &'a Path, inputs: impl Hash) -> Self {
        Self { folder, key: hash(inputs) }
    }

    pub fn path(&self) -> PathBuf {
        self.folder.join(format!("kernels-{:016x}", self.key))
    }

    fn checksum(&self, code: &[u8]) -> [u8; 8] {
        hash((self.key, code)).to_le_bytes()
    }

    /// A damaged file counts as absent: the runtime would trust the offsets in it.
    pub fn read(&self) -> Option<Vec<u8>> {
        let file = fs::read(self.path()).ok()?;
        let (checksum, code) = file.split_first_chunk()?;
        (*checksum == self.checksum(code)).then(|| code.to_vec())
    }

    /// Ranks on many hosts may write the same entry at once, so each renames a file of its own.
    pub fn write(&self, code: &[u8]) -> io::Result<()> {
        let content = [&self.checksum(code), code].concat();
        os::check_file_size(content.len() as u64)?;
        DirBuilder::new().recursive(true).mode(0o700).create(self.folder)?;
        let temporary = format!("{}-{:x}", std::process::id(), fastrand::u64(..));
        let temporary = self.path().with_extension(temporary);
        File::create_new(&temporary)?
            .write_all(&content)
            .and_then(|()| fs::rename(&temporary, self.path()))
            .inspect_err(|_| drop(fs::remove_file(&temporary)))
    }
}

#[cfg(test)]
mod tests {
    use rustix::process::{Resource, getrlimit};

    use super::*;

    #[test]
    fn code_is_found_under_its_own_key_alone() {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("not/yet/made");
        let (entry, other) =
            (CacheEntry::new(&folder, "gfx906"), CacheEntry::new(&folder, "gfx1010"));
        entry.write(b"code").unwrap();
        assert_eq!(entry.read().unwrap(), b"code");
        assert_eq!(other.read(), None);
        fs::copy(entry.path(), other.path()).unwrap();
        assert_eq!(other.read(), None);
    }

    #[test]
    fn a_damaged_file_is_a_miss_and_can_be_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let entry = CacheEntry::new(folder.path(), "gfx906");
        entry.write(b"code").unwrap();
        let whole = fs::read(entry.path()).unwrap();
        for at in 0..whole.len() {
            let mut flipped = whole.clone();
            flipped[at] ^= 1;
            for damaged in [&whole[..at], &flipped] {
                fs::write(entry.path(), damaged).unwrap();
                assert_eq!(entry.read(), None);
            }
        }
        entry.write(b"code").unwrap();
        assert_eq!(entry.read().unwrap(), b"code");
    }

    #[test]
    fn a_file_size_limit_is_an_error_with_its_remedy() {
        // The limit is the whole process's, so the test runs again in one of its own.
        if getrlimit(Resource::Fsize).current.is_none_or(|limit| limit > 1024) {
            let name = std::thread::current().name().unwrap().to_owned();
            let mut shell = std::process::Command::new("sh");
            shell.args(["-c", r#"ulimit -f 1 && exec "$0" --exact "$1""#]);
            let run = shell.arg(std::env::current_exe().unwrap()).arg(name).output().unwrap();
            assert!(String::from_utf8_lossy(&run.stdout).contains("ok. 1 passed"), "{run:?}");
            return;
        }
        let folder = tempfile::tempdir().unwrap();
        let error = CacheEntry::new(folder.path(), "gfx906").write(&[0; 4096]).unwrap_err();
        assert!(error.to_string().contains("ulimit -f"), "{error}");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
    }

    #[test]
    fn a_failed_write_leaves_nothing_behind() {
        let folder = tempfile::tempdir().unwrap();
        let entry = CacheEntry::new(folder.path(), "gfx906");
        fs::create_dir(entry.path()).unwrap();
        assert!(entry.write(b"code").is_err());
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }
}
