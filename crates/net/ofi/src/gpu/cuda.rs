//! The few calls made to the CUDA driver. None is on the data path.

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use fabtrace_fabric::{Buffer, DmaBuf, Error};
use fabtrace_guest::fork::Private;

/// A GPU's position among those that the process sees.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Ordinal(c_int);

/// The driver's handle for a GPU, which need not equal its ordinal. Only `cuDeviceGet` makes one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CuDevice(sys::CUdevice);

impl From<CuDevice> for c_int {
    fn from(device: CuDevice) -> Self {
        device.0
    }
}

/// GPU memory, exported.
#[derive(Debug)]
pub struct Export {
    fd: Private<OwnedFd>,
    offset: u64,
}

impl Export {
    /// Keeps a dmabuf open beyond the registration call that lends it.
    pub(crate) fn keep(DmaBuf { fd, offset }: DmaBuf) -> Result<Self, Error> {
        let fd = Private::open(|| {
            // SAFETY: the call only copies a descriptor, and on success nothing else owns the copy.
            match unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 0) } {
                -1 => Err(Error::new("copying a dmabuf", io::Error::last_os_error())),
                // SAFETY: as above.
                copy => Ok(unsafe { OwnedFd::from_raw_fd(copy) }),
            }
        })?;
        Ok(Self { fd, offset })
    }

    /// The buffer's place in the export, valid while the export lives.
    pub fn dmabuf(&self) -> DmaBuf {
        DmaBuf {
            fd: self.fd.as_raw_fd(),
            offset: self.offset,
        }
    }
}

/// A driver that is loaded, started and has a GPU. `cudarc` panics at a missing library or symbol,
/// so every call goes through this proof that they are there.
#[derive(Debug, Clone, Copy)]
pub struct Driver {
    gpudirect: bool,
    dmabuf: bool,
}

impl Driver {
    /// The process's driver, or why there is none.
    pub fn get() -> Result<Self, Error> {
        static DRIVER: OnceLock<Result<Driver, Error>> = OnceLock::new();
        DRIVER.get_or_init(Self::start).clone()
    }

    fn start() -> Result<Self, Error> {
        // SAFETY: the driver's initialisers may run at any time.
        if !unsafe { sys::is_culib_present() } {
            return Err(Error::new("loading CUDA", "libcuda.so.1 was not found"));
        }
        let needed = [
            "cuInit",
            "cuDeviceGetCount",
            "cuDeviceGet",
            "cuDeviceGetAttribute",
            "cuPointerGetAttribute",
        ];
        if let Some(name) = needed.into_iter().find(|name| !has_symbol(name)) {
            return Err(Error::new(
                "loading CUDA",
                format!("the driver has no {name}"),
            ));
        }
        let mut count = 0;
        // SAFETY: the symbols exist, and `count` is an `int`.
        unsafe {
            check("cuInit", sys::cuInit(0))?;
            check("cuDeviceGetCount", sys::cuDeviceGetCount(&mut count))?;
        }
        if count < 1 {
            return Err(Error::new("cuDeviceGetCount", "there is no GPU"));
        }
        let gpus = (0..count).map(|ordinal| device(Ordinal(ordinal)));
        let gpus = gpus.collect::<Result<Vec<_>, _>>()?;
        let all_have = |attribute| gpus.iter().all(|&gpu| has_attribute(gpu, attribute));
        Ok(Self {
            gpudirect: all_have(Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED),
            dmabuf: all_have(Attribute::CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED)
                && has_symbol("cuMemGetHandleForAddressRange"),
        })
    }

    /// Whether every GPU supports GPUDirect RDMA.
    pub fn has_gpudirect(self) -> bool {
        self.gpudirect
    }

    /// Whether every GPU can export its memory as a dmabuf.
    pub fn has_dmabuf(self) -> bool {
        self.dmabuf
    }

    /// The GPU that holds `buffer`.
    pub fn owner(self, buffer: Buffer) -> Result<CuDevice, Error> {
        let attribute = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL;
        let mut ordinal: c_int = 0;
        // SAFETY: the symbol exists, this attribute is an `int`, and any address may be asked about.
        let result = unsafe {
            sys::cuPointerGetAttribute(
                (&raw mut ordinal).cast(),
                attribute,
                buffer.address() as u64,
            )
        };
        check("cuPointerGetAttribute", result)?;
        device(Ordinal(ordinal))
    }

    /// Exports the whole pages that hold `buffer`. The thread needs a current context.
    pub fn export(self, buffer: Buffer) -> Result<Export, Error> {
        const CALL: &str = "cuMemGetHandleForAddressRange";
        if !self.dmabuf {
            return Err(Error::new(CALL, "the driver does not support dmabuf"));
        }
        let page = rustix::param::page_size();
        let offset = buffer.address() % page;
        let (start, len) = (
            buffer.address() - offset,
            (offset + buffer.len()).next_multiple_of(page),
        );
        let kind = sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
        let mut fd: c_int = -1;
        // SAFETY: the symbol exists, and on success it stores a new descriptor in the `int`.
        let fd = Private::open(|| unsafe {
            let out = (&raw mut fd).cast();
            check(
                CALL,
                sys::cuMemGetHandleForAddressRange(out, start as u64, len, kind, 0),
            )
            .map(|()| OwnedFd::from_raw_fd(fd))
        })?;
        Ok(Export {
            fd,
            offset: offset as u64,
        })
    }
}

fn has_symbol(name: &str) -> bool {
    // SAFETY: the library is present, and the symbol is not called.
    unsafe {
        sys::culib()
            .get::<unsafe extern "C" fn()>(name.as_bytes())
            .is_ok()
    }
}

fn device(ordinal: Ordinal) -> Result<CuDevice, Error> {
    let mut handle = 0;
    // SAFETY: `start` has seen the symbol.
    check("cuDeviceGet", unsafe {
        sys::cuDeviceGet(&mut handle, ordinal.0)
    })?;
    Ok(CuDevice(handle))
}

/// A driver too old to know an attribute does not have it.
fn has_attribute(gpu: CuDevice, attribute: Attribute) -> bool {
    let mut value = 0;
    // SAFETY: `start` has seen the symbol.
    let result = unsafe { sys::cuDeviceGetAttribute(&mut value, attribute, gpu.0) };
    result == CUresult::CUDA_SUCCESS && value != 0
}

fn check(call: &'static str, result: CUresult) -> Result<(), Error> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        error => Err(Error::new(call, format!("{error:?}"))),
    }
}
