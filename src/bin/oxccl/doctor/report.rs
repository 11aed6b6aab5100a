//! What the command finds. These types are also the JSON format, which docs/doctor.md describes.

use std::collections::BTreeMap;
use std::env;

use oxccl::tools::machine::Survey;
use serde::Serialize;

use super::matrix::Matrix;

/// Raised when a field changes its meaning or goes away, but not when one is added.
const FORMAT_VERSION: u32 = 1;

/// The variables that bear on the hardware. No others are shown, since any may hold a secret.
const SHOWN: [&str; 21] = [
    "CUDA_VISIBLE_DEVICES",
    "GPU_MAX_HW_QUEUES",
    "HIP_VISIBLE_DEVICES",
    "HSA_ENABLE_IPC_MODE_LEGACY",
    "HSA_ENABLE_SDMA",
    "HSA_FORCE_FINE_GRAIN_PCIE",
    "HSA_OVERRIDE_GFX_VERSION",
    "NCCL_ALGO",
    "NCCL_BUFFSIZE",
    "NCCL_DMABUF_ENABLE",
    "NCCL_IB_DISABLE",
    "NCCL_IB_GID_INDEX",
    "NCCL_IB_HCA",
    "NCCL_MAX_CTAS",
    "NCCL_NET",
    "NCCL_NET_GDR_LEVEL",
    "NCCL_P2P_DISABLE",
    "NCCL_PROTO",
    "NCCL_SOCKET_IFNAME",
    "OXCCL_BACKEND",
    "ROCR_VISIBLE_DEVICES",
];

#[derive(Default, Serialize)]
pub struct Report {
    format: &'static str,
    format_version: u32,
    pub oxccl_version: &'static str,
    pub passed: bool,
    pub environment: BTreeMap<&'static str, String>,
    #[serde(flatten)]
    pub machine: Survey,
    /// `None` if it did not run.
    pub self_test: Option<SelfTest>,
    /// `None` unless a launcher started the command.
    pub pairs: Option<Matrix>,
    /// What the library and the runtimes printed.
    pub messages: Vec<String>,
}

#[derive(Serialize)]
pub struct SelfTest {
    pub ranks: usize,
    pub trials: Vec<Trial>,
    pub all_reduce: Vec<Speed>,
}

#[derive(Serialize)]
pub struct Trial {
    pub name: String,
    pub verdict: Verdict,
    pub detail: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Passed,
    /// The results were right, but came through host memory.
    FellBack,
    Failed,
}

#[derive(Serialize)]
pub struct Speed {
    pub bytes: u64,
    pub time_us: f64,
    pub busbw_gb_s: f64,
}

impl Report {
    pub fn new() -> Self {
        let value = |name| Some((name, env::var_os(name)?.to_string_lossy().into_owned()));
        Self {
            format: "oxccl-doctor",
            format_version: FORMAT_VERSION,
            oxccl_version: env!("CARGO_PKG_VERSION"),
            environment: SHOWN.into_iter().filter_map(value).collect(),
            ..Self::default()
        }
    }
}

impl Trial {
    pub fn new(name: String, outcome: anyhow::Result<String>) -> Self {
        match outcome {
            Ok(detail) => Self { name, verdict: Verdict::Passed, detail },
            Err(error) => Self { name, verdict: Verdict::Failed, detail: format!("{error:#}") },
        }
    }
}
