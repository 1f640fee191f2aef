//! An initialised plugin: its devices, and making connections.

use std::ffi::c_int;
use std::ptr::{self, null_mut};
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use nccl_abi::net::{Close, CommConfig, HANDLE_SIZE, MakeVDevice, Opaque, TRAFFIC_CLASS_UNDEFINED};
use nccl_abi::properties::VDevice;

use crate::error::check;
use crate::table::{Connect, Entries, Init, Versioned};
use crate::{Error, Plugin, Properties, Receiver, Result, Sender, Table, log, poll, profiler};

/// What `listen` fills in. Pass the same one to each retry of `connect`, which may write to it.
pub type Handle = [u8; HANDLE_SIZE];

/// How a communicator uses the plugin.
#[derive(Debug, Clone, Copy, Default)]
pub struct Config {
    /// The id that all its ranks share.
    pub comm_id: u64,
    /// Its traffic class, from v10.
    pub traffic_class: Option<c_int>,
    /// Call as NCCL's bootstrap does, with null for profiler steps and for the sizes of `test`.
    pub bootstrap: bool,
}

/// Something of the plugin's that one call closes.
#[derive(Debug)]
pub(crate) struct Object {
    pub(crate) raw: Opaque,
    close: Option<(&'static str, Close)>,
}

// SAFETY: NCCL makes, uses and closes these objects on different threads.
unsafe impl Send for Object {}
// SAFETY: calls that NCCL never overlaps take `&mut` of the object's owner.
unsafe impl Sync for Object {}

impl Object {
    pub(crate) fn new(raw: Opaque, call: &'static str, close: Close) -> Self {
        Self {
            raw,
            close: Some((call, close)),
        }
    }

    pub(crate) fn close(&mut self) -> Result<()> {
        let Some((call, close)) = self.close.take() else {
            return Ok(());
        };
        // SAFETY: this is the object's last use.
        check(call, unsafe { close(self.raw) })
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        let _ = self.close();
    }
}

/// A plugin, initialised for one communicator. It is finalized after all that was made from it.
#[derive(Debug, Clone)]
pub struct Net(Arc<Context>);

#[derive(Debug)]
struct Context {
    // Declared first, so that it is closed while the plugin is still loaded.
    object: Object,
    config: Config,
    plugin: Plugin,
}

impl Net {
    pub(crate) fn init(plugin: &Plugin, config: Config) -> Result<Self> {
        let (logger, callback) = (Some(log::logger()), Some(profiler::CALLBACK));
        let mut done = (plugin.0.initialised.lock()).unwrap_or_else(PoisonError::into_inner);
        let mut object = Object {
            raw: null_mut(),
            close: None,
        };
        match plugin.0.entries.init {
            Init::V6(_) | Init::V10(_) if *done => {}
            // SAFETY: the logger lives for ever.
            Init::V6(init) => check("init", unsafe { init(logger) })?,
            Init::V10(init) => {
                // SAFETY: so does the callback.
                check("init", unsafe {
                    init(logger, Some(profiler::CALLBACK_V10))
                })?
            }
            Init::V11(init, finalize) => {
                let (mut raw, mut comm) = (null_mut(), comm_config(&config));
                // SAFETY: as above, and the other pointers are to locals.
                check("init", unsafe {
                    init(&mut raw, config.comm_id, &mut comm, logger, callback)
                })?;
                object = Object::new(raw, "finalize", finalize);
            }
        }
        *done = true;
        Ok(Self(Arc::new(Context {
            object,
            config,
            plugin: plugin.clone(),
        })))
    }

    /// The plugin.
    pub fn plugin(&self) -> &Plugin {
        &self.0.plugin
    }

    /// The plugin's context; null before v11.
    pub fn as_raw(&self) -> Opaque {
        self.0.object.raw
    }

    /// How many devices there are.
    pub fn devices(&self) -> Result<c_int> {
        let mut count = 0;
        // SAFETY: the pointer is to a local.
        check("devices", unsafe { (self.entries().devices)(&mut count) })?;
        Ok(count)
    }

    /// Describes a device.
    pub fn properties(&self, device: c_int) -> Result<Properties> {
        Properties::query(self.plugin().table(), device)
    }

    /// Fuses devices into a new one, and gives its index.
    ///
    /// # Panics
    /// If the ABI version has no room for so many.
    pub fn make_device(&self, parts: &[c_int]) -> Result<c_int> {
        match self.plugin().table() {
            Table::V6(_) | Table::V7(_) | Table::V8(_) => fuse::<0>(None, parts),
            Table::V9(t) => fuse(t.tail.make_v_device, parts),
            Table::V10(t) => fuse(t.tail.make_v_device, parts),
            Table::V11(t) => fuse(t.tail.make_v_device, parts),
            Table::V12(t) => fuse(t.tail.make_v_device, parts),
        }
    }

