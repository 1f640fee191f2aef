//! What `fabtrace info` shows. These structs are its JSON.

use fabtrace_ofi::{Placed, Survey};
use fabtrace_settings::{Loaded, Origin};
use serde::Serialize;

#[derive(Debug, Default, Serialize)]
pub(super) struct Report {
    pub(super) libfabric: Option<String>,
    pub(super) provider: Option<String>,
    /// The end of a sentence that starts with "GPU memory".
    pub(super) gpu_memory: Option<String>,
    /// The end of a sentence that starts with "Progress threads".
    pub(super) progress_threads: Option<String>,
    /// The end of a sentence that starts with "Symmetric memory".
    pub(super) symmetric_memory: Option<String>,
    pub(super) gpus: Vec<String>,
    pub(super) devices: Vec<Device>,
    pub(super) passed_over: Vec<PassedOver>,
    pub(super) settings: Vec<Setting>,
    pub(super) warnings: Vec<String>,
    /// Why the plugin would not start.
    pub(super) errors: Vec<String>,
}

#[derive(Debug, Default, Serialize)]
pub(super) struct Device {
    pub(super) name: String,
    pub(super) speed_mbps: u32,
    pub(super) latency_us: u32,
    pub(super) guid: String,
    pub(super) pci_path: Option<String>,
    pub(super) cuda: bool,
    pub(super) dmabuf: bool,
    pub(super) lifeline_ip: String,
    /// The nearest ones.
    pub(super) gpus: Vec<String>,
    pub(super) rails: Vec<Rail>,
}

#[derive(Debug, Serialize)]
pub(super) struct Rail {
    pub(super) name: String,
    pub(super) speed_mbps: u32,
    pub(super) bus_id: Option<String>,
}

#[derive(Debug, Serialize)]
pub(super) struct PassedOver {
    pub(super) provider: String,
    pub(super) reason: String,
}

#[derive(Debug, Serialize)]
pub(super) struct Setting {
    pub(super) name: String,
    pub(super) value: String,
    /// The variable that gave the value, unless it is the default.
    pub(super) set_by: Option<String>,
}

impl Report {
    pub(super) fn new(survey: Survey, loaded: Loaded) -> Self {
        let passed_over = survey.passed_over.into_iter();
        let settings = loaded.effective.into_iter().map(|setting| Setting {
            name: setting.name,
            value: setting.value,
            set_by: match setting.origin {
                Origin::Default => None,
                Origin::Variable(name) => Some(name),
            },
        });
        let invalid = loaded.errors.iter().map(ToString::to_string);
        Self {
            libfabric: survey.libfabric.map(|version| version.to_string()),
            provider: survey
                .devices
                .first()
                .map(|first| first.device.provider.clone()),
            gpu_memory: survey.gpu_memory,
            progress_threads: survey.progress_threads,
            symmetric_memory: survey.symmetric_memory,
            gpus: survey.gpus,
            devices: survey.devices.into_iter().map(Device::from).collect(),
            passed_over: passed_over
                .map(|p| PassedOver {
                    provider: p.provider,
                    reason: p.reason,
                })
                .collect(),
            settings: settings.collect(),
            warnings: [loaded.warnings, survey.warnings].concat(),
            errors: invalid
                .chain(survey.error.map(|error| error.to_string()))
                .collect(),
        }
    }
}

impl From<Placed> for Device {
    fn from(
        Placed {
            device,
            gpus,
            bus_ids,
        }: Placed,
    ) -> Self {
        let rails = device.rails.into_iter().zip(bus_ids);
        Self {
            name: device.name,
            speed_mbps: device.speed_mbps,
            latency_us: device.latency_us,
            guid: format!("{:016x}", device.guid),
            pci_path: device.pci_path.map(|path| path.display().to_string()),
            cuda: device.cuda,
            dmabuf: device.dmabuf,
            lifeline_ip: device.lifeline_ip.to_string(),
            gpus,
            rails: rails
                .map(|(rail, bus_id)| Rail {
                    name: rail.name,
                    speed_mbps: rail.speed_mbps,
                    bus_id,
                })
                .collect(),
        }
    }
}
