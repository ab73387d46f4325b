//! Printing and parsing values in libfabric's spelling.

use crate::error::{Error, Result};
use std::fmt;

/// The longest text that is parsed. Every flag of a set, written out, fits.
const MAX_TEXT: usize = 1024;

/// The names of one type's values.
pub(super) struct Spelling {
    /// What a value is called in messages, with its article.
    pub(super) noun: &'static str,
    /// What may be left out after `FI_`.
    pub(super) prefix: &'static str,
    pub(super) names: &'static [(&'static str, u64)],
}

impl Spelling {
    pub(super) fn name(&self, value: u64) -> Option<&'static str> {
        self.names
            .iter()
            .find(|(_, known)| *known == value)
            .map(|(name, _)| *name)
    }

    pub(super) fn write(&self, value: u64, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name(value) {
            Some(name) => f.pad(name),
            None => f.pad(&format!("{value:#x}")),
        }
    }

    /// The name of each flag in `bits`, then the remaining bits as a number.
    pub(super) fn flag_names(&self, bits: u64) -> Vec<String> {
        let set = self.names.iter().filter(|(_, flag)| bits & flag != 0);
        let unknown = set.clone().fold(bits, |rest, (_, flag)| rest & !flag);
        set.map(|(name, _)| name.to_string())
            .chain((unknown != 0).then(|| format!("{unknown:#x}")))
            .collect()
    }

    pub(super) fn write_flags(&self, bits: u64, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if bits == 0 {
            f.pad("0")
        } else {
            f.pad(&self.flag_names(bits).join(" | "))
        }
    }

    pub(super) fn parse_name(&self, text: &str) -> Result<u64> {
        let word = check_length(text, self.noun)?.trim().to_ascii_uppercase();
        let word = self.shorten(&word);
        let found = self
            .names
            .iter()
            .find(|(name, _)| self.shorten(name) == word);
        found.map(|(_, value)| *value).ok_or_else(|| {
            let advice = match nearest(word, self.names.iter().map(|(name, _)| self.shorten(name)))
            {
                Some(near) => format!("did you mean `{}`?", near.to_ascii_lowercase()),
                None => {
                    format!(
                        "the choices are {}",
                        self.names
                            .iter()
                            .map(|n| n.0)
                            .collect::<Vec<_>>()
                            .join(", ")
                    )
                }
            };
            Error::invalid(format!(
                "`{}` is not {}; {advice}",
                text.escape_debug(),
                self.noun
            ))
        })
    }

    pub(super) fn parse_name_or_number<T: TryFrom<u64>>(&self, text: &str) -> Result<T> {
        let word = check_length(text, self.noun)?.trim().to_ascii_lowercase();
        let number = word
            .strip_prefix("0x")
            .map_or_else(|| word.parse(), |digits| u64::from_str_radix(digits, 16));
        let value = number.or_else(|_| self.parse_name(text))?;
        T::try_from(value)
            .map_err(|_| Error::invalid(format!("{word} is too large for {}", self.noun)))
    }

    pub(super) fn parse_flags(&self, text: &str) -> Result<u64> {
        let words = check_length(text, self.noun)?
            .split(|c: char| c == '|' || c == ',' || c.is_whitespace());
        words
            .filter(|word| !word.is_empty())
            .try_fold(0, |bits, word| {
                Ok(bits | self.parse_name_or_number::<u64>(word)?)
            })
    }

    fn shorten<'a>(&self, name: &'a str) -> &'a str {
        let name = name.strip_prefix("FI_").unwrap_or(name);
        name.strip_prefix(self.prefix).unwrap_or(name)
    }
}

pub(super) fn check_length<'a>(text: &'a str, noun: &str) -> Result<&'a str> {
    if text.len() > MAX_TEXT {
        return Err(Error::invalid(format!(
            "{} bytes are too many for {noun}; the limit is {MAX_TEXT}",
            text.len()
        )));
    }
    Ok(text)
}

