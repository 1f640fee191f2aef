//! The tables through which a provider's objects are called.

use std::ffi::{c_char, c_int, c_void};

use crate::types::*;

/// An entry that fabtrace never calls.
pub type Unused = *const c_void;

/// Makes an object of type `T` under a `Parent`, from attributes `A` and a context.
pub type Open<Parent, A, T> =
    unsafe extern "C" fn(*mut Parent, *mut A, *mut *mut T, *mut c_void) -> c_int;

/// Posts the transfer that `M` describes, with flags.
pub type Post<M> = unsafe extern "C" fn(*mut fid_ep, *const M, u64) -> isize;

structs! {
    fi_ops {
        size: usize,
        close: unsafe extern "C" fn(*mut fid) -> c_int,
        bind: unsafe extern "C" fn(*mut fid, *mut fid, u64) -> c_int,
        control: unsafe extern "C" fn(*mut fid, c_int, *mut c_void) -> c_int,
    }
    fi_ops_fabric {
        size: usize,
        domain: Open<fid_fabric, fi_info, fid_domain>,
        passive_ep: Unused,
        eq_open: Open<fid_fabric, fi_eq_attr, fid_eq>,
    }
    fi_ops_domain {
        size: usize,
        av_open: Open<fid_domain, fi_av_attr, fid_av>,
        cq_open: Open<fid_domain, fi_cq_attr, fid_cq>,
        endpoint: Open<fid_domain, fi_info, fid_ep>,
    }
    fi_ops_mr {
        size: usize,
        reg: Unused,
        regv: Unused,
        regattr: unsafe extern "C" fn(*mut fid, *const fi_mr_attr, u64, *mut *mut fid_mr) -> c_int,
    }
    fi_ops_av {
        size: usize,
        insert: unsafe extern "C" fn(
            *mut fid_av, *const c_void, usize, *mut u64, u64, *mut c_void,
        ) -> c_int,
        insertsvc: Unused,
        insertsym: Unused,
        remove: unsafe extern "C" fn(*mut fid_av, *mut u64, usize, u64) -> c_int,
    }
    fi_ops_eq {
        size: usize,
        read: Unused,
        readerr: unsafe extern "C" fn(*mut fid_eq, *mut fi_eq_err_entry, u64) -> isize,
    }
    fi_ops_cq {
        size: usize,
        read: unsafe extern "C" fn(*mut fid_cq, *mut c_void, usize) -> isize,
        readfrom: Unused,
        readerr: unsafe extern "C" fn(*mut fid_cq, *mut fi_cq_err_entry, u64) -> isize,
        sread: Unused,
        sreadfrom: Unused,
        signal: Unused,
        strerror: unsafe extern "C" fn(
            *mut fid_cq, c_int, *const c_void, *mut c_char, usize,
        ) -> *const c_char,
    }
    fi_ops_ep {
        size: usize,
        cancel: Unused,
        getopt: unsafe extern "C" fn(*mut fid, c_int, c_int, *mut c_void, *mut usize) -> c_int,
        setopt: unsafe extern "C" fn(*mut fid, c_int, c_int, *const c_void, usize) -> c_int,
    }
    fi_ops_cm {
        size: usize,
        setname: Unused,
        getname: unsafe extern "C" fn(*mut fid, *mut c_void, *mut usize) -> c_int,
    }
    fi_ops_msg {
        size: usize,
        recv: Unused,
        recvv: Unused,
        recvmsg: Post<fi_msg>,
        send: Unused,
        sendv: Unused,
        sendmsg: Post<fi_msg>,
    }
    fi_ops_rma {
        size: usize,
        read: Unused,
        readv: Unused,
        readmsg: Post<fi_msg_rma>,
        write: Unused,
        writev: Unused,
        writemsg: Post<fi_msg_rma>,
    }
}
