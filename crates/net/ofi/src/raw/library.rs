//! Loads libfabric at run time.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fmt;
use std::sync::OnceLock;

use fabtrace_fabric::Error;
use libfabric_sys as sys;

use super::signals;

/// A release of libfabric, or of its interface.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub(crate) u16, pub(crate) u16);

impl Version {
    /// The first with dmabuf registration, and the newest interface that fabtrace asks for.
    pub(crate) const DMABUF: Self = Self(1, 20);
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// The exported functions. The library is never unloaded: providers leave threads and hooks.
#[derive(Debug)]
pub(crate) struct Library {
    pub(crate) version: Version,
    pub(super) getinfo: sys::fi_getinfo,
    pub(super) dupinfo: sys::fi_dupinfo,
    pub(super) freeinfo: sys::fi_freeinfo,
    pub(super) fabric: sys::fi_fabric,
    strerror: sys::fi_strerror,
}

impl Library {
    /// The process's libfabric, loaded at the first call.
    pub(crate) fn get() -> Result<&'static Self, Error> {
        static LIBRARY: OnceLock<Result<Library, Error>> = OnceLock::new();
        let loaded = LIBRARY.get_or_init(|| signals::preserved(Self::load));
        loaded.as_ref().map_err(Error::clone)
    }

    fn load() -> Result<Self, Error> {
        // SAFETY: the name is a C string, and libfabric's initialisers may run at any time.
        let handle = unsafe { libc::dlopen(sys::SONAME.as_ptr(), libc::RTLD_NOW) };
        if handle.is_null() {
            return Err(load_error());
        }
        // SAFETY: each type is that of the symbol at the version named; `fi_version` needs nothing.
        unsafe {
            let version = symbol::<sys::fi_version>(handle, c"fi_version", c"FABRIC_1.0")?();
            Ok(Self {
                version: Version((version >> 16) as u16, version as u16),
                getinfo: symbol(handle, c"fi_getinfo", sys::INFO_ABI)?,
                dupinfo: symbol(handle, c"fi_dupinfo", sys::INFO_ABI)?,
                freeinfo: symbol(handle, c"fi_freeinfo", sys::INFO_ABI)?,
                fabric: symbol(handle, c"fi_fabric", c"FABRIC_1.1")?,
                strerror: symbol(handle, c"fi_strerror", c"FABRIC_1.0")?,
            })
        }
    }

    /// The interface version to ask for.
    pub(super) fn api(&self) -> u32 {
        let Version(major, minor) = self.version.min(Version::DMABUF);
        u32::from(major) << 16 | u32::from(minor)
    }

    /// The error for a code of either sign.
    #[cold]
    pub(crate) fn error(&self, call: &'static str, code: c_int) -> Error {
        // SAFETY: `fi_strerror` gives a C string for any number.
        let detail = unsafe { text((self.strerror)(code.saturating_abs())) };
        Error {
            kind: Some(std::io::Error::from_raw_os_error(code.saturating_abs()).kind()),
            ..Error::new(call, detail)
        }
    }

    /// Turns a negative return value into an error.
    pub(super) fn check(&self, call: &'static str, code: c_int) -> Result<(), Error> {
        if code < 0 {
            Err(self.error(call, code))
        } else {
            Ok(())
        }
    }
}

/// Looks a function up by version, as the default one follows the newest struct layouts.
///
/// # Safety
///
/// `handle` must be from `dlopen`, and `F` the function's pointer type.
unsafe fn symbol<F>(handle: *mut c_void, name: &CStr, version: &CStr) -> Result<F, Error> {
    // SAFETY: by the caller's promise.
    let address = unsafe { libc::dlvsym(handle, name.as_ptr(), version.as_ptr()) };
    if address.is_null() {
        return Err(load_error());
    }
    // SAFETY: by the caller's promise.
    Ok(unsafe { std::mem::transmute_copy(&address) })
}

fn load_error() -> Error {
    // SAFETY: `dlerror` gives null or a C string that lasts until this thread's next such call.
    let cause = unsafe { text(libc::dlerror()) };
    let remedy = "install libfabric 1.17 or later (Debian and Ubuntu: libfabric1), \
                  or name its folder in LD_LIBRARY_PATH";
    Error::new("loading libfabric", format!("{cause}; {remedy}"))
}

/// Copies a C string; null gives an empty one.
///
/// # Safety
///
/// `string` must be null or a C string.
pub(super) unsafe fn text(string: *const c_char) -> String {
    if string.is_null() {
        return String::new();
    }
    // SAFETY: by the caller's promise.
    unsafe { CStr::from_ptr(string) }
        .to_string_lossy()
        .into_owned()
}
