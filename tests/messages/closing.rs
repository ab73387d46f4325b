//! Closing an endpoint at a bad moment.

use crate::fixtures::*;
use libfabric::{ErrorKind::*, *};
use std::any::Any;
use support::*;

in_both_modes! {
    #[caps(Caps::MSG | Caps::TAGGED)]
    fn pending_receives_come_back_and_finished_ones_keep_their_message<M>(info: &Info) -> TestResult {
        let (Pair { a, b, to_b, .. }, drops) = (Pair::open_as::<M>(info)?, Drops::default());
        let (finished, later) = (b.recv(vec![0u8; 8]).post()?, b.recv(vec![0u8; 8]).post()?);
        let pending = [b.recv(vec![1u8]).post()?, b.recv(vec![1u8]).tag(1).post()?, b.recv(vec![1u8]).more().post()?];
        drop(b.recv(drops.watch(vec![0; 8])).post()?);
        a.send(to_b, b"early").wait()?;
        a.send(to_b, b"later").wait()?;
        later.wait_timeout(LONG)?;
        let (clone, queue) = (b.clone(), b.receive_queue());
        drop(b);
        assert!(!pending[0].is_done());
        drop(clone);
        assert_eq!(drops.count(), 1);
        assert_eq!(finished.wait()?.message(), b"early");
        for op in pending {
            assert_eq!(returned(op.wait(), Closed, "the endpoint was closed"), [1]);
        }
        assert!(queue.try_event().is_none());
        Ok(())
    }

    #[caps(Caps::MSG)]
    fn a_buffer_may_hold_the_last_handle_of_its_endpoint<M>(info: &Info) -> TestResult {
        let Pair { domain, a, b, to_b, .. } = Pair::open_as::<M>(info)?;
        let (pending, incoming, last) = (a.recv(vec![0u8]).post()?, b.recv(vec![0u8]).post()?, a.clone());
        drop(a.send(to_b, Hooked::new(vec![9], move || _ = &last)).delivered().more().post()?);
        drop((a, domain));
        returned(pending.wait_timeout(LONG), Closed, "");
        assert_eq!(incoming.wait_timeout(LONG)?.message(), [9]);
        Ok(())
    }
}

/// Drops the handles of one endpoint in orders in which each comes at each place.
pub fn drop_in_many_orders(info: &Info) -> TestResult {
    const HANDLES: usize = 6;
    for order in 0..2 * HANDLES {
        let domain = Domain::open(info)?;
        let drops = Drops::default();
        let endpoint = Endpoint::open(&domain)?;
        endpoint.insert(&endpoint.address()?)?;
        let mut handles: [Box<dyn Any>; HANDLES] = [
            Box::new(domain.fabric().clone()),
            Box::new(domain),
            Box::new(endpoint.address_vector().clone()),
            Box::new(endpoint.receive_queue()),
            Box::new(endpoint.recv(drops.watch(vec![0; 8])).post()?),
            Box::new(endpoint),
        ];
        handles.rotate_left(order / 2);
        if order % 2 == 1 {
            handles.reverse();
        }
        drop(handles);
        assert_eq!(drops.count(), 1, "order {order}");
    }
    Ok(())
}

#[test]
fn a_neighbour_may_close_with_its_messages_unread() {
    on(&["shm"], Caps::MSG, |info| {
        for (len, is_first_contact) in [(8, true), (8, false), (64 << 10, false)] {
            let open = || Endpoint::open(&Domain::open(info)?);
            let Pair {
                a,
                b,
                to_a,
                to_b,
                domain,
            } = Pair::of(open()?, open()?)?;
            if !is_first_contact {
                let _polling = domain.progress_thread()?;
                let _sent = a.send(to_b, b"hello").post()?;
                b.recv(vec![0u8; 8]).post()?.wait_timeout(LONG)?;
            }
            drop(a.send(to_b, pattern(len, 1)).post()?);
            drop((a, domain));
            match b.recv(vec![0u8; len]).post()?.wait_timeout(SHORT) {
                nothing if is_first_contact => assert_fails(nothing, TimedOut, ""),
                received => assert!(received?.message() == pattern(len, 1)),
            }
            let unanswered = b.send(to_a, pattern(64 << 10, 2)).post()?;
            assert_fails(unanswered.wait_timeout(SHORT), TimedOut, "");
            assert_delivers(&b, b.insert(&b.address()?)?, &b);
        }
        Ok(())
    });
}

