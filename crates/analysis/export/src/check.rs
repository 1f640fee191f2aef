//! Finds out whether a selection holds anything, before a file is made for it.

use std::collections::BTreeSet;

use fabtrace_words::{duration, list, printable};

use crate::select::Filter;
use crate::survey::Member;
use crate::write::records_of;
use crate::{Error, Job, Selection};

impl Job {
    /// Fails if nothing is selected, and says which part of the selection is why.
    pub fn check(&self, selection: &Selection) -> Result<(), Error> {
        let of_job = self.members.iter().filter(|it| selection.wants_job(it));
        if let (Some(wanted), None) = (&selection.job_id, of_job.clone().next()) {
            return Err(self.no_such_job(wanted));
        }
        let wanted = of_job.clone().filter(|it| selection.wants(it));
        if wanted.clone().next().is_none() {
            return Err(no_such_rank(
                selection,
                of_job.flat_map(Member::ranks).collect(),
            ));
        }
        let origin_ns = self.origin_ns(selection);
        if !selection.is_narrow()
            || wanted
                .clone()
                .any(|it| self.holds(it, selection, origin_ns))
        {
            return Ok(());
        }
        let ends =
            wanted.flat_map(|it| it.parts.iter().map(|part| it.clock.correct(part.until_ns)));
        let length_ns = ends.max().unwrap_or(0).saturating_sub(origin_ns);
        Err(Error::NothingSelected(duration(length_ns as f64 / 1e9)))
    }

    /// It reads no further than the first record that is selected.
    fn holds(&self, member: &Member, selection: &Selection, origin_ns: u64) -> bool {
        member.parts.iter().any(|part| {
            let Ok(mut contents) = self.inputs[part.input].open() else {
                return false;
            };
            let (mut filter, mut is_met) = (Filter::new(selection, origin_ns), false);
            for mut record in records_of(member, part, &mut contents) {
                member.correct(&mut record);
                filter.offer(&record, &mut |it| is_met |= selection.is_met_by(&it.event));
                if is_met {
                    return true;
                }
            }
            let end_ns = member.clock.correct(part.until_ns);
            filter.finish(end_ns, &mut |it| is_met |= selection.is_met_by(&it.event));
            is_met
        })
    }

    fn no_such_job(&self, wanted: &str) -> Error {
        let mut ids = BTreeSet::from_iter(self.members.iter().map(|it| it.process.job.to_string()));
        ids.remove("");
        Error::NoSuchJob {
            wanted: printable(wanted),
            known: match ids.is_empty() {
                true => "these files name none".to_owned(),
                false => printable(&format!("on record: {}", list(ids))),
            },
        }
    }
}

fn no_such_rank(selection: &Selection, ranks: BTreeSet<i32>) -> Error {
    let wanted = (selection.ranks.iter()).map(|range| match (range.start(), range.end()) {
        (first, last) if first == last => first.to_string(),
        (first, last) => format!("{first}-{last}"),
    });
    Error::NoSuchRank {
        wanted: Vec::from_iter(wanted).join(" or "),
        known: match ranks.first().zip(ranks.last()) {
            Some((least, most)) => format!("the ranks found lie from {least} to {most}"),
            None => "these files name no ranks".to_owned(),
        },
    }
}
