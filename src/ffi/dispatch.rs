//! The exported calls that are in RCCL's table of functions. Each goes through its entry there, which
//! a profiler may have replaced. The first call in a process looks for such tools.

use std::ffi::{c_char, c_int, c_void};
use std::panic::catch_unwind;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr};

use super::communicator::Id;
use super::config::ConfigPtr;
use super::handles::CommHandle;
use super::{Out, collectives, communicator, derive, general, memory, queries};
use crate::kernel_abi::Address;
use crate::profiler::{CallRange, ranges, rocprofiler};
use crate::settings::ToolSettings;

/// Calls on other threads do not wait for the search, so a fork cannot leave it locked.
static HAS_SOUGHT_TOOLS: AtomicBool = AtomicBool::new(false);

#[cold]
fn seek_tools() {
    if !HAS_SOUGHT_TOOLS.swap(true, Relaxed) {
        let _ = catch_unwind(|| {
            let settings = ToolSettings::read();
            ranges::attach(&settings);
            // SAFETY: the table is static, and its entries are atomic.
            unsafe { rocprofiler::register(ptr::from_ref(&TABLE).cast(), &settings) };
        });
    }
}

/// Takes the table's entries in order. `ranged` makes a call a range of that name; the calls that
/// move data make their own, with more to say. `unused` is an entry that stays NULL.
macro_rules! table {
    ($($name:ident: $kind:ident $($module:ident($($arg:ident: $type:ty),*) -> $result:ty)?;)*) => {
        /// `rcclApiFuncTable`, as far as all its releases agree.
        #[repr(C)]
        struct FunctionTable {
            size: u64,
            $($name: AtomicPtr<c_void>,)*
        }

        static TABLE: FunctionTable = FunctionTable {
            size: size_of::<FunctionTable>() as u64,
            $($name: AtomicPtr::new([$($module::$name as *mut c_void,)? ptr::null_mut()][0]),)*
        };

        $($(
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name($($arg: $type),*) -> $result {
                type Entry = unsafe extern "C" fn($($type),*) -> $result;
                const _: Entry = $module::$name;
                if !HAS_SOUGHT_TOOLS.load(Relaxed) {
                    seek_tools();
                }
                let _range = table!(@range $kind $name);
                // SAFETY: a tool replaces an entry with a function of the same type.
                unsafe { std::mem::transmute::<*mut c_void, Entry>(TABLE.$name.load(Relaxed))($($arg),*) }
            }
        )?)*
    };
    (@range ranged $name:ident) => { CallRange::open(stringify!($name), || None) };
    (@range plain $name:ident) => { () };
}

type Sizes = *const usize;

