//! The byte form of what has one part for each rail.
//!
//! Version 1: two letters, the version, the number of parts, then each part after its length as a
//! little-endian `u16`. The parts are the core's own byte forms, which have checksums.

use crate::invalid;
use libfabric::{Error, ErrorKind, Result};

const VERSION: u8 = 1;

pub(super) struct Stored {
    pub(super) what: &'static str,
    pub(super) magic: [u8; 2],
}

impl Stored {
    pub(super) fn join(&self, parts: impl ExactSizeIterator<Item = Vec<u8>>) -> Vec<u8> {
        let mut bytes = [self.magic, [VERSION, parts.len() as u8]].concat();
        for part in parts {
            bytes.extend((part.len() as u16).to_le_bytes());
            bytes.extend(part);
        }
        bytes
    }

    /// Gives at least one part.
    pub(super) fn split<T>(
        &self,
        bytes: &[u8],
        read: impl Fn(&[u8]) -> Result<T>,
    ) -> Result<Vec<T>> {
        let what = self.what;
        let Some((&[version, count], mut rest)) = bytes
            .strip_prefix(&self.magic)
            .and_then(<[u8]>::split_first_chunk)
        else {
            return Err(invalid(format!(
                "these bytes are not {what} from `to_bytes`"
            )));
        };
        if version != VERSION {
            let message =
                format!("{what} has format version {version}; this library reads {VERSION}");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let mut parts = Vec::new();
        for _ in 0..count {
            let sized = rest.split_first_chunk();
            let part = sized
                .and_then(|(&len, rest)| rest.split_at_checked(u16::from_le_bytes(len).into()));
            let (part, after) = part.ok_or_else(|| self.damaged())?;
            parts.push(read(part).map_err(|error| error.context(what))?);
            rest = after;
        }
        if parts.is_empty() || !rest.is_empty() {
            Err(self.damaged())
        } else {
            Ok(parts)
        }
    }

    pub(super) fn damaged(&self) -> Error {
        invalid(format!(
            "these bytes are damaged: the parts of {} do not add up",
            self.what
        ))
    }
}
