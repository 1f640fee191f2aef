//! One diagnosis of one job, from its agents.

use std::collections::{BTreeMap, BTreeSet};

use fabtrace_agent::api::Filter;
use fabtrace_diagnose::{Collection, Options, Report, Silence};
use fabtrace_words::{list, printable};

use crate::{Error, Fleet};

impl Fleet {
    /// Diagnoses the job that `options` choose. Only the summaries that may be of it are fetched.
    pub fn diagnose(&mut self, options: &Options<'_>) -> Result<Report, Error> {
        self.call_roll()?;
        let mut ages = BTreeMap::<(&str, u32), f64>::new();
        for pulse in self.ranks().map(|it| it.pulse) {
            let age = ages.entry((&pulse.job_id, pulse.user)).or_insert(pulse.age);
            *age = age.min(pulse.age);
        }
        let mut known = BTreeSet::from_iter(ages.keys().map(|&(id, _)| id.to_owned()));
        known.remove("");
        let mut chosen = Vec::from_iter(ages);
        chosen.retain(|&((id, _), _)| options.job_id.is_none_or(|wanted| wanted == id));
        chosen.sort_by(|(_, a), (_, b)| a.total_cmp(b));
        chosen.truncate(options.job.saturating_add(1));
        if chosen.is_empty() {
            return Err(match options.job_id.map(str::to_owned) {
                Some(wanted) if self.ranks().next().is_some() => {
                    fabtrace_diagnose::Error::NoSuchId { wanted, known }.into()
                }
                _ => Error::NoRanks,
            });
        }

        let (mut collection, mut failed) = (Collection::default(), Vec::new());
        for &((id, user), _) in &chosen {
            known.remove(id);
            let (job_id, user) = (Some(id.to_owned()), Some(user));
            let gathered = self.gather(&Filter { job_id, user });
            collection.extend(gathered.collection);
            failed.extend(gathered.failed.iter().map(Silence::sentence));
        }
        if collection.is_empty() && !failed.is_empty() {
            return Err(Error::Unanswered(failed));
        }
        let mut report = collection.diagnose(options)?;
        if options.job_id.is_none() && !known.is_empty() {
            let note = format!(
                "The agents know of other jobs, for --job-id: {}.",
                list(known)
            );
            report.notes.push(printable(&note));
        }
        Ok(report)
    }
}
