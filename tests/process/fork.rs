//! What a child of `fork` can and cannot do, and that its parent never notices.

use crate::{CAPS, child::*, exchange};
use libfabric::*;
use libfabric_protocols::Channel;
use std::{
    io::{Read, Write},
    os::unix::net::UnixStream,
    pin::pin,
    process,
    task::{Context, Poll, Waker},
    thread,
};
use support::*;

/// One of each kind of handle, with operations under way.
struct Handles<M: Threading> {
    pair: Pair<M>,
    counter: Counter<M>,
    region: MemoryRegion<u8, M>,
    registered: Registered<Vec<u8>, M>,
    pool: Pool<u8, M>,
    taken: PoolBuffer<u8, M>,
    receives: [Op<Received<Vec<u8>>, M>; 2],
    set: OpSet<Received<Vec<u8>>, (), M>,
}

impl<M: Threading> Handles<M> {
    fn open(domain: &Domain<M>) -> Result<Self> {
        let counter = Counter::open(domain)?;
        let b = Endpoint::builder(domain)
            .counter(&counter, Counted::RECV)
            .open()?;
        let pool = Pool::new(&b, 2, 8)?;
        let receive = || b.recv(vec![0u8; 8]).post();
        Ok(Self {
            counter,
            region: MemoryRegion::new(&b, &Memory::from_vec(pattern(8, 1)), Access::REMOTE_READ)?,
            registered: Registered::new(&b, vec![0; 8])?,
            taken: pool.take().expect("one is free"),
            pool,
            receives: [receive()?, receive()?],
            set: [((), receive()?)].into_iter().collect(),
            pair: Pair::of(Endpoint::open(domain)?, b)?,
        })
    }

    /// The error of everything that can be tried.
    fn errors(self) -> Vec<Error> {
        let Self {
            pair: Pair {
                domain, a, b, to_b, ..
            },
            counter,
            region,
            receives: [first, second],
            mut set,
            ..
        } = self;
        let queue = b.receive_queue();
        let vector = a.address_vector();
        let remote = region.remote();
        let Some(Event::Error(event)) = queue.try_event() else {
            panic!("the queue gives no error")
        };
        let Poll::Ready(awaited) = pin!(second).poll(&mut Context::from_waker(Waker::noop()))
        else {
            panic!("pending")
        };
        assert!(self.pool.take().is_none() && first.is_done());
        first.cancel();
        macro_rules! errors {
            ($($call:expr,)*) => { vec![event, $(Error::from($call.err().expect(stringify!($call)))),*] };
        }
        errors![
            domain.progress(),
            Endpoint::open(&domain),
            CompletionQueue::open(&domain),
            AddressVector::open(&domain),
            Counter::open(&domain),
            MemoryRegion::new(&domain, region.memory(), Access::empty()),
            Registered::new(&a, vec![0u8; 8]),
            Pool::<u8, M>::new(&a, 1, 8),
            a.address(),
            a.option(EndpointOption::CONNECTION_DATA_SIZE),
            a.flush(LONG),
            a.atomic_limit::<u64>(atomic::Sum),
            a.send(to_b, b"child").wait(),
            a.send(to_b, b"child").inject().post(),
            scope(|s| a.send(to_b, &b"child"[..]).post_in(s).map(drop)),
            a.read(to_b, vec![0u8; 8], &remote).wait(),
            b.recv(self.registered).post(),
            b.recv(self.taken).try_post(),
            b.recv(region.slice(..).unwrap()).wait(),
            vector.insert(&Address::from(std::net::SocketAddr::from((
                [127, 0, 0, 1],
                1
            )))),
            vector.address(to_b),
            vector.remove(to_b),
            queue.wait_event(LONG),
            queue.wait_immediates(1, 1, LONG),
            counter.read(),
            counter.add(1),
            counter.wait_reached(1, LONG),
            first.wait(),
            awaited,
            set.wait_next().expect("it has one").1,
        ]
    }

    fn assert_undisturbed(mut self) -> TestResult {
        let Pair { a, to_b, .. } = &self.pair;
        (0..3).try_for_each(|_| {
            a.send(*to_b, b"parent")
                .post()?
                .wait_timeout(LONG)
                .map(drop)
        })?;
        let last = self
            .set
            .wait_next_timeout(LONG)?
            .expect("the message comes")
            .1;
        for received in self
            .receives
            .map(|op| op.wait_timeout(LONG))
            .into_iter()
            .chain([last])
        {
            assert_eq!(received?.message(), b"parent");
        }
        assert_eq!(self.counter.wait_reached(3, LONG)?, 3);
        assert_eq!(
            a.read(*to_b, vec![0u8; 8], &self.region.remote())
                .post()?
                .wait_timeout(LONG)?,
            pattern(8, 1)
        );
        Ok(())
    }
}

