//! A message that is longer than its buffer.

use crate::{
    guards::{EMULATED, greet, poll_briefly},
    simulator::{case, info, posted, simulated, since},
};
use libfabric::{Caps, ErrorKind, Info};
use support::{LONG, Pair, TestResult, assert_fails, pattern, skip};

/// One for each protocol: eager, medium, with credits, and by the receiver's RDMA.
const LENGTHS: [usize; 4] = [1000, 60_000, 200_000, 2 << 20];

#[test]
fn on_efa() {
    simulated(|| {
        case(&[], || {
            is_truncated_and_spoils_nothing(&info(Caps::MSG), &LENGTHS)
                .inspect(|()| assert!(posted(0, c"reads") > 0))
        });
        case(&[EMULATED], || {
            is_truncated_and_spoils_nothing(&info(Caps::MSG), &LENGTHS)
        });
    });
}

#[test]
fn on_efa_direct() {
    simulated(|| {
        if !since(2, 1) {
            return skip("efa-direct needs libfabric 2.1");
        }
        case(&[], || {
            is_truncated_and_spoils_nothing(
                &efa::direct_hints().caps(Caps::MSG).first()?,
                &[20, 8000],
            )
        });
    });
}

fn is_truncated_and_spoils_nothing(info: &Info, lengths: &[usize]) -> TestResult {
    let pair = Pair::open(info)?;
    greet(&pair)?;
    poll_briefly(&pair.domain);
    for &len in lengths {
        for (room, is_early) in [(0, false), (10, true), (len - 1, false)] {
            let send = || pair.a.send(pair.to_b, pattern(len, 1)).post();
            let early = is_early.then(send).transpose()?;
            pair.domain.progress()?;
            let incoming = pair.b.recv(vec![0u8; room]).post()?;
            let outgoing = early.map_or_else(send, Ok)?;
            assert_fails(
                incoming.wait_timeout(LONG),
                ErrorKind::Truncated,
                &format!("the buffer has {room} bytes"),
            );
            outgoing.wait_timeout(LONG)?;
            greet(&pair)?;
        }
    }
    Ok(())
}
