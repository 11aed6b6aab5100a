//! `libnccl-net-oxccl-socket.so`: the TCP transport as a plugin.

use std::ffi::CStr;
use std::sync::Arc;

use oxccl_net::{Host, Net, Result};

struct Socket;

impl oxccl_net::export::Transport for Socket {
    const NAME: &CStr = c"oxccl-socket";

    fn open(host: Arc<dyn Host>) -> Result<Arc<dyn Net>> {
        oxccl_net_socket::open(host)
    }
}

oxccl_net::export!(Socket);
