//! What the barest provider can do: messages of one packet, with no tags, no order and no
//! cancelling.

use crate::fixtures::*;
use libfabric::{ErrorKind::*, *};
use support::*;

in_both_modes! {
    #[caps(Caps::MSG)]
    fn every_size_of_one_packet_arrives_with_its_data<M>(info: &Info) -> TestResult {
        let Pair { a, b, to_b, .. } = Pair::open_as::<M>(info)?;
        let (most, is_one_packet) = (info.max_message_size(), info.max_message_size() < 64 << 10);
        for len in [0, 1, 32, 33, 4096].into_iter().chain(is_one_packet.then_some(most)) {
            for data in [None, Some(u64::from(u32::MAX))] {
                let incoming = b.recv(vec![0u8; len + 3]).post()?;
                let send = data.into_iter().fold(a.send(to_b, pattern(len, 1)), SendBuilder::data);
                send.post()?.wait_timeout(LONG)?;
                let received = incoming.wait_timeout(LONG)?;
                assert!(received.message() == pattern(len, 1), "{len} bytes");
                assert_eq!(received.data(), data);
            }
        }
        if is_one_packet {
            returned(a.send(to_b, vec![0u8; most + 1]).post(), InvalidInput, &format!("at most {most} bytes"));
        }
        Ok(())
    }

    #[caps(Caps::MSG)]
    fn closing_gives_back_the_receives_that_nothing_reached<M>(info: &Info) -> TestResult {
        let (Pair { b, .. }, drops) = (acquainted::<M>(info)?, Drops::default());
        let pending = [b.recv(vec![1u8; 8]).post()?, b.recv(vec![1u8; 1 << 20]).post()?];
        drop(b.recv(drops.watch(vec![0; 8])).post()?);
        drop(b);
        assert_eq!(drops.count(), 1);
        for op in pending {
            assert_eq!(returned(op.wait(), Closed, "the endpoint was closed")[..8], [1; 8]);
        }
        Ok(())
    }
}

#[test]
fn a_flood_sent_ahead_of_its_receives_arrives_once_in_some_order() {
    const COUNT: u32 = 700;
    each(Caps::MSG, |info| {
        let Pair { a, b, to_b, .. } = acquainted::<Local>(info)?;
        let sends = (0..COUNT)
            .map(|number| a.send(to_b, vec![number]).post())
            .collect::<Result<Vec<_>, _>>()?;
        let incoming = (0..COUNT)
            .map(|_| b.recv(vec![0_u32]).post())
            .collect::<Result<Vec<_>, _>>()?;
        let mut numbers: Vec<_> = incoming
            .into_iter()
            .map(|op| op.wait_timeout(LONG).unwrap().message()[0])
            .collect();
        numbers.sort_unstable();
        assert!(numbers.into_iter().eq(0..COUNT));
        Ok(sends
            .into_iter()
            .try_for_each(|send| send.wait_timeout(LONG).map(drop))?)
    });
}
