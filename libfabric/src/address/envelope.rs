//! The envelope of stored byte forms: two letters, a version, the body, and a checksum (32-bit
//! FNV-1a) of all that.

use crate::error::{Error, Result};

pub(crate) struct Envelope {
    pub(crate) what: &'static str,
    pub(crate) magic: [u8; 2],
    pub(crate) version: u8,
    pub(crate) longest_body: usize,
}

const HEADER: usize = 3;
const CHECKSUM: usize = 4;

fn checksum(bytes: &[u8]) -> [u8; CHECKSUM] {
    bytes
        .iter()
        .fold(0x811c_9dc5_u32, |sum, &byte| {
            (sum ^ u32::from(byte)).wrapping_mul(0x0100_0193)
        })
        .to_le_bytes()
}

impl Envelope {
    pub(crate) fn seal(&self, body: &[&[u8]]) -> Vec<u8> {
        let mut bytes = [&self.magic[..], &[self.version], &body.concat()].concat();
        bytes.extend(checksum(&bytes));
        bytes
    }

    pub(crate) fn open<'a>(&self, bytes: &'a [u8]) -> Result<&'a [u8]> {
        let what = self.what;
        let len = bytes.len();
        let longest = HEADER + self.longest_body + CHECKSUM;
        if !(HEADER + CHECKSUM..=longest).contains(&len) {
            return Err(Error::invalid(format!(
                "{len} bytes are not {what}, which has at most {longest}"
            )));
        }
        let (sealed, sum) = bytes.split_at(len - CHECKSUM);
        if sealed[..2] != self.magic {
            return Err(Error::invalid(format!(
                "these bytes are not {what} from `to_bytes`"
            )));
        }
        if checksum(sealed) != sum {
            return Err(Error::invalid(format!(
                "these bytes are damaged: the checksum of {what} does not match"
            )));
        }
        if sealed[2] != self.version {
            let found = sealed[2];
            let known = self.version;
            return Err(Error::unsupported(format!(
                "{what} has format version {found}; this library reads {known}"
            )));
        }
        Ok(&sealed[HEADER..])
    }
}
