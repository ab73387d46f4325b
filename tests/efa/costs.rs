//! How often the device is asked for what is slow on hardware.

use crate::simulator::{DEVICE_RDMA, case, info, posted, simulated, since};
use libfabric::{Access, Caps, Info, Memory, MemoryRegion};
use std::ffi::CStr;
use support::{LONG, Pair, TestResult, pattern};

const COUNT: usize = 64;

/// How much a counter of the device gains during `work`.
fn gain(counter: &CStr, work: impl FnOnce() -> TestResult) -> i64 {
    let before = posted(0, counter);
    work().unwrap_or_else(|error| panic!("{error}"));
    let gain = posted(0, counter) - before;
    println!("{gain} {counter:?}");
    gain
}

fn exchange(pair: &Pair, len: usize, count: usize) -> TestResult {
    let (mut outgoing, mut incoming) = (pattern(len, 1), vec![0; len]);
    for _ in 0..count {
        incoming.fill(0);
        let receive = pair.b.recv(incoming).post()?;
        outgoing = pair
            .a
            .send(pair.to_b, outgoing)
            .post()?
            .wait_timeout(LONG)?;
        incoming = receive.wait_timeout(LONG)?.into_buffer();
        assert!(incoming == outgoing);
    }
    Ok(())
}

/// Once the handshake is over, and the provider's pools exist.
fn warm(info: &Info) -> libfabric::Result<Pair> {
    let pair = Pair::open(info)?;
    exchange(&pair, 8, 8).expect("messages go through");
    Ok(pair)
}

#[test]
fn plain_messages_below_a_mebibyte_are_never_registered() {
    simulated(|| {
        case(&[DEVICE_RDMA], || {
            let pair = warm(&info(Caps::MSG))?;
            for len in [17 << 10, 64 << 10, (64 << 10) + 1, (1 << 20) - 1] {
                exchange(&pair, len, 1)?;
                assert_eq!(gain(c"registrations", || exchange(&pair, len, 100)), 0);
            }
            Ok(())
        });
    });
}

fn batches_share_doorbells(info: &Info) -> TestResult {
    let pair @ Pair { a, b, to_b, .. } = &warm(info)?;
    let receives: Vec<_> = (0..COUNT)
        .map(|_| b.recv(vec![0usize]).post())
        .collect::<Result<_, _>>()?;
    let doorbells = gain(c"doorbells", || {
        let sends: Vec<_> = (0..COUNT)
            .map(|number| a.send(*to_b, vec![number]).more().post())
            .collect();
        sends
            .into_iter()
            .try_for_each(|send| Ok(send?.wait_timeout(LONG).map(drop)?))
    });
    assert_eq!(doorbells, 4);
    for (number, receive) in receives.into_iter().enumerate() {
        assert_eq!(receive.wait_timeout(LONG)?.message(), [number]);
    }

    let target = MemoryRegion::new(&pair.b, &Memory::zeroed(COUNT)?, Access::REMOTE_WRITE)?;
    let source = MemoryRegion::new(a, &Memory::from_vec((0..COUNT).collect()), Access::empty())?;
    let reversed = (0..COUNT).map(|page| (page, COUNT - 1 - page));
    let doorbells = gain(c"doorbells", || {
        a.write_pages(*to_b, source.slice(..)?, &target.remote(), 1, reversed)
            .post()?
            .wait_timeout(LONG)?;
        Ok(())
    });
    assert_eq!(doorbells, 4);
    assert!(target.memory().to_vec(..)?.into_iter().eq((0..COUNT).rev()));
    Ok(())
}

#[test]
fn sixteen_operations_share_a_doorbell() {
    simulated(|| {
        let caps = Caps::MSG | Caps::RMA;
        if since(1, 22) {
            case(&[DEVICE_RDMA], || batches_share_doorbells(&info(caps)));
        }
        if since(2, 1) {
            case(&[], || {
                batches_share_doorbells(&efa::direct_hints().caps(caps).first()?)
            });
        }
    });
}
