//! Sockets that a forked child does not keep open, so that it cannot hide its parent's death.

use std::cell::UnsafeCell;
use std::collections::BTreeSet;
use std::io;
use std::mem::ManuallyDrop;
use std::net::SocketAddr;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use rustix_futex_sync::{Mutex, MutexGuard};
use socket2::{Domain, Socket, Type};

type Open = MutexGuard<'static, BTreeSet<RawFd>>;

/// Locked while a socket is made or closed, and across a fork, so the child's list is exact.
static OPEN: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

struct HeldAcrossFork(UnsafeCell<Option<Open>>);
// SAFETY: only the thread that holds `OPEN` touches it.
unsafe impl Sync for HeldAcrossFork {}
static HELD: HeldAcrossFork = HeldAcrossFork(UnsafeCell::new(None));

extern "C" fn before_fork() {
    let open = OPEN.lock();
    // SAFETY: this thread holds `OPEN`.
    unsafe { *HELD.0.get() = Some(open) };
}

extern "C" fn in_parent() {
    // SAFETY: this thread has held `OPEN` since `before_fork`.
    drop(unsafe { (*HELD.0.get()).take() });
}

/// The numbers stay taken, by a dead socket, since their owners may yet use and close them.
extern "C" fn in_child() {
    // SAFETY: this thread has held `OPEN` since `before_fork`.
    let Some(open) = (unsafe { (*HELD.0.get()).take() }) else { return };
    let Some(&first) = open.first() else { return };
    // SAFETY: the descriptors are ours, and no other thread exists to take a freed number.
    unsafe {
        // Makes room, in case the process is at its limit.
        libc::close(first);
        let kind = libc::SOCK_STREAM | libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK;
        let dead = libc::socket(libc::AF_UNIX, kind, 0);
        for &descriptor in open.iter().filter(|&&descriptor| descriptor != dead) {
            libc::dup3(dead, descriptor, libc::O_CLOEXEC);
        }
        if dead != first {
            libc::close(dead);
        }
    }
}

fn watch_forks() {
    extern "C" fn install() {
        // SAFETY: the handlers make only calls that are allowed around a fork.
        unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
    }
    static mut ONCE: libc::pthread_once_t = libc::PTHREAD_ONCE_INIT;
    // SAFETY: only this call touches `ONCE`. Unlike `std::sync::Once`, it survives a fork.
    unsafe { libc::pthread_once(&raw mut ONCE, install) };
}

/// A socket that is closed on exec, and dead in a forked child.
#[derive(Debug)]
pub struct PrivateSocket(ManuallyDrop<Socket>);

impl PrivateSocket {
    /// `make` must not block, nor make or drop another `PrivateSocket`.
    pub fn make(make: impl FnMut() -> io::Result<Socket>) -> io::Result<Self> {
        watch_forks();
        let mut open = OPEN.lock();
        let socket = oxccl_net::open_descriptor(make)?;
        open.insert(socket.as_raw_fd());
        Ok(Self(ManuallyDrop::new(socket)))
    }

    /// A non-blocking TCP socket of the address's family, with `TCP_NODELAY`.
    pub fn tcp(address: SocketAddr) -> io::Result<Self> {
        let domain = Domain::for_address(address);
        let socket = Self::make(|| Socket::new(domain, Type::STREAM.nonblocking(), None))?;
        socket.set_tcp_nodelay(true)?;
        Ok(socket)
    }

    /// Listens with the longest queue that the system allows.
    pub fn listen_on(address: SocketAddr) -> io::Result<Self> {
        let socket = Self::tcp(address)?;
        if address.port() != 0 {
            socket.set_reuse_address(true)?;
        }
        socket.bind(&address.into())?;
        socket.listen(i32::MAX)?;
        Ok(socket)
    }

    /// The next connection, non-blocking and with the listener's `TCP_NODELAY`.
    pub fn accept_private(&self) -> io::Result<Self> {
        Self::make(|| Ok(self.accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK)?.0))
    }

    /// Sends without `SIGPIPE`.
    pub fn send_quietly(&self, bytes: &[u8]) -> io::Result<usize> {
        self.send_with_flags(bytes, libc::MSG_NOSIGNAL)
    }
}

impl Deref for PrivateSocket {
    type Target = Socket;

    fn deref(&self) -> &Socket {
        &self.0
    }
}

impl AsFd for PrivateSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for PrivateSocket {
    fn drop(&mut self) {
        let mut open = OPEN.lock();
        open.remove(&self.0.as_raw_fd());
        // SAFETY: it is not used again.
        unsafe { ManuallyDrop::drop(&mut self.0) };
    }
}
