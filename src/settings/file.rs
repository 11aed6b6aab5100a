//! Reads a configuration file into `NAME=VALUE` lines, however it was saved.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;

use super::text;

const SIZE_LIMIT: u64 = 1 << 20;

/// Never blocks and never reads without end, whatever `path` names.
pub(super) fn read(path: &Path) -> io::Result<Vec<u8>> {
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = File::options().read(true).custom_flags(flags).open(path)?;
    if file.metadata()?.file_type().is_fifo() {
        return Err(io::Error::other("it is a pipe, and settings are read more than once"));
    }
    let mut bytes = Vec::new();
    if file.take(SIZE_LIMIT + 1).read_to_end(&mut bytes)? as u64 > SIZE_LIMIT {
        return Err(io::Error::other("it is larger than 1 MiB"));
    }
    Ok(bytes)
}

/// The whole of a file that a setting names.
pub(crate) fn read_text(path: &Path) -> io::Result<String> {
    let bytes = read(path)?;
    Ok(decode_utf16(&bytes).unwrap_or_else(|| String::from_utf8_lossy(&bytes).into_owned()))
}

/// The lines that are neither blank nor a comment, each with its number.
pub(super) fn lines(bytes: &[u8]) -> Vec<(usize, Vec<u8>)> {
    let decoded = decode_utf16(bytes);
    let bytes = decoded.as_ref().map_or(bytes, |text| text.as_bytes());
    let lines = bytes
        .split(|&byte| byte == b'\n')
        .flat_map(|line| line.strip_suffix(b"\r").unwrap_or(line).split(|&byte| byte == b'\r'));
    (1..)
        .zip(lines.map(text::trim))
        .filter(|(_, line)| !is_blank_or_comment(line))
        .map(|(number, line)| (number, line.to_vec()))
        .collect()
}

/// PowerShell's `>` writes UTF-16 with a byte order mark.
fn decode_utf16(bytes: &[u8]) -> Option<String> {
    let unit = match bytes {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return None,
    };
    let units: Vec<u16> = bytes.as_chunks().0.iter().copied().map(unit).collect();
    Some(String::from_utf16_lossy(&units))
}

fn is_blank_or_comment(text: &[u8]) -> bool {
    matches!(text::trim(text), [] | [b'#', ..])
}

/// The name in upper case and the value, if the line has that form.
pub(super) fn assignment(line: &[u8]) -> Option<(String, Vec<u8>)> {
    let equals = line.iter().position(|&byte| byte == b'=')?;
    let left = str::from_utf8(text::trim(&line[..equals])).ok()?.to_ascii_uppercase();
    let (["EXPORT", name] | [name]) = left.split_whitespace().collect::<Vec<_>>()[..] else {
        return None;
    };
    let is_name = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    is_name.then(|| (name.to_owned(), value(&line[equals + 1..]).to_vec()))
}

/// The value without its quotes or a comment after it. As in a shell, `a#b` has no comment.
fn value(right: &[u8]) -> &[u8] {
    match text::split_quoted(text::trim(right)) {
        Some((inside, after)) if is_blank_or_comment(after) => text::trim(inside),
        _ => {
            let comment = right.windows(2).position(|pair| matches!(pair, [b' ' | b'\t', b'#']));
            text::trim(&right[..comment.unwrap_or(right.len())])
        }
    }
}
