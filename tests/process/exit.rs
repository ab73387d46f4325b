//! A process exits while other threads still have endpoints.

use crate::{child::*, exchange};
use libfabric::*;
use rayon::{ThreadPool, ThreadPoolBuilder};
use std::{
    ffi::{c_int, c_void},
    ptr,
    sync::{
        Arc, Barrier,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread,
    time::{Duration, Instant},
};
use support::*;

type Pairs = Arc<PerThread<[Pair<Local>; 2]>>;

fn pairs() -> Pairs {
    let shm = info("shm", Caps::MSG);
    let tcp = info("tcp", Caps::MSG);
    Arc::new(PerThread::new(move || {
        Ok([Pair::open_as(&shm)?, Pair::open_as(&tcp)?])
    }))
}

/// In a job that rayon has spawned, a panic aborts the process.
fn work(pairs: &Pairs) {
    for pair in pairs.get().unwrap().iter() {
        exchange(pair).unwrap();
    }
}

/// Runs `job` over and over on each thread.
fn keep_busy(pool: &ThreadPool, job: impl Fn() + Send + Sync + 'static) {
    let start = Instant::now();
    pool.spawn_broadcast(move |_| {
        while start.elapsed() < LONG {
            job();
        }
    });
}

fn leave_pool(manner: &str, delay: Duration) {
    let pairs = pairs();
    let builder = ThreadPoolBuilder::new().num_threads(2);
    let builder = if manner == "cleared" {
        builder.exit_handler(|_| clear_thread_locals())
    } else {
        builder
    };
    let pool = builder.build().unwrap();
    pool.broadcast(|_| work(&pairs));
    assert_eq!(files_of(std::process::id()).len(), 4);
    match manner {
        "idle" => return std::mem::forget(pool),
        "sending" => keep_busy(&pool, move || work(&pairs)),
        "reopening" => keep_busy(&pool, move || {
            clear_thread_locals();
            work(&pairs);
        }),
        _ => {}
    }
    drop(pool);
    thread::sleep(delay);
}

/// `TEST_EXIT_RUNS` sets the number of processes.
#[test]
fn exit_under_a_live_pool_is_clean() {
    const MANNERS: [&str; 5] = ["ending", "reopening", "sending", "cleared", "idle"];
    if let Some((manner, delay)) = role().as_deref().and_then(|role| role.split_once(' ')) {
        return leave_pool(manner, Duration::from_micros(delay.parse().unwrap()));
    }
    let runs = std::env::var("TEST_EXIT_RUNS").map_or(MANNERS.len(), |runs| runs.parse().unwrap());
    let roles = (0..runs).map(|run| {
        format!(
            "{} {}",
            MANNERS[run % MANNERS.len()],
            (run / MANNERS.len() % 50).pow(3) / 2
        )
    });
    let endings = roles.map(|role| (run(again(&role).env("MALLOC_PERTURB_", "165")), role));
    let unclean: Vec<_> = endings
        .filter(|(ending, _)| !ending.status.success() || ending.files_left > 0)
        .collect();
    assert!(
        unclean.is_empty(),
        "{} of {runs} runs: {unclean:?}",
        unclean.len()
    );
}

static OUTLASTS_LIBRARIES: AtomicBool = AtomicBool::new(false);
static LIBRARIES_ARE_GONE: AtomicBool = AtomicBool::new(false);
static LATE_DROP_IS_DONE: AtomicBool = AtomicBool::new(false);

fn shared_mappings() -> usize {
    std::fs::read_to_string("/proc/self/maps")
        .unwrap()
        .matches("/dev/shm/")
        .count()
}

unsafe extern "C" {
    fn __cxa_atexit(
        handler: extern "C" fn(*mut c_void),
        argument: *mut c_void,
        library: *mut c_void,
    ) -> c_int;
}

/// This runs before the destructors of libraries. A handler that it registers runs after them.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_UNLOAD: extern "C" fn() = {
    extern "C" fn linger(_: *mut c_void) {
        LIBRARIES_ARE_GONE.store(true, SeqCst);
        until(|| LATE_DROP_IS_DONE.load(SeqCst));
        thread::sleep(Duration::from_millis(100));
    }
    extern "C" fn register() {
        if OUTLASTS_LIBRARIES.load(SeqCst) {
            // SAFETY: the handler is a plain function.
            unsafe { __cxa_atexit(linger, ptr::null_mut(), ptr::null_mut()) };
        }
    }
    register
};

#[test]
fn threads_that_go_on_after_the_teardown_of_libfabric_do_no_harm() {
    if role().is_none() {
        return run(again("late").env("MALLOC_PERTURB_", "165")).assert_clean();
    }
    let pairs = pairs();
    let ready = Arc::new(Barrier::new(4));
    let pool = ThreadPoolBuilder::new().num_threads(3).build().unwrap();
    let all_ready = ready.clone();
    pool.spawn_broadcast(move |context| {
        pairs.get().unwrap();
        let stranger = Endpoint::open(&pairs.get().unwrap()[0].domain)
            .unwrap()
            .address()
            .unwrap();
        ready.wait();
        until(|| LIBRARIES_ARE_GONE.load(SeqCst));
        match context.index() {
            0 => {
                let before = shared_mappings();
                let start = Instant::now();
                clear_thread_locals();
                assert!(
                    start.elapsed() < Duration::from_secs(2),
                    "a drop was paused, as only other calls should be"
                );
                assert_eq!(shared_mappings(), before, "an endpoint was closed");
                LATE_DROP_IS_DONE.store(true, SeqCst);
            }
            1 => drop(pairs.get().unwrap()[0].a.insert(&stranger).unwrap()),
            _ => work(&pairs),
        }
    });
    all_ready.wait();
    OUTLASTS_LIBRARIES.store(true, SeqCst);
}

#[test]
fn an_exit_handler_can_wait_for_a_thread_that_drops_its_endpoints() {
    static ASKED: AtomicBool = AtomicBool::new(false);
    static DONE: AtomicBool = AtomicBool::new(false);
    extern "C" fn stop_worker() {
        ASKED.store(true, SeqCst);
        until(|| DONE.load(SeqCst));
    }
    if role().is_none() {
        return run(&mut again("joining")).assert_clean();
    }
    // SAFETY: a plain function. Registered before the crate's handler, it runs after that.
    unsafe { libc::atexit(stop_worker) };
    let pair = Pair::open(&info("shm", Caps::MSG)).unwrap();
    thread::spawn(move || {
        until(|| ASKED.load(SeqCst));
        drop(pair);
        DONE.store(true, SeqCst);
    });
}
