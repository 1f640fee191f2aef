//! The worker that starts the plugin as the job would.

use std::collections::BTreeSet;

use fabtrace_driver::{Plugin, log};
use fabtrace_ofi::Survey;
use fabtrace_settings::Loaded;

use super::hazards::{self, Job};
use super::{quote, tidy};
use crate::messages::{Description, Nic, Profile};

/// How many warnings of one host are passed on.
const MAX_WARNINGS: usize = 32;

pub(super) fn this_host(plugin: &Plugin, hosts: usize) -> Description {
    let started = start(plugin);
    let mut warnings = Vec::from_iter(log::warnings().iter().map(|line| tidy(line)));
    // NCCL's tables say nothing of rails, so this asks as `fabtrace info` does.
    let settings = Loaded::from_env().settings;
    let survey = Survey::take(&settings);
    let profile = started.and_then(|()| profile(&survey));
    match &profile {
        Ok(profile) => {
            let is_tcp = ["tcp", "net"].contains(&&*profile.provider);
            let rails = profile.rails.iter().copied().max().filter(|_| is_tcp);
            let job = Job {
                hosts,
                ranks_per_host: survey.gpus.len().max(1),
                tcp_rails: rails.unwrap_or(0),
            };
            warnings.extend(hazards::of(job, &settings));
        }
        // The plugin logs its errors as warnings.
        Err(error) => warnings.retain(|warning| warning != error),
    }
    warnings.truncate(MAX_WARNINGS);
    Description { profile, warnings }
}

/// Goes as far as a job does before it needs a peer.
fn start(plugin: &Plugin) -> Result<(), String> {
    let open_devices = || {
        let net = plugin.init(0)?;
        (0..net.devices()?).try_for_each(|device| net.listen(device)?.close())
    };
    open_devices().map_err(|error| quote(&error))
}

fn profile(survey: &Survey) -> Result<Profile, String> {
    let devices = Vec::from_iter(survey.devices.iter().map(|placed| &placed.device));
    let Some(first) = devices.first() else {
        let error = survey.error.as_ref();
        return Err(error.map_or("there is no device".into(), |it| it.to_string()));
    };
    let mut seen = BTreeSet::new();
    let nics = devices.iter().flat_map(|device| {
        device.rails.iter().map(|rail| Nic {
            name: rail.name.clone(),
            speed_mbps: rail.speed_mbps,
            ipv6: device.lifeline_ip.is_ipv6(),
        })
    });
    Ok(Profile {
        provider: first.provider.clone(),
        rails: devices.iter().map(|device| device.rails.len()).collect(),
        nics: nics.filter(|nic| seen.insert(nic.name.clone())).collect(),
    })
}
