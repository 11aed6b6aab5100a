//! A transport that only records its calls, exported and then imported at each version.

use std::ffi::CStr;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use oxccl_net::*;

static CALLS: Mutex<Vec<String>> = Mutex::new(Vec::new());

fn record(call: String) {
    CALLS.lock().unwrap().push(call);
}

#[track_caller]
fn assert_calls(expected: &[&str]) {
    assert_eq!(std::mem::take(&mut *CALLS.lock().unwrap()), expected);
}

struct Recorder(Vec<Properties>);
struct End;

fn devices() -> Vec<Properties> {
    let device = |(peer_memory, dma_buf, offer): (bool, bool, &str)| Properties {
        name: "nic".into(),
        pci_path: dma_buf.then(|| "/sys/devices/pci0000:00".into()),
        guid: u64::MAX - 1,
        port: 2,
        megabits: 400_000,
        gpu_direct: GpuDirect {
            peer_memory,
            dma_buf,
            reason: format!("net plugin R takes {offer}"),
        },
    };
    [(false, false, "host memory only"), (true, false, "GPU pointers"), (false, true, "dma-bufs")]
        .map(device)
        .into()
}

impl export::Transport for Recorder {
    const NAME: &CStr = c"R";

    fn open(_: Arc<dyn Host>) -> Result<Arc<dyn Net>> {
        Ok(Arc::new(Self(devices())))
    }
}

oxccl_net::export!(Recorder);

impl Net for Recorder {
    fn name(&self) -> &str {
        "recorder"
    }

    fn devices(&self) -> &[Properties] {
        &self.0
    }

    fn listen(&self, device: usize) -> Result<(Box<dyn Opening>, Handle)> {
        assert_ne!(device, 0, "a planted panic");
        Ok((Box::new(End), [7; 128]))
    }

    fn connect(&self, _: usize, handle: &Handle) -> Result<Box<dyn Opening>> {
        Err(Error::new(ErrorKind::Remote, format!("100%s of {} bytes", handle[127])))
    }
}

impl Opening for End {
    fn poll(&mut self) -> Result<Option<Box<dyn Connection>>> {
        Ok(Some(Box::new(End)))
    }
}

impl Connection for End {
    unsafe fn register(&mut self, Memory { address, bytes, kind }: Memory) -> Result<Key> {
        record(format!("register {address:#x} {bytes:#x} {kind:x?}"));
        Ok(Key(9))
    }

    unsafe fn deregister(&mut self, Key(key): Key) -> Result<()> {
        record(format!("deregister {key}"));
        Ok(())
    }

    unsafe fn post(&mut self, _: Key, _: usize, bytes: usize) -> Result<Option<Request>> {
        Ok(Some(Request(bytes)))
    }

    unsafe fn flush(&mut self, Key(key): Key, at: usize, bytes: usize) -> Result<Option<Request>> {
        record(format!("flush {key} {at:#x} {bytes}"));
        Ok(Some(Request(0)))
    }

    unsafe fn test(&mut self, Request(bytes): Request) -> Result<Option<usize>> {
        record(format!("test {bytes}"));
        Ok(Some(bytes))
    }
}

struct Silent;

impl Host for Silent {
    fn variable(&self, _: &str) -> Option<String> {
        None
    }

    fn log(&self, _: Level, _: &str) {}
}

fn load(version: u32, table: NonNull<()>) -> Arc<dyn Net> {
    let symbol = |name: &str| name.ends_with(&format!("_v{version}")).then_some(table.cast());
    let host: Arc<dyn Host> = Arc::new(Silent);
    // SAFETY: the table is a static of that version, and is started once.
    unsafe { import::find(symbol).unwrap().start(&host) }.unwrap()
}

/// # Safety
/// The transport must not touch the addresses, which are made up.
unsafe fn receive_into_gpu_memory(net: &dyn Net, depth: usize) -> Result<()> {
    let mut end = net.listen(2)?.0.poll()?.unwrap();
    let memory = |kind| Memory { address: 0x10_0040, bytes: 0x100, kind };
    // SAFETY: keys and requests are used while they live.
    unsafe {
        let pointer = end.register(memory(MemoryKind::Gpu))?;
        end.deregister(pointer)?;
        let key = end.register(memory(MemoryKind::DmaBuf { file: 5, offset: 0x2_0040 }))?;
        let from_its_page = "register 0x100000 0x140 DmaBuf { file: 5, offset: 20000 }";
        assert_calls(&["register 0x100040 0x100 Gpu", "deregister 9", from_its_page]);
        assert_eq!(end.post(key, 0x10_0100, 0x41).unwrap_err().kind, ErrorKind::InvalidArgument);

        let posts = (1..).map_while(|bytes| end.post(key, 0x10_0040, bytes).unwrap());
        let requests: Vec<_> = posts.collect();
        assert_eq!(requests.len(), depth);
        assert_eq!((end.test(requests[1])?, end.test(requests[0])?), (None, Some(1)));
        let flush = end.flush(key, 0x10_0040, 1)?.unwrap();
        assert!(end.test(flush)?.is_some());
        assert_calls(&["test 1", "flush 9 0x100040 1", "test 0"]);
    }
    // With requests in flight, the transport's connection is dropped rather than deregistered.
    drop(end);
    assert_calls(&[]);
    Ok(())
}

#[test]
fn each_version_passes_on_devices_gpu_memory_errors_and_panics() {
    let tables = [
        NonNull::from(&ncclNetPlugin_v6).cast(),
        NonNull::from(&ncclNetPlugin_v7).cast(),
        NonNull::from(&ncclNetPlugin_v8).cast(),
        NonNull::from(&ncclNetPlugin_v9).cast(),
        NonNull::from(&ncclNetPlugin_v10).cast(),
        NonNull::from(&ncclNetPlugin_v11).cast(),
        NonNull::from(&ncclNetPlugin_v12).cast(),
    ];
    for (version, table) in (6..).zip(tables) {
        let net = load(version, table);
        assert_eq!(net.devices(), devices());
        // SAFETY: the recorder touches no memory.
        unsafe { receive_into_gpu_memory(&*net, if version < 8 { 8 } else { 32 }) }.unwrap();

        let refused = net.connect(1, &[7; 128]).unwrap().poll().err().unwrap();
        let message = "net plugin R: connect failed with ncclRemoteError: NET/R: 100%s of 7 bytes";
        assert_eq!(refused, Error::new(ErrorKind::Remote, message));
        assert_eq!(net.listen(0).err().unwrap().kind, ErrorKind::Internal);
    }
}
