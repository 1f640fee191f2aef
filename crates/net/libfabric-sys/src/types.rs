//! Objects, attributes and queue entries.

use std::ffi::{c_char, c_int, c_void};

use libc::iovec;

use crate::ops::*;

structs! {
    fid {
        fclass: usize,
        context: *mut c_void,
        ops: *const fi_ops,
    }
    fid_fabric {
        fid: fid,
        ops: *const fi_ops_fabric,
    }
    fid_domain {
        fid: fid,
        ops: *const fi_ops_domain,
        mr: *const fi_ops_mr,
    }
    fid_av {
        fid: fid,
        ops: *const fi_ops_av,
    }
    fid_eq {
        fid: fid,
        ops: *const fi_ops_eq,
    }
    fid_cq {
        fid: fid,
        ops: *const fi_ops_cq,
    }
    fid_mr {
        fid: fid,
        mem_desc: *mut c_void,
        key: u64,
    }
    fid_ep {
        fid: fid,
        ops: *const fi_ops_ep,
        cm: *const fi_ops_cm,
        msg: *const fi_ops_msg,
        rma: *const fi_ops_rma,
    }
    fid_nic {
        fid: fid,
        device_attr: *mut c_void,
        bus_attr: *mut fi_bus_attr,
        link_attr: *mut fi_link_attr,
    }

    fi_info {
        next: *mut fi_info,
        caps: u64,
        mode: u64,
        addr_format: u32,
        src_addrlen: usize,
        dest_addrlen: usize,
        src_addr: *mut c_void,
        dest_addr: *mut c_void,
        handle: *mut fid,
        tx_attr: *mut fi_tx_attr,
        rx_attr: *mut fi_rx_attr,
        ep_attr: *mut fi_ep_attr,
        domain_attr: *mut fi_domain_attr,
        fabric_attr: *mut fi_fabric_attr,
        nic: *mut fid_nic,
    }
    fi_tx_attr {
        caps: u64,
        mode: u64,
        op_flags: u64,
        msg_order: u64,
        comp_order: u64,
        inject_size: usize,
        size: usize,
        iov_limit: usize,
        rma_iov_limit: usize,
        tclass: u32,
    }
    fi_rx_attr {
        caps: u64,
        mode: u64,
        op_flags: u64,
        msg_order: u64,
        comp_order: u64,
        total_buffered_recv: usize,
        size: usize,
    }
    fi_ep_attr {
        r#type: u32,
        protocol: u32,
        protocol_version: u32,
        max_msg_size: usize,
    }
    fi_domain_attr {
        domain: *mut fid_domain,
        name: *mut c_char,
        threading: u32,
        control_progress: u32,
        data_progress: u32,
        resource_mgmt: u32,
        av_type: u32,
        mr_mode: c_int,
        mr_key_size: usize,
        cq_data_size: usize,
    }
    fi_fabric_attr {
        fabric: *mut fid_fabric,
        name: *mut c_char,
        prov_name: *mut c_char,
    }
    fi_bus_attr {
        bus_type: u32,
        attr: fi_pci_attr,
    }
    fi_pci_attr {
        domain_id: u16,
        bus_id: u8,
        device_id: u8,
        function_id: u8,
    }
    fi_link_attr {
        address: *mut c_char,
        mtu: usize,
        speed: usize,
        state: u32,
    }

    fi_av_attr {
        r#type: u32,
        rx_ctx_bits: c_int,
        count: usize,
        ep_per_node: usize,
        name: *const c_char,
        map_addr: *mut c_void,
        flags: u64,
    }
    fi_eq_attr {
        size: usize,
        flags: u64,
        wait_obj: u32,
        signaling_vector: c_int,
        wait_set: *mut c_void,
    }
    fi_eq_err_entry {
        fid: *mut fid,
        context: *mut c_void,
        data: u64,
        err: c_int,
        prov_errno: c_int,
        err_data: *mut c_void,
        err_data_size: usize,
    }
    fi_cq_attr {
        size: usize,
        flags: u64,
        format: u32,
        wait_obj: u32,
        signaling_vector: c_int,
        wait_cond: u32,
        wait_set: *mut c_void,
        xpu_ctx: *mut c_void,
    }
    fi_mr_attr {
        // Points to a `fi_mr_dmabuf` under `FI_MR_DMABUF`.
        mr_iov: *const iovec,
        iov_count: usize,
        access: u64,
        offset: u64,
        requested_key: u64,
        context: *mut c_void,
        auth_key_size: usize,
        auth_key: *mut u8,
        iface: u32,
        device: fi_mr_device,
        hmem_data: *mut c_void,
        page_size: usize,
        base_mr: *const fid_mr,
        sub_mr_cnt: usize,
    }
    fi_mr_dmabuf {
        fd: c_int,
        offset: u64,
        len: usize,
        base_addr: *mut c_void,
    }

    fi_context2 {
        internal: [*mut c_void; 8],
    }
    fi_msg {
        msg_iov: *const iovec,
        desc: *mut *mut c_void,
        iov_count: usize,
        addr: u64,
        context: *mut c_void,
        data: u64,
    }
    fi_rma_iov {
        addr: u64,
        len: usize,
        key: u64,
    }
    fi_msg_rma {
        msg_iov: *const iovec,
        desc: *mut *mut c_void,
        iov_count: usize,
        addr: u64,
        rma_iov: *const fi_rma_iov,
        rma_iov_count: usize,
        context: *mut c_void,
        data: u64,
    }
    fi_cq_data_entry {
        op_context: *mut c_void,
        flags: u64,
        len: usize,
        buf: *mut c_void,
        data: u64,
    }
    fi_cq_err_entry {
        op_context: *mut c_void,
        flags: u64,
        len: usize,
        buf: *mut c_void,
        data: u64,
        tag: u64,
        olen: usize,
        err: c_int,
        prov_errno: c_int,
        err_data: *mut c_void,
        err_data_size: usize,
        src_addr: u64,
    }
}

/// The `device` union of [`fi_mr_attr`], seen through its `cuda` member.
#[repr(C, align(8))]
#[derive(Debug, Clone, Copy)]
pub struct fi_mr_device {
    pub cuda: c_int,
    pub rest: c_int,
}
