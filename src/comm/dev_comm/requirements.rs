//! What a caller asks of a device communicator, and where each part of that goes.

use crate::error::{Error, Result};

/// Kernels name a buffer by its offset in this unit.
const HANDLE_UNIT: u64 = 128;
/// Windows start on such a boundary, so no buffer can have a wider one.
const WIDEST_ALIGNMENT: u64 = 4096;
/// A descriptor has 24 bits for a signal and 23 for a counter. The highest number stays invalid.
const MOST_SIGNALS: u64 = (1 << 24) - 1;
const MOST_COUNTERS: u64 = (1 << 23) - 1;
const MOST_CONTEXTS: u32 = 1 << 12;
const DEFAULT_DEPTH: u32 = 128;
const MOST_DEPTH: u32 = 4096;

/// A zeroed buffer on every rank, and signals and counters in every GIN context.
#[derive(Clone, Copy, Default)]
pub struct Resource {
    pub bytes: u64,
    pub alignment: u64,
    pub signals: u32,
    pub counters: u32,
}

impl Resource {
    /// Each barrier has three 32-bit words, and one for each rank.
    pub fn lsa_barriers(count: u32, ranks: u32) -> Self {
        let bytes = (u64::from(count) * (3 + u64::from(ranks))).saturating_mul(4);
        Self { bytes, alignment: 4, ..Self::default() }
    }

    /// Each barrier has a signal for each rank, and from NCCL 2.32.6 at least two.
    pub fn gin_barriers(count: u32, ranks: u32) -> Self {
        let signals = count.saturating_mul(ranks.max(2)).min(i32::MAX as u32);
        Self { signals, ..Self::default() }
    }

    /// Each block has a 16-byte line for its epoch, and two for each slot.
    pub fn ll_all_to_all(blocks: u32, slots: u32) -> Self {
        let bytes = (u64::from(blocks) * (1 + 2 * u64::from(slots))).saturating_mul(16);
        Self { bytes, alignment: 16, ..Self::default() }
    }
}

/// How a release's kernels talk to the proxy.
#[derive(Clone, Copy)]
pub struct GinFormat {
    /// As descriptors state it.
    pub number: u64,
    /// `sizeof(ncclGinProxyGpuCtx_t)`.
    pub context_bytes: usize,
}

#[derive(Clone, Copy)]
pub struct GinRequest {
    pub format: GinFormat,
    /// Between the ranks that are connected. `None` is the rail's.
    pub stride: Option<u32>,
    /// For both, 0 leaves the choice to the library.
    pub contexts: u32,
    pub depth: u32,
}

pub struct Requirements {
    pub resources: Vec<Resource>,
    pub lsa_barriers: u32,
    pub rail_barriers: u32,
    pub world_barriers: u32,
    /// Those of `ncclBarrierSession`, which has an LSA and a GIN part.
    pub hybrid_barriers: u32,
    pub signals: u32,
    pub counters: u32,
    pub gin: Option<GinRequest>,
    /// Whether the caller's kernels find a peer's buffer only by a fixed stride.
    pub needs_stride: bool,
}

impl Requirements {
    pub fn uses_gin(&self) -> bool {
        let own = [self.rail_barriers, self.world_barriers, self.hybrid_barriers];
        let listed = self.resources.iter().flat_map(|it| [it.signals, it.counters]);
        own.into_iter().chain([self.signals, self.counters]).chain(listed).any(|count| count > 0)
    }
}

#[derive(Clone, Copy)]
pub struct ResourcePlace {
    /// The buffer's handle.
    pub buffer: u32,
    pub first_signal: u32,
    pub first_counter: u32,
}

/// The size of a device communicator's GIN.
#[derive(Clone, Copy)]
pub struct GinShape {
    pub format: GinFormat,
    pub stride: u32,
    pub is_railed: bool,
    pub contexts: u32,
    /// Each context has a queue for each connected rank, of `depth` slots.
    pub peers: u32,
    pub depth: u32,
    /// In each context.
    pub signals: u32,
    pub counters: u32,
}

/// The same on every rank.
pub struct ResourcePlan {
    /// The caller's, in its order.
    pub resources: Vec<ResourcePlace>,
    /// Each is a buffer's handle and a count.
    pub lsa_barrier: [u32; 2],
    pub hybrid_lsa_barrier: [u32; 2],
    /// The first signals of the rail's, the world's, and the hybrid barrier's two kinds.
    pub gin_barriers: [u32; 4],
    pub buffer_bytes: u64,
    pub gin: Option<GinShape>,
}

