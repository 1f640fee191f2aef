//! How a summary stores the types that have no `serde` form of their own, for `#[serde(with)]`.

use fabtrace_sink::event::{ConnOpen, Fault, Func, Rail};
use fabtrace_sink::{Event, Text, Typed};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A set of named values.
pub(super) trait Choice: Copy {
    fn name(self) -> &'static str;
    fn from_name(name: &str) -> Self;
}

/// An event's struct.
pub(super) trait Words: Typed + Copy + Into<Event> + Default {
    fn of(event: Event) -> Option<Self>;

    fn to_words(self) -> Vec<u64> {
        let mut words = vec![0; Self::KIND.words()];
        self.into().encode(&mut words);
        words
    }

    fn from_words(words: &[u64]) -> Self {
        Self::of(Event::decode(Self::KIND, words)).unwrap_or_default()
    }
}

macro_rules! implement {
    (Choice: $($choice:ident),+; Words: $($event:ident),+) => {
        $(impl Choice for $choice {
            fn name(self) -> &'static str {
                self.name()
            }

            fn from_name(name: &str) -> Self {
                Self::from_name(name)
            }
        })+
        $(impl Words for $event {
            fn of(event: Event) -> Option<Self> {
                match event {
                    Event::$event(event) => Some(event),
                    _ => None,
                }
            }
        })+
    };
}

implement!(Choice: Fault, Func; Words: ConnOpen, Rail);

/// By its name.
pub(super) mod choice {
    use super::*;

    pub(in crate::summary) fn serialize<S: Serializer>(
        it: &impl Choice,
        out: S,
    ) -> Result<S::Ok, S::Error> {
        out.serialize_str(it.name())
    }

    pub(in crate::summary) fn deserialize<'a, D: Deserializer<'a>, T: Choice>(
        input: D,
    ) -> Result<T, D::Error> {
        <&str>::deserialize(input).map(T::from_name)
    }
}

pub(super) mod text {
    use super::*;

    pub(in crate::summary) fn serialize<S: Serializer, const N: usize>(
        it: &Text<N>,
        out: S,
    ) -> Result<S::Ok, S::Error> {
        out.serialize_str(it.as_str())
    }

    pub(in crate::summary) fn deserialize<'a, D: Deserializer<'a>, const N: usize>(
        input: D,
    ) -> Result<Text<N>, D::Error> {
        <&str>::deserialize(input).map(Text::new)
    }
}

/// As the words of its record, so that it may gain fields.
pub(super) mod event {
    use super::*;

    pub(in crate::summary) fn serialize<S: Serializer>(
        it: &impl Words,
        out: S,
    ) -> Result<S::Ok, S::Error> {
        it.to_words().serialize(out)
    }

    pub(in crate::summary) fn deserialize<'a, D: Deserializer<'a>, T: Words>(
        input: D,
    ) -> Result<T, D::Error> {
        Vec::deserialize(input).map(|words| T::from_words(&words))
    }
}

pub(super) mod events {
    use super::*;

    pub(in crate::summary) fn serialize<S: Serializer>(
        all: &[impl Words],
        out: S,
    ) -> Result<S::Ok, S::Error> {
        out.collect_seq(all.iter().map(|it| it.to_words()))
    }

    pub(in crate::summary) fn deserialize<'a, D: Deserializer<'a>, T: Words>(
        input: D,
    ) -> Result<Vec<T>, D::Error> {
        let all = Vec::<Vec<u64>>::deserialize(input)?;
        Ok(all.iter().map(|words| T::from_words(words)).collect())
    }
}

/// A time, and a status as `wait` gives it.
pub(super) mod ending {
    use std::os::unix::process::ExitStatusExt;
    use std::process::ExitStatus;

    use super::*;
    use crate::Seconds;

    type Ending<Status> = Option<(Seconds, Option<Status>)>;

    pub(in crate::summary) fn serialize<S: Serializer>(
        it: &Ending<ExitStatus>,
        out: S,
    ) -> Result<S::Ok, S::Error> {
        (it.map(|(time, status)| (time, status.map(ExitStatus::into_raw)))).serialize(out)
    }

    pub(in crate::summary) fn deserialize<'a, D: Deserializer<'a>>(
        input: D,
    ) -> Result<Ending<ExitStatus>, D::Error> {
        let ending = Ending::<i32>::deserialize(input)?;
        Ok(ending.map(|(time, status)| (time, status.map(ExitStatus::from_raw))))
    }
}

/// As the JSON of a clues file, which has rules of its own for change.
pub(super) mod json {
    use fabtrace_clues::Clues;
    use serde::{de, ser};

    use super::*;

    pub(in crate::summary) fn serialize<S: Serializer>(
        clues: &Clues,
        out: S,
    ) -> Result<S::Ok, S::Error> {
        out.serialize_str(&serde_json::to_string(clues).map_err(ser::Error::custom)?)
    }

    pub(in crate::summary) fn deserialize<'a, D: Deserializer<'a>>(
        input: D,
    ) -> Result<Clues, D::Error> {
        serde_json::from_str(<&str>::deserialize(input)?).map_err(de::Error::custom)
    }
}
