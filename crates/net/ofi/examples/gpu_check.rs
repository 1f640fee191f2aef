//! Checks the CUDA calls that registration depends on against this host's real driver.
//!
//!     cargo run -p fabtrace-ofi --example gpu_check

use std::error::Error;
use std::ffi::c_int;
use std::{fs, ptr};

use cudarc::driver::result::{ctx, device, malloc_sync, primary_ctx};
use fabtrace_fabric::{Buffer, Location};
use fabtrace_ofi::cuda::Driver;

fn main() -> Result<(), Box<dyn Error>> {
    let driver = Driver::get()?;
    println!(
        "GPUDirect RDMA: {}, dmabuf: {}",
        driver.has_gpudirect(),
        driver.has_dmabuf()
    );
    for ordinal in 0..device::get_count()? {
        let handle = device::get(ordinal)?;
        // SAFETY: the handle is the driver's, and the range is inside memory that is never freed.
        let buffer = unsafe {
            ctx::set_current(primary_ctx::retain(handle)?)?;
            let start = malloc_sync(4 << 20)? as usize + 5000;
            Buffer::new(ptr::without_provenance_mut(start), 1 << 20, Location::Cuda)
        };
        // The proxy thread that registers memory may have no context.
        let owner = std::thread::spawn(move || driver.owner(buffer))
            .join()
            .expect("no panic")?;
        assert_eq!(c_int::from(owner), handle);
        println!("GPU {ordinal}: its memory is traced to {owner:?}");

        if driver.has_dmabuf() {
            let export = driver.export(buffer)?;
            let dmabuf = export.dmabuf();
            let file = fs::read_link(format!("/proc/self/fd/{}", dmabuf.fd))?;
            assert_eq!(dmabuf.offset as usize, 5000 % rustix::param::page_size());
            println!(
                "GPU {ordinal}: exported as {}, at offset {}",
                file.display(),
                dmabuf.offset
            );
        }
    }

    let mut host = [0; 8];
    // SAFETY: the buffer is only asked about.
    let stray = unsafe { Buffer::new(host.as_mut_ptr(), host.len(), Location::Cuda) };
    println!(
        "host memory is refused: {}",
        driver.owner(stray).expect_err("it is on no GPU")
    );
    Ok(())
}
