//! The entry points of `kernels-hip/kernels_cpu.cpp`.

use std::cell::UnsafeCell;
use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use crate::device::{Arguments, Kernel};

/// `ox::Hooks`: what one thread of a block knows of its scheduler.
#[repr(C)]
pub struct Hooks {
    pub id: u32,
    pub count: u32,
    pub context: *const c_void,
    pub pause: unsafe extern "C" fn(*const c_void, u32),
    pub barrier: Option<unsafe extern "C" fn(*const c_void)>,
    pub interleave: Option<unsafe extern "C" fn(*const c_void)>,
}

/// Room for a block's shared memory; `kernels_cpu.cpp` asserts that it suffices.
#[repr(align(16))]
pub struct Shared(UnsafeCell<MaybeUninit<[u64; 3584]>>);

impl Shared {
    pub fn new() -> Self {
        Self(UnsafeCell::new(MaybeUninit::uninit()))
    }

    /// As on a GPU, whatever was there before is not zero.
    pub fn poisoned() -> Self {
        Self(UnsafeCell::new(MaybeUninit::new([0xa5a5_a5a5_a5a5_a5a5; 3584])))
    }
}

/// `ox::CpuKernel`.
#[repr(C)]
struct CpuKernel {
    name: *const c_char,
    argument_bytes: u64,
    run: unsafe extern "C" fn(&Hooks, *mut c_void, &Arguments, u32),
}

unsafe extern "C" {
    static oxccl_host_kernels: [CpuKernel; Kernel::NAMES.len()];
    fn oxccl_host_with_default_floats(run: unsafe extern "C" fn(*mut c_void), context: *mut c_void);
}

/// For `kernels-hip/prims/host_loops.h`.
#[cfg(target_arch = "x86_64")]
#[unsafe(no_mangle)]
extern "C" fn oxccl_host_has_avx2() -> bool {
    is_x86_feature_detected!("avx2")
}

/// Runs one thread of one block.
///
/// # Safety
/// The hooks must suit their context, and the arguments must name live memory.
pub unsafe fn run(
    kernel: Kernel,
    hooks: &Hooks,
    shared: &Shared,
    arguments: &Arguments,
    block: u32,
) {
    // SAFETY: the table is constant; for the rest, the caller's promise.
    unsafe {
        (oxccl_host_kernels[kernel as usize].run)(hooks, shared.0.get().cast(), arguments, block)
    }
}

/// Runs `work` with denormals kept and rounding to nearest, whatever the application chose.
pub fn with_default_floats<F: FnMut()>(mut work: F) {
    unsafe extern "C" fn call<F: FnMut()>(work: *mut c_void) {
        // SAFETY: this is the closure passed below.
        unsafe { (*work.cast::<F>())() }
    }
    // SAFETY: the callback matches its context, which outlives the call.
    unsafe { oxccl_host_with_default_floats(call::<F>, (&raw mut work).cast()) }
}

#[test]
fn the_kernels_are_listed_in_the_same_order_in_both_languages() {
    // SAFETY: the table is constant, and its names are string literals.
    let names =
        unsafe { oxccl_host_kernels.each_ref().map(|it| std::ffi::CStr::from_ptr(it.name)) };
    assert_eq!(names, Kernel::NAMES);
}
