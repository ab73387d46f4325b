//! Signals stay the application's.

use crate::{child::*, exchange};
use libc::{SIGINT, SIGTERM, c_int};
use libfabric::*;
use std::{
    fs,
    os::unix::{process::ExitStatusExt, thread::JoinHandleExt},
    process,
    sync::{
        Arc, Barrier,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::{Duration, Instant},
};
use support::*;

fn raise(signal: c_int) {
    signal_hook::low_level::raise(signal).expect("the signal exists");
}

fn set(signal: c_int, handler: libc::sighandler_t) {
    // SAFETY: the handlers here only count. With no flags, they interrupt system calls.
    unsafe {
        libc::sigaction(
            signal,
            &libc::sigaction {
                sa_sigaction: handler,
                ..std::mem::zeroed()
            },
            &mut std::mem::zeroed(),
        )
    };
}

/// Installs a handler as tokio does, which also calls the one before it. The result raises the
/// signal twice.
fn handle(signal: c_int) -> impl Fn() {
    let was_handled = Arc::<AtomicBool>::default();
    signal_hook::flag::register(signal, was_handled.clone()).expect("the signal can be handled");
    move || {
        for _ in 0..2 {
            raise(signal);
            assert!(was_handled.swap(false, SeqCst));
        }
    }
}

/// Without its file, an endpoint cannot be reached by a new peer.
fn assert_usable(pair: &Pair) -> TestResult {
    let mappings = fs::read_to_string("/proc/self/maps")?;
    let removed = mappings
        .lines()
        .find(|line| line.contains("/dev/shm/") && line.ends_with("(deleted)"));
    assert_eq!(removed, None);
    exchange(pair)
}

/// Each case is a process whose first endpoint is yet to come, and which does not ignore its
/// signals.
fn in_fresh_processes(providers: &[impl AsRef<str>], test: impl Fn(&Info) -> TestResult) {
    isolated(|| {
        for signal in [SIGINT, SIGTERM] {
            set(signal, libc::SIG_DFL);
        }
        for provider in providers {
            in_child(|| test(&info(provider.as_ref(), Caps::MSG)));
        }
        Ok(())
    });
}

#[test]
fn handlers_installed_before_and_after_the_first_endpoint_both_work() {
    in_fresh_processes(&tested(), |info| {
        let interrupt = handle(SIGINT);
        let pair = Pair::open(info)?;
        let terminate = handle(SIGTERM);
        interrupt();
        terminate();
        assert_usable(&pair)
    });
}

#[test]
fn an_ignored_signal_stays_ignored_when_threads_open_at_once() {
    in_fresh_processes(&["shm"], |info| {
        for signal in [SIGINT, SIGTERM] {
            set(signal, libc::SIG_IGN);
        }
        let start = Barrier::new(4);
        let open = || {
            let domain = Domain::open(info).unwrap();
            start.wait();
            let pair = Pair::of(
                Endpoint::open(&domain).unwrap(),
                Endpoint::open(&domain).unwrap(),
            )
            .unwrap();
            for each in [SIGINT, SIGTERM] {
                raise(each);
            }
            start.wait();
            pair
        };
        let pairs = thread::scope(|s| {
            [(); 4]
                .map(|()| s.spawn(open))
                .map(|thread| thread.join().unwrap())
        });
        pairs.iter().try_for_each(assert_usable)
    });
}

#[test]
fn the_default_action_removes_the_files_of_that_process_only() {
    in_fresh_processes(&["shm"], |info| {
        let die = |signal, opens: bool| {
            let ending = wait_for(fork(|| {
                let _pair = opens.then(|| Pair::open(info)).transpose()?;
                assert_eq!(files_of(process::id()).len(), if opens { 2 } else { 0 });
                raise(signal);
                Ok(())
            }));
            assert_eq!(
                (ending.status.signal(), ending.files_left),
                (Some(signal), 0)
            );
        };
        die(SIGINT, true);
        die(SIGTERM, true);
        let pair = Pair::open(info)?;
        die(SIGTERM, false);
        assert_usable(&pair)
    });
}

#[test]
fn loading_the_library_takes_no_signal() {
    if role().is_some() {
        handle(SIGINT)();
        return raise(SIGTERM);
    }
    assert_eq!(
        run(again("loaded").env_remove("IPATH_NO_BACKTRACE"))
            .status
            .signal(),
        Some(SIGTERM)
    );
}

#[test]
fn a_signal_neither_ends_nor_extends_a_wait() {
    const TIMEOUT: Duration = Duration::from_millis(40);
    static SIGNALS: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn count(_: c_int) {
        SIGNALS.fetch_add(1, SeqCst);
    }
    fn lasts(wait: impl FnOnce()) {
        let start = Instant::now();
        let before = SIGNALS.load(SeqCst);
        wait();
        assert!(start.elapsed() >= TIMEOUT);
        // At most 200 are sent within the timeout. Unlike the clock, this count stands still while
        // the thread does.
        assert!(SIGNALS.load(SeqCst) - before < 600);
    }
    fn waits(pair: Pair) -> Result<()> {
        let counter = Counter::open(&pair.domain)?;
        let receive = || pair.b.recv(vec![0u8; 8]).post();
        lasts(|| {
            assert_fails(
                receive().unwrap().wait_timeout(TIMEOUT),
                ErrorKind::TimedOut,
                "",
            )
        });
        lasts(|| {
            assert_fails(
                pair.b.receive_queue().wait_event(TIMEOUT),
                ErrorKind::TimedOut,
                "",
            )
        });
        lasts(|| assert_fails(counter.wait_reached(1, TIMEOUT), ErrorKind::TimedOut, ""));
        let mut set: OpSet<_> = [((), receive()?)].into_iter().collect();
        lasts(|| assert_fails(set.wait_next_timeout(TIMEOUT), ErrorKind::TimedOut, ""));
        thread::scope(|s| {
            s.spawn(|| {
                let before = SIGNALS.load(SeqCst);
                until(|| SIGNALS.load(SeqCst) > before + 20);
                pair.a.send(pair.to_b, b"at last").wait().unwrap();
            });
            assert_eq!(
                set.wait_next().expect("it has one").1?.message(),
                b"at last"
            );
            Ok(())
        })
    }
    set(libc::SIGUSR1, count as extern "C" fn(c_int) as usize);
    each(Caps::MSG, |info| {
        let pair = Pair::open(info)?;
        let waiter = thread::spawn(move || waits(pair));
        until(|| {
            // SAFETY: the thread has not been joined.
            unsafe { libc::pthread_kill(waiter.as_pthread_t(), libc::SIGUSR1) };
            waiter.is_finished()
        });
        Ok(waiter.join().unwrap()?)
    });
}
