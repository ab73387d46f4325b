//! A choice of providers, in the notation of `FI_PROVIDER`.

use crate::error::{Error, Result};

/// Names in lower case, each a provider or a stack such as `tcp;ofi_rxm`.
pub(super) enum Selection {
    Only(Vec<String>),
    Except(Vec<String>),
}

impl Selection {
    pub(super) fn parse(text: &str) -> Result<Self> {
        let layers: Vec<&str> = text.split(';').map(str::trim).collect();
        let list = layers.join(";").to_ascii_lowercase();
        let excludes = list.starts_with('^');
        if !excludes && list.contains('^') {
            return Err(Error::invalid(format!(
                "{text:?} both names and excludes providers: `^` goes first, and excludes all that follow"
            )));
        }
        let names: Vec<String> = list
            .split(|c: char| c == ',' || c.is_whitespace())
            .map(|name| name.trim_start_matches('^').to_owned())
            .filter(|name| !name.is_empty())
            .collect();
        // libfabric parses a name, and has syntax in it that is for its own use.
        let is_malformed = |name: &String| {
            name.split(';').count() > 3 || name.contains('^') || name.split(';').any(str::is_empty)
        };
        if names.is_empty() || names.iter().any(is_malformed) {
            return Err(Error::invalid(format!(
                "{text:?} is not a provider's name, such as \"tcp\" or \"tcp;ofi_rxm\", or a list of them"
            )));
        }
        Ok(if excludes {
            Self::Except(names)
        } else {
            Self::Only(names)
        })
    }

    /// `FI_PROVIDER` itself, in which a space is part of a name.
    pub(super) fn as_libfabric_reads(filter: &str) -> Self {
        let names = |list: &str| list.split(',').map(str::to_ascii_lowercase).collect();
        match filter.strip_prefix('^') {
            Some(list) => Self::Except(names(list)),
            None => Self::Only(names(filter)),
        }
    }

    pub(super) fn admits(&self, provider: &str) -> bool {
        let is_within = |inner: &str, outer: &str| {
            inner.split(';').all(|layer| {
                outer
                    .split(';')
                    .any(|other| other.eq_ignore_ascii_case(layer))
            })
        };
        match self {
            Self::Only(names) => names
                .iter()
                .any(|name| is_within(name, provider) || is_within(provider, name)),
            Self::Except(names) => !names.iter().any(|name| is_within(name, provider)),
        }
    }
}
