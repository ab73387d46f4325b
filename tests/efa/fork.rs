//! When the fork handlers are installed, what they do, and whether the status tells the truth.

use crate::{
    guards::greet,
    simulator::{Variables, case, in_child, info, simulated, since, symbol},
};
use efa::{Domain, ForkPolicy, ForkStatus, enable_fork_support, fork_status};
use libfabric::{Access, Caps, Endpoint, ErrorKind, Local, Memory, MemoryRegion, MrMode};
use std::{
    ffi::{c_int, c_void},
    mem::{self, transmute},
    os::unix::process::ExitStatusExt,
    sync::{
        Barrier, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread,
};
use support::{LONG, Pair, SHORT, TestResult, assert_contains, assert_fails};

const OLD_KERNEL: (&str, &str) = ("EFA_SIM_FORK", "disabled");

const NO_SUPPORT: (&str, &str) = ("RDMAV_HUGEPAGES_SAFE", "1");

static INSTALLED: AtomicUsize = AtomicUsize::new(0);

/// Stands before glibc's function, which `pthread_atfork` calls, and counts the handlers that are
/// in this program rather than in a shared library.
#[unsafe(no_mangle)]
extern "C" fn __register_atfork(
    before: *mut c_void,
    parent: usize,
    child: usize,
    owner: usize,
) -> c_int {
    type Register = extern "C" fn(*mut c_void, usize, usize, usize) -> c_int;
    let file_of = |address: *const c_void| {
        // SAFETY: `dladdr` only looks the address up, and zeros are a valid answer.
        unsafe {
            let mut answer: libc::Dl_info = mem::zeroed();
            libc::dladdr(address, &mut answer);
            answer.dli_fbase
        }
    };
    INSTALLED.fetch_add(
        (file_of(before) == file_of(__register_atfork as *const c_void)).into(),
        SeqCst,
    );
    // SAFETY: that is the function's type.
    let register = unsafe {
        transmute::<*mut c_void, Register>(libc::dlsym(
            libc::RTLD_NEXT,
            c"__register_atfork".as_ptr(),
        ))
    };
    register(before, parent, child, owner)
}

struct Warnings(Mutex<Vec<String>>);

impl log::Log for Warnings {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        self.0.lock().unwrap().push(record.args().to_string());
    }

    fn flush(&self) {}
}

fn fork_once() {
    assert!(in_child(&[], || Ok(())).success());
}

#[test]
fn handlers() {
    simulated(|| {
        case(&[OLD_KERNEL], nothing_but_this_crates_domain_installs_any);
        case(&[], racing_threads_install_one_set);
        case(
            &[OLD_KERNEL, ("FI_EFA_FORK_SAFE", "1")],
            a_fork_waits_for_other_threads_to_leave_the_domain,
        );
        case(
            &[OLD_KERNEL, ("FI_EFA_FORK_SAFE", "1")],
            traffic_goes_on_in_the_parent_and_is_refused_in_the_child,
        );
        case(
            &[OLD_KERNEL, ("FI_EFA_FORK_SAFE", "1")],
            a_local_domain_survives_another_threads_fork,
        );
        case(&[], forks_and_queries_hold_domains_in_one_order);
        case(
            &[OLD_KERNEL, NO_SUPPORT],
            a_domain_that_would_make_fork_abort_is_refused,
        );
        case(&[OLD_KERNEL, NO_SUPPORT], the_policy_to_warn_warns_once);
        case(&[OLD_KERNEL], a_plain_domain_turns_support_on);
        case(
            &[OLD_KERNEL, ("EFA_SIM_DEVICES", "0")],
            support_stays_off_without_a_device,
        );
    });
}

fn nothing_but_this_crates_domain_installs_any() -> TestResult {
    let before = INSTALLED.load(SeqCst);
    let tcp = support::info("tcp", Caps::MSG | Caps::RMA);
    assert_eq!(efa::devices()?.len(), 2);
    let _others = (
        libfabric::Domain::open(&tcp)?,
        efa::Rails::open(std::slice::from_ref(&tcp))?,
    );
    assert_fails(
        Domain::open(&tcp),
        ErrorKind::InvalidInput,
        "is no EFA device",
    );
    let _plain = libfabric::Domain::open(&info(Caps::MSG))?;
    assert_eq!(INSTALLED.load(SeqCst), before);
    Ok(())
}

fn a_domain_that_would_make_fork_abort_is_refused() -> TestResult {
    let before = INSTALLED.load(SeqCst);
    let info = info(Caps::RMA);
    assert_fails(
        libfabric::Domain::open(&info),
        ErrorKind::Unsupported,
        "RDMAV_HUGEPAGES_SAFE is set, so unset that",
    );
    assert_fails(
        Domain::open(&info),
        ErrorKind::Unsupported,
        "fork() aborts this process",
    );
    let refused = efa::Rails::open_as::<Local>(&[info]);
    assert_fails(
        refused,
        ErrorKind::Unsupported,
        "rail 0 (efa_0-rdm): with an EFA domain open, fork() aborts",
    );
    assert_eq!(INSTALLED.load(SeqCst), before);
    // The provider's own handler would abort this.
    fork_once();
    Ok(())
}

