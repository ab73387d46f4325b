//! The limits that containers and batch systems set. Running out is an error that says of what.

use crate::fixtures::*;
use libfabric::*;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use std::{fs, process::Command, time::Duration};
use support::*;

const PROMISED: Duration = Duration::from_secs(5);

/// Opens two endpoints, and moves a message of each protocol's size between them.
fn work(provider: &str) -> Result<()> {
    let domain = Domain::open(&hints(provider).caps(Caps::TAGGED).first()?)?;
    let [a, b] = [Endpoint::open(&domain)?, Endpoint::open(&domain)?];
    let to_b = a.insert(&b.address()?)?;
    for len in [8, 4000, 60_000] {
        let incoming = b.recv(vec![0u8; len]).tag(1).post()?;
        a.send(to_b, pattern(len, 1))
            .tag(1)
            .post()?
            .wait_timeout(PROMISED)?;
        let received =
            incoming
                .wait_timeout(PROMISED)
                .map_err(|failed| match b.receive_queue().try_event() {
                    Some(Event::Error(cause)) => cause,
                    _ => failed.into(),
                });
        assert!(received?.message() == pattern(len, 1));
    }
    Ok(())
}

/// Works under each of `limits` until one is enough, and then under none. Gives how many were too
/// low.
fn raise_until_enough(
    provider: &str,
    resource: Resource,
    limits: impl Iterator<Item = u64>,
    named: &str,
) -> Result<usize, Box<dyn std::error::Error>> {
    let (usual, most) = getrlimit(resource)?;
    for (count, limit) in limits.enumerate() {
        setrlimit(resource, limit, most)?;
        let result = work(provider);
        setrlimit(resource, usual, most)?;
        println!("{resource:?} {limit}: {result:?}");
        match result {
            Ok(()) => return Ok(count),
            failure => assert_fails(failure, ErrorKind::Exhausted, named),
        }
    }
    Err("no limit was enough".into())
}

/// A number in `/proc/self/status`.
fn status(field: &str) -> u64 {
    let text = fs::read_to_string("/proc/self/status").expect("/proc is mounted");
    let line = text
        .lines()
        .find_map(|line| line.strip_prefix(field))
        .expect("the field is there");
    line.split_whitespace()
        .next()
        .and_then(|number| number.parse().ok())
        .expect("it is a number")
}

/// Runs `test` with a `/dev/shm` of its own, as large as Docker's.
fn in_container(test: impl FnOnce() -> TestResult) -> TestResult {
    if Command::new(script("with-own-shm"))
        .arg("true")
        .status()?
        .success()
    {
        // The provider offers nothing without room for a file on each processor.
        let processors =
            nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_ONLN)?.unwrap_or(1);
        isolated_under(
            &["with-own-shm"],
            &[("SHM_SIZE", &format!("{}m", 32 + 16 * processors))],
            test,
        );
    } else {
        assert!(
            std::env::var_os("CI").is_none(),
            "cannot make a mount namespace"
        );
        skip("cannot make a mount namespace");
    }
    Ok(())
}

cases! {
    #[on(shm)]
    fn a_full_dev_shm_refuses_an_endpoint(provider: &str) -> TestResult {
        in_container(|| {
            let domain = Domain::open(&info(provider, Caps::TAGGED))?;
            let mut all = Vec::new();
            let refusal = std::iter::repeat_with(|| Endpoint::open(&domain)).take(1000).try_for_each(|opened| opened.map(|new| all.push(new)));
            assert_fails(refusal, ErrorKind::Exhausted, "/dev/shm");
            // Those that opened have all the room that they will need, whoever takes the rest.
            assert!(fs::write("/dev/shm/filler", vec![0u8; 32 << 20]).is_err());
            for (a, b) in all.iter().zip(all.iter().cycle().skip(1)) {
                let to_b = a.insert(&b.address()?)?;
                exchange(a, to_b, b, 4 << 20, 0)?;
                let sent: Vec<_> = (0..1000).map(|_| a.send(to_b, pattern(4000, 1)).tag(1).post()).collect();
                for sent in sent {
                    assert!(b.recv(vec![0u8; 4000]).tag(1).post()?.wait_timeout(LONG)?.message() == pattern(4000, 1));
                    sent?.wait_timeout(LONG)?;
                }
            }
            assert_fails(hints(provider).first(), ErrorKind::NoMatch, "/dev/shm");
            Ok(())
        })
    }

    #[on(shm)]
    fn files_of_the_killed_make_room(provider: &str) -> TestResult {
        in_container(|| {
            let us = open(provider, Caps::empty())?;
            let mut killed = Vec::new();
            for _ in 0..8 {
                let mut other = Other::start(&us)?;
                let peer = us.insert(&other.address)?;
                Other::call(&us, peer, 8)?;
                other.kill();
                us.address_vector().remove(peer)?;
                killed.push(other);
            }
            Ok(work(provider)?)
        })
    }

    #[on(tcp, rxm, sockets, shm, rxd)]
    fn too_few_descriptors(provider: &str) -> TestResult {
        isolated(|| {
            work(provider)?;
            let open = fs::read_dir("/proc/self/fd")?.count() as u64 - 1;
            assert!(raise_until_enough(provider, Resource::RLIMIT_NOFILE, 3..open + 100, "open files")? > 0);
            Ok(())
        });
        Ok(())
    }

    #[on(tcp, rxm, sockets, shm, rxd)]
    fn too_little_address_space(provider: &str) -> TestResult {
        isolated(|| {
            info(provider, Caps::TAGGED);
            let limits = (1..200).map(|step| (status("VmSize:") << 10) + step * (4 << 20));
            raise_until_enough(provider, Resource::RLIMIT_AS, limits, "memory")?;
            Ok(())
        });
        Ok(())
    }

    #[on(tcp, rxm, sockets, shm, rxd)]
    fn files_that_may_not_grow(provider: &str) -> TestResult {
        isolated(|| {
            let limits = [0, 1 << 20, 12 << 20, 16 << 20].into_iter();
            let refusals = raise_until_enough(provider, Resource::RLIMIT_FSIZE, limits, "ulimit -f")?;
            assert_eq!(refusals > 0, provider == "shm");
            Ok(())
        });
        Ok(())
    }

    #[on(tcp, rxm, sockets, shm, rxd)]
    fn no_locked_memory_and_no_threads(provider: &str) -> TestResult {
        isolated(|| {
            work(provider)?;
            // Neither limit binds root. Threads are counted for each user, so other tests must not
            // share this one, if there are users enough.
            let users = [100_000 + std::process::id(), 65534];
            let leave_root = || users.iter().any(|&user| nix::unistd::setuid(user.into()).is_ok());
            if nix::unistd::geteuid().is_root() && !leave_root() {
                skip("this process cannot stop being root");
                return Ok(());
            }
            assert_eq!(raise_until_enough(provider, Resource::RLIMIT_MEMLOCK, [0].into_iter(), "")?, 0);
            let limits = (0..20).chain([getrlimit(Resource::RLIMIT_NPROC)?.0]);
            // sockets must be refused before it tries, since it overlooks one such failure.
            let named = if provider == "sockets" { "cannot start the provider's threads" } else { "thread" };
            raise_until_enough(provider, Resource::RLIMIT_NPROC, limits, named)?;
            Ok(())
        });
        Ok(())
    }
}
