//! Decides whether NCCL may hand us GPU memory, and registers it.

pub mod cuda;
mod ll128;

use std::fmt;

use fabtrace_fabric::{Buffer, DmaBuf, Error};
use fabtrace_settings::Settings;

use self::cuda::{CuDevice, Driver};
use self::ll128::Ll128;
use crate::select::Choice;
use crate::variable;

/// The value of `NCCL_PROTO` that is safe on every fabric.
pub(crate) const WITHOUT_LL128: &str = "^LL128";

/// How data gets between the GPU and the NIC.
#[derive(Debug, Clone)]
pub(crate) enum GpuPath {
    /// Directly.
    Direct {
        driver: Driver,
        /// Why memory is registered only by address, if it is.
        no_dmabuf: Option<String>,
    },
    /// NCCL stages it through host memory, for this reason.
    Staged(String),
    /// It could go directly, but for LL128.
    Withheld(String),
}

impl GpuPath {
    /// Fails if NCCL would corrupt data whichever way it went.
    pub(crate) fn decide(choice: &Choice, settings: &Settings) -> Result<Self, Error> {
        let provider = &choice.provider;
        if choice.profile.quirks.is_tcp() {
            return Ok(Self::Staged(format!("{provider} takes no GPU memory")));
        }
        let driver = match Driver::get() {
            Ok(driver) => driver,
            Err(error) => return Ok(Self::Staged(error.to_string())),
        };
        let ll128 = if choice.allows_ll128() {
            Ll128::Off
        } else {
            Ll128::of(variable("NCCL_PROTO").as_deref())
        };
        let hazard = format!(
            "{provider} does not promise in-order 128-byte writes here, without which NCCL's LL128 \
             protocol corrupts data; set NCCL_PROTO={WITHOUT_LL128}"
        );
        // Without GPU memory NCCL plans a path through the CPU, and there it leaves LL128 off. The
        // exception is an Arm host, whose CPU may be joined to the GPU by NVLink.
        if ll128 == Ll128::Forced || ll128 == Ll128::ByTopology && cfg!(target_arch = "aarch64") {
            return Err(Error::new("NCCL_PROTO", hazard));
        }
        Ok(if let Err(why) = choice.profile.hmem {
            Self::Staged(format!("{provider} {why}"))
        } else if !driver.has_gpudirect() {
            Self::Staged("the GPU does not support GPUDirect RDMA".into())
        } else if ll128 != Ll128::Off {
            Self::Withheld(hazard)
        } else {
            Self::Direct {
                driver,
                no_dmabuf: why_no_dmabuf(driver, choice, settings),
            }
        })
    }

    pub(crate) fn is_direct(&self) -> bool {
        matches!(self, Self::Direct { .. })
    }

    pub(crate) fn has_dmabuf(&self) -> bool {
        matches!(
            self,
            Self::Direct {
                no_dmabuf: None,
                ..
            }
        )
    }

    /// Has `register` try each way of naming `buffer`. A host may have a peer memory module or
    /// dmabuf in its NIC's driver but not both, and no query tells which.
    pub(crate) fn register<T>(
        &self,
        buffer: Buffer,
        dmabuf: Option<DmaBuf>,
        mut register: impl FnMut(CuDevice, Option<DmaBuf>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let Self::Direct { driver, .. } = self else {
            return Err(Error::new("fi_mr_regattr", format!("GPU memory {self}")));
        };
        let gpu = driver.owner(buffer)?;
        if !self.has_dmabuf() {
            return register(gpu, None);
        }
        register(gpu, dmabuf).or_else(|first| {
            let other_way = match dmabuf {
                Some(_) => register(gpu, None),
                None => driver
                    .export(buffer)
                    .and_then(|export| register(gpu, Some(export.dmabuf()))),
            };
            other_way
                .map_err(|then| Error::new(first.call, format!("{}; then {then}", first.detail)))
        })
    }
}

fn why_no_dmabuf(driver: Driver, choice: &Choice, settings: &Settings) -> Option<String> {
    let (libfabric, needed) = (choice.libfabric, choice.profile.quirks.dmabuf_from);
    if settings.disable_dmabuf {
        Some("FABTRACE_DISABLE_DMABUF is on".into())
    } else if libfabric < needed {
        Some(format!(
            "it needs libfabric {needed}, and this is {libfabric}"
        ))
    } else {
        (!driver.has_dmabuf()).then(|| "the CUDA driver does not support it".into())
    }
}

/// Completes "GPU memory …".
impl fmt::Display for GpuPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Direct {
                no_dmabuf: None, ..
            } => f.write_str("is used directly, by dmabuf or by address"),
            Self::Direct {
                no_dmabuf: Some(why),
                ..
            } => {
                write!(f, "is used directly, but not by dmabuf: {why}")
            }
            Self::Staged(why) | Self::Withheld(why) => {
                write!(f, "is staged through host memory: {why}")
            }
        }
    }
}
