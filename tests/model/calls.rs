//! Each call that an exercise makes fails in turn. Nothing crashes or stays open, and the next try
//! works.

use crate::{again, alone_with_layer, capable};
use libfabric::*;
use std::{cell::Cell, collections::BTreeSet, time::Duration};
use support::*;

/// Those that the exercises must reach, on the default providers.
const REACHED: &str = "fi_getinfo fi_fabric fi_domain fi_passive_ep fi_eq_open fi_trywait fi_close fi_control fi_enable \
    fi_ep_bind fi_pep_bind fi_av_open fi_cq_open fi_cntr_open fi_endpoint fi_mr_regattr fi_mr_bind fi_mr_enable \
    fi_av_insert fi_cq_read fi_cq_readerr fi_cntr_add fi_cntr_adderr fi_cntr_set fi_cntr_seterr fi_cancel fi_getopt \
    fi_setopt fi_getname fi_connect fi_listen fi_accept fi_reject fi_shutdown fi_eq_read fi_eq_readerr fi_send \
    fi_tsend fi_sendmsg fi_tsendmsg fi_recv fi_trecv fi_trecvmsg fi_read fi_write fi_writemsg fi_readmsg \
    fi_inject_atomic";

/// The layer's functions, less the two that have no way to fail.
fn functions() -> impl Iterator<Item = &'static str> {
    let names = include_str!("../layer/functions.h")
        .split('(')
        .filter_map(|rest| rest.split([')', ',']).next());
    names.filter(|name| {
        name.starts_with("fi_") && !matches!(*name, "fi_cntr_read" | "fi_cntr_readerr")
    })
}

struct Walk {
    layer: Layer,
    reached: BTreeSet<&'static str>,
    failures: usize,
    domain: Option<Domain>,
}

impl Walk {
    /// Fails the first calls of each function, and the last. `exercise` leaves nothing open of its
    /// own.
    fn through(&mut self, name: &str, exercise: impl Fn() -> Result<()>) {
        let layer = self.layer;
        let calls = || {
            functions()
                .map(|function| layer.get(&format!("calls.{function}")))
                .collect::<Vec<_>>()
        };
        match exercise() {
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                return println!("{name}: {error}");
            }
            result => result.unwrap_or_else(|error| panic!("{name}: {error}")),
        }
        let before = calls();
        exercise().unwrap();
        for ((function, after), before) in functions().zip(calls()).zip(before) {
            let count = after - before;
            for nth in (1..=count).filter(|&nth| nth <= 3 || nth == count) {
                // The first binding, of the address vector, has no way to fail.
                if !(name.ends_with("endpoint") && (function, nth) == ("fi_ep_bind", 1)) {
                    self.fail(name, &exercise, function, nth);
                }
            }
        }
        exercise().unwrap_or_else(|error| panic!("{name}, after the failures: {error}"));
        assert_eq!(layer.get("violations"), 0);
    }

    fn fail(
        &mut self,
        name: &str,
        exercise: impl Fn() -> Result<()>,
        function: &'static str,
        nth: i64,
    ) {
        eprintln!("{name}: call {nth} of {function}");
        let layer = self.layer;
        let knob = format!("fail.{function}");
        let open = layer.get("open");
        layer
            .set(&format!("fail_at.{function}"), nth)
            .set(&knob, sys::FI_EIO.into());
        let result = exercise();
        if layer.get(&knob) == 0 {
            self.reached.insert(function);
            self.failures += 1;
        }
        layer.set(&knob, 0);
        if let Err(error) = result {
            eprintln!("    {error}");
            let is_told = error.code() == Some(sys::FI_EIO) || error.to_string().contains(function);
            assert!(
                is_told || error.kind() == ErrorKind::Unsupported,
                "{name}: {function} failed, and gave: {error}"
            );
        }
        // The receive of a send that failed has its registration until its cancellation is read.
        if let Some(domain) = &self.domain {
            domain.progress().unwrap();
        }
        // What refuses to close is leaked, with all that it uses.
        assert!(
            function == "fi_close" || layer.get("open") <= open,
            "{name}: objects stay open after {function}"
        );
    }
}

fn control(walk: &mut Walk, info: &Info) -> Result<()> {
    walk.through("discovery", || {
        Hints::rdm()
            .provider(info.provider())
            .loopback()
            .first()
            .map(drop)
    });
    walk.through("domain", || Domain::open(info).map(drop));
    let domain = Domain::open(info)?;
    walk.through("endpoint", || {
        let counter = Counter::open(&domain)?;
        let endpoint = Endpoint::builder(&domain)
            .counter(&counter, Counted::SEND)
            .open()?;
        endpoint.insert(&endpoint.address()?).map(drop)
    });
    let counter = Counter::open(&domain)?;
    walk.through("counter", || {
        counter
            .add(1)
            .and(counter.set(0))
            .and(counter.add_errors(1))
            .and(counter.set_errors(0))
    });
    Ok(())
}

