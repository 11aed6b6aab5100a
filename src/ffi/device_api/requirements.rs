//! Reads `ncclDevCommRequirements` and its lists, and makes nodes for those.

use std::ffi::c_int;
use std::ptr::NonNull;

use super::release::{OWN_HEADER, Release};
use super::teams::Team;
use crate::comm::dev_comm::{GIN_PROXY, GinRequest, Requirements, Resource};
use crate::error::{Error, Result};
use crate::ffi::config::API_MAGIC;
use crate::ffi::handles::CommHandle;
use crate::ffi::{Out, guard, guard_on};
use crate::log::ApiVersion;

/// A longer list has a loop.
const MOST_NODES: usize = 1 << 16;

/// A node of 2.28.3 ends before its GIN fields.
const SHORT_NODE_BYTES: usize = 32;
/// As a node's alignment, it says that only those bytes were filled in.
const SHORT_NODE: u64 = 0x0cc1;

/// Where a resource's numbers go.
pub struct ResourceOuts {
    pub buffer: Out<u32>,
    pub first_signal: Out<u32>,
    pub first_counter: Out<u32>,
}

pub struct CallerRequirements {
    pub release: Release,
    pub version: ApiVersion,
    pub requirements: Requirements,
    /// One for each of the resources.
    pub outs: Vec<ResourceOuts>,
}

/// A copy of a caller's struct, with zeros for the fields that it lacks.
struct Fields([u8; 136]);

impl Fields {
    /// Copies `bytes` to offset `at`.
    ///
    /// # Safety
    /// `start` must point to that many bytes.
    unsafe fn read(start: *const u8, at: usize, bytes: usize) -> Self {
        let mut fields = Self([0; 136]);
        let target = &mut fields.0[at..][..bytes];
        // SAFETY: the caller's promise.
        unsafe { start.copy_to(target.as_mut_ptr(), target.len()) };
        fields
    }

    fn flag(&self, at: usize) -> bool {
        self.0[at] != 0
    }

    fn int(&self, at: usize) -> c_int {
        c_int::from_ne_bytes(std::array::from_fn(|byte| self.0[at + byte]))
    }

    fn word(&self, at: usize) -> usize {
        usize::from_ne_bytes(std::array::from_fn(|byte| self.0[at + byte]))
    }

    fn count(&self, name: &str, at: usize) -> Result<u32> {
        count(name, self.int(at))
    }

    /// Copies the nodes of the list that starts at the field `at`.
    ///
    /// # Safety
    /// Each must have `bytes`, and start with NULL or the address of the next.
    unsafe fn list(&self, at: usize, bytes: usize) -> Result<Vec<Self>> {
        let (mut nodes, mut next) = (Vec::<Self>::new(), self.word(at));
        while next != 0 {
            // The size that a struct with a broken head has in this place is such a number.
            if next < 4096 || !next.is_multiple_of(8) || nodes.len() == MOST_NODES {
                return Err(Error::usage(
                    "a list of requirements is broken; start from \
                     NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER, and end each list with NULL",
                ));
            }
            // SAFETY: the caller's promise.
            let node = unsafe { Self::read(next as *const u8, 0, bytes) };
            next = node.word(0);
            nodes.push(node);
        }
        Ok(nodes)
    }
}

fn count(name: &str, value: c_int) -> Result<u32> {
    value.try_into().map_err(|_| Error::argument(format!("{name} is {value}; use 0 or more")))
}

/// An argument that points to an `ncclDevCommRequirements` of any release.
#[repr(transparent)]
pub struct RequirementsPtr(NonNull<u8>);

