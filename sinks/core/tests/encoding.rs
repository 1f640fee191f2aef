//! The word encoding, which recorder files and sink libraries depend on for ever.

use fabtrace_sink::event::{CHOICES, Outcome, SendComplete};
use fabtrace_sink::{Event, FieldType, Kind, Text};
use fabtrace_testkit::sample;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn encoded(event: &Event) -> Vec<u64> {
    let mut words = [u64::MAX; Event::MAX_WORDS];
    let len = event.encode(&mut words);
    words[..len].to_vec()
}

/// A line per event and per set of named values, with all that decides their encoding.
fn layout() -> Vec<String> {
    let events = Kind::ALL.iter().map(|&kind| {
        let fields = kind.info().fields.iter().map(|field| {
            let name = field.name;
            match field.ty {
                FieldType::Unsigned => format!(" {name}"),
                FieldType::Signed => format!(" {name}:signed"),
                FieldType::Flag => format!(" {name}:flag"),
                FieldType::Choice(values) => format!(" {name}:{}..", values[1]),
                FieldType::Text(size) => format!(" {name}:{size}"),
            }
        });
        let (number, name) = (kind as u32, kind.info().name);
        format!("{number} {name}{}", String::from_iter(fields))
    });
    let choices = CHOICES.iter();
    let choices = choices.map(|choice| format!("{} {}", choice.name, choice.values.join(" ")));
    events.chain(choices).collect()
}

#[test]
fn what_was_released_is_only_appended_to() {
    let layout = layout();
    for released in include_str!("released.txt").lines() {
        let kept = |line: &String| format!("{line} ").starts_with(&format!("{released} "));
        assert!(layout.iter().any(kept), "{released} is not in {layout:#?}");
    }
}

#[test]
fn every_event_survives_and_is_as_long_as_its_schema_says() {
    for (number, &kind) in (0..).zip(Kind::ALL) {
        assert_eq!(Kind::from_number(number), Some(kind));
        let words = encoded(&sample(kind));
        assert_eq!(Event::decode(kind, &words), sample(kind));
        let described = kind.info().fields.iter().map(|field| field.ty.words());
        assert_eq!([kind.words(), described.sum()], [words.len(); 2]);
    }
    assert_eq!(Kind::from_number(Kind::ALL.len() as u64), None);
}

#[test]
fn missing_fields_are_zero_and_unknown_values_are_unknown() {
    let short = SendComplete {
        conn: 1,
        msg: 2,
        ..SendComplete::default()
    };
    assert_eq!(short.outcome, Outcome::Unknown);
    for words in [&[1, 2][..], &[1, 2, 0, 0, 99, u64::MAX]] {
        assert_eq!(Event::decode(Kind::SendComplete, words), short.into());
    }
}

#[test]
fn text_is_cut_between_characters() {
    assert_eq!(Text::<8>::new("12345678").as_str(), "1234567");
    assert_eq!(Text::<8>::new("123456é").as_str(), "123456");
    assert_eq!(Text::<8>::from_bytes(b"ab\0cd").as_str(), "ab");
    assert_eq!(Text::<8>::from_bytes(b"ab\xffcd").as_str(), "ab");
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_words_decode_to_an_event_that_round_trips(
        kind in prop::sample::select(Kind::ALL),
        words in prop::collection::vec(prop_oneof![any::<u64>(), 0..12_u64], 0..70),
    ) {
        let event = Event::decode(kind, &words);
        let mut again = encoded(&event);
        prop_assert_eq!(Event::decode(kind, &again), event);
        again.extend(words);
        prop_assert_eq!(Event::decode(kind, &again), event);
    }
}
