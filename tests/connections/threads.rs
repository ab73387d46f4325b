//! A control thread beside a data thread.

use crate::*;
use std::{
    sync::{
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc,
    },
    thread,
};

struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

/// One thread accepts and closes connections, each after one message, while another polls their
/// counter and queue.
fn churn(provider: &str, model: ThreadingModel, count: u64) -> TestResult {
    let info = connected_hints(provider)
        .caps(Caps::MSG)
        .threading(model)
        .first()?;
    assert_eq!(info.threading(), model);
    let domain = Domain::open(&info)?;
    let queue = CompletionQueue::open(&domain)?;
    let counter = Counter::open(&domain)?;
    let listener = Listener::open(&domain)?;
    let is_over = AtomicBool::new(false);
    let address = listener.address()?;
    thread::scope(|threads| {
        let stop = SetOnDrop(&is_over);
        let poller = threads.spawn(|| {
            while !is_over.load(Relaxed) {
                counter.read()?;
                assert!(queue.try_event().is_none());
                thread::yield_now();
            }
            Ok::<_, Error>(())
        });
        for number in 0..count {
            let connecting = Connection::connect(&domain, &address, &number.to_le_bytes());
            let builder = Connection::builder(&domain)
                .queue(&queue)
                .counter(&counter, Counted::RECV);
            let server = builder
                .accept(listener.wait_request(LONG)?, &[])
                .wait_timeout(LONG)?;
            assert_eq!(server.private_data(), number.to_le_bytes());
            assert_carries(&connecting.wait_timeout(LONG)?, &server, 8)?;
        }
        drop(stop);
        poller.join().expect("the poller does not panic")?;
        assert_eq!(counter.wait_reached(count, LONG)?, count);
        Ok(())
    })
}

#[test]
fn a_thousand_connections_come_and_go_while_their_counter_and_queue_are_polled() -> TestResult {
    churn("tcp", ThreadingModel::Domain, 1000)
}

#[test]
fn connections_come_and_go_beside_a_providers_own_threads() -> TestResult {
    churn("sockets", ThreadingModel::Domain, 50)
}

#[test]
fn no_call_of_the_control_thread_overlaps_the_polling() {
    with_layer(|layer| {
        churn("tcp", ThreadingModel::Domain, 1000)?;
        layer.set("linger_us", 20);
        churn("tcp", ThreadingModel::Domain, 20)?;
        churn("tcp", ThreadingModel::Completion, 20)?;
        churn("sockets", ThreadingModel::Domain, 10)?;
        assert!(layer.get("calls.fi_eq_read") > 2000 && layer.get("calls.fi_cntr_read") > 0);
        assert_eq!(
            (layer.get("violations.serialization"), layer.get("open")),
            (0, 0)
        );
        Ok(())
    });
}

fn hand_over<M: Threading>(info: &Info) -> TestResult {
    let domain = Domain::open_as::<M>(info)?;
    let listener = Listener::open(&domain)?;
    let (requests, inbox) = mpsc::channel::<ConnectionRequest>();
    thread::scope(|threads| {
        let worker = threads.spawn(move || {
            let own = Domain::open_as::<Local>(info)?;
            for request in inbox {
                let server = request.accept(&own, &[]).wait_timeout(LONG)?;
                server
                    .send(server.private_data().to_vec())
                    .post()?
                    .wait_timeout(LONG)?;
                server.wait_closed(LONG)?;
            }
            Ok::<_, Error>(())
        });
        for seed in 0..3 {
            let connecting = Connection::connect(&domain, &listener.address()?, &pattern(20, seed));
            requests.send(listener.wait_request(LONG)?)?;
            let client = connecting.wait_timeout(LONG)?;
            assert_eq!(
                client
                    .recv(vec![0u8; 64])
                    .post()?
                    .wait_timeout(LONG)?
                    .message(),
                pattern(20, seed)
            );
        }
        drop((requests, listener));
        Ok(worker.join().expect("the worker does not panic")?)
    })
}

#[test]
fn a_request_is_accepted_by_a_thread_with_a_local_domain() {
    each_connected(Caps::MSG, |info| {
        hand_over::<Shared>(info).and_then(|()| hand_over::<Local>(info))
    });
}
