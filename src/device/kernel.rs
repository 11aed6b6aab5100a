//! The kernels, and what a launch gives one.

use std::ffi::CStr;

use crate::kernel_abi::{ARGUMENT_WORDS, OneSidedArguments};

/// In the order of `kernels-hip/exec/kernels.h`, which says what each can run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernel {
    OneShot,
    Ll,
    ShortP2p,
    ShortRemote,
    Simple,
    Direct,
    Schedule,
    P2p,
    Generic,
    CopyEngines,
    OneSided,
    AddBias,
    Store,
    Probe,
    Empty,
}

impl Kernel {
    pub const NAMES: [&CStr; 15] = [
        c"ncclKernel_OneShot",
        c"ncclKernel_Ll",
        c"ncclKernel_ShortP2p",
        c"ncclKernel_ShortRemote",
        c"ncclKernel_Simple",
        c"ncclKernel_Direct",
        c"ncclKernel_Schedule",
        c"ncclKernel_P2p",
        c"ncclKernel_Generic",
        c"ncclKernel_CopyEngines",
        c"ncclKernel_OneSided",
        c"ncclKernel_AddBias",
        c"ncclKernel_Store",
        c"ncclKernel_Probe",
        c"ncclKernel_Empty",
    ];
}

/// Large enough for any kernel's arguments; HIP reads them whole, however few are in use.
pub type Arguments = [u64; ARGUMENT_WORDS + 2];

pub struct Launch<'a> {
    pub kernel: Kernel,
    pub arguments: &'a Arguments,
    pub used_words: usize,
    pub blocks: u32,
    pub threads: u32,
}

impl<'a> Launch<'a> {
    pub fn one_block(kernel: Kernel, arguments: &'a Arguments, used_words: usize) -> Self {
        Self { kernel, arguments, used_words, blocks: 1, threads: 256 }
    }

    pub const EMPTY: Launch<'static> =
        Launch { kernel: Kernel::Empty, arguments: &[0; _], used_words: 1, blocks: 1, threads: 64 };

    /// The length of the kernel's whole argument struct.
    pub fn declared_words(&self) -> usize {
        match self.kernel {
            Kernel::Simple | Kernel::Direct | Kernel::Schedule | Kernel::P2p | Kernel::Generic => {
                1 + ARGUMENT_WORDS
            }
            Kernel::Store => 2 + ARGUMENT_WORDS,
            Kernel::OneSided => size_of::<OneSidedArguments>() / 8,
            _ => self.used_words,
        }
    }
}
