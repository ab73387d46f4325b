//! What hardware demands, and how it fails, on real providers under the test layer.

use crate::*;

fn everything(pair: &Pair) -> TestResult {
    transfers::sizes(pair, &[1, 256, 257, 16 << 10, (16 << 10) + 1])?;
    [
        transfers::buffers,
        transfers::vectored,
        transfers::paged,
        transfers::empty,
        transfers::injected,
    ]
    .iter()
    .try_for_each(|test| test(pair))
}

#[test]
fn every_registration_mode_is_honoured_unseen() {
    const MODES: [(&str, MrMode); 4] = [
        ("demand.mr_local", MrMode::LOCAL),
        ("demand.mr_virt_addr", MrMode::VIRT_ADDR),
        ("demand.mr_prov_key", MrMode::PROV_KEY),
        ("demand.mr_endpoint", MrMode::ENDPOINT),
    ];
    with_layer(|layer| {
        for demands in MODES.chunks(1).chain([&MODES[..]]) {
            layer.set("reset", 1).set("enable", 1);
            for (name, _) in demands {
                layer.set(name, 1);
            }
            layer.set("demand.context2", (demands.len() > 1).into());
            on(&["tcp"], Caps::RMA, |info| {
                assert!(
                    demands
                        .iter()
                        .all(|(_, mode)| info.mr_mode().contains(*mode)),
                    "{demands:?}"
                );
                everything(&Pair::open(info)?)
            });
            on(&["tcp"], Caps::ATOMIC, |info| {
                atomics::of_every_length(&Pair::open(info)?)
            });
            assert_eq!(
                (layer.get("violations"), layer.get("open.mr")),
                (0, 0),
                "{demands:?}"
            );
        }
        Ok(())
    });
}

#[test]
fn a_plain_buffer_is_copied_when_small_and_registered_when_large() {
    with_layer(|layer| {
        layer.set("demand.mr_local", 1).set("demand.mr_endpoint", 1);
        let Pair {
            domain, a, b, to_b, ..
        } = Pair::open(&info("tcp", Caps::RMA))?;
        let region = exposed(&b, vec![0_u8; 1 << 20])?;
        let registrations_for = |len| -> Result<_> {
            let before = layer.get("calls.fi_mr_regattr");
            a.write(to_b, vec![1; len], &region.remote()).wait()?;
            a.read(to_b, vec![0; len], &region.remote()).wait()?;
            Ok(layer.get("calls.fi_mr_regattr") - before)
        };
        assert_eq!(
            [registrations_for(16 << 10)?, registrations_for(16 << 10)?],
            [1, 0]
        );
        let open = layer.get("open.mr");
        assert_eq!(
            (registrations_for(1 << 20)?, layer.get("open.mr")),
            (2, open)
        );

        layer.set("fail.fi_mr_regattr", libc::ENOMEM.into());
        let (error, buffer) = a
            .write(to_b, vec![5; 1 << 20], &region.remote())
            .wait()
            .unwrap_err()
            .into_parts();
        assert_contains(error, "ulimit -l");
        assert!(buffer == Some(vec![5; 1 << 20]));

        assert_fails(
            MemoryRegion::new(&domain, region.memory(), BOTH),
            ErrorKind::InvalidInput,
            "ties memory",
        );
        let misplaced = a.write(to_b, region.slice(..8)?, &region.remote()).wait();
        assert_fails(misplaced, ErrorKind::InvalidInput, "another endpoint");
        Ok(())
    });
}

#[test]
fn an_endpoint_closes_its_regions_first_and_gives_every_buffer_back() {
    with_layer(|layer| {
        layer.set("demand.mr_endpoint", 1);
        for needs_registration in [0, 1] {
            layer.set("demand.mr_local", needs_registration);
            let endpoint = Endpoint::open(&Domain::open(&info("tcp", Caps::RMA | Caps::MSG))?)?;
            let region = exposed(&endpoint, vec![7_u8; 8])?;
            let mut borrowed = [0_u8; 8];
            let owned = endpoint.recv(vec![0_u8; 1 << 20]).post()?;
            let in_region = endpoint.recv(region.slice(..)?).post()?;
            scope(|scope| {
                endpoint
                    .recv(&mut borrowed)
                    .post_in(scope)
                    .map(|_pending| drop(endpoint))
            })?;
            assert_eq!((layer.get("open.ep"), layer.get("open.mr")), (0, 0));
            assert!(owned.wait().unwrap_err().into_buffer().is_some());
            assert!(in_region.wait().unwrap_err().into_buffer().is_some());
            assert_eq!(region.memory().to_vec(..)?, [7; 8]);
            drop(region);
            assert_eq!(layer.get("open"), 0);
        }
        Ok(())
    });
}

#[test]
fn a_counted_write_keeps_its_region_and_so_its_endpoint_open() {
    with_layer(|layer| {
        layer.set("demand.mr_endpoint", 1);
        let info = info("tcp", Caps::RMA);
        let len = 32 << 20;
        let here = Domain::open(&info)?;
        let there = Domain::open(&info)?;
        let queue = CompletionQueue::open(&here)?;
        let selective = Endpoint::builder(&here).selective_completion();
        let Pair { a, b, to_b, .. } =
            Pair::of(selective.queue(&queue).open()?, Endpoint::open(&there)?)?;
        let source = exposed(&a, vec![7_u8; len])?;
        let target = exposed(&b, vec![0_u8; len])?;
        let greeting = a.write(to_b, vec![1], &target.remote()).post()?;
        poll_until(&there, || Ok(greeting.is_done()))?;
        let open = || [layer.get("open.ep"), layer.get("open.mr")];
        a.write(to_b, source.slice(..)?, &target.remote())
            .post_counted()?;
        drop((a, source));
        assert_eq!(open(), [2, 2]);
        poll_until(&there, || here.progress().map(|()| open() == [1, 1]))
    });
}

