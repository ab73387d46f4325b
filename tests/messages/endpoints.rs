//! Opening endpoints: what they are bound to, and their options.

use crate::fixtures::*;
use libfabric::{ErrorKind::*, *};
use support::*;

#[test]
fn endpoints_share_queues_and_a_vector() {
    on(&software(), Caps::MSG, |info| {
        share::<Shared>(info).and_then(|()| share::<Local>(info))
    });
}

fn share<M: Threading>(info: &Info) -> TestResult {
    let domain = Domain::open_as::<M>(info)?;
    let sends = CompletionQueue::open(&domain)?;
    let receives = CompletionQueue::open(&domain)?;
    let peers = AddressVector::open(&domain)?;
    let open = || {
        Endpoint::builder(&domain)
            .transmit_queue(&sends)
            .receive_queue(&receives)
            .address_vector(&peers)
            .open()
    };
    let a = open()?;
    let to_a = peers.insert(&a.address()?)?;
    let b = open()?;
    let c = open()?;
    let to_b = peers.insert(&b.address()?)?;
    assert_eq!(
        (a.transmit_queue().as_raw(), b.receive_queue().as_raw()),
        (sends.as_raw(), receives.as_raw())
    );
    assert_eq!(c.address_vector().as_raw(), peers.as_raw());
    assert_delivers(&c, to_a, &a);
    assert_delivers(&c, to_b, &b);
    let closed = c.recv(vec![0u8; 8]).post()?;
    drop(c);
    assert_delivers(&a, to_b, &b);
    returned(closed.wait_timeout(LONG), Closed, "");
    assert_fails(receives.wait_event(SHORT / 10), TimedOut, "");
    assert_delivers(&open()?, to_a, &a);
    Ok(())
}

#[test]
fn a_vector_is_shared_or_the_refusal_says_why() {
    each(Caps::MSG, |info| {
        let Pair {
            domain, a, b, to_b, ..
        } = Pair::open(info)?;
        match Endpoint::builder(&domain)
            .address_vector(a.address_vector())
            .open()
        {
            Ok(second) => assert_delivers(&second, to_b, &b),
            refused => assert_fails(refused, Unsupported, "cannot share an address vector"),
        }
        assert_delivers(&a, to_b, &b);
        Ok(())
    });
}

#[test]
fn an_endpoint_receives_on_a_queue_that_was_read_before_it_opened() {
    each(Caps::MSG, |info| {
        let a = acquainted::<Shared>(info)?.a;
        let Pair { a, b, to_b, .. } = Pair::of(
            a.clone(),
            Endpoint::builder(a.domain())
                .queue(&a.receive_queue())
                .open()?,
        )?;
        assert_delivers(&a, to_b, &b);
        Ok(())
    });
}

#[test]
fn objects_of_another_domain_are_not_bound() {
    each(Caps::MSG, |info| {
        let domain = Domain::open(info)?;
        for other in [Domain::open(info)?, Domain::open(&udp()?)?] {
            let builder = || Endpoint::builder(&domain);
            let why = format!("belongs to {other:?}");
            assert_fails(
                builder()
                    .receive_queue(&CompletionQueue::open(&other)?)
                    .open(),
                InvalidInput,
                &why,
            );
            assert_fails(
                builder()
                    .address_vector(&AddressVector::open(&other)?)
                    .open(),
                InvalidInput,
                &why,
            );
        }
        assert_fails(
            Endpoint::builder(&domain).info(&udp()?).open(),
            InvalidInput,
            "does not describe",
        );
        Ok(())
    });
}

#[test]
fn an_endpoint_of_one_direction_refuses_the_other() {
    everywhere(Caps::MSG, |info| {
        let open = |direction| {
            let info = hints(info.provider())
                .fabric(info.fabric_name())
                .caps(Caps::MSG | direction)
                .first()?;
            Endpoint::open(&Domain::open(&info)?)
        };
        let Pair {
            a, b, to_a, to_b, ..
        } = Pair::of(open(Caps::SEND)?, open(Caps::RECV)?)?;
        returned(a.recv(vec![0u8]).post(), Unsupported, "FI_RECV");
        returned(b.send(to_a, vec![0u8]).post(), Unsupported, "FI_SEND");
        let _polling = b.domain().progress_thread()?;
        let incoming = b.recv(vec![0u8; 8]).post()?;
        a.send(to_b, b"one way").post()?.wait_timeout(LONG)?;
        assert_eq!(incoming.wait_timeout(LONG)?.message(), b"one way");
        Ok(())
    });
}

