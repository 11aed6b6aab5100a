//! Chooses and loads a back end, and asks it about its devices.

use std::ffi::{CStr, c_int};
use std::sync::Arc;
use std::{env, fmt};

use serde::{Deserialize, Serialize};

use super::driver::{Driver, call};
use crate::error::{Error, Result};
use crate::reference::Fp8Encoding;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    Hip,
    Cuda,
    Host,
}

impl Backend {
    /// The name that `OXCCL_BACKEND` takes.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Hip => "hip",
            Self::Cuda => "cuda",
            Self::Host => "host",
        }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A loaded back end. Clones are cheap, and each thread calls [`Runtime::set_device`] for itself.
#[derive(Clone)]
pub struct Runtime {
    backend: Backend,
    /// `None` on the host.
    pub(super) driver: Option<Arc<Driver>>,
    device_count: usize,
}

impl Runtime {
    /// The back end that `OXCCL_BACKEND` names, else the first of HIP and CUDA that has a device,
    /// else the host.
    pub fn detect() -> Result<Self> {
        let forced = env::var_os("OXCCL_BACKEND").unwrap_or_default();
        let forced = forced.to_string_lossy();
        if forced.is_empty() {
            return Self::open(Backend::Hip)
                .or_else(|_| Self::open(Backend::Cuda))
                .or_else(|_| Self::open(Backend::Host));
        }
        [Backend::Hip, Backend::Cuda, Backend::Host]
            .into_iter()
            .find(|backend| forced.trim().eq_ignore_ascii_case(backend.name()))
            .ok_or_else(|| Error::Runtime("use hip, cuda or host".into()))
            .and_then(Self::open)
            .map_err(|error| Error::Runtime(format!("OXCCL_BACKEND is {forced}: {error}")))
    }

    /// Loads one back end, which must have a device.
    pub fn open(backend: Backend) -> Result<Self> {
        let driver = match backend {
            Backend::Hip => Driver::hip()?,
            Backend::Cuda => Driver::cuda()?,
            Backend::Host => return Ok(Self { backend, driver: None, device_count: 1 }),
        };
        let mut count = 0;
        // SAFETY: the pointer is valid for the call.
        unsafe { call!(driver, init(0)).and_then(|()| call!(driver, device_count(&mut count))) }?;
        if count <= 0 {
            return Err(Error::Runtime(format!("{backend} sees no device")));
        }
        Ok(Self { backend, driver: Some(Arc::new(driver)), device_count: count as usize })
    }

    pub fn backend(&self) -> Backend {
        self.backend
    }

    /// Whether there are real streams, events and graphs.
    pub fn is_gpu(&self) -> bool {
        self.driver.is_some()
    }

    /// At least 1; the host counts as one device.
    pub fn device_count(&self) -> usize {
        self.device_count
    }

    pub fn device_name(&self, index: usize) -> Result<String> {
        let Some(driver) = &self.driver else { return Ok(cpu_name()) };
        let mut name = [0u8; 256];
        let (device, room) = (driver.device(index)?, name.len() as c_int - 1);
        // SAFETY: the call writes at most `room` bytes.
        unsafe { call!(driver, device_name(name.as_mut_ptr().cast(), room, device)) }?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    }

    pub fn fp8_encoding(&self, index: usize) -> Result<Fp8Encoding> {
        let Some(driver) = &self.driver else { return Ok(Fp8Encoding::Ocp) };
        let is_gfx942 =
            driver.amd_architecture(index)?.is_some_and(|name| name.starts_with("gfx942"));
        Ok(if is_gfx942 { Fp8Encoding::Fnuz } else { Fp8Encoding::Ocp })
    }

    /// Makes a device current on this thread.
    pub fn set_device(&self, index: usize) -> Result<()> {
        self.driver.as_ref().map_or(Ok(()), |driver| driver.set_device(index))
    }

    pub fn current_device(&self) -> Result<usize> {
        let Some(driver) = &self.driver else { return Ok(0) };
        let mut device = 0;
        // SAFETY: the pointer is valid for the call.
        unsafe { call!(driver, current_device(&mut device)) }?;
        Ok(device as usize)
    }

    /// Free bytes on the current GPU.
    pub fn free_memory(&self) -> Result<usize> {
        let driver = self.gpu("device memory")?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: both pointers are valid for the call.
        unsafe { call!(driver, memory_info(&mut free, &mut total)) }?;
        Ok(free)
    }

    pub(super) fn gpu(&self, feature: &str) -> Result<&Arc<Driver>> {
        let missing = || Error::Runtime(format!("the host back end has no {feature}"));
        self.driver.as_ref().ok_or_else(missing)
    }
}

fn cpu_name() -> String {
    let info = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = info.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    model.map_or("CPU", |(_, name)| name.trim()).to_owned()
}
