//! Asks the copy of NCCL that called us which release it is.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;

use fabtrace_profiler::Release;
use libloading::os::unix::Library;
use nccl_abi::NcclResult;

type GetVersion = unsafe extern "C" fn(version: &mut c_int) -> NcclResult;

/// The release of the NCCL library that holds `address`. It is 0 for a host that does not say, as
/// where NCCL is linked in statically.
pub(super) fn of_library_at(address: *const c_void) -> Release {
    Release(ask(address).unwrap_or(0))
}

fn ask(address: *const c_void) -> Option<u32> {
    let mut info = MaybeUninit::uninit();
    // SAFETY: the address is only compared, and `dladdr` fills `info` when it succeeds.
    let info: libc::Dl_info =
        unsafe { (libc::dladdr(address, info.as_mut_ptr()) != 0).then(|| info.assume_init()) }?;
    // SAFETY: the name is null, or a C string that lives as long as its library, which is calling.
    let name = unsafe { CStr::from_ptr(info.dli_fname.as_ref()?) };
    let (path, flags) = (OsStr::from_bytes(name.to_bytes()), libc::RTLD_NOLOAD);
    // SAFETY: with this flag nothing is loaded, so no code runs.
    let library = unsafe { Library::open(Some(path), flags | libc::RTLD_LAZY) }.ok()?;
    let mut version = 0;
    // SAFETY: this is the function's type in every release, and it takes no lock.
    let result = unsafe { library.get::<GetVersion>("ncclGetVersion").ok()?(&mut version) };
    (result == NcclResult::SUCCESS).then_some(version.try_into().ok()?)
}
