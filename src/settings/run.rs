//! What the library tells `oxccl run`, a datagram each.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunReport {
    /// A process of the job uses this library.
    Use,
    /// The process with this pid has been waiting for a while.
    Stuck(u32),
}

impl RunReport {
    pub fn decode(datagram: &[u8]) -> Self {
        datagram.try_into().map_or(Self::Use, |pid| Self::Stuck(u32::from_ne_bytes(pid)))
    }
}

/// Never waits: one datagram in the queue says as much as many.
pub(crate) fn report_to_run(socket_name: &str, report: RunReport) -> io::Result<()> {
    let datagram: &[u8] = match report {
        RunReport::Use => &[1],
        RunReport::Stuck(pid) => &pid.to_ne_bytes(),
    };
    let socket = UnixDatagram::unbound()?;
    socket.set_nonblocking(true)?;
    socket.send_to_addr(datagram, &SocketAddr::from_abstract_name(socket_name)?).map(drop)
}
