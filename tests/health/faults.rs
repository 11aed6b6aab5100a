//! What a rank does to its own process, to provoke the library.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;

pub fn fork_a_sleeper() -> io::Result<()> {
    // SAFETY: the child makes only async-signal-safe calls.
    unsafe {
        match libc::fork() {
            ..0 => Err(io::Error::last_os_error()),
            0 => {
                libc::poll(&mut libc::pollfd { fd: 0, events: 0, revents: 0 }, 1, 60_000);
                libc::_exit(0)
            }
            _ => Ok(()),
        }
    }
}

/// Does what a neighbouring kernel with a wrong index would.
pub fn overwrite_links(byte: u8) -> io::Result<()> {
    let memory = File::options().write(true).open("/proc/self/mem")?;
    let maps = fs::read_to_string("/proc/self/maps")?;
    let links: Vec<_> = maps.lines().filter(|line| line.contains("oxccl-inboxes")).collect();
    for line in &links {
        let mut bounds = line.split(['-', ' ']).flat_map(|hex| u64::from_str_radix(hex, 16));
        let (start, end) = (bounds.next().unwrap_or(0), bounds.next().unwrap_or(0));
        memory.write_all_at(&vec![byte; (end - start) as usize], start)?;
    }
    links.first().map(drop).ok_or_else(|| io::Error::other("no link is mapped"))
}
