//! Completion queues and reliable queue pairs.
//!
//! Posting is safe: the device touches only what a live registration's key covers, and whoever
//! registered that memory answers for it.

use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::abi::{
    self, ibv_ece, ibv_qp, ibv_qp_attr, ibv_qp_cap, ibv_qp_init_attr, ibv_recv_wr, ibv_send_wr,
    ibv_sge, ibv_wc,
};
use super::device::Device;
use super::errors::{done, made, string};
use super::ionic::PairUse;

const NO_DATA_PATH: &str = "the device's provider lacks a data path; install a newer rdma-core";

pub struct Completion(pub ibv_wc);

impl Completion {
    pub fn immediate(&self) -> u32 {
        // SAFETY: every member of the union is a 32-bit integer.
        u32::from_be(unsafe { self.0.__bindgen_anon_1.imm_data })
    }
}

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

    pub fn poll(&self) -> Result<Option<Completion>, String> {
        let poll = self.device.operations().poll_cq.ok_or(NO_DATA_PATH)?;
        let mut completion = ibv_wc::default();
        // SAFETY: the queue is live, and there is room for one completion.
        match unsafe { poll(self.queue.as_ptr(), 1, &mut completion) } {
            0 => Ok(None),
            1.. => Ok(Some(Completion(completion))),
            code => Err(format!("ibv_poll_cq failed with {code}")),
        }
    }

    pub fn explain(&self, Completion(completion): &Completion) -> String {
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

/// A request for the send queue.
#[derive(Default)]
pub struct Work {
    pub id: u64,
    pub opcode: u32,
    pub local: ibv_sge,
    pub immediate: u32,
    pub remote_address: u64,
    pub remote_key: u32,
}

impl Work {
    /// The request points into `self`.
    fn request(&mut self, send_flags: u32) -> ibv_send_wr {
        let mut request = ibv_send_wr {
            wr_id: self.id,
            sg_list: &raw mut self.local,
            // To some devices an entry of no bytes means 2 GiB.
            num_sge: (self.local.length > 0).into(),
            opcode: self.opcode,
            send_flags,
            ..ibv_send_wr::default()
        };
        request.__bindgen_anon_1.imm_data = self.immediate.to_be();
        request.wr.rdma.remote_addr = self.remote_address;
        request.wr.rdma.rkey = self.remote_key;
        request
    }
}

/// Enhanced connection establishment: a vendor's features that both ends must have, such as
/// adaptive routing on RoCE.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct EceOptions {
    pub vendor: u32,
    pub options: u32,
}

pub struct QueuePair {
    completions: Arc<CompletionQueue>,
    pair: NonNull<ibv_qp>,
    pub number: u32,
}

// SAFETY: a queue pair belongs to no thread.
unsafe impl Send for QueuePair {}

impl QueuePair {
    pub fn new(
        queue: &Arc<CompletionQueue>,
        purpose: PairUse,
        sends: usize,
        receives: usize,
    ) -> Result<Self, String> {
        let mut attributes = ibv_qp_init_attr {
            qp_context: ptr::null_mut(),
            send_cq: queue.queue.as_ptr(),
            recv_cq: queue.queue.as_ptr(),
            srq: ptr::null_mut(),
            cap: ibv_qp_cap {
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
        let pair = unsafe {
            let mut create = || {
                made("ibv_create_qp", (device.library.create_qp)(device.domain, &mut attributes))
            };
            match &device.pipelines {
                Some(pipelines) => pipelines.place(device.domain, purpose, create),
                None => create(),
            }
        }?;
        // SAFETY: it has just been made.
        let number = unsafe { (*pair.as_ptr()).qp_num };
        Ok(Self { completions: queue.clone(), pair, number })
    }

    /// `mask` names the attributes that count besides the state.
    pub fn modify(&self, mut attributes: ibv_qp_attr, mask: c_int) -> Result<(), String> {
        let modify = self.completions.device.library.modify_qp;
        // SAFETY: the pair is live.
        let code = unsafe { modify(self.pair.as_ptr(), &mut attributes, mask | abi::QP_STATE) };
        done("ibv_modify_qp", code)
    }

    /// `None` if the library or the device has none.
    pub fn ece(&self) -> Option<EceOptions> {
        let (query, mut ece) = (self.completions.device.library.query_ece?, ibv_ece::default());
        // SAFETY: the pair is live.
        let code = unsafe { query(self.pair.as_ptr(), &mut ece) };
        (code == 0).then_some(EceOptions { vendor: ece.vendor_id, options: ece.options })
    }

    pub fn set_ece(&self, EceOptions { vendor, options }: EceOptions) -> Result<(), String> {
        let set = self.completions.device.library.set_ece.ok_or("libibverbs lacks ibv_set_ece")?;
        let mut ece = ibv_ece { vendor_id: vendor, options, comp_mask: 0 };
        // SAFETY: the pair is live.
        done("ibv_set_ece", unsafe { set(self.pair.as_ptr(), &mut ece) })
    }

    /// Posts `work` behind `first`, which gives a completion only if it fails.
    pub fn send(&self, mut first: Option<Work>, mut work: Work) -> Result<(), String> {
        let mut request = work.request(abi::SEND_SIGNALED);
        let last = &raw mut request;
        let mut first = first.as_mut().map(|first| ibv_send_wr { next: last, ..first.request(0) });
        let list = first.as_mut().map_or(last, ptr::from_mut);
        let post = self.completions.device.operations().post_send.ok_or(NO_DATA_PATH)?;
        // SAFETY: the pair is live, and the call copies the requests.
        let code = unsafe { post(self.pair.as_ptr(), list, &mut ptr::null_mut()) };
        done("ibv_post_send", code)
    }

    pub fn receive(&self, id: u64, mut local: ibv_sge) -> Result<(), String> {
        let num_sge = (local.length > 0).into();
        let mut request =
            ibv_recv_wr { wr_id: id, next: ptr::null_mut(), sg_list: &mut local, num_sge };
        let post = self.completions.device.operations().post_recv.ok_or(NO_DATA_PATH)?;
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
