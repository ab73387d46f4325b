//! The early messages of tcp's own reliable endpoints. The other providers show that the outcome is the usual one.

use crate::fixtures::*;
use libfabric::*;
use support::*;

cases! {
    #[on(rxm, sockets, shm, rxd)]
    fn a_message_stays_with_its_endpoint(provider: &str) -> TestResult {
        let [a, b, c] = endpoints(provider, Caps::empty())?;
        b.insert(&a.address()?)?;
        let to_b = a.insert(&b.address()?)?;
        exchange(&a, to_b, &b, 8, 0)?;
        let _sent = a.send(to_b, pattern(8, 7)).tag(7).post()?;
        poll(&a, SOON)?;
        let thief = c.recv(vec![0u8; 8]).tag(7).post()?;
        assert!(!thief.done_within(SOON), "c received a message for b");
        assert_eq!(b.recv(vec![0u8; 8]).tag(7).post()?.wait_timeout(LONG)?.message(), pattern(8, 7));
        Ok(())
    }

    #[on(rxm, sockets, shm, rxd)]
    fn the_last_early_message_can_be_received_first(provider: &str) -> TestResult {
        let us = open(provider, Caps::empty())?;
        let mut sender = Other::start(&us)?;
        us.insert(&sender.address)?;
        for tag in 100..200 {
            sender.send(8, tag)?;
        }
        for tag in (100..200).rev() {
            let received = us.recv(vec![0u8; 8]).tag(tag).post()?.wait_timeout(LONG)?;
            assert_eq!(received.message(), pattern(8, tag as u8));
        }
        Ok(())
    }
}