#[test]
fn closing_in_the_middle_of_a_message_is_survived_by_both_ends() {
    everywhere(Caps::MSG, |info| {
        for closes_sender in [false, true] {
            let Pair {
                domain, a, b, to_b, ..
            } = acquainted::<Shared>(info)?;
            let len = LARGE.min(a.info().max_message_size());
            let incoming = b.recv(vec![0u8; len]).post()?;
            let sent = a.send(to_b, vec![1u8; len]).post()?;
            (0..3).try_for_each(|_| domain.progress())?;
            let (closed, survivor) = if closes_sender { (a, b) } else { (b, a) };
            drop(closed);
            let incoming = incoming.wait_timeout(SHORT);
            let sent = sent.wait_timeout(SHORT);
            assert!(
                incoming
                    .as_ref()
                    .ok()
                    .is_none_or(|whole| whole.message() == vec![1; len])
            );
            let incoming = incoming.err().map(Error::from);
            let sent = sent.err().map(Error::from);
            let (own, other) = if closes_sender {
                (sent, incoming)
            } else {
                (incoming, sent)
            };
            assert!(
                own.as_ref().is_none_or(|error| error.kind() == Closed),
                "{own:?}"
            );
            assert!(
                other
                    .as_ref()
                    .is_none_or(|error| matches!(error.kind(), TimedOut | Unreachable)),
                "{other:?}"
            );
            survivor.address()?;
        }
        Ok(())
    });
}

#[test]
fn a_buffer_that_another_process_can_still_read_is_withheld() {
    two_processes(
        &["shm"],
        Caps::MSG,
        |info, link| {
            let domain = Domain::open(info)?;
            let drops = Drops::default();
            let endpoint = Endpoint::open(&domain)?;
            let peer = link.introduce(&endpoint)?;
            let queue = endpoint.transmit_queue();
            endpoint.send(peer, b"hello").post()?.wait_timeout(LONG)?;
            link.meet_while_polling(&domain)?;
            let sent = endpoint.send(peer, drops.watch(pattern(LARGE, 1))).post()?;
            drop(endpoint);
            let failed = sent.wait().err().expect("the endpoint has closed");
            assert_eq!(
                (failed.kind(), failed.into_buffer().is_none(), drops.count()),
                (Closed, true, 0)
            );
            link.meet()?;
            poll_until(queue.domain(), || drops.count() == 1);
            Ok(link.meet()?)
        },
        |info, link| {
            let endpoint = Endpoint::open(&Domain::open(info)?)?;
            link.introduce(&endpoint)?;
            endpoint.recv(vec![0u8; 8]).post()?.wait_timeout(LONG)?;
            link.meet()?;
            link.meet()?;
            assert!(
                endpoint
                    .recv(vec![0u8; LARGE])
                    .post()?
                    .wait_timeout(LONG)?
                    .message()
                    == pattern(LARGE, 1)
            );
            Ok(link.meet()?)
        },
    );
}

#[test]
fn a_receiver_closes_over_a_message_that_has_stopped_halfway() {
    on(&polled(), Caps::MSG, |info| {
        let Pair { a, b, to_b, .. } = apart(info)?;
        let incoming = b.recv(vec![0u8; LARGE]).post()?;
        let sent = a.send(to_b, vec![1u8; LARGE]).post()?;
        incoming.done_within(SHORT);
        sent.is_done();
        incoming.done_within(SHORT);
        drop(b);
        match incoming.wait() {
            Ok(whole) => assert!(whole.message() == vec![1; LARGE]),
            Err(failed) => {
                assert_eq!(failed.kind(), Closed, "{failed}");
                let buffer = failed.into_buffer();
                let before = buffer.clone();
                sent.done_within(SHORT);
                assert!(buffer == before, "it was written after it came back");
            }
        }
        Ok(())
    });
}

/// tcp lets a receive take a message that is arriving at another endpoint, which goes on filling
/// the buffer.
#[test]
fn a_buffer_that_comes_back_is_not_filled_by_another_endpoint() {
    const LEN: usize = 32 << 20;
    on(&["tcp"], Caps::TAGGED, |info| {
        let Pair {
            a: sender,
            b: addressee,
            to_b,
            ..
        } = Pair::of(
            Endpoint::open(&Domain::open(info)?)?,
            Endpoint::open(&Domain::open(info)?)?,
        )?;
        let turn = || {
            sender
                .domain()
                .progress()
                .and(addressee.domain().progress())
        };
        let hello = (
            sender.send(to_b, b"hello").tag(0).post()?,
            addressee.recv(vec![0u8; 8]).tag(0).post()?,
        );
        assert!((0..30_000).any(|_| turn().is_ok() && hello.1.done_within(std::time::Duration::from_millis(1))));

        let _long = sender.send(to_b, vec![1u8; LEN]).tag(1).post()?;
        addressee.receive_queue().wait_event(SHORT).unwrap_err();
        let other = Endpoint::open(addressee.domain())?;
        let receive = other.recv(vec![0u8; LEN]).tag(1).post()?;
        drop(other);
        let (error, buffer) = receive.wait().unwrap_err().into_parts();
        assert_eq!(error.kind(), Closed);
        let before = buffer.clone();
        (0..1000).try_for_each(|_| turn())?;
        assert!(
            buffer == before,
            "the buffer was written after it came back"
        );
        Ok(())
    });
}