fn a_plain_domain_turns_support_on() -> TestResult {
    let _first = libfabric::Domain::open(&support::info("tcp", Caps::MSG))?;
    // Before 2.0, that can wait for the domain.
    assert_eq!(is_on_in_verbs(), since(2, 0));
    let pair = Pair::open(&info(Caps::MSG))?;
    assert!(is_on_in_verbs());
    fork_once();
    greet(&pair)
}

fn support_stays_off_without_a_device() -> TestResult {
    let _domain = libfabric::Domain::open(&support::info("tcp", Caps::MSG))?;
    assert!(!is_on_in_verbs() && !std::env::vars().any(|(name, _)| name.starts_with("FI_EFA_USE")));
    Ok(())
}

fn racing_threads_install_one_set() -> TestResult {
    let before = INSTALLED.load(SeqCst);
    let info = info(Caps::MSG);
    let start = Barrier::new(8);
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                start.wait();
                Domain::open_with(&info, ForkPolicy::Refuse).unwrap();
            });
        }
    });
    let _local = Domain::open_as::<Local>(&info)?;
    assert_eq!(INSTALLED.load(SeqCst), before + 1);
    fork_once();
    Ok(())
}

fn a_fork_waits_for_other_threads_to_leave_the_domain() -> TestResult {
    let domain: libfabric::Domain = Domain::open(&info(Caps::MSG))?.into();
    let entered = Barrier::new(2);
    let has_left = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            domain.serialized(|| {
                entered.wait();
                thread::sleep(3 * SHORT);
                has_left.store(true, SeqCst);
            })
        });
        entered.wait();
        assert!(
            in_child(&[], || has_left
                .load(SeqCst)
                .then_some(())
                .ok_or("it forked too early".into()))
            .success()
        );
    });
    Ok(domain.serialized(|| ())?)
}

/// Domains that open at once can be enrolled for forks in another order than for queries.
fn forks_and_queries_hold_domains_in_one_order() -> TestResult {
    let info = info(Caps::MSG);
    let start = std::time::Instant::now();
    let repeat = |work: &dyn Fn()| {
        while start.elapsed() < 20 * SHORT {
            work();
        }
    };
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| repeat(&|| drop([(); 8].map(|()| Domain::open(&info).unwrap()))));
        }
        scope.spawn(|| repeat(&|| assert!(efa::hints().query().is_ok())));
        repeat(&|| assert!(in_child(&[], || Ok(())).success()));
    });
    Ok(())
}

fn traffic_goes_on_in_the_parent_and_is_refused_in_the_child() -> TestResult {
    let info = efa::hints()
        .caps(Caps::MSG)
        .offer_mr_modes(MrMode::VIRT_ADDR | MrMode::PROV_KEY)
        .first()?;
    let domain = Domain::open(&info)?;
    let pair = Pair::of(Endpoint::open(&domain)?, Endpoint::open(&domain)?)?;
    let message = support::pattern(100_000, 1);
    let is_over = AtomicBool::new(false);
    // A plain buffer would be registered each time, and a child that is forked during that can open
    // nothing.
    let region = |bytes| MemoryRegion::new(&pair.domain, &Memory::from_vec(bytes), Access::empty());
    let source = region(message.clone())?;
    let target = region(vec![0; message.len()])?;
    let exchange = || {
        target.memory().write(0, &vec![0; message.len()]).unwrap();
        let incoming = pair.b.recv(target.slice(..).unwrap()).post().unwrap();
        pair.a
            .send(pair.to_b, source.slice(..).unwrap())
            .wait()
            .unwrap();
        incoming.wait_timeout(LONG).unwrap();
        assert!(target.memory().to_vec(..).unwrap() == message);
    };
    let child = || {
        assert_fails(
            pair.a.send(pair.to_b, b"x").wait(),
            ErrorKind::Forked,
            "opened at tests/efa/fork.rs",
        );
        assert_fails(domain.serialized(|| ()), ErrorKind::Forked, "forked from");
        let _own = Domain::open(&info)?;
        fork_once();
        Ok(())
    };
    let statuses: Vec<_> = thread::scope(|scope| {
        scope.spawn(|| {
            (0..100_000)
                .take_while(|_| !is_over.load(SeqCst))
                .for_each(|_| exchange())
        });
        let statuses = (0..5).map(|_| in_child(&[], child)).collect();
        is_over.store(true, SeqCst);
        statuses
    });
    assert!(
        statuses.iter().all(|status| status.success()),
        "{statuses:?}"
    );
    exchange();
    Ok(())
}