table! {
    ncclAllGather: plain collectives(send: Address, receive: Address, count: usize,
        datatype: c_int, comm: CommHandle, stream: usize) -> c_int;
    ncclAllReduce: plain collectives(send: Address, receive: Address, count: usize,
        datatype: c_int, op: c_int, comm: CommHandle, stream: usize) -> c_int;
    ncclAllToAll: plain collectives(send: Address, receive: Address, count: usize,
        datatype: c_int, comm: CommHandle, stream: usize) -> c_int;
    ncclAllToAllv: plain collectives(send: Address, send_counts: Sizes, send_offsets: Sizes,
        receive: Address, receive_counts: Sizes, receive_offsets: Sizes, datatype: c_int,
        comm: CommHandle, stream: usize) -> c_int;
    ncclBroadcast: plain collectives(send: Address, receive: Address, count: usize,
        datatype: c_int, root: c_int, comm: CommHandle, stream: usize) -> c_int;
    ncclGather: plain collectives(send: Address, receive: Address, count: usize,
        datatype: c_int, root: c_int, comm: CommHandle, stream: usize) -> c_int;
    ncclReduce: plain collectives(send: Address, receive: Address, count: usize,
        datatype: c_int, op: c_int, root: c_int, comm: CommHandle, stream: usize) -> c_int;
    ncclReduceScatter: plain collectives(send: Address, receive: Address, count: usize,
        datatype: c_int, op: c_int, comm: CommHandle, stream: usize) -> c_int;
    ncclScatter: plain collectives(send: Address, receive: Address, count: usize,
        datatype: c_int, root: c_int, comm: CommHandle, stream: usize) -> c_int;
    ncclSend: plain collectives(buffer: Address, count: usize, datatype: c_int, peer: c_int,
        comm: CommHandle, stream: usize) -> c_int;
    ncclRecv: plain collectives(buffer: Address, count: usize, datatype: c_int, peer: c_int,
        comm: CommHandle, stream: usize) -> c_int;
    ncclRedOpCreatePreMulSum: plain collectives(op: Out<c_int>, scalar: *const c_void,
        datatype: c_int, residence: c_int, comm: CommHandle) -> c_int;
    ncclRedOpDestroy: plain collectives(op: c_int, comm: CommHandle) -> c_int;
    ncclGroupStart: ranged general() -> c_int;
    ncclGroupEnd: ranged general() -> c_int;
    ncclGetVersion: plain general(version: Out<c_int>) -> c_int;
    ncclGetUniqueId: plain communicator(id: Out<Id>) -> c_int;
    ncclCommInitRank: ranged communicator(comm: Out<CommHandle>, ranks: c_int, id: Id,
        rank: c_int) -> c_int;
    ncclCommInitAll: ranged communicator(comms: Out<CommHandle>, count: c_int,
        devices: *const c_int) -> c_int;
    ncclCommInitRankConfig: ranged communicator(comm: Out<CommHandle>, ranks: c_int, id: Id,
        rank: c_int, config: Option<ConfigPtr>) -> c_int;
    ncclCommFinalize: ranged communicator(comm: CommHandle) -> c_int;
    ncclCommDestroy: ranged communicator(comm: CommHandle) -> c_int;
    ncclCommAbort: ranged communicator(comm: CommHandle) -> c_int;
    ncclCommSplit: ranged derive(comm: CommHandle, color: c_int, key: c_int, new: Out<CommHandle>,
        config: Option<ConfigPtr>) -> c_int;
    ncclGetErrorString: plain general(result: c_int) -> *const c_char;
    ncclGetLastError: plain general(comm: CommHandle) -> *const c_char;
    ncclCommGetAsyncError: plain queries(comm: CommHandle, result: Out<c_int>) -> c_int;
    ncclCommCount: plain queries(comm: CommHandle, count: Out<c_int>) -> c_int;
    ncclCommCuDevice: plain queries(comm: CommHandle, device: Out<c_int>) -> c_int;
    ncclCommUserRank: plain queries(comm: CommHandle, rank: Out<c_int>) -> c_int;
    ncclMemAlloc: ranged memory(buffer: Out<Address>, bytes: usize) -> c_int;
    ncclMemFree: ranged memory(buffer: Address) -> c_int;
    mscclLoadAlgo: unused;
    mscclRunAlgo: unused;
    mscclUnloadAlgo: unused;
    ncclCommRegister: ranged memory(comm: CommHandle, buffer: Address, bytes: usize,
        handle: Out<Address>) -> c_int;
    ncclCommDeregister: ranged memory(comm: CommHandle, handle: Address) -> c_int;
    ncclAllReduceWithBias: plain collectives(send: Address, receive: Address, count: usize,
        datatype: c_int, op: c_int, comm: CommHandle, stream: usize, bias: Address) -> c_int;
    ncclCommShrink: ranged derive(comm: CommHandle, excluded: *const c_int, count: c_int,
        new: Out<CommHandle>, config: Option<ConfigPtr>, flags: c_int) -> c_int;
    ncclCommWindowRegister: ranged memory(comm: CommHandle, buffer: Address, bytes: usize,
        window: Out<Address>, flags: c_int) -> c_int;
    ncclCommWindowDeregister: ranged memory(comm: CommHandle, window: Address) -> c_int;
    ncclAlltoAll: plain collectives(send: Address, receive: Address, count: usize,
        datatype: c_int, comm: CommHandle, stream: usize) -> c_int;
    ncclAlltoAllv: plain collectives(send: Address, send_counts: Sizes, send_offsets: Sizes,
        receive: Address, receive_counts: Sizes, receive_offsets: Sizes, datatype: c_int,
        comm: CommHandle, stream: usize) -> c_int;
}