impl RequirementsPtr {
    /// The fields at the newest release's offsets. Those of 2.28 have no head, and cannot be told
    /// apart: RCCL has released only 2.28.3, and on CUDA that one is out of use.
    fn fields(&self, is_on_hip: bool) -> Result<(Release, ApiVersion, Fields)> {
        let start = self.0.as_ptr();
        // SAFETY: the type's promise, with each release's size. No release's is under 16 bytes.
        unsafe {
            let head = Fields::read(start, 0, 16);
            // The magic is odd, unlike the pointer that 2.28 has there.
            if head.int(8) as u32 != API_MAGIC && is_on_hip {
                let mut fields = Fields::read(start, 16, 24);
                fields.0.copy_within(36..40, 40);
                fields.0[36..40].fill(0);
                return Ok((Release::V2_28_3, ApiVersion(22803), fields));
            } else if head.int(8) as u32 != API_MAGIC {
                return Ok((Release::V2_28_9, ApiVersion(22809), Fields::read(start, 16, 56)));
            }
            let version = ApiVersion(head.int(12) as u32);
            let release = Release::of(version)?;
            // Each ends before the padding, unless our header's mark is there.
            let bytes = match release {
                Release::V2_29_5 => 84,
                Release::V2_30_3 | Release::V2_30_5 => 96,
                Release::V2_31_2 | Release::V2_32_3 | Release::V2_32_6 => 116,
                _ => 72,
            };
            Ok((release, version, Fields::read(start, 0, bytes.min(head.word(0)))))
        }
    }

    pub fn read(&self, is_on_hip: bool) -> Result<CallerRequirements> {
        let (mut release, mut version, fields) = self.fields(is_on_hip)?;
        let node_bytes = if release == Release::V2_28_3 { SHORT_NODE_BYTES } else { 56 };
        // SAFETY: the type's promise.
        let (mut nodes, teams) = unsafe { (fields.list(16, node_bytes)?, fields.list(24, 32)?) };
        for node in nodes.iter_mut().filter(|node| node.word(16) as u64 == SHORT_NODE) {
            node.0[16..24].fill(0);
            node.0[SHORT_NODE_BYTES..].fill(0);
        }
        if fields.flag(32) || teams.iter().any(|team| team.flag(20)) {
            return Err(Error::argument(
                "oxccl has no multimem; ask for it only where the properties have multimemSupport",
            ));
        }
        if fields.int(108) != 0 || fields.int(112) != 0 {
            return Err(Error::argument("oxccl has no CFT; leave cftCaps and cftBarrierCount 0"));
        }
        let resource = |node: &Fields| {
            Ok(Resource {
                bytes: node.word(8) as u64,
                alignment: node.word(16) as u64,
                signals: node.count("a resource's ginSignalCount", 32)?,
                counters: node.count("a resource's ginCounterCount", 36)?,
            })
        };
        let mut requirements = Requirements {
            resources: nodes.iter().map(resource).collect::<Result<_>>()?,
            hybrid_barriers: fields.count("barrierCount", 36)?,
            lsa_barriers: fields.count("lsaBarrierCount", 40)?,
            rail_barriers: fields.count("railGinBarrierCount", 44)?,
            world_barriers: fields.count("worldGinBarrierCount", 88)?,
            signals: fields.count("ginSignalCount", 64)?,
            counters: fields.count("ginCounterCount", 68)?,
            gin: None,
            needs_stride: release != Release::V2_30_3 || fields.int(92) as u32 != OWN_HEADER,
        };
        // Until then barriers did not ask for GIN, and PyTorch has rail barriers that it never uses.
        if release < Release::V2_29_5 {
            let hybrid = std::mem::take(&mut requirements.hybrid_barriers);
            requirements.lsa_barriers = requirements.lsa_barriers.max(hybrid);
            requirements.rail_barriers = 0;
        }
        if fields.flag(104) {
            version = ApiVersion::own();
            release = Release::of(version)?;
        }
        requirements.gin = read_gin(&fields, release, version, requirements.uses_gin())?;
        let out = |node: &Fields, at| Out(node.word(at) as *mut u32);
        let outs = nodes.iter().map(|node| ResourceOuts {
            buffer: out(node, 24),
            first_signal: out(node, 40),
            first_counter: out(node, 48),
        });
        Ok(CallerRequirements { release, version, requirements, outs: outs.collect() })
    }
}

