//! Reads the kernel's small text files, which may be missing, forbidden or not what they should be.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::str::FromStr;

/// An attribute is at most a page, and no page is larger.
const MOST_BYTES: u64 = 256 << 10;

pub fn text(path: &Path) -> io::Result<String> {
    // Opening a FIFO would wait for good.
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("it is not a file"));
    }
    let mut text = String::with_capacity(4096);
    if File::open(path)?.take(MOST_BYTES + 1).read_to_string(&mut text)? as u64 > MOST_BYTES {
        return Err(io::Error::other("it is too long"));
    }
    Ok(text)
}

pub fn value<T: FromStr>(path: &Path) -> Option<T> {
    text(path).ok()?.trim().parse().ok()
}

/// What `parse` makes of the names in a folder, in order.
pub fn entries<T: Ord>(folder: &Path, parse: impl Fn(&str) -> Option<T>) -> io::Result<Vec<T>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder)? {
        found.extend(entry?.file_name().to_str().and_then(&parse));
    }
    found.sort();
    Ok(found)
}
