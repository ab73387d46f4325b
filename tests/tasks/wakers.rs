//! A waker's `clone` and `drop` are users' code, and run in the middle of a poll.

use libfabric::*;
use std::{
    cell::Cell,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    pin::{Pin, pin},
    ptr,
    task::{Context, RawWaker, RawWakerVTable, Waker},
    time::Instant,
};
use support::*;
use tokio::io::{AsyncRead, ReadBuf};

type Hook = Cell<Option<Box<dyn FnOnce()>>>;

thread_local! {
    static ON_CLONE: Hook = const { Cell::new(None) };
    static ON_DROP: Hook = const { Cell::new(None) };
    static WAKES: Cell<usize> = const { Cell::new(0) };
}

/// Runs this thread's hooks, each once, and counts the wakes on it.
fn hooked() -> &'static Waker {
    static WAKER: Waker = {
        // SAFETY: the functions use no data, and any thread may call them.
        unsafe { Waker::new(ptr::null(), &TABLE) }
    };
    static TABLE: RawWakerVTable = RawWakerVTable::new(
        |data| {
            if let Some(hook) = ON_CLONE.take() {
                hook();
            }
            RawWaker::new(data, &TABLE)
        },
        |_| WAKES.set(WAKES.get() + 1),
        |_| WAKES.set(WAKES.get() + 1),
        |_| ON_DROP.take().into_iter().for_each(|hook| hook()),
    );
    &WAKER
}

fn panic_on_next_drop() {
    ON_DROP.set(Some(Box::new(|| resume_unwind(Box::new("on purpose")))));
}

#[test]
fn a_waker_that_panics_does_not_part_an_operation_from_its_result() -> TestResult {
    let Pair { a, b, to_b, .. } = Pair::open(&info("tcp", Caps::MSG))?;
    let mut cancelled = b.recv(vec![0u8; 8]).post()?;
    cancelled.cancel();
    assert!(cancelled.done_within(LONG));
    panic_on_next_drop();
    let _ = catch_unwind(AssertUnwindSafe(|| {
        Pin::new(&mut cancelled).poll(&mut Context::from_waker(hooked()))
    }));
    assert!(ON_DROP.take().is_none());

    // It takes the same slot, which the other must no longer think its own.
    let incoming = b.recv(vec![0u8; 8]).post()?;
    drop(cancelled);
    a.send(to_b, b"mine").post()?.wait_timeout(LONG)?;
    assert_eq!(incoming.wait_timeout(LONG)?.message(), b"mine");
    Ok(())
}

/// A scope, or a wait on borrowed memory, can hold the last handle of a queue, and neither may
/// unwind early.
#[test]
fn a_waker_that_panics_does_not_unwind_out_of_its_queues_drop() -> TestResult {
    let domain = Domain::open(&info("tcp", Caps::MSG))?;
    let queue = Endpoint::open(&domain)?.receive_queue();
    let mut driving = pin!(domain.drive());
    for _ in 0..2 {
        assert!(
            driving
                .as_mut()
                .poll(&mut Context::from_waker(hooked()))
                .is_pending()
        );
        std::thread::sleep(SHORT / 10);
    }
    panic_on_next_drop();
    drop(queue);
    assert!(ON_DROP.take().is_none());
    Ok(())
}

#[test]
fn a_frame_that_arrives_as_its_reader_parks_wakes_it() -> TestResult {
    let domain = Domain::open(&Hints::msg().provider("tcp").loopback().first()?)?;
    let listener = Listener::open(&domain)?;
    let connecting = Connection::connect(&domain, &listener.address()?, b"");
    let accepting = async { listener.request().await?.accept(&domain, b"").await };
    let (client, server) =
        smol::block_on(smol::future::try_zip(connecting.into_future(), accepting))?;
    let mut writer = ByteStream::new(client)?;
    let mut reader = ByteStream::new(server)?;

    // From here on, futures rely on being woken.
    let mut driving = pin!(domain.drive());
    assert!(
        driving
            .as_mut()
            .poll(&mut Context::from_waker(Waker::noop()))
            .is_pending()
    );
    let (keep, _kept) = std::sync::mpsc::channel();
    ON_CLONE.set(Some(Box::new(move || {
        std::io::Write::write_all(&mut writer, b"x").unwrap();
        let start = Instant::now();
        while start.elapsed() < SHORT {
            writer.connection().domain().progress().unwrap();
        }
        keep.send(writer).unwrap();
    })));
    let context = &mut Context::from_waker(hooked());
    let mut byte = [0];
    assert!(
        Pin::new(&mut reader)
            .poll_read(context, &mut ReadBuf::new(&mut byte))
            .is_pending()
    );
    let start = Instant::now();
    while WAKES.get() == 0 {
        assert!(start.elapsed() < LONG, "the reader was never woken");
        domain.progress()?;
    }
    assert!(
        Pin::new(&mut reader)
            .poll_read(context, &mut ReadBuf::new(&mut byte))?
            .is_ready()
    );
    assert_eq!(&byte, b"x");
    Ok(())
}
