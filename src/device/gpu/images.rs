//! The kernels that `build.rs` compiled, by target name. NVIDIA's are deflated.

use crate::error::Error;

/// The runtimes read ELF headers in place.
#[repr(C, align(16))]
struct Aligned<Bytes: ?Sized>(Bytes);

static IMAGES: &[(&str, &Aligned<[u8]>)] = include!(concat!(env!("OUT_DIR"), "/images.rs"));

pub fn find(target: &str) -> Option<&'static [u8]> {
    IMAGES.iter().find(|image| image.0 == target).map(|image| &image.1.0)
}

pub fn missing(target: &str) -> Error {
    let built: Vec<_> = IMAGES.iter().map(|image| image.0).collect();
    Error::device(format!(
        "this build has no kernels for {target} (it has: [{}]); rebuild with OXCCL_GPU_TARGETS={target}",
        built.join(", ")
    ))
}
