//! Failed calls and false completions, which the test layer injects.

use crate::{closing::drop_in_many_orders, fixtures::*};
use libfabric::{ErrorKind::*, *};
use std::io;
use support::*;

#[test]
fn every_object_is_closed_whatever_the_order_or_the_failure() {
    with_layer(|layer| {
        each(Caps::MSG, |info| {
            drop_in_many_orders(info)?;
            assert_eq!(layer.get("open"), 0);
            for call in [
                "fi_fabric",
                "fi_domain",
                "fi_av_open",
                "fi_endpoint",
                "fi_ep_bind",
                "fi_enable",
                "fi_av_insert",
            ] {
                // The first binding, of the address vector, has no way to fail.
                layer.set(
                    &format!("fail_at.{call}"),
                    if call == "fi_ep_bind" { 2 } else { 1 },
                );
                layer.set(&format!("fail.{call}"), sys::FI_ENOMEM.into());
                assert_fails(Pair::open(info), Exhausted, call);
                assert_eq!(layer.get("open"), 0, "after {call}");
            }
            drop(acquainted::<Local>(info)?);
            assert_eq!(layer.get("open"), 0);
            Ok(())
        });
        an_endpoint_that_will_not_close_keeps_its_buffers(layer)
    });
}

fn an_endpoint_that_will_not_close_keeps_its_buffers(layer: Layer) -> TestResult {
    let endpoint = Endpoint::open(&Domain::open(&info("sockets", Caps::MSG))?)?;
    let drops = Drops::default();
    let pending = endpoint.recv(drops.watch(vec![0; 8])).post()?;
    layer.set("fail.fi_close", sys::FI_EBUSY.into());
    drop(endpoint);
    let failed = pending.wait().unwrap_err();
    assert_eq!(
        (failed.kind(), failed.into_buffer().is_none(), drops.count()),
        (Closed, true, 0)
    );
    Ok(())
}

#[test]
fn false_completions_and_errors_reach_only_whom_they_concern() {
    with_layer(|layer| {
        for contexts_are_memory in [0, 1] {
            layer.set("demand.context2", contexts_are_memory);
            each(Caps::MSG, |info| {
                strays(layer, info).and_then(|()| errors(layer, info))
            });
        }
        layer
            .set("demand.cq_data_size", 2)
            .set("demand.max_msg_size", 100);
        each(Caps::MSG, lowered_limits);
        Ok(())
    });
}

fn strays(layer: Layer, info: &Info) -> TestResult {
    let Pair {
        domain, a, b, to_b, ..
    } = acquainted::<Shared>(info)?;
    let closed = Endpoint::builder(&domain)
        .queue(&b.receive_queue())
        .open()?;
    drop((closed.recv(vec![0u8; 8]).post()?, closed));
    for kind in ["null", "repeat", "replay", "stale"] {
        for knob in [format!("cq.{kind}"), format!("cq.{kind}_error")] {
            let first = b.recv(vec![0u8; 8]).post()?;
            let second = b.recv(vec![0u8; 8]).post()?;
            layer.set(&knob, 2);
            a.send(to_b, b"first").wait()?;
            assert_eq!(first.wait_timeout(LONG)?.message(), b"first", "{knob}");
            // It takes the place of `first` in the library's records.
            let third = b.recv(vec![0u8; 8]).post()?;
            poll_until(&domain, || layer.get(&knob) == 0);
            assert!(!second.is_done() && !third.is_done(), "{knob}");
            for op in [second, third] {
                a.send(to_b, b"next").wait()?;
                assert_eq!(op.wait_timeout(LONG)?.message(), b"next", "{knob}");
            }
            let events = std::iter::from_fn(|| {
                a.receive_queue()
                    .try_event()
                    .or_else(|| b.receive_queue().try_event())
            });
            assert_eq!(
                events.take(9).count(),
                if knob == "cq.null_error" { 2 } else { 0 },
                "{knob}"
            );
        }
    }
    Ok(())
}

fn errors(layer: Layer, info: &Info) -> TestResult {
    let Pair { a, b, to_b, .. } = acquainted::<Shared>(info)?;
    let cases = [
        (
            sys::FI_ECONNRESET,
            Unreachable,
            io::ErrorKind::HostUnreachable,
        ),
        (
            -sys::FI_ENOTCONN,
            Unreachable,
            io::ErrorKind::HostUnreachable,
        ),
        (
            sys::FI_ECANCELED,
            Unreachable,
            io::ErrorKind::HostUnreachable,
        ),
        (
            sys::FI_EACCES,
            AccessDenied,
            io::ErrorKind::PermissionDenied,
        ),
        (sys::FI_EOTHER, Other, io::ErrorKind::Other),
    ];
    for (code, kind, io_kind) in cases {
        layer.set("fail.post", code.into());
        assert_eq!(
            returned(a.send(to_b, vec![7u8]).post(), kind, "fi_send: "),
            [7]
        );

        let incoming = b.recv(vec![0u8; 8]).post()?;
        layer
            .set("cq.fail_flags", sys::FI_RECV as i64)
            .set("cq.fail", code.into());
        a.send(to_b, b"x").wait()?;
        let failed = incoming.wait_timeout(LONG).unwrap_err();
        assert_eq!(
            (failed.kind(), failed.error().call(), failed.error().code()),
            (kind, Some("fi_recv"), Some(code.abs()))
        );
        assert_eq!(io::Error::from(failed).kind(), io_kind);
    }
    assert_delivers(&a, to_b, &b);
    Ok(())
}

fn lowered_limits(info: &Info) -> TestResult {
    let Pair { a, b, to_b, .. } = Pair::open(info)?;
    returned(
        a.send(to_b, vec![0u8]).data(1 << 16).post(),
        InvalidInput,
        "wider than the 16 bits",
    );
    returned(
        a.send(to_b, vec![0u8; 101]).post(),
        InvalidInput,
        "at most 100 bytes, not 101",
    );
    let incoming = b.recv(vec![0u8; 200]).post()?;
    a.send(to_b, vec![0u8; 100]).data(0xffff).wait()?;
    let received = incoming.wait_timeout(LONG)?;
    assert_eq!((received.byte_len(), received.data()), (100, Some(0xffff)));
    Ok(())
}
