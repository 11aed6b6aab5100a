//! The ABI's versioned structs, which callers may have compiled against any header.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::RangeInclusive;
use std::ptr::NonNull;

use zerocopy::FromBytes;

use crate::comm::CommConfig;
use crate::enqueue::Extras;
use crate::error::{Error, Result};
use crate::health::SignalShape;

pub const API_MAGIC: u32 = 0xcafe_beef;
const UNSET: c_int = c_int::MIN;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Head {
    pub size: usize,
    magic: u32,
    pub version: u32,
}

/// A caller's struct, of which only the fields that both its size and its version cover exist.
pub struct Versioned {
    start: NonNull<c_void>,
    pub head: Head,
}

impl Versioned {
    /// # Safety
    /// `start` must point to a struct that has this head and is as long as the head says.
    pub unsafe fn new(start: NonNull<c_void>, magic: u32, initializer: &str) -> Result<Self> {
        // SAFETY: the caller's promise.
        let head = unsafe { start.cast::<Head>().read_unaligned() };
        if head.magic != magic {
            return Err(Error::argument(format!(
                "the struct was not initialised; set it to {initializer} first"
            )));
        }
        Ok(Self { start, head })
    }

    /// The field at `offset`, if the struct has it by its size, and by version `since`.
    pub fn get<T: FromBytes>(&self, offset: usize, since: u32) -> Option<T> {
        let exists = offset + size_of::<T>() <= self.head.size && since <= self.head.version;
        // SAFETY: the field lies within the size that `new` was promised, and any bits are a `T`.
        exists.then(|| unsafe { self.start.byte_add(offset).cast::<T>().read_unaligned() })
    }

    /// # Safety
    /// The field must be NULL or a C string.
    unsafe fn text(&self, offset: usize, since: u32) -> Option<&CStr> {
        let pointer = self.get::<usize>(offset, since).filter(|&pointer| pointer != 0)?;
        // SAFETY: the caller's promise.
        Some(unsafe { CStr::from_ptr(pointer as *const c_char) }).filter(|text| !text.is_empty())
    }

    /// An `int` that must lie in `allowed` if it is set.
    fn int(
        &self,
        name: &str,
        offset: usize,
        since: u32,
        allowed: RangeInclusive<c_int>,
    ) -> Result<Option<u32>> {
        match self.get(offset, since).filter(|&value| value != UNSET) {
            Some(value) if !allowed.contains(&value) => Err(Error::argument(format!(
                "config.{name} is {value}; use {} to {}, or leave it unset",
                allowed.start(),
                allowed.end()
            ))),
            value => Ok(value.map(|value| value as u32)),
        }
    }

    /// `CTAPolicy`, whose flag 2 asks for no blocks.
    fn zero_ctas(&self, offset: usize, since: u32) -> Result<Option<bool>> {
        Ok(self.int("CTAPolicy", offset, since, 0..=3)?.map(|flags| flags & 2 != 0))
    }

    /// `minCTAs` at `offset`, and `maxCTAs` after it.
    fn cta_bounds(&self, offset: usize, since: u32) -> Result<(Option<u32>, Option<u32>)> {
        let least = self.int("minCTAs", offset, since, 1..=c_int::MAX)?;
        let allowed = least.unwrap_or(1) as c_int..=c_int::MAX;
        Ok((least, self.int("maxCTAs", offset + 4, since, allowed)?))
    }
}

/// An argument that points to an `ncclConfig_t`.
#[repr(transparent)]
pub struct ConfigPtr(NonNull<c_void>);