fn inherit<M: Threading>(info: &Info, first_line: u32) -> TestResult {
    let domain = Domain::open_as::<M>(info)?;
    let line = line!() - 1;
    let mut handles = Some(Handles::open(&domain)?);
    let mut domain = Some(domain);
    let files = files_of(process::id());
    in_child(|| {
        let first = format!("first used at {}:{first_line}:", file!());
        let fabric = domain.take().unwrap().fabric().clone();
        let on_fabric = Domain::open_on_as::<M>(&fabric, info);
        assert_contains(on_fabric.as_ref().unwrap_err(), &first);
        assert_fails(
            on_fabric,
            ErrorKind::Forked,
            &format!("its fabric was opened at {}:{line}:", file!()),
        );
        for error in handles.take().unwrap().errors() {
            assert_contains(&error, &first);
            assert_fails(
                Err::<(), _>(error),
                ErrorKind::Forked,
                &format!("domain was opened at {}:{line}:", file!()),
            );
        }
        Ok(())
    });
    in_child(|| {
        drop((handles.take(), domain.take()));
        process::exit(0)
    });
    assert_eq!(files_of(process::id()), files);
    handles.unwrap().assert_undisturbed()
}

#[test]
fn inherited_handles_fail_naming_both_lines_and_leave_the_parent_alone() {
    with_layer(|layer| {
        // AddressSanitizer is linked into the executable, and registers a handler of its own.
        let sanitizers = if std::env::var_os("ASAN_OPTIONS").is_some() {
            layer.get("atfork.executable")
        } else {
            0
        };
        assert_eq!(first_call(), None);
        let _ = providers()?;
        let line = line!() - 1;
        assert_eq!(
            first_call().map(|call| (call.file(), call.line())),
            Some((file!(), line))
        );
        each(CAPS, |info| {
            inherit::<Shared>(info, line).and_then(|()| inherit::<Local>(info, line))
        });

        assert_eq!(layer.get("atfork.executable"), sanitizers);
        // SAFETY: there are no handlers to run.
        unsafe { libc::pthread_atfork(None, None, None) };
        assert_eq!(
            layer.get("atfork.executable"),
            sanitizers + 1,
            "the layer would have seen one"
        );
        Ok(())
    });
}

#[test]
fn a_child_drops_handles_whose_locks_another_thread_held() {
    with_layer(|layer| {
        layer.set("threading", ThreadingModel::Domain as i64);
        each(CAPS, |info| {
            let domain = Domain::open(info)?;
            let mut inherited = Some((Handles::open(&domain)?, domain.progress_thread()?));
            let counter = Counter::open(&domain)?;
            let calls = layer.get("calls.fi_cntr_add");
            layer.set("linger_us", 100_000);
            let holder = thread::spawn(move || counter.add(1));
            until(|| layer.get("calls.fi_cntr_add") > calls);
            layer.set("linger_us", 0);
            in_child(|| {
                assert_fails(domain.progress_thread(), ErrorKind::Forked, "forked");
                drop(inherited.take());
                assert!(layer.get("open.ep") == 2 && layer.get("open.mr") >= 3);
                Ok(())
            });
            holder.join().unwrap()?;
            inherited.unwrap().0.assert_undisturbed()
        });
        Ok(())
    });
}

#[test]
fn a_child_forked_during_a_control_call_is_told_so() {
    with_layer(|layer| {
        let info = info("tcp", Caps::MSG);
        // In a child, which does not wait at its end for the thread that is stuck.
        in_child(|| {
            let theirs = info.clone();
            layer.set("linger_us", LONG.as_micros() as i64);
            thread::spawn(move || Domain::open(&theirs).map(drop));
            until(|| layer.get("calls.fi_fabric") > 0);
            layer.set("linger_us", 0);
            in_child(|| {
                assert_fails(
                    Domain::open(&info),
                    ErrorKind::Forked,
                    "while another thread was opening or closing",
                );
                assert_fails(providers(), ErrorKind::Forked, "first used at");
                Ok(())
            });
            Ok(())
        });
        Ok(())
    });
}

