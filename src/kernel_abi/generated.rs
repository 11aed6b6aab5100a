//! Generated from kernels-hip/abi.h by `make bindings`. Do not edit.

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub type Address = u64;
#[repr(C)]
#[derive(Debug, Copy, Clone, Immutable, IntoBytes)]
pub struct Line {
    pub low: u64,
    pub high: u64,
}
pub const MAX_RANKS: usize = 16384;
pub const MAX_LINKS: usize = 64;
pub const MAX_CHANNELS: u32 = 128;
pub const SLOTS: u32 = 4;
pub const MAX_TEMPLATE_STEPS: usize = 3;
pub const MAX_SCHEDULE_STEPS: usize = 28;
pub const MAX_QUEUES: u32 = 256;
pub const ARGUMENT_BYTES: u64 = 4000;
pub const MAX_REQUESTS: usize = 16;
pub const MAX_SHORT_OPS: usize = 4;
pub const MAX_SHORT_MESSAGES: usize = 32;
pub const MAX_SHORT_RANKS: u32 = 8;
pub const MAX_CHANNEL_BLOCKS: u32 = 64;
pub const BLOCK_THREADS: u32 = 512;
#[repr(u8)]
#[derive(Debug, Copy, Clone, Hash, PartialEq, Eq, Immutable, IntoBytes)]
pub enum Shape {
    Fused = 0,
    PerPeer = 1,
    Chained = 2,
}
#[repr(u8)]
#[derive(Debug, Copy, Clone, Hash, PartialEq, Eq, Immutable, IntoBytes)]
pub enum Peers {
    Nobody = 0,
    Root = 1,
    NonRoots = 2,
    All = 3,
}
#[repr(u8)]
#[derive(Debug, Copy, Clone, Hash, PartialEq, Eq, Immutable, IntoBytes)]
pub enum Place {
    Nowhere = 0,
    Flat = 1,
    Part = 2,
    Zeros = 3,
    Scratch = 4,
}
#[repr(C)]
#[derive(Debug, Copy, Clone, PartialEq, Eq, Immutable, IntoBytes)]
pub struct TemplateStep {
    pub shape: Shape,
    pub stage: u8,
    pub from: Peers,
    pub to: Peers,
    pub input: Place,
    pub output: Place,
}
#[repr(u8)]
#[derive(Debug, Copy, Clone, Hash, PartialEq, Eq, Immutable, IntoBytes)]
pub enum ReducePhase {
    Move = 0,
    Merge = 1,
    Finish = 2,
}
#[repr(C)]
#[derive(Debug, Copy, Clone, Default, Immutable, IntoBytes)]
pub struct ScratchRing {
    pub unit: u16,
    pub entries: u16,
}
#[repr(C)]
#[derive(Debug, Copy, Clone, PartialEq, Eq, Immutable, IntoBytes)]
pub struct Pieces {
    pub start: u32,
    pub bytes: u32,
    pub end: u32,
}
#[repr(u8)]
#[derive(Debug, Copy, Clone, Hash, PartialEq, Eq, Immutable, IntoBytes)]
pub enum PieceBy {
    Nothing = 0,
    Round = 1,
    LinkIndex = 2,
}
#[repr(C)]
#[derive(Debug, Copy, Clone, Immutable, IntoBytes)]
pub struct ScheduleStep {
    pub from: u64,
    pub to: u64,
    pub input: Address,
    pub output: Address,
    pub first_byte: u64,
    pub total_bytes: u64,
    pub pieces: Pieces,
    pub input_ring: ScratchRing,
    pub output_ring: ScratchRing,
    pub position: u16,
    pub spacing: u16,
    pub first_round: u16,
    pub end_round: u16,
    pub period: u16,
    pub stage: u16,
    pub shape: Shape,
    pub phase: ReducePhase,
    pub input_place: Place,
    pub output_place: Place,
    pub piece_by: PieceBy,
    pub own_position: u8,
    pub input_is_merged: bool,
    pub first_is_last: bool,
}
#[repr(C)]
#[derive(Debug, Copy, Clone, Default, Immutable, IntoBytes)]
pub struct RemoteEnd {
    pub control: Address,
    pub slots: Address,
    pub slot_bytes: u32,
    pub rank: u16,
    pub sending: u16,
}
#[repr(C)]
#[derive(Debug, Copy, Clone, Immutable, IntoBytes)]
pub struct ScheduleHeader {
    pub order: Address,
    pub merged_operand: u64,
    pub scratch: Address,
    pub scratch_bytes: u32,
    pub parts: u16,
    pub rotation: u16,
    pub rounds: u16,
    pub last_stage: u16,
    pub interleave_shift: u8,
    pub widening: u8,
    pub variants: u8,
    pub step_count: u8,
    pub remote_links: u32,
    pub rail_hosts: u16,
    pub own_host: u16,
}
#[repr(u8)]
#[derive(Debug, Copy, Clone, Hash, PartialEq, Eq, Serialize, Deserialize, Immutable, IntoBytes)]
pub enum Protocol {
    Ll = 0,
    Simple = 1,
}
#[repr(u8)]
#[derive(Debug, Copy, Clone, Hash, PartialEq, Eq, Immutable, IntoBytes)]
pub enum Format {
    Int8 = 0,
    Int32 = 1,
    Int64 = 2,
    F16 = 3,
    Bf16 = 4,
    F32 = 5,
    F64 = 6,
    E4m3 = 7,
    E5m2 = 8,
}
#[repr(u8)]
#[derive(Debug, Copy, Clone, Hash, PartialEq, Eq, Immutable, IntoBytes)]
pub enum RedOp {
    Copy = 0,
    Sum = 1,
    Product = 2,
    Least = 3,
}
#[repr(u8)]
#[derive(Debug, Copy, Clone, Hash, PartialEq, Eq, Immutable, IntoBytes)]
pub enum Operand {
    Common = 0,
    OwnValue = 1,
    OwnPointer = 2,
}
#[repr(C)]
#[derive(Debug, Copy, Clone, Immutable, IntoBytes)]
pub struct Reduction {
    pub format: Format,
    pub op: RedOp,
    pub operand: Operand,
    pub unused: u8,
    pub divisor: i16,
}
#[repr(u8)]
#[derive(Debug, Copy, Clone, Hash, PartialEq, Eq, Immutable, IntoBytes)]
pub enum Access {
    Staged = 0,
    Unregistered = 1,
    Registered = 2,
    Direct = 3,
}
#[repr(C)]
#[derive(Debug, Copy, Clone, Immutable, IntoBytes)]
pub struct View {
    pub input: Address,
    pub output: Address,
}
#[repr(C)]
#[derive(Debug, Copy, Clone, Immutable, IntoBytes)]
pub struct CollectiveOp {
    pub input: Address,
    pub output: Address,
    pub part_bytes: u64,
    pub stride: u64,
    pub total_bytes: u64,
    pub operand: u64,
    pub signature: u64,
    pub chunk_bytes: u32,
    pub appendix: u32,
    pub reduction: Reduction,
    pub protocol: Protocol,
    pub channels: u8,
    pub root: u8,
    pub step_count: u8,
    pub steps: [TemplateStep; 3],
    pub lag: u8,
    pub access: Access,
    pub unused: [u8; 2],
}
#[repr(C)]
#[derive(Debug, Copy, Clone, Default, Immutable, IntoBytes)]
pub struct P2pOp {
    pub source: Address,
    pub target: Address,
    pub bytes: u64,
    pub signature: u64,
    pub chunk_bytes: u32,
    pub port: u16,
    pub first_channel: u8,
    pub channels: u8,
}
#[repr(C)]
#[derive(Debug, Copy, Clone, Immutable, IntoBytes)]
pub struct PooledOp {
    pub buffer: Address,
    pub bytes: u64,
    pub signature: u64,
    pub control: Address,
    pub rank: u16,
    pub sending: u8,
    pub is_registered: bool,
    pub unused: u32,
}
#[repr(C)]
#[derive(Debug, Copy, Clone, Immutable, IntoBytes)]
pub struct PoolSlot {
    pub address: Address,
    pub offset: u32,
    pub first_op: u32,
    pub end_op: u32,
    pub turn: u16,
    pub turns: u16,
}
#[repr(C)]
#[derive(Debug, Copy, Clone, Immutable, IntoBytes)]
pub struct ChunkRequest {
    pub state: u64,
    pub place: Address,
}
pub const ASKED: u64 = 4294967296;
pub const IN_BUFFER: u64 = 8589934592;
pub const WRAPS: u64 = 17179869184;
pub const DECLINED: u64 = 34359738368;
pub const COUNTS_BYTES: u64 = 63050394783186944;
pub const TYPE_BITS: u64 = 1080863910568919040;
pub const WITH_LL: u32 = 1;
pub const WITH_SIMPLE: u32 = 2;
pub const WITH_DIRECT: u32 = 4;
pub const WITH_P2P: u32 = 8;
pub const WITH_ANY_RED_OP: u32 = 16;
pub const WITH_SCHEDULE: u32 = 32;
pub const WITH_RAILS: u32 = 64;
pub const SCHEDULE_FEATURES: u32 = 34;
pub const DIRECT_FEATURES: u32 = 7;
#[repr(u32)]
#[derive(Debug, Copy, Clone, Hash, PartialEq, Eq, Immutable, IntoBytes)]
pub enum Traffic {
    Collectives = 0,
    P2p = 1,
}
#[repr(C)]
#[derive(Debug, Copy, Clone, Immutable, IntoBytes)]
pub struct Geometry {
    pub rank: u32,
    pub ranks: u32,
    pub channels: u32,
    pub ll_buffer_payload: u32,
    pub slot_bytes: [u32; 2],
    pub p2p_channels: u32,
}
#[repr(C)]
#[derive(Debug, Copy, Clone, Immutable, IntoBytes)]
pub struct Task {
    pub device_comm: Address,
    pub geometry: Geometry,
    pub traffic: Traffic,
    pub offset: u32,
    pub count: u32,
    pub blocks: u32,
    pub remote_ports: u16,
    pub counts_launch: u8,
    pub blocks_a_channel: u8,
    pub pool_slots: u32,
    pub is_short_direct: u8,
    pub waiting_blocks: u8,
    pub unused: [u8; 2],
    pub launch: u64,
}
#[repr(C)]
#[derive(Debug, Copy, Clone, Immutable, IntoBytes)]
pub struct WorkListArguments {
    pub spilled: Address,
    pub inline_words: [u64; 500],
}
pub const SHORT_LOADS: u32 = 8;
pub const VOTE_ONE_STEP: u32 = 1;
pub const VOTE_TWO_STEPS: u32 = 2;
pub const VOTE_BITS: u32 = 15;
#[repr(u8)]
#[derive(Debug, Copy, Clone, Hash, PartialEq, Eq, Immutable, IntoBytes)]
pub enum ShortWork {
    AddUp = 0,
    CopyRoot = 1,
    Collect = 2,
}
#[repr(C)]
#[derive(Debug, Copy, Clone, Immutable, IntoBytes)]
pub struct ShortDirectPlan {
    pub bytes: u32,
    pub chunk_bytes: u32,
    pub part_bytes: u32,
    pub part_chunk_bytes: u32,
    pub source_at: u32,
    pub work: ShortWork,
    pub from: u8,
    pub parts_from: u8,
    pub votes: u8,
    pub is_in_place: bool,
    pub is_relayed: bool,
    pub unused: [u8; 6],
}
#[repr(C)]
#[derive(Debug, Copy, Clone, Immutable, IntoBytes)]
pub struct ShortDirectArguments {
    pub spilled: Address,
    pub task: Task,
    pub plan: ShortDirectPlan,
    pub views: [View; 8],
    pub op: CollectiveOp,
}
#[repr(u8)]
#[derive(Debug, Copy, Clone, Hash, PartialEq, Eq, Default, Immutable, IntoBytes)]
pub enum Shortcut {
    #[default]
    None = 0,
    AllReduce = 1,
    Pattern = 2,
}
#[repr(C)]
#[derive(Debug, Copy, Clone, Default, Immutable, IntoBytes)]
pub struct Pattern {
    pub shortcut: Shortcut,
    pub to: u8,
    pub from: u8,
    pub unused: [u8; 5],
    pub input_stride: u64,
    pub output_stride: u64,
}
#[repr(C)]
#[derive(Debug, Copy, Clone, Immutable, IntoBytes)]
pub struct SingleArguments {
    pub task: Task,
    pub pattern: Pattern,
    pub collective: CollectiveOp,
    pub p2p_ops: [P2pOp; 4],
}
#[repr(C)]
#[derive(Debug, Copy, Clone, Immutable, IntoBytes)]
pub struct ShortRemoteCall {
    pub tasks: [Task; 2],
    pub signature: u64,
    pub operand: u64,
    pub reduction: Reduction,
    pub own_position: u8,
    pub sends: u8,
    pub count: u64,
}
#[repr(C)]
#[derive(Debug, Copy, Clone, Immutable, IntoBytes)]
pub struct ShortRemoteArguments {
    pub call: ShortRemoteCall,
    pub messages: [P2pOp; 33],
    pub ends: [RemoteEnd; 32],
}
#[repr(C)]
#[derive(Debug, Copy, Clone, Immutable, IntoBytes)]
pub struct CopyArguments {
    pub signature: u64,
    pub place: u64,
    pub spill: Address,
    pub words: u32,
    pub is_end: bool,
    pub waits: bool,
    pub unused: u16,
    pub states: [Address; 64],
    pub task: Task,
    pub list: [u64; 64],
}
#[repr(C)]
#[derive(Debug, Copy, Clone, Default, FromBytes, Immutable, IntoBytes)]
pub struct OneSidedOp {
    pub source: Address,
    pub target: Address,
    pub bytes: u64,
    pub signal: Address,
    pub count: Address,
    pub mark: Address,
    pub gone: Address,
    pub source_window: u32,
    pub target_window: u32,
    pub slot: u32,
    pub signals: u32,
    pub rank: u16,
    pub peer: u16,
    pub first_block: u32,
}
pub const MAX_ONE_SIDED_OPS: u32 = 32;
pub const ONE_SIDED: u64 = 576460752303423488;
pub const BY_PROXY: u64 = 288230376151711744;
pub const WAITS_FOR_SIGNALS: u64 = 144115188075855872;
pub const HAS_WRITTEN: u64 = 1;
pub const WRITING: u64 = 2;
#[repr(C)]
#[derive(Debug, Copy, Clone, Immutable, IntoBytes)]
pub struct ProxyCopy {
    pub source: Address,
    pub target: Address,
    pub bytes: u64,
}
#[repr(C)]
#[derive(Debug, Copy, Clone, Immutable, IntoBytes)]
pub struct OneSidedPage {
    pub posted: u64,
    pub ended: u64,
    pub is_serving: u64,
    pub is_copying: u64,
    pub copies_made: u64,
    pub unused: [u64; 11],
    pub copies_asked: u64,
    pub copy: ProxyCopy,
    pub also_unused: [u64; 12],
    pub requests: [OneSidedOp; 32],
}
#[repr(C)]
#[derive(Debug, Copy, Clone, Immutable, IntoBytes)]
pub struct OneSidedState {
    pub verdict: u64,
    pub blocks_ended: u64,
    pub copy_lock: u64,
    pub copies_made: u64,
    pub seen_at: [u64; 64],
}
#[repr(C)]
#[derive(Debug, Copy, Clone, Immutable, IntoBytes)]
pub struct OneSidedArguments {
    pub device_comm: Address,
    pub state: Address,
    pub status: Address,
    pub page: Address,
    pub left: Address,
    pub number: u64,
    pub ticks_a_millisecond: u64,
    pub geometry: Geometry,
    pub blocks: u32,
    pub piece_bytes: u32,
    pub serves: u16,
    pub waits: u16,
    pub direct_puts: u32,
    pub proxied_puts: u32,
    pub ops: [OneSidedOp; 32],
}
#[repr(C)]
#[derive(Debug, Copy, Clone, Immutable, IntoBytes)]
pub struct StoreArguments {
    pub target: Address,
    pub count: u64,
    pub words: [u64; 500],
}
#[repr(C)]
#[derive(Debug, Copy, Clone, Immutable, IntoBytes)]
pub struct AddArguments {
    pub sum: Address,
    pub addend: Address,
    pub bytes: u64,
    pub one: u64,
    pub format: Format,
    pub unused: [u8; 3],
    pub blocks: u32,
}
#[repr(C)]
#[derive(Debug, Copy, Clone, Default, Immutable, IntoBytes)]
pub struct ProbeLink {
    pub inbox: Address,
    pub outbox: Address,
    pub incoming_word: u64,
    pub outgoing_word: u64,
    pub patience: u32,
    pub attempt: u32,
}
#[repr(u32)]
#[derive(Debug, Copy, Clone, Hash, PartialEq, Eq, Immutable, IntoBytes)]
pub enum ProbeStage {
    Silent = 0,
    Hello = 1,
    Answer = 2,
    Leaving = 3,
}
#[repr(C)]
#[derive(Debug, Copy, Clone, Default, FromBytes, Immutable, IntoBytes)]
pub struct ProbeResult {
    pub word: u64,
    pub received: u32,
    pub sent: u32,
}
#[repr(C)]
#[derive(Debug, Copy, Clone, Immutable, IntoBytes)]
pub struct ProbeArguments {
    pub results: Address,
    pub count: u32,
    pub unused: u32,
    pub links: [ProbeLink; 64],
}
#[repr(C)]
#[derive(Debug, Copy, Clone, Default, Immutable, IntoBytes)]
pub struct Link {
    pub inbox: Address,
    pub outbox: Address,
    pub flush: Address,
}
pub const CONTROL_BYTES: u64 = 256;
pub const POSTED_AT: u64 = 0;
pub const HEADERS_AT: u64 = 16;
pub const FREED_AT: u64 = 128;
pub const BROKEN_AT: u64 = 136;
pub const WITHDRAWN_AT: u64 = 144;
pub const EXPOSED_AT: u64 = 152;
pub const LATEST_LAUNCH_AT: u64 = 160;
pub const HOST_WORD_AT: u64 = 192;
pub const REMOTE_HEADER_BYTES: u64 = 128;
pub const LL_BUFFER_HEADER_BYTES: u64 = 128;
pub const CALL_KINDS: usize = 16;
pub const LOCAL_P2P_TOTALS: usize = 14;
pub const REMOTE_P2P_TOTALS: usize = 15;
#[repr(C)]
#[derive(Debug, Copy, Clone, Immutable, IntoBytes)]
pub struct DeviceComm {
    pub status: Address,
    pub halted: u64,
    pub links: [Link; 64],
}
#[repr(C)]
pub struct CallCounts {
    pub direct_calls: u64,
    pub p2p_begun: u64,
    pub collectives_begun: [u64; 128],
    pub arrivals: [u64; 128],
    pub reports_ends: u64,
    pub blocks_ended: [u64; 4],
    pub staying_blocks: u64,
    pub blocks_told: u64,
    pub copied_calls: u64,
    pub ended: [u64; 2],
    pub totals: [Line; 16],
}
#[repr(u64)]
#[derive(Debug, Copy, Clone, Hash, PartialEq, Eq, Immutable, IntoBytes)]
pub enum FaultKind {
    NoFault = 0,
    PeerGone = 1,
    Mismatch = 2,
    Suspended = 3,
    Damaged = 4,
    OutOfStep = 5,
}
pub const RECENT_CALLS: usize = 512;
pub const P2P_LAUNCH: u64 = 1;
pub const HAS_SENDS: u64 = 2;
pub const HAS_RECEIVES: u64 = 4;
pub const P2P_BYTES_SHIFT: u32 = 3;
#[repr(C)]
#[derive(Debug, Copy, Clone, Immutable, IntoBytes)]
pub struct CallEntry {
    pub call: Line,
    pub times: Line,
}
#[repr(C)]
#[derive(Debug, Copy, Clone, Immutable, IntoBytes)]
pub struct CopyClaim {
    pub tag: u64,
    pub signature: u64,
    pub place: u64,
}
pub const GATES_IN_WORD: u32 = 4;
#[repr(C)]
#[derive(Debug, Copy, Clone, Immutable, IntoBytes)]
pub struct GateWord {
    pub ready: [u8; 4],
    pub done: [u8; 4],
}
#[repr(C)]
#[derive(Debug, Copy, Clone, Immutable, IntoBytes)]
pub struct CopyState {
    pub current: u64,
    pub withdrawn: u64,
    pub culprit: u64,
    pub missed: u64,
    pub copied: u64,
    pub unused: u64,
    pub claims: [CopyClaim; 2],
    pub gates: [GateWord; 16],
}
#[repr(C)]
#[derive(Debug, Copy, Clone, Immutable, IntoBytes)]
pub struct Status {
    pub stop: u64,
    pub gone: u64,
    pub fault: u64,
    pub fault_peer: u64,
    pub our_signature: u64,
    pub their_signature: u64,
    pub begun: [u64; 2],
    pub waits: [Line; 2],
    pub direct_calls: u64,
    pub progress: [u64; 2],
    pub ended: [u64; 2],
    pub unused: [u64; 7],
    pub totals: [Line; 16],
    pub recent: [CallEntry; 1024],
    pub waited: [u64; 1024],
    pub copies: CopyState,
}
