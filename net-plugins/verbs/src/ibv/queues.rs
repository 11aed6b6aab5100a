//! Completion queues and reliable queue pairs.
//!
//! Posting is safe: the device touches only what a live registration's key covers, and whoever
//! registered that memory answers for it.

use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use super::abi::{self, Qp, QpAttr, QpCap, QpInitAttr, RecvWr, SendWr, Sge, Wc};
use super::{Device, done, made, string};

pub struct CompletionQueue {
    device: Arc<Device>,
    queue: NonNull<c_void>,
}

// SAFETY: libibverbs' calls are thread-safe.
unsafe impl Send for CompletionQueue {}
// SAFETY: as above.
unsafe impl Sync for CompletionQueue {}

impl CompletionQueue {
    pub fn new(device: &Arc<Device>, entries: usize) -> Result<Arc<Self>, String> {
        let context = device.context.as_ptr();
        // SAFETY: the context is open, and the queue needs no channel.
        let queue = unsafe { (device.library.create_cq)(context, entries as c_int, 0, 0, 0) };
        Ok(Arc::new(Self { queue: made("ibv_create_cq", queue)?, device: device.clone() }))
    }

    pub fn poll(&self) -> Result<Option<Wc>, String> {
        let mut completion = Wc::default();
        // SAFETY: the queue is live, and there is room for one completion.
        match unsafe { (self.device.context().poll_cq)(self.queue.as_ptr(), 1, &mut completion) } {
            0 => Ok(None),
            1.. => Ok(Some(completion)),
            code => Err(format!("ibv_poll_cq failed with {code}")),
        }
    }

    pub fn explain(&self, completion: &Wc) -> String {
        // SAFETY: it gives a static string for any status.
        let words = unsafe { string((self.device.library.wc_status_str)(completion.status)) };
        format!("{words}, status {}, vendor error {:#x}", completion.status, completion.vendor_err)
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: its queue pairs held it, and so are gone.
        unsafe { (self.device.library.destroy_cq)(self.queue.as_ptr()) };
    }
}

/// A request for the send queue. Every one gives a completion.
#[derive(Default)]
pub struct Work {
    pub id: u64,
    pub opcode: u32,
    pub local: Sge,
    pub immediate: u32,
    pub remote_address: u64,
    pub remote_key: u32,
}

pub struct QueuePair {
    completions: Arc<CompletionQueue>,
    pair: NonNull<Qp>,
    pub number: u32,
}

// SAFETY: a queue pair belongs to no thread.
unsafe impl Send for QueuePair {}

impl QueuePair {
    pub fn new(
        queue: &Arc<CompletionQueue>,
        sends: usize,
        receives: usize,
    ) -> Result<Self, String> {
        let mut attributes = QpInitAttr {
            qp_context: 0,
            send_cq: queue.queue.as_ptr(),
            recv_cq: queue.queue.as_ptr(),
            srq: 0,
            cap: QpCap {
                max_send_wr: sends.max(1) as u32,
                max_recv_wr: receives.max(1) as u32,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 0,
            },
            qp_type: abi::QPT_RC,
            sq_sig_all: 0,
        };
        let device = &queue.device;
        // SAFETY: the domain and the completion queue are live, and are held from here on.
        let pair = unsafe { (device.library.create_qp)(device.domain, &mut attributes) };
        let pair = made("ibv_create_qp", pair)?;
        // SAFETY: it has just been made.
        let number = unsafe { pair.as_ref() }.qp_num;
        Ok(Self { completions: queue.clone(), pair, number })
    }

    /// `mask` names the attributes that count besides the state.
    pub fn modify(&self, mut attributes: QpAttr, mask: c_int) -> Result<(), String> {
        let modify = self.completions.device.library.modify_qp;
        // SAFETY: the pair is live.
        let code = unsafe { modify(self.pair.as_ptr(), &mut attributes, mask | abi::QP_STATE) };
        done("ibv_modify_qp", code)
    }

    pub fn send(&self, work: Work) -> Result<(), String> {
        let mut request = SendWr {
            wr_id: work.id,
            next: 0,
            sg_list: &work.local,
            // To some devices an entry of no bytes means 2 GiB.
            num_sge: (work.local.length > 0).into(),
            opcode: work.opcode,
            send_flags: abi::SEND_SIGNALED,
            imm_data: work.immediate.to_be(),
            remote_addr: work.remote_address,
            rkey: work.remote_key,
            other_kinds: [0; 19],
        };
        let post = self.completions.device.context().post_send;
        // SAFETY: the pair is live, and the call copies the request.
        let code = unsafe { post(self.pair.as_ptr(), &mut request, &mut ptr::null_mut()) };
        done("ibv_post_send", code)
    }

    pub fn receive(&self, id: u64, local: Sge) -> Result<(), String> {
        let num_sge = (local.length > 0).into();
        let mut request = RecvWr { wr_id: id, next: 0, sg_list: &local, num_sge };
        let post = self.completions.device.context().post_recv;
        // SAFETY: the pair is live, and the call copies the request.
        let code = unsafe { post(self.pair.as_ptr(), &mut request, &mut ptr::null_mut()) };
        done("ibv_post_recv", code)
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // SAFETY: it is ours, and is destroyed once.
        unsafe { (self.completions.device.library.destroy_qp)(self.pair.as_ptr()) };
    }
}
