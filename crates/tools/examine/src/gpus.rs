//! Asks NVML about GPUs, where there is one.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::sync::LazyLock;

use fabtrace_clues::Gpu;
use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::{Clock, EccCounter, MemoryError};
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, EventSet, Nvml};

/// The reasons that a GPU at work should not have.
const THROTTLES: [(ThrottleReasons, &str); 6] = [
    (ThrottleReasons::HW_SLOWDOWN, "HW Slowdown"),
    (ThrottleReasons::HW_THERMAL_SLOWDOWN, "HW Thermal Slowdown"),
    (
        ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN,
        "HW Power Brake Slowdown",
    ),
    (ThrottleReasons::SW_THERMAL_SLOWDOWN, "SW Thermal Slowdown"),
    (ThrottleReasons::SW_POWER_CAP, "SW Power Cap"),
    (
        ThrottleReasons::APPLICATIONS_CLOCKS_SETTING,
        "Applications Clocks Setting",
    ),
];
/// A broken GPU can report errors without end.
const MAX_EVENTS: usize = 64;

static NVML: LazyLock<Option<Nvml>> = LazyLock::new(|| Nvml::init().ok());

/// The GPUs that have been asked about, by UUID. NVML is loaded for the first.
#[derive(Debug, Default)]
pub(crate) struct Gpus(BTreeMap<String, Watched>);

#[derive(Debug, Default)]
struct Watched {
    /// NVML tells of an Xid error only those who listened before it.
    events: OnceCell<Option<EventSet<'static>>>,
    xids: Vec<u64>,
}

impl Gpus {
    /// How the GPU is now. Its Xid errors are those since the first reading.
    pub(crate) fn read(&mut self, uuid: &str) -> Option<Gpu> {
        let nvml = NVML.as_ref()?;
        let (watched, device) = (
            self.0.entry(uuid.to_owned()).or_default(),
            nvml.device_by_uuid(uuid),
        );
        watched.listen(nvml, device.as_ref().ok());
        let gpu = Gpu {
            uuid: uuid.to_owned(),
            xids: watched.xids.clone(),
            ..Gpu::default()
        };
        let throttles = device.map(|device| (device.current_throttle_reasons(), device));
        let (throttles, device) = match throttles {
            Ok((Err(NvmlError::GpuLost), _)) | Err(NvmlError::GpuLost) => {
                return Some(Gpu { lost: true, ..gpu });
            }
            Ok((throttles, device)) => (throttles.unwrap_or(ThrottleReasons::NONE), device),
            Err(_) => return Some(gpu),
        };
        let errors = device.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile);
        let clocks = [Device::clock_info, Device::max_clock_info];
        let [now, most] = clocks.map(|clock| clock(&device, Clock::SM).ok());
        Some(Gpu {
            index: device.index().ok(),
            ecc_errors: errors.unwrap_or_default(),
            throttled_by: (THROTTLES.into_iter())
                .filter(|&(reason, _)| throttles.contains(reason))
                .map(|(_, name)| name.to_owned())
                .collect(),
            clock_mhz: now.zip(most),
            ..gpu
        })
    }
}

impl Watched {
    fn listen(&mut self, nvml: &'static Nvml, device: Option<&Device<'static>>) {
        let register = || {
            let set = nvml.create_event_set().ok()?;
            (device?.register_events(EventTypes::CRITICAL_XID_ERROR, set)).ok()
        };
        let Some(set) = self.events.get_or_init(register) else {
            return;
        };
        for event in (0..MAX_EVENTS).map_while(|_| set.wait(0).ok()) {
            if let Some(XidError::Value(xid)) = event.event_data
                && !self.xids.contains(&xid)
            {
                self.xids.push(xid);
            }
        }
    }
}
