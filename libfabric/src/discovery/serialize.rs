//! serde support: values are their names, and sets of flags are lists of names.

use super::{attributes::Value, *};
use crate::{error::Error, ffi::version::Version};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use std::{fmt, marker::PhantomData, ops::BitOr, str::FromStr};

macro_rules! as_text {
    ($($type:ty),*) => {$(
        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
            }
        }
    )*};
}

as_text!(
    AddressFormat,
    AddressVectorType,
    EndpointType,
    Limit,
    LinkState,
    ParameterType,
    PciAddress
);
as_text!(
    ProgressModel,
    Protocol,
    ResourceManagement,
    ThreadingModel,
    TrafficClass,
    Version
);

macro_rules! as_list {
    ($($type:ty),*) => {$(
        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                Self::SPELLING.flag_names(self.bits()).serialize(serializer)
            }
        }

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                if deserializer.is_human_readable() {
                    deserializer.deserialize_any(FlagsVisitor(PhantomData))
                } else {
                    deserializer.deserialize_seq(FlagsVisitor(PhantomData))
                }
            }
        }
    )*};
}

as_list!(Caps, Mode, MrMode, OpFlags, Order);

struct FlagsVisitor<T>(PhantomData<T>);

impl<'de, T: FromStr<Err = Error> + BitOr<Output = T> + Default> de::Visitor<'de>
    for FlagsVisitor<T>
{
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("flags, as a list or a string")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut names: A) -> Result<T, A::Error> {
        let mut flags = T::default();
        while let Some(name) = names.next_element::<String>()? {
            flags = flags | name.parse().map_err(de::Error::custom)?;
        }
        Ok(flags)
    }
}

impl Serialize for Value {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Absent => serializer.serialize_none(),
            Self::Number(number) => number.serialize(serializer),
            Self::Text(text) => text.serialize(serializer),
            Self::Flags(names) => names.serialize(serializer),
            Self::Group(fields) => {
                serializer.collect_map(fields.iter().map(|(name, value)| (name, value)))
            }
        }
    }
}

/// A map shaped like `fi_info`, without its authorization keys.
impl Serialize for Info {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.attributes().serialize(serializer)
    }
}

impl Serialize for Nic {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.attributes().serialize(serializer)
    }
}