#[test]
fn transfers_above_the_limit_go_in_parts_and_complete_as_one() {
    with_layer(|layer| {
        layer.set("demand.max_msg_size", 4000);
        for (needs_registration, refused_percent) in [(0, 0), (1, 30)] {
            layer
                .set("demand.mr_local", needs_registration)
                .set("eagain.percent", refused_percent);
            each_pair(Caps::RMA, |pair| {
                assert_eq!(pair.a.info().max_message_size(), 4000);
                transfers::sizes(pair, &[4000, 4001, 8000, 50_001])?;
                everything(pair)
            });
        }
        layer.set("eagain.percent", 0);

        let Pair { a, b, to_b, .. } = Pair::open(&info("tcp", Caps::RMA))?;
        let region = exposed(&b, vec![0_u8; 40_000])?;
        let write = |seed| {
            a.write(to_b, pattern(40_000, seed), &region.remote())
                .data(seed.into())
                .wait()
        };
        write(1)?;
        let before = layer.get("calls.post");
        write(2)?;
        assert_eq!(layer.get("calls.post") - before, 10);
        b.receive_queue().wait_immediates(1, 1, LONG)?;
        b.receive_queue().wait_immediates(2, 1, LONG)?;

        // One part fails as it is posted, or as it completes.
        for (fault, place) in [("fail.post", "fail_at.post"), ("cq.fail", "cq.fail_at")] {
            layer.set(place, 4).set(fault, libc::EIO.into());
            let (error, buffer) = write(3).unwrap_err().into_parts();
            assert_eq!(error.code(), Some(libc::EIO));
            assert!(buffer == Some(pattern(40_000, 3)));
        }
        write(4)?;
        b.receive_queue().wait_immediates(4, 1, LONG)?;
        assert!(
            b.receive_queue().try_event().is_none(),
            "a failed write announced itself"
        );
        Ok(())
    });
}

#[test]
fn the_simulated_efa_device_moves_every_shape_and_survives_a_dropped_region() {
    isolated_under(&["with-efa-sim"], &[], || {
        let without_local = hints("efa")
            .caps(Caps::RMA)
            .offer_mr_modes(MrMode::all() - MrMode::LOCAL)
            .first()?;
        let pair = Pair::open(&without_local)?;
        everything(&pair)?;
        let region = exposed(&pair.b, vec![0_u8; 9])?;
        pair.a
            .write(pair.to_b, b"read-only", &region.remote())
            .delivered()
            .post()?
            .wait_timeout(LONG)?;

        let info = info("efa", Caps::RMA | Caps::ATOMIC);
        assert!(
            info.mr_mode()
                .contains(MrMode::VIRT_ADDR | MrMode::ALLOCATED | MrMode::PROV_KEY),
            "{info:?}"
        );
        let pair = Pair::open(&info)?;
        everything(&pair)?;
        atomics::of_every_length(&pair)?;

        // An atomic is never the device's work, so the provider itself meets the region that has
        // gone.
        let region = exposed(&pair.b, vec![1_u64])?;
        let late = pair
            .a
            .fetch_atomic(pair.to_b, atomic::Sum, vec![1], &region.remote())
            .more()
            .post()?;
        let memory = region.memory().clone();
        drop(region);
        assert_eq!(
            (late.wait_timeout(LONG)?, memory.to_vec(..)?),
            (vec![0], vec![1])
        );
        Ok(())
    });
}

/// Nothing can be closed from inside libfabric, so the endpoint is leaked, with its operations
/// still posted.
#[test]
fn a_region_does_not_close_an_endpoint_that_a_logger_dropped() {
    struct Dropper(std::sync::Mutex<Option<Endpoint>>);
    impl log::Log for Dropper {
        fn enabled(&self, _: &log::Metadata<'_>) -> bool {
            drop(self.0.lock().unwrap().take());
            false
        }
        fn log(&self, _: &log::Record<'_>) {}
        fn flush(&self) {}
    }
    static LOGGER: Dropper = Dropper(std::sync::Mutex::new(None));

    with_layer(|layer| {
        layer.set("demand.mr_endpoint", 1);
        let endpoint = Endpoint::open(&Domain::open(&info("tcp", Caps::RMA | Caps::MSG))?)?;
        let region = exposed(&endpoint, vec![0_u8])?;
        let incoming = endpoint.recv(vec![0_u8]).post()?;
        let open = layer.get("open.ep");
        *LOGGER.0.lock().unwrap() = Some(endpoint);
        log::set_logger(&LOGGER).unwrap();
        log::set_max_level(log::LevelFilter::Trace);
        route_log()?;
        Hints::dgram()
            .provider("udp")
            .caps(Caps::ATOMIC)
            .loopback()
            .query()
            .unwrap_err();
        assert!(LOGGER.0.lock().unwrap().is_none());

        drop(region);
        assert_eq!(layer.get("open.ep"), open);
        incoming.cancel();
        assert_fails(incoming.wait_timeout(LONG), ErrorKind::Cancelled, "");
        Ok(())
    });
}