#[test]
fn a_long_message_whose_sender_was_dropped_fails_its_receive() {
    for caps in [Caps::MSG, Caps::MSG | Caps::SOURCE] {
        on(&["tcp;ofi_rxm"], caps, |info| {
            let Pair {
                domain, a, b, to_b, ..
            } = acquainted::<Shared>(info)?;
            let drops = Drops::default();
            assert!(
                !a.send(to_b, drops.watch(pattern(1 << 20, 1)))
                    .post()?
                    .done_within(SHORT)
            );
            drop(a);
            b.receive_queue().wait_event(SHORT).unwrap_err();
            assert_fails(
                b.recv(vec![0u8; 1 << 20]).post()?.wait_timeout(LONG),
                Unreachable,
                "connection broke",
            );
            poll_until(&domain, || drops.count() == 1);
            Ok(())
        });
    }
}

#[test]
fn a_long_message_whose_sender_has_died_fails_its_receive() {
    two_processes(
        &["tcp;ofi_rxm"],
        Caps::MSG,
        |info, link| {
            let endpoint = Endpoint::open(&Domain::open(info)?)?;
            link.introduce(&endpoint)?;
            endpoint.recv(vec![0u8; 8]).post()?.wait_timeout(LONG)?;
            link.meet_while_polling(endpoint.domain())?;
            link.kill();
            // Long enough for the provider to notice.
            endpoint.receive_queue().wait_event(5 * SHORT).unwrap_err();
            let received = endpoint
                .recv(vec![0u8; 1 << 20])
                .post()
                .and_then(|op| op.wait_timeout(LONG));
            returned(received, Unreachable, "");
            assert_delivers(&endpoint, endpoint.insert(&endpoint.address()?)?, &endpoint);
            Ok(())
        },
        |info, link| {
            let endpoint = Endpoint::open(&Domain::open(info)?)?;
            let peer = link.introduce(&endpoint)?;
            endpoint.send(peer, b"hello").post()?.wait_timeout(LONG)?;
            let sent = endpoint.send(peer, pattern(1 << 20, 1)).post()?;
            sent.done_within(SHORT);
            link.meet()?;
            sent.done_within(LONG);
            Ok(())
        },
    );
}

#[test]
fn sockets_does_not_close_under_an_acknowledgement() {
    // So that freed memory is spoilt at once.
    isolated_under(
        &[],
        &[
            ("MALLOC_PERTURB_", "165"),
            ("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0"),
        ],
        || {
            let domain = Domain::open(&support::info("sockets", Caps::MSG))?;
            let receiver = Endpoint::open(&domain)?;
            // More transmits than the domain has places, which any that are cut short would keep.
            for round in 0..40 {
                let sender = Endpoint::open(&domain)?;
                let peer = sender.insert(&receiver.address()?)?;
                for _ in 0..8 {
                    let send = sender.send(peer, vec![1u8; 64]);
                    drop(if round % 2 == 0 { send.inject() } else { send }.post()?);
                }
                std::thread::sleep(std::time::Duration::from_micros(round * 37));
                drop(sender);
                for _ in 0..8 {
                    receiver.recv(vec![0u8; 64]).post()?.wait_timeout(LONG)?;
                }
            }
            Ok(())
        },
    );
}

#[test]
fn a_long_message_with_a_tag_is_not_cut_by_dropping_its_sender() {
    case("tcp", |provider| {
        let Pair {
            domain, a, b, to_b, ..
        } = acquainted::<Shared>(&info(provider, Caps::MSG | Caps::TAGGED))?;
        let message = std::sync::Arc::<[u8]>::from(pattern(64 << 20, 1));
        let _sent = a.send(to_b, message.clone()).tag(3).post()?;
        domain.progress()?;
        drop(a);
        b.receive_queue().wait_event(SHORT).unwrap_err();
        assert!(
            *b.recv(vec![0u8; 64 << 20])
                .tag(3)
                .post()?
                .wait_timeout(LONG)?
                .message()
                == *message
        );
        Ok(())
    });
}
