//! Several endpoints in one process.

use crate::exchange;
use libfabric::*;
use support::*;

#[test]
fn a_wait_can_sleep_on_a_queue_that_has_lost_an_endpoint() {
    // The variable makes a use of freed memory crash.
    isolated_under(&[], &[("MALLOC_PERTURB_", "165")], || {
        on(
            &["tcp;ofi_rxm", "tcp", "sockets", "shm"],
            Caps::MSG,
            |info| {
                let pair = Pair::open(info)?;
                let queue = pair.b.receive_queue();
                drop(Endpoint::builder(&pair.domain).queue(&queue).open()?);
                assert_fails(queue.wait_event(SHORT), ErrorKind::TimedOut, "no event");
                exchange(&pair)
            },
        );
        Ok(())
    });
}

#[test]
fn a_long_reply_reaches_the_endpoint_that_spoke_first() {
    on(
        &["shm"],
        Caps::TAGGED | Caps::SOURCE | Caps::DIRECTED_RECV,
        |info| {
            let Pair {
                a, b, to_a, to_b, ..
            } = Pair::open(info)?;
            let itself = a.insert(&a.address()?)?;
            for (from, to, peer, source, len) in [
                (&a, &b, to_b, to_a, 4),
                (&b, &a, to_a, to_b, 1 << 20),
                (&a, &a, itself, itself, 1 << 20),
            ] {
                let incoming = to.recv(vec![0u8; len]).tag(1).source(source).post()?;
                from.send(peer, pattern(len, 1))
                    .tag(1)
                    .post()?
                    .wait_timeout(LONG)?;
                let received = incoming.wait_timeout(LONG)?;
                assert!(received.message() == pattern(len, 1));
                assert_eq!(received.source(), Some(source));
            }
            Ok(())
        },
    );
}

#[test]
fn a_neighbour_is_not_inserted_under_another_scheme() {
    on(&["shm"], Caps::MSG, |info| {
        let domain = Domain::open(info)?;
        let a = Endpoint::open(&domain)?;
        let b = Endpoint::open(&domain)?;
        let own = b.address()?.to_string();
        assert_fails(
            a.insert(&own.replace("fi_shm", "fi_ns").parse()?),
            ErrorKind::InvalidInput,
            &own,
        );
        Ok(())
    });
}

#[test]
fn an_endpoint_whose_file_cannot_be_made_is_refused() {
    isolated(|| {
        for name in ["a/b", &"n".repeat(255)] {
            let domain = Domain::open(&hints("shm").source(name, "1").first()?)?;
            assert_fails(
                Endpoint::open(&domain),
                ErrorKind::InvalidInput,
                "1 to 200 bytes, and no `/`",
            );
        }
        let domain = Domain::open(&info("shm", Caps::MSG))?;
        assert_eq!(
            // SAFETY: the limit is a whole structure.
            unsafe {
                libc::setrlimit(
                    libc::RLIMIT_NOFILE,
                    &libc::rlimit {
                        rlim_cur: 64,
                        rlim_max: 64,
                    },
                )
            },
            0
        );
        let _all: Vec<_> = std::iter::from_fn(|| std::fs::File::open("/dev/null").ok())
            .take(64)
            .collect();
        assert_fails(
            Endpoint::open(&domain),
            ErrorKind::Exhausted,
            "Too many open files",
        );
        Ok(())
    });
}

/// A name of this process's own, and its file, which is removed at the end.
struct Named(String);

impl Named {
    fn new(what: &str) -> Self {
        Self(format!("{}-{what}", std::process::id()))
    }

    fn path(&self) -> String {
        format!("/dev/shm/{}", self.0)
    }

    fn open(&self) -> Result<Endpoint> {
        let (node, service) = self.0.split_once(':').expect("a name has a service");
        Endpoint::open(&Domain::open(
            &hints("shm").caps(Caps::MSG).source(node, service).first()?,
        )?)
    }
}

impl Drop for Named {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(self.path());
    }
}

#[test]
fn a_file_that_is_no_endpoint_is_neither_inserted_nor_replaced() -> TestResult {
    let name = Named::new("foreign:1");
    let endpoint = Endpoint::open(&Domain::open(&info("shm", Caps::MSG))?)?;
    for contents in [vec![], vec![b'A'; 100], vec![b'A'; 1 << 16]] {
        std::fs::write(name.path(), &contents)?;
        assert_fails(
            endpoint.insert(&format!("fi_ns://{}", name.0).parse()?),
            ErrorKind::Unreachable,
            "not an open",
        );
        assert_fails(name.open(), ErrorKind::InvalidInput, "exists");
        assert!(std::fs::read(name.path())? == contents);
    }
    Ok(())
}

#[test]
fn a_fixed_name_serves_once_in_a_process() -> TestResult {
    let name = Named::new("fixed:1");
    let first = name.open()?;
    let other = Endpoint::open(&Domain::open(&info("shm", Caps::MSG))?)?;
    let address = first.address()?;
    assert_fails(name.open(), ErrorKind::InvalidInput, "exists");
    other.insert(&address)?;
    drop((first, other));
    assert_fails(name.open(), ErrorKind::InvalidInput, "never forgets");
    let later = Endpoint::open(&Domain::open(&info("shm", Caps::MSG))?)?;
    assert_fails(
        later.insert(&address),
        ErrorKind::InvalidInput,
        "never forgets",
    );
    Ok(())
}

#[test]
fn sm2_is_refused_where_it_exists() {
    let opened = Hints::rdm()
        .provider("sm2")
        .loopback()
        .first()
        .and_then(|info| Domain::open(&info));
    match providers()
        .unwrap()
        .iter()
        .any(|provider| provider.name() == "sm2")
    {
        true => assert_fails(opened, ErrorKind::Unsupported, "ask for shm"),
        false => assert_fails(opened, ErrorKind::NoMatch, "sm2"),
    }
}

#[test]
fn neighbours_close_in_any_order_over_unread_messages() {
    if version() == Version::new(2, 5) {
        return skip("in this version such a send ends only once it has been received");
    }
    isolated(|| {
        for is_sender_first in [true, false] {
            let domain = Domain::open(&info("shm", Caps::MSG | Caps::TAGGED))?;
            let queue = CompletionQueue::open(&domain)?;
            let open = || Endpoint::builder(&domain).queue(&queue).open();
            let Pair { a, b, to_b, .. } = Pair::of(open()?, open()?)?;
            let mut receiver = Some(b);
            drop(receiver.take_if(|_| !is_sender_first));
            // The shared queue goes on taking messages for an endpoint that has been dropped.
            for _ in 0..3 {
                a.send(to_b, vec![1u8; 1000]).post()?.wait_timeout(LONG)?;
                a.send(to_b, vec![1u8; 1000])
                    .tag(5)
                    .post()?
                    .wait_timeout(LONG)?;
            }
            domain.progress()?;
            let last = open()?;
            let address = a.address()?;
            last.insert(&address)?;
            drop((a, receiver, last, queue, domain));
            assert!(!std::fs::exists(
                address.to_string().replace("fi_shm://", "/dev/shm/")
            )?);
        }
        Ok(())
    });
}
