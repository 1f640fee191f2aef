//! Turns `FABTRACE_LOG_FILTER` into a set of events, so that the others are never queued.

use fabtrace_dispatch::StartError;
use fabtrace_settings::did_you_mean;
use fabtrace_sink::{Interest, Kind};
use tracing::Subscriber;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{EnvFilter, Registry};

use crate::callsite;

/// The events that `filter` selects. A wrong filter gives a warning and selects them all.
pub(crate) fn interest(filter: &str) -> Result<Interest, StartError> {
    let directives = filter.split(',').map(str::trim).filter(|d| !d.is_empty());
    let directives = Vec::from_iter(directives.map(str::to_ascii_lowercase));
    let checked = (directives.iter().try_for_each(|d| check(d)))
        .and_then(|()| selected(&directives.join(",")));
    match checked {
        Ok(Interest::NONE) => Err(StartError::Unneeded(format!(
            "FABTRACE_LOG_FILTER={filter:?} selects no event"
        ))),
        // Without it a reader could not tell a quiet job from lost lines.
        Ok(interest) => Ok(interest.union(Interest::of(&[Kind::Dropped]))),
        Err(why) => {
            tracing::warn!("FABTRACE_LOG_FILTER={filter:?} is not valid: {why}; using trace");
            Ok(Interest::ALL)
        }
    }
}

/// To an env filter a misspelt event or level is a target that never logs.
fn check(directive: &str) -> Result<(), String> {
    const LEVELS: [&str; 6] = ["off", "error", "warn", "info", "debug", "trace"];
    let target = directive.split('=').next().unwrap_or_default();
    if LEVELS.contains(&directive) || selected(&format!("{target}=trace"))? != Interest::NONE {
        return Ok(());
    }
    let names = Kind::ALL.iter().map(|kind| kind.info().name);
    let hint = did_you_mean(target, names.chain(LEVELS))
        .map(|near| format!(" (did you mean {near}?)"))
        .unwrap_or_default();
    Err(format!("{target} is no level and selects no event{hint}"))
}

fn selected(filter: &str) -> Result<Interest, String> {
    let filter = EnvFilter::builder().parse(filter);
    let subscriber = Registry::default().with(filter.map_err(|error| error.to_string())?);
    let enabled = |&kind: &Kind| subscriber.enabled(callsite::metadata(kind));
    let kinds = Vec::from_iter(Kind::ALL.iter().copied().filter(enabled));
    Ok(Interest::of(&kinds))
}