impl ResourcePlan {
    pub fn new(asked: &Requirements, ranks: u32, lsa_size: u32) -> Result<Self> {
        let stride = asked.gin.and_then(|gin| gin.stride).unwrap_or(lsa_size);
        if stride == 0 || !lsa_size.is_multiple_of(stride) {
            return Err(Error::argument(format!(
                "ginCustomStride is {stride}; use a divisor of the LSA team's size, {lsa_size}"
            )));
        }
        let is_railed = asked.gin.is_some_and(|gin| gin.stride.is_none());
        if asked.world_barriers > 0 && (is_railed || stride != 1) {
            return Err(Error::argument(
                "a GIN barrier of the world needs every rank; use NCCL_GIN_CONNECTION_FULL",
            ));
        }
        let (mut bytes, mut signals, mut counters) =
            (0u64, u64::from(asked.signals), u64::from(asked.counters));
        let mut place = |resource: &Resource| {
            let alignment = resource.alignment.max(HANDLE_UNIT);
            if !WIDEST_ALIGNMENT.is_multiple_of(alignment) {
                return Err(Error::argument(format!(
                    "bufferAlign is {alignment}; use a power of two up to {WIDEST_ALIGNMENT}"
                )));
            }
            let start = bytes.next_multiple_of(alignment);
            let (first_signal, first_counter) = (signals as u32, counters as u32);
            bytes = start.saturating_add(resource.bytes);
            signals += u64::from(resource.signals);
            counters += u64::from(resource.counters);
            if bytes / HANDLE_UNIT >= u32::MAX.into()
                || signals > MOST_SIGNALS
                || counters > MOST_COUNTERS
            {
                return Err(Error::argument(format!(
                    "the requirements come to {bytes} bytes, {signals} signals and {counters} \
                     counters; stay within 512 GiB, {MOST_SIGNALS} and {MOST_COUNTERS}"
                )));
            }
            Ok(ResourcePlace { buffer: (start / HANDLE_UNIT) as u32, first_signal, first_counter })
        };
        let resources = asked.resources.iter().map(&mut place).collect::<Result<_>>()?;
        let mut lsa =
            |count| place(&Resource::lsa_barriers(count, lsa_size)).map(|it| [it.buffer, count]);
        let (lsa_barrier, hybrid_lsa_barrier) =
            (lsa(asked.lsa_barriers)?, lsa(asked.hybrid_barriers)?);
        let mut gin = |count, stride| {
            place(&Resource::gin_barriers(count, ranks / stride)).map(|it| it.first_signal)
        };
        let gin_barriers = [
            gin(asked.rail_barriers, lsa_size)?,
            gin(asked.world_barriers, 1)?,
            gin(asked.hybrid_barriers, lsa_size)?,
            gin(asked.hybrid_barriers, stride)?,
        ];
        let gin = asked.gin.map(|GinRequest { format, contexts, depth, .. }| GinShape {
            format,
            stride,
            is_railed,
            contexts: contexts.max(1),
            peers: ranks / stride,
            // Kernels wait for room, so any depth is right.
            depth: if depth == 0 {
                DEFAULT_DEPTH
            } else {
                depth.min(MOST_DEPTH).next_power_of_two()
            },
            signals: signals as u32,
            counters: counters as u32,
        });
        if let Some(GinShape { contexts, .. }) = gin.filter(|it| it.contexts > MOST_CONTEXTS) {
            return Err(Error::argument(format!(
                "ginContextCount is {contexts}; use at most {MOST_CONTEXTS}"
            )));
        }
        let buffer_bytes = bytes.next_multiple_of(HANDLE_UNIT);
        Ok(Self { resources, lsa_barrier, hybrid_lsa_barrier, gin_barriers, buffer_bytes, gin })
    }

    /// Names the call by all that its ranks must agree on.
    pub fn describe(&self) -> String {
        let buffers = Vec::from_iter(self.resources.iter().map(|place| place.buffer));
        let gin = self.gin.map_or("no GIN".into(), |it| {
            format!(
                "{} GIN contexts of {} signals for {} peers, with barriers from signals {:?}",
                it.contexts, it.signals, it.peers, self.gin_barriers
            )
        });
        format!(
            "a device communicator ({} LSA and {} hybrid barriers; buffers {buffers:?} in {} \
             bytes; {gin})",
            self.lsa_barrier[1], self.hybrid_lsa_barrier[1], self.buffer_bytes
        )
    }
}
