//! The part of libibverbs' binary interface that we use. A test compares it with `verbs.h`.

use std::ffi::{c_int, c_void};

pub const ACCESS_LOCAL_WRITE: u32 = 1;
pub const ACCESS_REMOTE_WRITE: u32 = 1 << 1;
pub const ACCESS_REMOTE_READ: u32 = 1 << 2;
pub const ACCESS_RELAXED_ORDERING: u32 = 1 << 20;

pub const EVENT_DEVICE_FATAL: u32 = 8;
pub const EVENT_PORT_ACTIVE: u32 = 9;
pub const EVENT_PORT_ERR: u32 = 10;
pub const EVENT_LID_CHANGE: u32 = 11;
pub const EVENT_GID_CHANGE: u32 = 18;

pub const FORK_UNNEEDED: u32 = 2;
pub const PORT_ACTIVE: u32 = 4;
pub const QPF_GRH_REQUIRED: u8 = 1;
pub const QPT_RC: u32 = 2;

pub const QPS_INIT: u32 = 1;
pub const QPS_RTR: u32 = 2;
pub const QPS_RTS: u32 = 3;
pub const QPS_ERR: u32 = 6;

pub const QP_STATE: c_int = 1;
pub const QP_ACCESS_FLAGS: c_int = 1 << 3;
pub const QP_PKEY_INDEX: c_int = 1 << 4;
pub const QP_PORT: c_int = 1 << 5;
pub const QP_AV: c_int = 1 << 7;
pub const QP_PATH_MTU: c_int = 1 << 8;
pub const QP_TIMEOUT: c_int = 1 << 9;
pub const QP_RETRY_CNT: c_int = 1 << 10;
pub const QP_RNR_RETRY: c_int = 1 << 11;
pub const QP_RQ_PSN: c_int = 1 << 12;
pub const QP_MAX_QP_RD_ATOMIC: c_int = 1 << 13;
pub const QP_MIN_RNR_TIMER: c_int = 1 << 15;
pub const QP_SQ_PSN: c_int = 1 << 16;
pub const QP_MAX_DEST_RD_ATOMIC: c_int = 1 << 17;
pub const QP_DEST_QPN: c_int = 1 << 20;

pub const WR_RDMA_WRITE_WITH_IMM: u32 = 1;
pub const WR_SEND: u32 = 2;
pub const WR_RDMA_READ: u32 = 4;
pub const SEND_SIGNALED: u32 = 1 << 1;

pub const WC_SUCCESS: u32 = 0;
pub const WC_RECV_RDMA_WITH_IMM: u32 = 129;

/// The beginning of `ibv_context`. The data path is inline in the header, and calls through here.
#[repr(C)]
pub struct Context {
    device: *mut c_void,
    before_poll: [usize; 11],
    pub poll_cq: unsafe extern "C" fn(*mut c_void, c_int, *mut Wc) -> c_int,
    before_post: [usize; 13],
    pub post_send: unsafe extern "C" fn(*mut Qp, *mut SendWr, *mut *mut SendWr) -> c_int,
    pub post_recv: unsafe extern "C" fn(*mut Qp, *mut RecvWr, *mut *mut RecvWr) -> c_int,
    after_post: [usize; 5],
    cmd_fd: c_int,
    pub async_fd: c_int,
}

/// The beginning of `ibv_qp`.
#[repr(C)]
pub struct Qp {
    owners: [usize; 6],
    handle: u32,
    pub qp_num: u32,
}

#[repr(C)]
pub struct Mr {
    place: [usize; 4],
    handle: u32,
    pub lkey: u32,
    pub rkey: u32,
}

#[repr(C)]
#[derive(Default)]
pub struct PortAttr {
    pub state: u32,
    max_mtu: u32,
    pub active_mtu: u32,
    capabilities: [u32; 2],
    pub max_msg_sz: u32,
    counters: [u32; 2],
    pkey_tbl_len: u16,
    pub lid: u16,
    link: [u8; 11],
    pub flags: u8,
    /// Later versions add fields.
    later: [u32; 4],
}

#[repr(C, align(8))]
#[derive(Default)]
pub struct AsyncEvent {
    /// For a port's event. Others keep a pointer here.
    pub port_num: c_int,
    rest_of_element: u32,
    pub event_type: u32,
}

#[repr(C)]
#[derive(Default)]
pub struct QpCap {
    pub max_send_wr: u32,
    pub max_recv_wr: u32,
    pub max_send_sge: u32,
    pub max_recv_sge: u32,
    pub max_inline_data: u32,
}

#[repr(C)]
pub struct QpInitAttr {
    pub qp_context: usize,
    pub send_cq: *mut c_void,
    pub recv_cq: *mut c_void,
    pub srq: usize,
    pub cap: QpCap,
    pub qp_type: u32,
    pub sq_sig_all: c_int,
}

#[repr(C, align(8))]
#[derive(Default)]
pub struct GlobalRoute {
    pub dgid: [u8; 16],
    pub flow_label: u32,
    pub sgid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
}

#[repr(C)]
#[derive(Default)]
pub struct AhAttr {
    pub grh: GlobalRoute,
    pub dlid: u16,
    pub sl: u8,
    pub src_path_bits: u8,
    pub static_rate: u8,
    pub is_global: u8,
    pub port_num: u8,
}

#[repr(C)]
#[derive(Default)]
pub struct QpAttr {
    pub qp_state: u32,
    pub cur_qp_state: u32,
    pub path_mtu: u32,
    pub path_mig_state: u32,
    pub qkey: u32,
    pub rq_psn: u32,
    pub sq_psn: u32,
    pub dest_qp_num: u32,
    pub qp_access_flags: u32,
    pub cap: QpCap,
    pub ah_attr: AhAttr,
    pub alt_ah_attr: AhAttr,
    pub pkey_index: u16,
    pub alt_pkey_index: u16,
    pub en_sqd_async_notify: u8,
    pub sq_draining: u8,
    pub max_rd_atomic: u8,
    pub max_dest_rd_atomic: u8,
    pub min_rnr_timer: u8,
    pub port_num: u8,
    pub timeout: u8,
    pub retry_cnt: u8,
    pub rnr_retry: u8,
    pub alt_port_num: u8,
    pub alt_timeout: u8,
    pub rate_limit: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Sge {
    pub addr: u64,
    pub length: u32,
    pub lkey: u32,
}

#[repr(C)]
pub struct SendWr {
    pub wr_id: u64,
    pub next: usize,
    pub sg_list: *const Sge,
    pub num_sge: c_int,
    pub opcode: u32,
    pub send_flags: u32,
    /// Big-endian.
    pub imm_data: u32,
    pub remote_addr: u64,
    pub rkey: u32,
    pub other_kinds: [u32; 19],
}

#[repr(C)]
pub struct RecvWr {
    pub wr_id: u64,
    pub next: usize,
    pub sg_list: *const Sge,
    pub num_sge: c_int,
}

#[repr(C)]
#[derive(Default)]
pub struct Wc {
    pub wr_id: u64,
    pub status: u32,
    pub opcode: u32,
    pub vendor_err: u32,
    pub byte_len: u32,
    /// Big-endian.
    pub imm_data: u32,
    source: [u32; 5],
}