fn read_gin(
    fields: &Fields,
    release: Release,
    version: ApiVersion,
    is_used: bool,
) -> Result<Option<GinRequest>> {
    let connection = if fields.flag(56) { 1 } else { fields.int(72) };
    let Some(format) = release.gin_format() else {
        if !is_used && (connection == 0 || release == Release::V2_29_5) {
            return Ok(None);
        }
        return Err(Error::usage(format!(
            "GIN needs headers from 2.30, and the program was compiled against version {version}; \
             compile it against this library's, version {}",
            ApiVersion::own()
        )));
    };
    let stride = match connection {
        0 if is_used => {
            return Err(Error::argument(
                "signals, counters and all but LSA barriers need GIN; set ginConnectionType",
            ));
        }
        0 => return Ok(None),
        // A list of peers gets them all.
        1 | 4 => Some(1),
        2 => None,
        3 => Some(fields.count("ginCustomStride", 96)?),
        _ => return Err(Error::argument(format!("ginConnectionType is {connection}; use 0 to 4"))),
    };
    if ![0, GIN_PROXY.into()].contains(&fields.int(100)) {
        return Err(Error::argument("oxccl has GIN by proxy alone; leave ginType unset"));
    }
    let (contexts, depth) =
        (fields.count("ginContextCount", 60)?, fields.count("ginQueueDepth", 80)?);
    Ok(Some(GinRequest { format, stride, contexts, depth }))
}

/// Every kind of handle: a number that the creation fills in, and a count.
type Handle = Out<[u32; 2]>;

/// An argument that is NULL, or has room for an `ncclDevResourceRequirements` of any release.
#[repr(transparent)]
struct NodeOut(Out<[u64; 7]>);

impl NodeOut {
    fn fill(self, handle: Handle, resource: Resource, count: u32) -> Result<()> {
        let (node, handle) = (self.0.required("outReq")?, handle.required("outHandle")?);
        handle.set([0, count]);
        let (Resource { bytes, alignment, signals, .. }, first) = (resource, handle.0 as u64);
        match () {
            () if signals > 0 => node.set([0, 0, 0, 0, signals.into(), first, 0]),
            () if ApiVersion::own() == ApiVersion::NCCL => {
                node.set([0, bytes, alignment, first, 0, 0, 0])
            }
            // Nothing here tells whether the caller is of RCCL 2.28.3.
            () => Out(node.0.cast()).set([0, bytes, SHORT_NODE, first]),
        }
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclLsaBarrierCreateRequirement(
    team: Team,
    barriers: c_int,
    handle: Handle,
    node: NodeOut,
) -> c_int {
    guard("ncclLsaBarrierCreateRequirement", || {
        let (barriers, ranks) = (count("nBarriers", barriers)?, count("the team", team.ranks)?);
        node.fill(handle, Resource::lsa_barriers(barriers, ranks), barriers)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclGinBarrierCreateRequirement(
    comm: CommHandle,
    team: Team,
    barriers: c_int,
    handle: Handle,
    node: NodeOut,
) -> c_int {
    guard_on("ncclGinBarrierCreateRequirement", comm, |_| {
        let (barriers, ranks) = (count("nBarriers", barriers)?, count("the team", team.ranks)?);
        node.fill(handle, Resource::gin_barriers(barriers, ranks), 0)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclLLA2ACreateRequirement(
    blocks: c_int,
    slots: c_int,
    handle: Handle,
    node: NodeOut,
) -> c_int {
    guard("ncclLLA2ACreateRequirement", || {
        let (blocks, slots) = (count("nBlocks", blocks)?, count("nSlots", slots)?);
        node.fill(handle, Resource::ll_all_to_all(blocks, slots), slots)
    })
}

/// A slot carries 8 bytes. The result is -1 if it is no count.
#[unsafe(no_mangle)]
extern "C" fn ncclLLA2ACalcSlots(elements: c_int, element_bytes: c_int) -> c_int {
    let slots = i64::from(elements) * ((i64::from(element_bytes) + 7) / 8);
    slots.try_into().ok().filter(|_| elements >= 0 && element_bytes >= 0).unwrap_or(-1)
}