/// The fields that tune what oxccl does not have: each one's name, its offset, the version that
/// brought it, and the value that asks for what oxccl does anyway.
const UNUSED_FIELDS: [(&str, usize, u32, Option<c_int>); 14] = [
    ("cgaClusterSize", 20, 21700, Some(0)),
    ("splitShare", 40, 21800, Some(0)),
    ("collnetEnable", 56, 22700, Some(0)),
    ("shrinkShare", 64, 22700, Some(0)),
    ("nvlsCTAs", 68, 22700, None),
    ("nChannelsPerNetPeer", 72, 22800, None),
    ("nvlinkCentricSched", 76, 22800, Some(0)),
    ("graphUsageMode", 80, 22900, Some(2)),
    ("maxP2pPeers", 88, 23000, None),
    ("graphStreamOrdering", 92, 23005, Some(1)),
    ("launchOrderImplicit", 96, 23100, Some(0)),
    ("rmaEagerInit", 104, 23100, Some(0)),
    ("hostCftMode", 108, 23100, None),
    ("nvlsHostMode", 112, 23200, None),
];

pub fn read(config: Option<ConfigPtr>) -> Result<Option<CommConfig>> {
    let Some(ConfigPtr(start)) = config else { return Ok(None) };
    // SAFETY: the type's promise.
    let config = unsafe { Versioned::new(start, API_MAGIC, "NCCL_CONFIG_INITIALIZER") }?;
    let blocking = config.int("blocking", 16, 21400, 0..=1)?.map(|value| value == 1);
    let (min_ctas, max_ctas) = config.cta_bounds(24, 21700)?;
    // SAFETY: the type's promise; these fields are C strings.
    let texts = unsafe { [config.text(32, 21700), config.text(48, 22700)] };
    let [net_name, label] = texts.map(|text| Some(text?.to_string_lossy().into_owned()));
    let asks = |&(_, offset, since, usual): &(_, _, _, _)| {
        config.get(offset, since).is_some_and(|value| value != UNSET && Some(value) != usual)
    };
    let mut unused: Vec<_> = UNUSED_FIELDS.into_iter().filter(asks).map(|field| field.0).collect();
    // NCCL takes -1 for unset too.
    let class = config.get::<c_int>(44, 22500).filter(|&class| class != UNSET && class != -1);
    let traffic_class = class.and_then(|class| class.try_into().ok());
    unused.extend((class.is_some() && traffic_class.is_none()).then_some("trafficClass"));
    let zero_ctas = config.zero_ctas(60, 22700)?;
    unused.extend((config.get::<c_int>(60, 22700) == Some(1)).then_some("CTAPolicy"));
    let contexts = config.int("numRmaCtx", 84, 22900, 0..=c_int::MAX)?;
    let signals = SignalShape::new(contexts, config.int("numRmaSig", 100, 23100, 0..=c_int::MAX)?)?;
    Ok(Some(CommConfig {
        signals,
        blocking,
        min_ctas,
        max_ctas,
        zero_ctas,
        label,
        net_name,
        traffic_class,
        unused,
    }))
}

/// An argument that points to an `ncclCollConfig_t`.
#[repr(transparent)]
pub struct CollConfigPtr(NonNull<c_void>);

pub fn read_for_collective(config: Option<CollConfigPtr>) -> Result<Extras> {
    let Some(CollConfigPtr(start)) = config else { return Ok(Extras::default()) };
    // SAFETY: the type's promise.
    let config = unsafe { Versioned::new(start, API_MAGIC, "NCCL_COLLCONFIG_INITIALIZER") }?;
    // SAFETY: the type's promise; this field is a C string.
    if let Some(selection) = unsafe { config.text(40, 0) }
        && config.get::<c_int>(48, 0) != Some(0)
    {
        return Err(Error::argument(format!(
            "config.algSelection is {selection:?}, and oxccl has none of NCCL's algorithms; leave \
             it unset, or set forceAlgSelection to 0"
        )));
    }
    let event = config.get::<usize>(64, 23200).filter(|&event| event != 0);
    let profiler_tag = config.get(56, 0).unwrap_or(0);
    let zero_ctas = config.zero_ctas(52, 0)?;
    Ok(Extras {
        bias: None,
        zero_ctas,
        most_blocks: config.cta_bounds(24, 0)?.1,
        event,
        profiler_tag,
    })
}