    /// Listens for one connection.
    pub fn listen(&self, device: c_int) -> Result<Listener> {
        let (mut handle, mut raw) = ([0; HANDLE_SIZE], null_mut());
        let place = handle.as_mut_ptr().cast();
        // SAFETY: the handle has the size that the ABI names.
        check("listen", unsafe {
            match self.entries().listen {
                Versioned::Old(listen) => listen(device, place, &mut raw),
                Versioned::New(listen) => listen(self.as_raw(), device, place, &mut raw),
            }
        })?;
        let object = Object::new(raw, "closeListen", self.entries().close_listen);
        Ok(Listener {
            object,
            handle,
            net: self.clone(),
        })
    }

    /// Calls `connect` once. `None` means "call again".
    pub fn connect(&self, device: c_int, handle: &mut Handle) -> Result<Option<Sender>> {
        let (mut raw, mut offload, mut config) =
            (null_mut(), null_mut(), comm_config(self.config()));
        let handle = ptr::from_mut(handle).cast();
        // SAFETY: the handle has the size that the ABI names, and the rest are locals.
        check("connect", unsafe {
            match self.entries().connect {
                Connect::V6(connect) => connect(device, handle, &mut raw),
                Connect::V7(connect) => connect(device, handle, &mut raw, &mut offload),
                Connect::V10(connect) => {
                    connect(device, &mut config, handle, &mut raw, &mut offload)
                }
                Connect::V11(connect) => {
                    connect(self.as_raw(), device, handle, &mut raw, &mut offload)
                }
            }
        })?;
        Ok((!raw.is_null()).then(|| Sender::new(self, raw)))
    }

    /// Connects to `handle` and accepts on `listener` in turns, as the ranks of a ring must, then
    /// closes the listener.
    pub fn connect_and_accept(
        &self,
        device: c_int,
        mut handle: Handle,
        mut listener: Listener,
        limit: Duration,
    ) -> Result<(Sender, Receiver)> {
        let (mut sender, mut receiver) = (None, None);
        let both = poll(limit, "connect and accept", || {
            if sender.is_none() {
                sender = self.connect(device, &mut handle)?;
            }
            if receiver.is_none() {
                receiver = listener.accept()?;
            }
            let ready = sender.is_some() && receiver.is_some();
            Ok(if ready {
                sender.take().zip(receiver.take())
            } else {
                None
            })
        })?;
        listener.close()?;
        Ok(both)
    }

    /// Makes both ends of a connection on this thread.
    pub fn pair(&self, device: c_int, limit: Duration) -> Result<(Sender, Receiver)> {
        let listener = self.listen(device)?;
        self.connect_and_accept(device, listener.handle(), listener, limit)
    }

    /// Finalizes now, and reports the result that dropping would ignore.
    ///
    /// # Panics
    /// If a clone, or anything made from it, is still alive.
    pub fn finalize(self) -> Result<()> {
        let mut context = Arc::into_inner(self.0).expect("connections are closed before finalize");
        context.object.close()
    }

    pub(crate) fn entries(&self) -> &Entries {
        &self.0.plugin.0.entries
    }

    pub(crate) fn config(&self) -> &Config {
        &self.0.config
    }
}

/// Waits for one connection.
#[derive(Debug)]
pub struct Listener {
    object: Object,
    handle: Handle,
    net: Net,
}

impl Listener {
    /// What the peer connects to.
    pub fn handle(&self) -> Handle {
        self.handle
    }

    /// Calls `accept` once. `None` means "call again".
    pub fn accept(&mut self) -> Result<Option<Receiver>> {
        let (mut raw, mut offload) = (null_mut(), null_mut());
        // SAFETY: the listener is open, and the pointers are to locals.
        check("accept", unsafe {
            match self.net.entries().accept {
                Versioned::Old(accept) => accept(self.object.raw, &mut raw),
                Versioned::New(accept) => accept(self.object.raw, &mut raw, &mut offload),
            }
        })?;
        Ok((!raw.is_null()).then(|| Receiver::new(&self.net, raw)))
    }

    /// Closes now, and reports the result that dropping would ignore.
    pub fn close(mut self) -> Result<()> {
        self.object.close()
    }
}

fn comm_config(config: &Config) -> CommConfig {
    CommConfig {
        traffic_class: config.traffic_class.unwrap_or(TRAFFIC_CLASS_UNDEFINED),
    }
}

fn fuse<const N: usize>(entry: Option<MakeVDevice<VDevice<N>>>, parts: &[c_int]) -> Result<c_int> {
    let entry = entry.ok_or(Error::NoEntry("makeVDevice"))?;
    let mut request = VDevice {
        ndevs: parts.len() as c_int,
        devs: [0; N],
    };
    request.devs[..parts.len()].copy_from_slice(parts);
    let mut device = -1;
    // SAFETY: the pointers are to locals.
    check("makeVDevice", unsafe { entry(&mut device, &mut request) })?;
    Ok(device)
}
