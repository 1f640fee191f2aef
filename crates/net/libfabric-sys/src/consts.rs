//! Flags and enumerators.

use std::ffi::c_int;

macro_rules! consts {
    ($($name:ident: $ty:ty = $value:expr;)+) => {
        $(pub const $name: $ty = $value;)+

        #[cfg(test)]
        pub(crate) const VALUES: &[(&str, i128)] = &[$((stringify!($name), $name as i128),)+];
    };
}

consts! {
    FI_MSG: u64 = 1 << 1;
    FI_RMA: u64 = 1 << 2;
    FI_READ: u64 = 1 << 8;
    FI_WRITE: u64 = 1 << 9;
    FI_RECV: u64 = 1 << 10;
    FI_SEND: u64 = 1 << 11;
    FI_REMOTE_READ: u64 = 1 << 12;
    FI_REMOTE_WRITE: u64 = 1 << 13;
    FI_REMOTE_CQ_DATA: u64 = 1 << 17;
    FI_COMPLETION: u64 = 1 << 24;
    FI_INJECT_COMPLETE: u64 = 1 << 26;
    FI_TRANSMIT_COMPLETE: u64 = 1 << 27;
    FI_DELIVERY_COMPLETE: u64 = 1 << 28;
    FI_MR_DMABUF: u64 = 1 << 40;
    FI_HMEM: u64 = 1 << 47;
    FI_PROV_ATTR_ONLY: u64 = 1 << 54;

    FI_CONTEXT2: u64 = 1 << 52;
    FI_RX_CQ_DATA: u64 = 1 << 56;
    FI_CONTEXT: u64 = 1 << 59;

    FI_MR_LOCAL: c_int = 1 << 2;
    FI_MR_VIRT_ADDR: c_int = 1 << 4;
    FI_MR_ALLOCATED: c_int = 1 << 5;
    FI_MR_PROV_KEY: c_int = 1 << 6;
    FI_MR_ENDPOINT: c_int = 1 << 9;
    FI_MR_HMEM: c_int = 1 << 10;

    FI_ADDR_UNSPEC: u64 = u64::MAX;
    FI_ADDR_NOTAVAIL: u64 = u64::MAX;
    FI_KEY_NOTAVAIL: u64 = u64::MAX;

    FI_SOCKADDR: u32 = 1;
    FI_SOCKADDR_IN: u32 = 2;
    FI_SOCKADDR_IN6: u32 = 3;
    FI_SOCKADDR_IB: u32 = 4;

    FI_EP_RDM: u32 = 3;
    FI_THREAD_DOMAIN: u32 = 3;
    FI_BUS_PCI: u32 = 1;
    FI_LINK_DOWN: u32 = 1;
    FI_CQ_FORMAT_DATA: u32 = 3;
    FI_HMEM_SYSTEM: u32 = 0;
    FI_HMEM_CUDA: u32 = 1;
    FI_TC_DSCP: u32 = 0x100;
    FI_TC_LOW_LATENCY: u32 = 0x201;

    FI_ENABLE: c_int = 6;

    FI_OPT_ENDPOINT: c_int = 0;
    FI_OPT_CUDA_API_PERMITTED: c_int = 10;
    FI_OPT_SHARED_MEMORY_PERMITTED: c_int = 11;
    FI_OPT_MAX_MSG_SIZE: c_int = 12;
    FI_OPT_EFA_RNR_RETRY: c_int = -(0xefa << 16);
    FI_OPT_EFA_EMULATED_WRITE: c_int = -(0xefa << 16) + 2;
    FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES: c_int = -(0xefa << 16) + 6;

    FI_EAGAIN: c_int = libc::EAGAIN;
    FI_ENODATA: c_int = libc::ENODATA;
    FI_ENOPROTOOPT: c_int = libc::ENOPROTOOPT;
    FI_ENOSYS: c_int = libc::ENOSYS;
    FI_EAVAIL: c_int = 259;
}
