//! Entry points for a fuzzer, one for each parser. Each panics if the parser breaks a promise.

use super::{
    pmi::wire::{self, Reply},
    table,
    tcp::frame::{Frame, MAX_ENTRY_LEN},
};

/// A line from a PMI launcher, and the value in it.
pub fn pmi_reply(bytes: &[u8]) {
    const LIMIT: usize = 256;
    let Ok(Some((reply, len))) = Reply::parse(bytes) else {
        return;
    };
    assert_eq!(bytes[len - 1], b'\n');
    let mut value = Vec::new();
    let _ = wire::decode_piece(
        reply.field("value").unwrap_or_default().as_bytes(),
        &mut value,
        LIMIT,
    );
    assert!(value.len() <= LIMIT);
}

/// Any bytes come back from PMI's values as they went in.
pub fn pmi_value(bytes: &[u8]) {
    const ROOM: usize = 16;
    let mut decoded = Vec::new();
    let mut more = true;
    for piece in wire::encode_pieces(bytes, ROOM) {
        assert!(
            more && piece.len() <= ROOM && piece.bytes().all(|byte| byte.is_ascii_alphanumeric())
        );
        more =
            wire::decode_piece(piece.as_bytes(), &mut decoded, bytes.len()).expect("our own piece");
    }
    assert!(!more && decoded == bytes);
}

/// A frame between rank 0 and another rank.
pub fn tcp_frame(bytes: &[u8]) {
    if let Ok(Some((frame, len))) = Frame::parse(bytes, MAX_ENTRY_LEN) {
        assert_eq!(*frame.encode(), bytes[..len]);
    }
}

/// The table of every rank's entry, after one byte for the number of ranks.
pub fn gathered_table(bytes: &[u8]) {
    if let Some((&size, packed)) = bytes.split_first() {
        if let Ok(entries) = table::unpack(packed, size.into()) {
            assert_eq!(entries.len(), size.into());
            assert_eq!(table::pack(&entries), packed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    /// Every prefix of `valid`, and every change of one byte.
    fn damage(valid: &[u8], check: fn(&[u8])) {
        for index in 0..valid.len() {
            check(&valid[..index]);
            let mut changed = valid.to_vec();
            for byte in 0..=u8::MAX {
                changed[index] = byte;
                check(&changed);
            }
        }
    }

    #[test]
    fn damaged_input_breaks_no_promise() {
        damage(b"cmd=get_result rc=0 value=m00ff\n", pmi_reply);
        damage(b"two whole pieces", pmi_value);
        damage(
            &[&[3], &table::pack(&[vec![1, 2], vec![], vec![3]])[..]].concat(),
            gathered_table,
        );
        for frame in [
            Frame::Greeting { job: 1 },
            Frame::Hello {
                job: 1,
                rank: 2,
                size: 3,
            },
            Frame::Barrier,
            Frame::Entry(vec![1, 2]),
            Frame::Overdue { waited_ms: 5 },
            Frame::Table(vec![3]),
            Frame::Failure {
                kind: ErrorKind::TimedOut,
                message: "late".into(),
            },
        ] {
            let bytes = frame.encode();
            damage(&bytes, tcp_frame);
            assert_eq!(
                Frame::parse(&bytes, MAX_ENTRY_LEN).unwrap(),
                Some((frame, bytes.len()))
            );
        }
    }

    #[test]
    fn input_past_a_limit_is_refused_before_it_is_complete() {
        assert!(Reply::parse(&[b'a'; 4095]).unwrap().is_none());
        assert!(Reply::parse(&[b'a'; 4096]).is_err());
        assert!(
            Frame::parse(b"E\x00\x00\x01\x00", MAX_ENTRY_LEN)
                .unwrap()
                .is_none()
        );
        assert!(Frame::parse(b"E\x01\x00\x01\x00", MAX_ENTRY_LEN).is_err());
        assert!(wire::decode_piece(b"e0000", &mut Vec::new(), 1).is_err());
    }
}
