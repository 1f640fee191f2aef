//! The net plugin's exported tables. NCCL takes the newest that it knows.

use std::ffi::c_int;

use nccl_abi::net::{
    Net, NetV6, NetV7, NetV8, NetV9, NetV10, NetV11, NetV12, TailV7, TailV9, TailV11,
};

use super::{data, properties, setup};

/// The CPU drives the network, so nothing is offloaded to the GPU.
const NO_OFFLOAD: TailV7 = TailV7 {
    get_device_mr: None,
    irecv_consumed: None,
};
const TAIL_V9: TailV9 = TailV9 {
    offload: NO_OFFLOAD,
    make_v_device: Some(properties::make_v_device),
};

const fn tail_v11<const N: usize>() -> TailV11<N> {
    TailV11 {
        offload: NO_OFFLOAD,
        make_v_device: Some(properties::make_v_device),
        finalize: Some(setup::finalize),
        set_net_attr: None,
    }
}

/// Exports each table, given the entries in which the versions differ.
macro_rules! tables {
    ($($name:ident: $ty:ty = $init:ident, $listen:ident, $connect:ident, $accept:ident,
        $isend:expr, $irecv:expr, $tail:expr;)+) => {$(
        #[doc = concat!("The table that NCCL finds as `", stringify!($name), "`.")]
        #[unsafe(no_mangle)]
        pub static $name: $ty = Net {
            name: c"fabtrace".as_ptr(),
            init: Some(setup::$init),
            devices: Some(properties::devices),
            get_properties: Some(properties::get_properties),
            listen: Some(setup::$listen),
            connect: Some(setup::$connect),
            accept: Some(setup::$accept),
            reg_mr: Some(setup::reg_mr),
            reg_mr_dma_buf: Some(setup::reg_mr_dma_buf),
            dereg_mr: Some(setup::dereg_mr),
            isend: Some($isend),
            irecv: Some($irecv),
            iflush: Some(data::iflush),
            test: Some(data::test),
            close_send: Some(setup::close_comm),
            close_recv: Some(setup::close_comm),
            close_listen: Some(setup::close_listen),
            tail: $tail,
        };
    )+};
}

tables! {
    ncclNetPlugin_v6: NetV6 = init_v6, listen_v6, connect_v6, accept_v6,
        data::isend_v6, data::irecv_v6::<c_int, false>, ();
    ncclNetPlugin_v7: NetV7 = init_v6, listen_v6, connect_v7, accept_v7,
        data::isend_v6, data::irecv_v6::<c_int, false>, NO_OFFLOAD;
    ncclNetPlugin_v8: NetV8 = init_v6, listen_v6, connect_v7, accept_v7,
        data::isend_v6, data::irecv_v6::<c_int, false>, NO_OFFLOAD;
    ncclNetPlugin_v9: NetV9 = init_v6, listen_v6, connect_v7, accept_v7,
        data::isend_v6, data::irecv_v6::<usize, true>, TAIL_V9;
    ncclNetPlugin_v10: NetV10 = init_v10, listen_v6, connect_v10, accept_v7,
        data::isend, data::irecv::<usize, true>, TAIL_V9;
    ncclNetPlugin_v11: NetV11 = init_v11, listen_v11, connect_v11, accept_v7,
        data::isend, data::irecv::<usize, true>, tail_v11();
    ncclNetPlugin_v12: NetV12 = init_v12, listen_v11, connect_v11, accept_v7,
        data::isend, data::irecv::<usize, true>, tail_v11();
}
