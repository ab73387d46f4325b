//! What the library in use was built with: its providers and their parameters.

use super::{OwnedInfo, ParameterType};
use crate::{
    error::{Result, check},
    ffi::{c_text, version::Version},
    os::process,
    provider::efa::{fatal_variables, fork},
    sys,
};
use std::ptr;

/// A provider that libfabric has loaded. It may still have no device to offer.
#[derive(Debug, Clone, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Provider {
    name: String,
    version: Version,
}

impl Provider {
    /// The name that [`Hints::provider`](crate::Hints::provider) takes.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The provider's own version.
    pub fn version(&self) -> Version {
        self.version
    }
}

/// Lists the providers that libfabric has loaded, including those that `FI_PROVIDER` hides.
///
/// ```
/// assert!(libfabric::providers()?.iter().any(|provider| provider.name() == "tcp"));
/// # Ok::<(), libfabric::Error>(())
/// ```
///
/// # Errors
/// Fails if the environment has any of the [`fatal_variables`](crate::fatal_variables).
#[doc(alias = "FI_PROV_ATTR_ONLY")]
#[track_caller]
pub fn providers() -> Result<Vec<Provider>> {
    initialised(loaded_providers)
}

pub(super) fn loaded_providers() -> Result<Vec<Provider>> {
    let found = OwnedInfo::blank()?.matches(None, None, sys::FI_PROV_ATTR_ONLY)?;
    let describe = |entry: &OwnedInfo| {
        let [name, ..] = entry.names();
        Provider {
            name,
            version: Version::from_raw(entry.fabric_attr().prov_version),
        }
    };
    Ok(found.iter().map(describe).collect())
}

/// An environment variable that libfabric or a provider reads.
#[derive(Debug, Clone, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[doc(alias = "fi_param")]
pub struct Parameter {
    name: String,
    kind: ParameterType,
    help: String,
    value: Option<String>,
}

impl Parameter {
    /// The variable's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The kind of value that it takes.
    pub fn kind(&self) -> ParameterType {
        self.kind
    }

    /// libfabric's description of it.
    pub fn help(&self) -> &str {
        &self.help
    }

    /// Its value, if it is set.
    pub fn value(&self) -> Option<&str> {
        self.value.as_deref()
    }
}

/// Lists the environment variables that libfabric and its providers read.
///
/// ```
/// for parameter in libfabric::parameters()?.iter().filter(|parameter| parameter.value().is_some()) {
///     println!("{}: {}", parameter.name(), parameter.help());
/// }
/// # Ok::<(), libfabric::Error>(())
/// ```
///
/// # Errors
/// Fails if the environment has any of the [`fatal_variables`](crate::fatal_variables).
#[doc(alias = "fi_getparams")]
#[track_caller]
pub fn parameters() -> Result<Vec<Parameter>> {
    initialised(defined_parameters)
}

#[allow(unsafe_code)]
fn defined_parameters() -> Result<Vec<Parameter>> {
    let mut list = ptr::null_mut();
    let mut count = 0;
    // SAFETY: both arguments are writable.
    check("fi_getparams", unsafe {
        sys::fi_getparams(&mut list, &mut count)
    })?;
    if list.is_null() {
        return Ok(Vec::new());
    }
    // SAFETY: the list has `count` entries, whose strings are null or terminated. It is freed after
    // they are copied.
    unsafe {
        let describe = |entry: &sys::fi_param| Parameter {
            name: c_text::copy(entry.name).unwrap_or_default(),
            kind: ParameterType::from_raw(entry.type_).unwrap_or(ParameterType::String),
            help: c_text::copy(entry.help_string).unwrap_or_default(),
            value: c_text::copy(entry.value),
        };
        let parameters = std::slice::from_raw_parts(list, count as usize)
            .iter()
            .map(describe)
            .collect();
        sys::fi_freeparams(list);
        Ok(parameters)
    }
}

/// Runs `call`, which initialises libfabric, unless that could abort the process.
#[track_caller]
pub(super) fn initialised<R>(call: impl FnOnce() -> Result<R>) -> Result<R> {
    process::enter(|| {
        fatal_variables::check()?;
        fork::note_initialisation();
        crate::provider::with_parameters(call)
    })
}
