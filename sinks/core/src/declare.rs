//! The macros that derive every form of an event from its one declaration.
//!
//! Outside the `exhaustive` feature the types are non-exhaustive, so that a user's sink keeps
//! compiling when events and fields are added. Inside it, the compiler lists the built-in sinks
//! that must decide about a new event.

macro_rules! choices {
    ($(
        $(#[doc = $doc:literal])+
        $name:ident { $($(#[doc = $variant_doc:literal])+ $variant:ident = $text:literal,)+ }
    )+) => {
    /// Every set of named values.
    #[cfg(feature = "exhaustive")]
    #[doc(hidden)]
    pub const CHOICES: &[$crate::ChoiceInfo] = &[$($crate::ChoiceInfo {
        name: stringify!($name),
        doc: concat!($($doc),+).trim_ascii_start(),
        values: $name::NAMES,
        docs: &[
            "Not known, or added by a later release.",
            $(concat!($($variant_doc),+).trim_ascii_start()),+
        ],
    }),+];

    $(
        $(#[doc = $doc])+
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
        pub enum $name {
            /// Not known, or added by a later release.
            #[default]
            Unknown,
            $($(#[doc = $variant_doc])+ $variant,)+
        }

        impl $name {
            /// Every value, in the order of its encoding.
            pub const ALL: &[Self] = &[Self::Unknown, $(Self::$variant),+];
            const NAMES: &[&str] = &["unknown", $($text),+];

            /// The name in every sink.
            pub const fn name(self) -> &'static str {
                Self::NAMES[self as usize]
            }

            /// The value of this name, or `Unknown`.
            pub fn from_name(name: &str) -> Self {
                match name {
                    $($text => Self::$variant,)+
                    _ => Self::Unknown,
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.name())
            }
        }

        impl $crate::field::Field for $name {
            const TYPE: $crate::FieldType = $crate::FieldType::Choice(Self::NAMES);

            #[inline]
            fn encode(&self, words: &mut [u64]) {
                words[0] = *self as u64;
            }

            fn decode(words: &[u64]) -> Self {
                Self::ALL.get($crate::field::first(words) as usize).copied().unwrap_or_default()
            }

            fn value(&self) -> $crate::Value<'_> {
                $crate::Value::Text(self.name())
            }
        }
    )+};
}

macro_rules! events {
    ($(
        $(#[doc = $doc:literal])+
        $number:literal $text:ident $name:ident {
            $($field:ident: $ty:ty = $field_doc:expr,)+
        }
    )+) => {
        $(
            $(#[doc = $doc])+
            #[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
            #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
            pub struct $name {
                $(#[doc = $field_doc] pub $field: $ty,)+
            }

            impl From<$name> for Event {
                #[inline]
                fn from(event: $name) -> Self {
                    Self::$name(event)
                }
            }

            impl $crate::Typed for $name {
                const KIND: Kind = Kind::$name;
            }
        )+

        /// Any event.
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
        pub enum Event {
            $($(#[doc = $doc])+ $name($name),)+
        }

        /// Which event a record holds. Its number never changes.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]
        pub enum Kind {
            $($(#[doc = $doc])+ $name = $number,)+
        }

        impl Kind {
            /// Every kind.
            pub const ALL: &[Self] = &[$(Self::$name),+];

            /// The kind with this number, if this release knows it.
            pub const fn from_number(number: u64) -> Option<Self> {
                match number {
                    $($number => Some(Self::$name),)+
                    _ => None,
                }
            }

            /// Its name, meaning and fields.
            pub const fn info(self) -> &'static $crate::KindInfo {
                match self {$(
                    Self::$name => const { &$crate::KindInfo {
                        name: stringify!($text),
                        doc: concat!($($doc),+).trim_ascii_start(),
                        fields: &[$($crate::FieldInfo {
                            name: stringify!($field),
                            doc: $field_doc,
                            ty: <$ty as $crate::field::Field>::TYPE,
                        }),+],
                    } },
                )+}
            }

            /// How many words [`Event::encode`] writes.
            #[doc(hidden)]
            pub const fn words(self) -> usize {
                match self {
                    $(Self::$name => 0 $(+ <$ty as $crate::field::Field>::WORDS)+,)+
                }
            }
        }

        impl Event {
            /// Room for the encoding of any event.
            #[doc(hidden)]
            pub const MAX_WORDS: usize = {
                let mut most = 0;
                $(if Kind::$name.words() > most { most = Kind::$name.words(); })+
                most
            };

            /// Which event this is.
            #[inline]
            pub const fn kind(&self) -> Kind {
                match self {
                    $(Self::$name(_) => Kind::$name,)+
                }
            }

            /// Calls `visit` with the name and value of each field, in order.
            pub fn visit<'a>(&'a self, mut visit: impl FnMut(&'static str, $crate::Value<'a>)) {
                match self {$(
                    Self::$name(event) => {
                        $(visit(stringify!($field), $crate::field::Field::value(&event.$field));)+
                    }
                )+}
            }

            /// Writes the fields to the start of `words`, which must have room for
            /// [`Kind::words`], and returns how many that is.
            #[doc(hidden)]
            #[inline(always)]
            pub fn encode(&self, words: &mut [u64]) -> usize {
                let mut at = 0;
                match self {$(
                    Self::$name(event) => {
                        let words = &mut words[..const { Kind::$name.words() }];
                        $(
                            $crate::field::Field::encode(&event.$field, &mut words[at..]);
                            at += <$ty as $crate::field::Field>::WORDS;
                        )+
                    }
                )+}
                at
            }

            /// Reads what any release encoded: missing words are zero, extra ones are ignored.
            #[doc(hidden)]
            pub fn decode(kind: Kind, mut words: &[u64]) -> Self {
                let mut take = |count: usize| {
                    let (taken, rest) = words.split_at(count.min(words.len()));
                    words = rest;
                    taken
                };
                match kind {$(
                    Kind::$name => Self::$name($name {
                        $($field: $crate::field::Field::decode(
                            take(<$ty as $crate::field::Field>::WORDS),
                        ),)+
                    }),
                )+}
            }
        }
    };
}

pub(crate) use {choices, events};
