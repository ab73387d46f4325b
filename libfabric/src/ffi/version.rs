//! Versions of libfabric and of its providers.

use crate::{
    error::{Error, Result},
    sys,
};
use std::{fmt, str::FromStr};

/// A major and a minor version number.
///
/// ```
/// use libfabric::Version;
///
/// assert!(libfabric::version() >= Version::new(1, 17));
/// assert_eq!("2.1".parse::<Version>()?, Version::new(2, 1));
/// # Ok::<(), libfabric::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[doc(alias = "FI_VERSION")]
pub struct Version {
    major: u16,
    minor: u16,
}

impl Version {
    /// The version of the headers that this crate was built with.
    pub const HEADERS: Self = Self::from_raw(sys::FI_VERSION(
        sys::FI_MAJOR_VERSION,
        sys::FI_MINOR_VERSION,
    ));

    /// The version `major.minor`.
    pub const fn new(major: u16, minor: u16) -> Self {
        Self { major, minor }
    }

    /// The number before the dot.
    pub const fn major(self) -> u16 {
        self.major
    }

    /// The number after the dot.
    pub const fn minor(self) -> u16 {
        self.minor
    }

    pub(crate) const fn from_raw(raw: u32) -> Self {
        Self::new(sys::FI_MAJOR(raw) as u16, sys::FI_MINOR(raw) as u16)
    }

    pub(crate) const fn to_raw(self) -> u32 {
        sys::FI_VERSION(self.major as u32, self.minor as u32)
    }
}

/// The version of the libfabric that this process has loaded. Asking does not initialise it.
#[doc(alias = "fi_version")]
#[allow(unsafe_code)]
pub fn version() -> Version {
    // SAFETY: `fi_version` takes nothing and returns a constant.
    Version::from_raw(unsafe { sys::fi_version() })
}

/// The version of libfabric's interface that this crate asks for: the older of [`version()`] and
/// [`Version::HEADERS`]. Features newer than this are unsupported.
pub fn api_version() -> Version {
    version().min(Version::HEADERS)
}

/// Fails unless the interface in use is at least `needed`, which introduced `feature`.
pub(crate) fn require(needed: Version, feature: impl fmt::Display) -> Result<()> {
    if api_version() >= needed {
        return Ok(());
    }
    let library = version();
    let headers = Version::HEADERS;
    Err(Error::unsupported(format!(
        "{feature} needs libfabric {needed}; this program was built with {headers} and runs on {library}"
    )))
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}.{}", self.major, self.minor))
    }
}

impl fmt::Debug for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Version {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parts = Some(text)
            .filter(|text| text.len() <= "65535.65535".len())
            .and_then(|text| text.split_once('.'));
        parts
            .and_then(|(major, minor)| Some(Self::new(major.parse().ok()?, minor.parse().ok()?)))
            .ok_or_else(|| Error::invalid(format!("`{text:.20}` is not a version such as 1.22")))
    }
}

/// The full name of the release, such as `1.22.0amzn5.0`. Asking does not initialise libfabric.
#[allow(unsafe_code)]
pub(crate) fn release() -> String {
    let mut text = [0_u8; 64];
    // SAFETY: the length is the room that there is, and the value, which must not be null, is not
    // read.
    unsafe {
        sys::fi_tostr_r(
            text.as_mut_ptr().cast(),
            text.len() - 1,
            c"".as_ptr().cast(),
            sys::FI_TYPE_VERSION,
        )
    };
    String::from_utf8_lossy(&text).trim_end_matches('\0').into()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_release_begins_with_the_version() {
        assert!(super::release().starts_with(&format!("{}.", super::version())));
    }
}
