//! Writes to a caller's `std::unordered_map<std::string, std::string>`.
//!
//! The library links no C++ runtime. The map's layout is fixed by libstdc++'s ABI, which the mangled
//! name of the one call that takes it demands. Its memory and its hash function come from the
//! caller's own runtime.

use std::ffi::c_void;
use std::ptr::{self, NonNull};

use crate::error::{Error, ErrorKind, Result};
use crate::os::{self, Library};

const HASH_SEED: usize = 0xc70f_6907;

#[repr(C)]
pub struct StringMap {
    /// Each points to the link before its first node. All nodes form one list.
    buckets: *mut *mut MapLink,
    bucket_count: usize,
    head: MapLink,
    length: usize,
    // Not used here: the rule for growing, which the next insertion in C++ applies.
}

#[repr(C)]
struct MapLink(*mut MapNode);

#[repr(C)]
struct MapNode {
    next: MapLink,
    key: CppString,
    value: CppString,
    hash: usize,
}

#[repr(C)]
struct CppString {
    text: *mut u8,
    length: usize,
    /// The text itself if it is short, and otherwise its capacity.
    inline: [usize; 2],
}

pub struct CppRuntime {
    /// The form that returns NULL and does not throw.
    new: unsafe extern "C" fn(usize, &u8) -> *mut c_void,
    delete: unsafe extern "C" fn(*mut c_void),
    hash_bytes: unsafe extern "C" fn(*const u8, usize, usize) -> usize,
}

impl CppRuntime {
    pub fn find() -> Result<Self> {
        // SAFETY: the names hold the types.
        let from = |library: Library| unsafe {
            Ok(Self {
                new: library.symbol("_ZnwmRKSt9nothrow_t")?,
                delete: library.symbol("_ZdlPv")?,
                hash_bytes: library.symbol("_ZSt11_Hash_bytesPKvmm")?,
            })
        };
        // Python loads its modules' libraries outside the global scope.
        from(Library::global()).or_else(|_: Error| {
            let absent = || Error::usage("the process has no shared libstdc++");
            from(Library::open(&[&os::loaded_path("libstdc++").ok_or_else(absent)?])?)
        })
    }

    fn allocate<T>(&self, bytes: usize) -> Result<*mut T> {
        // SAFETY: the second argument only selects the form.
        let memory = NonNull::new(unsafe { (self.new)(bytes, &0) });
        Ok(memory.ok_or_else(|| Error::new(ErrorKind::System, "out of memory"))?.as_ptr().cast())
    }

    /// Like any string that has outgrown its inline room, which is never less than 15 bytes.
    fn string(&self, text: &str) -> Result<CppString> {
        let (length, capacity) = (text.len(), text.len().max(16));
        let copy = self.allocate::<u8>(capacity + 1)?;
        // SAFETY: the copy has room for the text and its terminator.
        unsafe {
            copy.copy_from(text.as_ptr(), length);
            copy.add(length).write(0);
        }
        Ok(CppString { text: copy, length, inline: [capacity, 0] })
    }

    /// Does `map[key] = value`.
    ///
    /// # Safety
    /// `map` must be a live map that no other thread uses.
    pub unsafe fn assign(&self, map: NonNull<StringMap>, key: &str, value: &str) -> Result<()> {
        let map = map.as_ptr();
        // SAFETY: the caller's promise, and each step leaves the map as libstdc++'s own would.
        unsafe {
            let hash = (self.hash_bytes)(key.as_ptr(), key.len(), HASH_SEED);
            let mut node = (*map).head.0;
            while !node.is_null() {
                let known = &(*node).key;
                if *ptr::slice_from_raw_parts(known.text, known.length) == *key.as_bytes() {
                    let old = &raw mut (*node).value;
                    let text = old.replace(self.string(value)?).text;
                    if text != (&raw mut (*old).inline).cast() {
                        (self.delete)(text.cast());
                    }
                    return Ok(());
                }
                node = (*node).next.0;
            }

            let (key, value) = (self.string(key)?, self.string(value)?);
            let node = self.allocate::<MapNode>(size_of::<MapNode>())?;
            let bucket_of = |hash: usize| (*map).buckets.add(hash % (*map).bucket_count);
            let bucket = bucket_of(hash);
            if (*bucket).is_null() {
                // The node goes to the list's front, and so comes before the bucket that was there.
                if let Some(first) = (*map).head.0.as_ref() {
                    *bucket_of(first.hash) = node.cast();
                }
                *bucket = &raw mut (*map).head;
            }
            node.write(MapNode { next: MapLink((**bucket).0), key, value, hash });
            (**bucket).0 = node;
            (*map).length += 1;
        }
        Ok(())
    }
}