/// Each side opens an endpoint after the fork, and they talk through those.
fn meet(info: &Info, mut link: &UnixStream) -> TestResult {
    let endpoint = Endpoint::open(&Domain::open(info)?)?;
    let own = endpoint.address()?;
    let mut theirs = [0; 512];
    link.set_read_timeout(Some(LONG))?;
    link.write_all(&own.to_bytes())?;
    let len = link.read(&mut theirs)?;
    let theirs = Address::from_bytes(&theirs[..len])?;
    assert_ne!(own, theirs);
    let peer = endpoint.insert(&theirs)?;
    let incoming = endpoint.recv(vec![0u8; 1 << 20]).post()?;
    endpoint
        .send(peer, pattern(1 << 20, 5))
        .post()?
        .wait_timeout(LONG)?;
    assert!(incoming.wait_timeout(LONG)?.message() == pattern(1 << 20, 5));
    link.write_all(&[0])?;
    link.set_nonblocking(true)?;
    until(|| endpoint.domain().progress().is_ok() && link.read(&mut [0]).is_ok());
    Ok(())
}

#[test]
fn a_child_opens_a_fresh_domain_and_talks_to_its_parent() {
    isolated(|| {
        on(&["tcp", "sockets", "shm"], Caps::MSG, |inherited| {
            let pair = Pair::open(inherited)?;
            exchange(&pair)?;
            for asks_again in [false, true] {
                let (ours, theirs) = UnixStream::pair()?;
                let child = fork(|| {
                    let provider = inherited.provider().split(';').next().unwrap();
                    meet(
                        &if asks_again {
                            info(provider, Caps::MSG)
                        } else {
                            inherited.clone()
                        },
                        &theirs,
                    )
                });
                drop(theirs);
                let met = meet(inherited, &ours);
                wait_for(child).assert_clean();
                met?;
            }
            exchange(&pair)
        });
        Ok(())
    });
}

#[test]
fn inherited_connections_fail_and_stay_connected() {
    isolated(|| {
        for provider in ["tcp", "sockets"] {
            let domain = Domain::open(&Hints::msg().provider(provider).loopback().first()?)?;
            let line = line!() - 1;
            let listener = Listener::open(&domain)?;
            let address = listener.address()?;
            let connect = || {
                (
                    Connection::connect(&domain, &address, &[]),
                    listener.wait_request(LONG).unwrap(),
                )
            };
            let (client, request) = connect();
            let server = request.accept(&domain, &[]).wait_timeout(LONG)?;
            let client = client.wait_timeout(LONG)?;
            let (connecting, request) = connect();
            let mut inherited = Some((listener, client, connecting, request));
            in_child(|| {
                let (listener, client, connecting, request) = inherited.take().unwrap();
                let origin = format!("domain was opened at {}:{line}:", file!());
                assert_fails(listener.try_request(), ErrorKind::Forked, &origin);
                assert_fails(Listener::open(&domain), ErrorKind::Forked, &origin);
                assert_fails(client.send(b"child").wait(), ErrorKind::Forked, &origin);
                assert_fails(client.shutdown(), ErrorKind::Forked, &origin);
                assert_fails(client.wait_closed(LONG), ErrorKind::Forked, &origin);
                assert_fails(connecting.wait(), ErrorKind::Forked, &origin);
                assert_fails(request.reject(&[]), ErrorKind::Forked, &origin);
                Ok(())
            });
            in_child(|| {
                drop(inherited.take());
                Ok(())
            });
            let (_listener, client, connecting, request) = inherited.unwrap();
            let _second = (
                request.accept(&domain, &[]).wait_timeout(LONG)?,
                connecting.wait_timeout(LONG)?,
            );
            let incoming = server.recv(vec![0u8; 8]).post()?;
            client.send(b"parent").post()?.wait_timeout(LONG)?;
            assert_eq!(incoming.wait_timeout(LONG)?.message(), b"parent");
        }
        Ok(())
    });
}

/// The message is in the channel by then, and stays the parent's.
#[test]
fn a_child_cannot_use_a_channel() {
    isolated(|| {
        let domain = Domain::open(&info("tcp", Caps::MSG | Caps::RMA))?;
        let (server, client) = (Channel::open(&domain)?, Channel::open(&domain)?);
        let link = client.connect(server.address())?;
        client.send(link, pattern(100_000, 1))?;
        for _ in 0..20 {
            in_child(|| {
                assert_fails(server.recv(Vec::new()), ErrorKind::Forked, "forked");
                assert_fails(
                    server.recv_timeout(Vec::new(), LONG),
                    ErrorKind::Forked,
                    "forked",
                );
                assert_fails(
                    smol::block_on(server.recv_async(Vec::new())),
                    ErrorKind::Forked,
                    "forked",
                );
                assert_fails(client.send(link, vec![1]), ErrorKind::Forked, "forked");
                assert_fails(
                    client.connect(server.address()),
                    ErrorKind::Forked,
                    "forked",
                );
                client.close(link);
                Ok(())
            });
        }
        assert!(server.recv_timeout(Vec::new(), LONG)?.1? == pattern(100_000, 1));
        Ok(())
    });
}