#[test]
fn a_small_queue_loses_nothing() {
    let test = |info: &Info| {
        let domain = Domain::open(info)?;
        assert_fails(
            CompletionQueue::with_capacity(&domain, usize::MAX),
            InvalidInput,
            "at most",
        );
        let open = || {
            Endpoint::builder(&domain)
                .queue(&CompletionQueue::with_capacity(&domain, 8)?)
                .open()
        };
        let Pair { a, b, to_b, .. } = Pair::of(open()?, open()?)?;
        let incoming: Vec<_> = (0..200)
            .map(|_| b.recv(vec![0_u32]).post().unwrap())
            .collect();
        let sends: Vec<_> = (0..200_u32)
            .map(|number| a.send(to_b, vec![number]).post().unwrap())
            .collect();
        for (number, (receive, send)) in (0..).zip(incoming.into_iter().zip(sends)) {
            assert_eq!(receive.wait_timeout(LONG)?.message(), [number]);
            send.wait_timeout(LONG)?;
        }
        Ok(())
    };
    on(&software(), Caps::MSG, test);
    test(&udp().unwrap()).unwrap();
}

#[test]
fn a_queue_without_a_descriptor_can_be_waited_on() {
    everywhere(Caps::MSG, |info| {
        let domain = Domain::open(info)?;
        domain.set_waiting(Waiting::Spin);
        let Pair { a, b, to_b, .. } = Pair::of(Endpoint::open(&domain)?, Endpoint::open(&domain)?)?;
        domain.set_waiting(Waiting::Sleep);
        assert_fails(
            a.receive_queue().wait_event(SHORT),
            TimedOut,
            "no event came",
        );
        assert_delivers(&a, to_b, &b);
        Ok(())
    });
}

#[test]
fn an_option_is_read_or_refused_by_name() {
    everywhere(Caps::MSG, |info| {
        let domain = Domain::open(info)?;
        let endpoint = Endpoint::open(&domain)?;
        let sizes = [
            (EndpointOption::MAX_MESSAGE_SIZE, info.max_message_size()),
            (EndpointOption::INJECT_MESSAGE_SIZE, info.inject_size()),
        ];
        for (option, stated) in sizes {
            match endpoint.option(option) {
                old if version() < option.since() => {
                    assert_fails(old, Unsupported, "needs libfabric")
                }
                Ok(size) => assert_eq!(size, stated),
                lacking => assert_fails(lacking, Unsupported, option.name()),
            }
        }
        let refused = Endpoint::builder(&domain)
            .option(EndpointOption::CONNECTION_DATA_SIZE, 1)
            .open();
        assert_fails(refused, Unsupported, "FI_OPT_CM_DATA_SIZE: fi_setopt");
        assert_delivers(&endpoint, endpoint.insert(&endpoint.address()?)?, &endpoint);
        Ok(())
    });
}

#[test]
fn queues_can_be_polled_before_they_are_bound_under_each_threading_model() -> TestResult {
    for model in [
        ThreadingModel::Safe,
        ThreadingModel::Completion,
        ThreadingModel::Domain,
    ] {
        let domain = Domain::open(&support::hints("tcp").threading(model).first()?)?;
        let queue = CompletionQueue::open(&domain)?;
        assert!(queue.try_event().is_none());
        let endpoint = Endpoint::builder(&domain).queue(&queue).open()?;
        let incoming = endpoint.recv(vec![0u8; 8]).post()?;
        endpoint
            .send(endpoint.insert(&endpoint.address()?)?, b"hello")
            .wait()?;
        assert_eq!(incoming.wait_timeout(LONG)?.message(), b"hello");
    }
    Ok(())
}

#[test]
fn an_endpoint_has_no_capability_that_its_domain_lacks() -> TestResult {
    let domain = Domain::open(&support::info("tcp;ofi_rxm", Caps::MSG))?;
    let wider = support::info(
        "tcp;ofi_rxm",
        Caps::MSG | Caps::SOURCE | Caps::DIRECTED_RECV,
    );
    assert_fails(
        Endpoint::builder(&domain).info(&wider).open(),
        InvalidInput,
        "FI_SOURCE",
    );
    Ok(())
}

#[test]
fn an_endpoint_can_be_dropped_between_the_segments_of_a_message() {
    // With room for one transmit, the first segment goes and the rest cannot.
    isolated_under(&[], &[("FI_OFI_RXM_TX_SIZE", "1")], || {
        let Pair { a, b, to_b, .. } =
            Pair::open(&support::info("tcp;ofi_rxm", Caps::MSG | Caps::ATOMIC))?;
        assert_eq!(a.info().limit(Limit::TransmitQueueSize), 1);
        a.send(to_b, b"hello").wait()?;
        b.recv(vec![0u8; 8]).wait()?;
        let incoming = b.recv(vec![0u8; 100_000]).post()?;
        let _outgoing = a.send(to_b, vec![1u8; 100_000]).post()?;
        let has_arrived = incoming.done_within(SHORT);
        drop(b);
        let outcome = incoming
            .wait()
            .map(drop)
            .map_err(|failed| failed.error().kind());
        assert!(
            outcome.is_ok() || (!has_arrived && outcome == Err(Closed)),
            "{outcome:?}"
        );
        Ok(())
    });
}