fn a_local_domain_survives_another_threads_fork() -> TestResult {
    let cached = efa::hints()
        .offer_mr_modes(MrMode::VIRT_ADDR | MrMode::PROV_KEY)
        .first()?;
    let domain = Domain::open_as::<Local>(&cached)?;
    let endpoint = Endpoint::open(&domain)?;
    let incoming = endpoint.recv(vec![0u8; 100_000]).post()?;
    let outgoing = endpoint
        .send(
            endpoint.insert(&endpoint.address()?)?,
            support::pattern(100_000, 1),
        )
        .post()?;
    thread::spawn(fork_once).join().expect("it does not panic");
    assert!(incoming.wait_timeout(LONG)?.message() == support::pattern(100_000, 1));
    Ok(outgoing.wait_timeout(LONG).map(drop)?)
}

fn the_policy_to_warn_warns_once() -> TestResult {
    static WARNINGS: Warnings = Warnings(Mutex::new(Vec::new()));
    log::set_logger(&WARNINGS).map_err(|error| error.to_string())?;
    log::set_max_level(log::LevelFilter::Warn);
    let open = || Domain::open_with(&info(Caps::MSG), ForkPolicy::Warn);
    let _domains = [open()?, open()?];
    let warnings = WARNINGS.0.lock()?;
    assert_eq!(warnings.len(), 1, "{warnings:?}");
    assert_contains(&warnings[0], "fork() aborts this process");
    Ok(())
}

/// Asserts that after `prepare` the status is `expected`, before and after a domain opens, and that
/// `fork` agrees.
#[track_caller]
fn row(variables: Variables, expected: ForkStatus, prepare: impl FnOnce() -> TestResult) {
    let status = in_child(variables, || {
        prepare()?;
        assert_eq!(fork_status(), expected);
        let _domain = Domain::open_with(&info(Caps::MSG), ForkPolicy::Warn)?;
        assert_eq!(fork_status(), expected);
        fork_once();
        Ok(())
    });
    let aborted = (expected == ForkStatus::WillAbort).then_some(libc::SIGABRT);
    assert_eq!(
        (status.signal(), status.success()),
        (aborted, aborted.is_none()),
        "{variables:?}: {status}"
    );
}

fn is_on_in_verbs() -> bool {
    // SAFETY: that is the function's type.
    unsafe {
        transmute::<*mut c_void, extern "C" fn() -> c_int>(symbol(c"ibv_is_fork_initialized"))()
            == 1
    }
}

#[test]
fn the_status_says_what_fork_does() {
    use ForkStatus::*;
    let nothing = || Ok(());
    simulated(|| {
        row(&[("FI_EFA_FORK_SAFE", "1")], Unneeded, || {
            Ok(enable_fork_support()?)
        });
        row(&[OLD_KERNEL], Enabled, nothing);
        row(&[OLD_KERNEL, ("FI_EFA_FORK_SAFE", "0")], Enabled, nothing);
        row(
            &[OLD_KERNEL, ("FI_EFA_USE_HUGE_PAGE", "1")],
            if since(1, 19) { WillAbort } else { Enabled },
            nothing,
        );
        row(&[OLD_KERNEL, ("FI_EFA_FORK_SAFE", "on")], Enabled, nothing);
        row(&[OLD_KERNEL, ("RDMAV_FORK_SAFE", "0")], Enabled, nothing);
        row(&[OLD_KERNEL, ("IBV_FORK_SAFE", "")], Enabled, nothing);
        row(&[("EFA_SIM_FORK", "enabled")], Enabled, nothing);
        row(&[OLD_KERNEL], Enabled, || {
            enable_fork_support()?;
            efa::devices()?;
            Ok(enable_fork_support()?)
        });
        row(&[OLD_KERNEL, NO_SUPPORT], WillAbort, || {
            assert_fails(
                enable_fork_support(),
                ErrorKind::InvalidInput,
                "RDMAV_HUGEPAGES_SAFE",
            );
            Ok(())
        });
        row(&[OLD_KERNEL], Enabled, || {
            efa::devices()?;
            Ok(enable_fork_support()?)
        });
        row(&[OLD_KERNEL, NO_SUPPORT], WillAbort, || {
            Domain::open_with(&info(Caps::MSG), ForkPolicy::Warn)?;
            // SAFETY: no other thread of this process reads the environment.
            unsafe { std::env::remove_var(NO_SUPPORT.0) };
            let late = "too late for fork support, since libfabric was first used at tests/efa/";
            assert_fails(enable_fork_support(), ErrorKind::InvalidInput, late);
            Ok(())
        });
    });
}