/// The candidate that `word` is most likely a misspelling of.
pub(super) fn nearest<'a>(
    word: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    let word = word.to_ascii_lowercase();
    let most = word.len().div_ceil(3);
    let scored = candidates
        .into_iter()
        .filter(|name| word.len() <= name.len() + most)
        .map(|name| {
            let lower = name.to_ascii_lowercase();
            // `rxm` means `ofi_rxm`, though it is four edits away.
            let is_tail = lower
                .strip_suffix(&word)
                .is_some_and(|head| head.ends_with('_'));
            (
                if is_tail {
                    1
                } else {
                    strsim::osa_distance(&word, &lower)
                },
                name,
            )
        });
    let (distance, name) = scored.min_by_key(|(distance, _)| *distance)?;
    (distance <= most).then_some(name)
}

/// Defines a set of flags. Each is `NAME = bit number`, and is spelt `FI_`, the prefix, then
/// `NAME`.
macro_rules! flag_set {
    ($(#[$meta:meta])* $set:ident, $noun:literal, $prefix:literal { $($(#[doc = $doc:literal])* $flag:ident = $bit:literal,)* }) => {
        bitflags::bitflags! {
            $(#[$meta])*
            #[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
            pub struct $set: u64 {
                $($(#[doc = $doc])* const $flag = 1 << $bit;)*
                const _ = !0;
            }
        }

        impl $set {
            pub(super) const SPELLING: Spelling = Spelling {
                noun: $noun,
                prefix: $prefix,
                names: &[$((concat!("FI_", $prefix, stringify!($flag)), 1 << $bit)),*],
            };
        }

        impl std::fmt::Display for $set {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                Self::SPELLING.write_flags(self.bits(), f)
            }
        }

        impl std::fmt::Debug for $set {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Display::fmt(self, f)
            }
        }

        impl std::str::FromStr for $set {
            type Err = $crate::Error;

            fn from_str(text: &str) -> $crate::Result<Self> {
                Self::SPELLING.parse_flags(text).map(Self::from_bits_retain)
            }
        }
    };
}

/// Defines an enum. Each variant is `Name = C value, "C name"`.
macro_rules! choice {
    ($(#[$meta:meta])* $name:ident, $noun:literal, $prefix:literal {
        $($(#[$doc:meta])* $variant:ident = $value:literal, $text:literal,)*
    }) => {
        $(#[$meta])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$doc])* #[doc(alias = $text)] $variant = $value,)*
        }

        impl $name {
            const SPELLING: Spelling = Spelling { noun: $noun, prefix: $prefix, names: &[$(($text, $value)),*] };

            pub(crate) fn from_raw(raw: u32) -> Option<Self> {
                match raw {
                    $($value => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                Self::SPELLING.write(*self as u64, f)
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::Error;

            fn from_str(text: &str) -> $crate::Result<Self> {
                Ok(Self::from_raw(Self::SPELLING.parse_name(text)? as u32).expect("each name has a variant"))
            }
        }
    };
}

/// Defines a number to which providers may add values. Each known one is
/// `NAME = C value, "C name"`.
macro_rules! open_choice {
    ($(#[$meta:meta])* $name:ident, $noun:literal, $prefix:literal { $($constant:ident = $value:literal, $text:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, PartialEq, Eq, Hash)]
        pub struct $name(u32);

        impl $name {
            $(#[doc = concat!("`", $text, "`.")] #[doc(alias = $text)] pub const $constant: Self = Self($value);)*

            const SPELLING: Spelling = Spelling { noun: $noun, prefix: $prefix, names: &[$(($text, $value)),*] };

            /// The value that libfabric numbers `raw`.
            pub const fn from_raw(raw: u32) -> Self {
                Self(raw)
            }

            /// libfabric's number for this value.
            pub const fn as_raw(self) -> u32 {
                self.0
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                Self::SPELLING.write(self.0.into(), f)
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Display::fmt(self, f)
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::Error;

            fn from_str(text: &str) -> $crate::Result<Self> {
                Self::SPELLING.parse_name_or_number(text).map(Self)
            }
        }
    };
}

pub(super) use {choice, flag_set, open_choice};