fn registration(walk: &mut Walk, info: &Info) -> Result<()> {
    let endpoint = Endpoint::open(&Domain::open(info)?)?;
    let region = |on: &Endpoint| {
        MemoryRegion::new(on, &Memory::<u8>::zeroed(64)?, Access::REMOTE_READ).map(drop)
    };
    if info.provider() == "efa" {
        // There the key of a dropped region stays until its domain closes.
        walk.through("region and endpoint", || {
            region(&Endpoint::open(&Domain::open(info)?)?)
        });
    } else {
        walk.through("region", || region(&endpoint));
    }
    walk.through("pool", || Pool::<u8>::new(&endpoint, 2, 64).map(drop));
    Ok(())
}

type Send = fn(SendBuilder<'_, Vectored<Vec<u8>>>) -> Result<()>;

fn data(walk: &mut Walk, info: &Info) -> Result<()> {
    let Pair {
        domain, a, b, to_b, ..
    } = Pair::open(info)?;
    walk.domain = Some(domain);
    // What a failed try leaves behind must not be taken by the next.
    let serial = Cell::new(0);
    let fresh = || serial.replace(serial.get() + 1);
    let exchange = |tag: Option<u64>, send: Send, pieces, len| {
        let receive = b.recv(Vectored(vec![vec![0u8; len]; pieces]));
        let receive = if let Some(tag) = tag {
            receive.tag(tag).post()
        } else {
            receive.post()
        }?;
        // A refusal by the provider, which is the failure that can come this early.
        if receive.is_done() {
            return Ok(receive.wait().map(drop)?);
        }
        let builder = a.send(to_b, Vectored(vec![pattern(len, 1); pieces]));
        send(if let Some(tag) = tag {
            builder.tag(tag)
        } else {
            builder
        })?;
        assert!(receive.wait_timeout(LONG)?.buffer().0 == vec![pattern(len, 1); pieces]);
        Ok(())
    };
    let sends: [(Send, usize, usize); 7] = [
        (|send| Ok(send.wait().map(drop)?), 1, 70_000),
        (|send| Ok(send.wait().map(drop)?), 2, 5000),
        (|send| Ok(send.data(1).wait().map(drop)?), 1, 5000),
        (|send| Ok(send.inject().wait().map(drop)?), 1, 8),
        (|send| Ok(send.inject().data(1).wait().map(drop)?), 1, 8),
        (|send| Ok(send.delivered().wait().map(drop)?), 1, 8),
        (|send| Ok(send.more().wait().map(drop)?), 1, 8),
    ];
    // First, since the library keeps the blocks that it registers for short buffers.
    sends
        .iter()
        .try_for_each(|(send, pieces, len)| exchange(None, *send, *pieces, *len))?;
    for (send, pieces, len) in sends {
        walk.through("message", || exchange(None, send, pieces, len));
        walk.through("tagged message", || {
            exchange(Some(fresh()), send, pieces, len)
        });
    }
    walk.through("deadline", || {
        match b
            .recv(vec![0u8; 8])
            .tag(fresh())
            .post()?
            .wait_timeout(Duration::from_millis(3))
        {
            Err(failed) if failed.kind() != ErrorKind::TimedOut => Err(failed.into()),
            Err(_) => Ok(()),
            Ok(_) => panic!("nothing was sent"),
        }
    });
    walk.through("claim", || {
        let tag = fresh();
        a.send(to_b, b"claimed").tag(tag).post().map(drop)?;
        while a.flush(Duration::ZERO).is_err() && b.peek(tag).try_wait()?.is_none() {}
        if let Some(claim) = b.peek(tag).claim().try_wait()? {
            assert_eq!(claim.recv(vec![0u8; 8]).wait()?.message(), b"claimed");
        }
        Ok(())
    });

    let memory = Memory::from_vec(vec![7u64; 1024]);
    let region = MemoryRegion::new(&b, &memory, Access::REMOTE_READ | Access::REMOTE_WRITE)?;
    let remote = &region.remote();
    let sevens = |len| vec![7u64; len];
    let halves = &[remote.slice(..512)?, remote.slice(512..)?];
    let check = |found: Vec<u64>| -> Result<()> {
        assert!(found.iter().all(|&value| value == 7));
        Ok(())
    };
    let accesses: [&dyn Fn() -> Result<()>; 15] = [
        &|| check(a.read(to_b, vec![0; 1024], remote).wait()?),
        &|| {
            check(
                a.read(to_b, [vec![0; 512], vec![0; 512]], remote)
                    .wait()?
                    .concat(),
            )
        },
        &|| check(a.read_gathered(to_b, vec![0; 1024], halves).wait()?),
        &|| check(a.write(to_b, sevens(1024), remote).wait()?),
        &|| {
            check(
                a.write(to_b, [sevens(512), sevens(512)], remote)
                    .wait()?
                    .concat(),
            )
        },
        &|| check(a.write(to_b, sevens(1024), remote).data(1).wait()?),
        &|| check(a.write(to_b, sevens(1), remote).inject().wait()?),
        &|| check(a.write(to_b, sevens(1), remote).inject().data(1).wait()?),
        &|| {
            check(
                a.write_scattered(to_b, sevens(1024), halves)
                    .delivered()
                    .wait()?,
            )
        },
        &|| {
            let op = a
                .write_pages(
                    to_b,
                    sevens(1024),
                    remote,
                    64,
                    (0..16).map(|page| (page, 15 - page)),
                )
                .post()?;
            // A provider starts a batch when it refuses a call, but it does not learn of the
            // layer's refusals.
            if !op.done_within(SHORT) {
                a.write(to_b, sevens(1), remote).wait()?;
            }
            check(op.wait()?)
        },
        &|| check(a.atomic(to_b, atomic::Max, sevens(2), remote).wait()?),
        &|| {
            check(
                a.atomic(to_b, atomic::Max, sevens(2), remote)
                    .delivered()
                    .wait()?,
            )
        },
        &|| {
            check(
                a.atomic(to_b, atomic::Max, sevens(2), remote)
                    .inject()
                    .wait()?,
            )
        },
        &|| {
            check(
                a.fetch_atomic(to_b, atomic::Sum, vec![0; 2], remote)
                    .wait()?,
            )
        },
        &|| {
            check(
                a.compare_atomic(to_b, atomic::IfEqual, &[1, 1], vec![0; 2], remote)
                    .wait()?,
            )
        },
    ];
    for access in accesses {
        walk.through("remote memory", access);
    }
    check(memory.to_vec(..)?)?;
    walk.domain = None;
    Ok(())
}

fn connections(walk: &mut Walk, provider: &str) -> Result<()> {
    let domain = Domain::open(&Hints::msg().provider(provider).loopback().first()?)?;
    walk.through("listener", || Listener::open(&domain)?.address().map(drop));
    for accepts in [true, false] {
        walk.through(if accepts { "connection" } else { "rejection" }, || {
            let listener = Listener::open(&domain)?;
            let connecting = Connection::connect(&domain, &listener.address()?, b"hello");
            let request = loop {
                match listener.wait_request(Duration::from_millis(1)) {
                    Err(error) if error.kind() == ErrorKind::TimedOut && !connecting.is_done() => {}
                    Err(error) if error.kind() == ErrorKind::TimedOut => {
                        return Ok(connecting.wait().map(drop)?);
                    }
                    result => break result?,
                }
            };
            if !accepts {
                request.reject(b"no")?;
                let error = connecting.wait_timeout(LONG).expect_err("it was rejected");
                return if error.kind() == ErrorKind::Refused {
                    Ok(())
                } else {
                    Err(error.into())
                };
            }
            let server = request.accept(&domain, b"yes").wait_timeout(LONG)?;
            let client = connecting.wait_timeout(LONG)?;
            client.shutdown()?;
            // Where shutting down is closing, and that has failed, the peer learns nothing.
            server.wait_closed(SHORT).or_else(|error| {
                if error.kind() == ErrorKind::TimedOut {
                    Ok(())
                } else {
                    Err(error)
                }
            })
        });
    }
    Ok(())
}

fn contexts(walk: &mut Walk) -> Result<()> {
    let scalable = hints("sockets")
        .caps(Caps::MSG)
        .transmit_contexts(2)
        .receive_contexts(2);
    let domain = Domain::open(&scalable.data_progress(ProgressModel::Manual).first()?)?;
    walk.through("scalable endpoint", || {
        ScalableEndpoint::open(&domain).map(drop)
    });
    let domain = Domain::open(
        &Hints::msg()
            .provider("tcp")
            .loopback()
            .shared_receive_context()
            .first()?,
    )?;
    walk.through("shared context", || {
        SharedReceiveContext::open(&domain).map(drop)
    });
    Ok(())
}

#[test]
fn every_call_can_fail() {
    alone_with_layer(|layer| {
        let mut walk = Walk {
            layer,
            reached: BTreeSet::new(),
            failures: 0,
            domain: None,
        };
        for demands in [0, 1] {
            for demand in ["mr_local", "mr_endpoint", "context2"] {
                layer.set(&format!("demand.{demand}"), demands);
            }
            for info in capable() {
                let info = if demands == 0 {
                    again(&info, Caps::SOURCE | Caps::MULTI_RECV)?
                } else {
                    info
                };
                eprintln!("on {info}");
                if demands == 0 {
                    control(&mut walk, &info)
                } else {
                    registration(&mut walk, &info)
                }?;
                data(&mut walk, &info)?;
            }
        }
        ["tcp", "sockets"]
            .into_iter()
            .try_for_each(|provider| connections(&mut walk, provider))?;
        contexts(&mut walk)?;
        let others: Vec<_> = functions()
            .filter(|function| !walk.reached.contains(function))
            .collect();
        println!(
            "{} failures in {} functions; not called: {}",
            walk.failures,
            walk.reached.len(),
            others.join(" ")
        );
        let missed: Vec<_> = REACHED
            .split(' ')
            .filter(|function| others.contains(function))
            .collect();
        assert!(
            missed.is_empty() || std::env::var_os("TEST_PROVIDERS").is_some(),
            "never failed: {missed:?}"
        );
        Ok(())
    });
}
