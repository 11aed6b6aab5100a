//! The addresses of the calling thread's network namespace.

use std::ffi::CStr;
use std::io;
use std::net::IpAddr;

pub struct Assigned {
    pub interface: String,
    pub index: u32,
    pub up: bool,
    pub loopback: bool,
    pub ip: IpAddr,
    pub prefix: u32,
}

pub fn assigned_addresses() -> io::Result<Vec<Assigned>> {
    let mut first = std::ptr::null_mut();
    // SAFETY: it only writes the pointer.
    if unsafe { libc::getifaddrs(&mut first) } != 0 {
        return Err(io::Error::last_os_error());
    }
    let mut found = Vec::new();
    let mut next = first;
    // SAFETY: the list's links are null or valid until it is freed.
    while let Some(entry) = unsafe { next.as_ref() } {
        next = entry.ifa_next;
        // SAFETY: an entry's addresses are null or whole, and its name is a C string.
        let (ip, mask, name) = unsafe {
            (ip_of(entry.ifa_addr), ip_of(entry.ifa_netmask), CStr::from_ptr(entry.ifa_name))
        };
        let (Some(ip), Some(mask)) = (ip, mask) else { continue };
        let has = |flags: libc::c_int| entry.ifa_flags & flags as u32 != 0;
        found.push(Assigned {
            interface: name.to_string_lossy().into_owned(),
            // SAFETY: the name is a C string.
            index: unsafe { libc::if_nametoindex(name.as_ptr()) },
            // RUNNING follows the carrier up to a second late.
            up: has(libc::IFF_UP) && has(libc::IFF_RUNNING | libc::IFF_LOWER_UP),
            loopback: has(libc::IFF_LOOPBACK),
            ip,
            prefix: match mask {
                IpAddr::V4(mask) => mask.to_bits().count_ones(),
                IpAddr::V6(mask) => mask.to_bits().count_ones(),
            },
        });
    }
    // SAFETY: nothing points into the list any more.
    unsafe { libc::freeifaddrs(first) };
    Ok(found)
}

/// # Safety
/// `address` is null, or as long as its family says.
unsafe fn ip_of(address: *const libc::sockaddr) -> Option<IpAddr> {
    // SAFETY: the caller's promise.
    unsafe {
        match libc::c_int::from(address.as_ref()?.sa_family) {
            libc::AF_INET => {
                let address = address.cast::<libc::sockaddr_in>().read_unaligned();
                Some(address.sin_addr.s_addr.to_ne_bytes().into())
            }
            libc::AF_INET6 => {
                Some(address.cast::<libc::sockaddr_in6>().read_unaligned().sin6_addr.s6_addr.into())
            }
            _ => None,
        }
    }
}
