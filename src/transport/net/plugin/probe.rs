//! The trial registration that ends the GPUDirect probe.

#![forbid(unsafe_code)]

use std::time::{Duration, Instant};

use oxccl_net::{Connection, Net};

use super::pipe::{NetBuffer, Pipe};
use crate::error::{Error, ErrorKind, Result};

const TIMEOUT: Duration = Duration::from_secs(10);

/// Registers `buffer` on both ends of a connection from `device` to itself, and returns them.
pub(crate) fn try_registration(
    net: &dyn Net,
    device: usize,
    buffer: NetBuffer,
) -> Result<[Pipe; 2]> {
    let name = net.devices().get(device).map_or("?", |device| &device.name);
    let [sender, receiver] = connect_to_self(net, device)
        .map_err(|error| error.within(format_args!("{name} cannot connect to itself")))?;
    // Both ends stay open to the last, so that neither sees its peer go.
    let both =
        Pipe::new(sender, buffer.clone()).and_then(|a| Ok([a, Pipe::new(receiver, buffer)?]));
    both.map_err(|error| error.within(format_args!("{name} refused a trial registration")))
}

/// The sending end and the receiving end.
pub(super) fn connect_to_self(net: &dyn Net, device: usize) -> Result<[Box<dyn Connection>; 2]> {
    let (listening, handle) = net.listen(device)?;
    let mut openings = [net.connect(device, &handle)?, listening];
    let (mut ends, start) = ([None, None], Instant::now());
    loop {
        for (end, opening) in ends.iter_mut().zip(&mut openings).filter(|(end, _)| end.is_none()) {
            *end = opening.poll()?;
        }
        if let [Some(sender), Some(receiver)] = ends {
            return Ok([sender, receiver]);
        }
        if start.elapsed() > TIMEOUT {
            return Err(Error::new(ErrorKind::System, format!("no answer in {TIMEOUT:?}")));
        }
        std::thread::sleep(Duration::from_micros(100));
    }
}
