//! Whichever thread reads a completion, the one that waits for it is woken, and gets it once.

use super::{
    check, spawn,
    wire::{self, message_for},
};
use crate::*;
use std::{
    pin::pin,
    sync::{Arc, LazyLock},
    task::{Context, Poll, Wake, Waker},
};

fn endpoint() -> Endpoint {
    static INFO: LazyLock<Info> =
        LazyLock::new(|| Hints::dgram().provider("udp").loopback().first().unwrap());
    let endpoint = Endpoint::open(&Domain::open(&INFO).unwrap()).unwrap();
    wire::take_over(&endpoint.receive_queue());
    endpoint
}

fn receive(endpoint: &Endpoint) -> Op<Received<Vec<u8>>> {
    endpoint.recv(vec![0u8; 8]).post().unwrap()
}

fn len(result: OpResult<Received<Vec<u8>>>) -> usize {
    result.unwrap().message().len()
}

/// Reads the queue, as a thread that wants something else does.
fn poll(endpoint: &Endpoint) {
    assert!(endpoint.receive_queue().try_event().is_none());
}

#[test]
fn a_sleeper_is_woken_by_its_descriptor() {
    check(|| {
        let endpoint = endpoint();
        let op = receive(&endpoint);
        let deliver = message_for(&op, 3);
        let waiter = spawn(|| len(op.wait()));
        deliver();
        assert_eq!(waiter.join().unwrap(), 3);
    });
}

#[test]
fn a_sleeper_is_woken_when_another_thread_reads_its_completion() {
    check(|| {
        let endpoint = endpoint();
        let op = receive(&endpoint);
        let deliver = message_for(&op, 3);
        let waiter = spawn(|| len(op.wait()));
        deliver();
        poll(&endpoint);
        assert_eq!(waiter.join().unwrap(), 3);
    });
}

#[test]
fn two_sleepers_each_get_their_own() {
    check(|| {
        let endpoint = endpoint();
        let ops = [receive(&endpoint), receive(&endpoint)];
        let deliveries = [message_for(&ops[1], 2), message_for(&ops[0], 1)];
        let waiters = ops.map(|op| spawn(|| len(op.wait())));
        for deliver in deliveries {
            deliver();
        }
        assert_eq!(waiters.map(|waiter| waiter.join().unwrap()), [1, 2]);
    });
}

#[test]
fn a_set_learns_of_a_completion_that_comes_before_or_after_it_has_the_operation() {
    check(|| {
        let endpoint = endpoint();
        let op = receive(&endpoint);
        let deliver = message_for(&op, 3);
        let waiter = spawn(|| {
            OpSet::from_iter([((), op)])
                .wait_next()
                .map(|(_, result)| len(result))
        });
        deliver();
        poll(&endpoint);
        assert_eq!(waiter.join().unwrap(), Some(3));
    });
}

#[test]
fn closing_the_endpoint_wakes_a_sleeper() {
    check(|| {
        let endpoint = endpoint();
        let op = receive(&endpoint);
        let waiter = spawn(|| op.wait().map(drop).map_err(|failed| failed.kind()));
        drop(endpoint);
        assert_eq!(waiter.join().unwrap(), Err(ErrorKind::Closed));
    });
}

#[test]
fn the_buffer_of_a_dropped_operation_is_released_once_and_not_early() {
    check(|| {
        let endpoint = endpoint();
        let pool = Pool::<u8>::new(&endpoint, 1, 8).unwrap();
        let op = endpoint.recv(pool.take().unwrap()).post().unwrap();
        let deliver = message_for(&op, 3);
        let dropper = spawn(|| drop(op));
        assert_eq!(pool.available(), 0);
        deliver();
        poll(&endpoint);
        dropper.join().unwrap();
        assert_eq!(pool.available(), 1);
    });
}

struct Task(loom::sync::Notify);

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        self.0.notify();
    }
}

fn block_on<R>(future: impl Future<Output = R>) -> R {
    let mut future = pin!(future);
    let task = Arc::new(Task(loom::sync::Notify::new()));
    loop {
        match future
            .as_mut()
            .poll(&mut Context::from_waker(&task.clone().into()))
        {
            Poll::Ready(result) => return result,
            Poll::Pending => task.0.wait(),
        }
    }
}

#[test]
fn a_future_is_woken_when_another_thread_reads_its_completion() {
    for in_set in [false, true] {
        check(move || {
            let endpoint = endpoint();
            // Once this has been polled, futures no longer wake themselves. Spinning keeps it off
            // the clock.
            let mut driver = pin!(endpoint.domain().drive());
            endpoint.domain().set_waiting(Waiting::Spin);
            assert!(
                driver
                    .as_mut()
                    .poll(&mut Context::from_waker(Waker::noop()))
                    .is_pending()
            );
            let op = receive(&endpoint);
            let deliver = message_for(&op, 3);
            let task = spawn(move || match in_set {
                true => len(block_on(OpSet::from_iter([((), op)]).next()).unwrap().1),
                false => len(block_on(op)),
            });
            deliver();
            poll(&endpoint);
            assert_eq!(task.join().unwrap(), 3);
        });
    }
}
