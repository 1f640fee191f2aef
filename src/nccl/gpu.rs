//! Which GPU the thread that NCCL calls us on is using.

use std::ffi::c_int;

use libloading::os::unix::{Library, RTLD_LAZY};

type CurrentDevice = unsafe extern "C" fn(*mut c_int) -> c_int;
type UuidOfDevice = unsafe extern "C" fn(*mut [u8; 16], c_int) -> c_int;

/// Its UUID, as `nvidia-smi -L` prints it. This neither loads CUDA nor starts it.
pub(super) fn current() -> Option<String> {
    let (mut device, mut uuid) = (0, [0; 16]);
    // SAFETY: no initialiser runs, since the library is loaded already. The two functions have these
    // types, and only write through their pointers.
    let is_known = unsafe {
        let cuda = Library::open(Some("libcuda.so.1"), RTLD_LAZY | libc::RTLD_NOLOAD).ok()?;
        cuda.get::<CurrentDevice>("cuCtxGetDevice").ok()?(&mut device) == 0
            && cuda.get::<UuidOfDevice>("cuDeviceGetUuid").ok()?(&mut uuid, device) == 0
    };
    let digits = format!("{:032x}", u128::from_be_bytes(uuid));
    let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|group| &digits[group]);
    is_known.then(|| format!("GPU-{}", groups.join("-")))
}
