//! Two hosts, as the network namespaces of two threads, with two cables that can be cut.

use efa::{RailAddress, RailRegion, Rails, RemoteRailRegion};
use libfabric::{ErrorKind::*, *};
use libfabric_protocols::{Channel, ChannelOptions, Failover};
use std::{
    process::Command,
    sync::{
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::{Duration, Instant},
};
use support::*;

const GIGABYTE: usize = 1 << 30;
const BLOCK: usize = 1 << 20;

/// Runs it in this thread's network.
fn run(line: &str) {
    let words: Vec<_> = line.split(' ').collect();
    assert!(
        Command::new(words[0])
            .args(&words[1..])
            .status()
            .unwrap()
            .success(),
        "{line}"
    );
}

/// Drops all that arrives by a cable, and tells nobody.
fn cut(cable: usize) {
    run(&format!(
        "nft add table ip cut ; add chain ip cut in {{ type filter hook input priority 0 ; }} ; add rule ip cut in iifname cable{cable} drop"
    ));
    run(&format!(
        "nft add chain ip cut out {{ type filter hook output priority 0 ; }} ; add rule ip cut out oifname cable{cable} drop"
    ));
}

fn info(cable: usize, host: usize) -> Info {
    let hints = Hints::rdm().provider("tcp").caps(Caps::MSG | Caps::RMA);
    hints
        .source(&format!("192.0.2.{}", 4 * cable + host), "")
        .first()
        .unwrap()
}

/// Runs `first` as host 1, and `second` as host 2.
fn two_hosts(first: impl FnOnce() -> TestResult, second: impl FnOnce() -> TestResult + Send) {
    let plug_in = |host: usize| {
        run("ip link set lo up");
        for cable in 0..2 {
            run(&format!(
                "ip address add 192.0.2.{}/30 dev cable{cable}",
                4 * cable + host
            ));
            run(&format!("ip link set cable{cable} up"));
        }
    };
    isolated_with_network(&[], &[], || {
        let both = std::sync::Barrier::new(2);
        thread::scope(|threads| {
            threads.spawn(|| {
                // SAFETY: it takes no pointer, and changes only this thread's network.
                assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0);
                for cable in 0..2 {
                    run(&format!(
                        "ip link add cable{cable} type veth peer name cable{cable} netns {}",
                        std::process::id()
                    ));
                }
                both.wait();
                plug_in(2);
                both.wait();
                second().unwrap();
            });
            both.wait();
            plug_in(1);
            both.wait();
            first()
        })
    });
}

#[test]
fn a_cable_is_cut_in_the_middle_of_a_gigabyte_and_then_mended() {
    let body = &pattern(BLOCK, 1);
    let contents = move |index: usize| [&index.to_le_bytes()[..], &body[8..]].concat();
    let open = |host| Failover::new(Rails::open(&[info(0, host), info(1, host)])?);
    let (tell, told) = mpsc::channel::<(RailAddress, RemoteRailRegion)>();
    let is_over = &AtomicBool::new(false);

    let send = move || {
        let mut group = open(1)?;
        group.set_timeouts(Duration::from_millis(500), LONG);
        let source = RailRegion::new(
            group.rails(),
            &Memory::zeroed_huge(GIGABYTE)?,
            Access::empty(),
        )?;
        (0..GIGABYTE / BLOCK)
            .try_for_each(|index| source.memory().write(index * BLOCK, &contents(index)))?;
        let (address, remote) = told.recv()?;
        let peer = group.insert(&address)?;
        let transfer = group.write(peer, &source, .., &remote, 7)?;
        group.wait(transfer)?;
        assert_eq!(group.live_rails(peer), 1);
        // The target mends the cable once it has checked.
        let start = Instant::now();
        while group.live_rails(peer) < 2 {
            assert!(start.elapsed() < 2 * LONG, "the rail has not come back");
            assert_fails(group.wait_landed(0, SHORT), TimedOut, "");
        }
        let transfer = group.write(peer, &source, ..16 * BLOCK, &remote, 8)?;
        group.wait(transfer)?;
        assert_eq!(group.live_rails(peer), 2);
        is_over.store(true, Relaxed);
        Ok(())
    };
    two_hosts(send, move || {
        let mut group = open(2)?;
        let target = RailRegion::new(
            group.rails(),
            &Memory::zeroed_huge(GIGABYTE)?,
            Access::REMOTE_WRITE,
        )?;
        let memory = target.memory();
        let has = |index: usize| {
            memory.to_vec(index * BLOCK..(index + 1) * BLOCK).unwrap() == contents(index)
        };
        tell.send((group.rails().address()?, target.remote()))?;
        let start = Instant::now();
        while memory.to_vec(GIGABYTE / 2..GIGABYTE / 2 + 8)? == [0; 8] {
            assert!(start.elapsed() < LONG);
            group.progress()?;
        }
        cut(1);
        assert!(!has(GIGABYTE / BLOCK - 1));
        group.wait_landed(7, LONG)?;
        assert_eq!((0..GIGABYTE / BLOCK).find(|&index| !has(index)), None);

        // What was stuck on the cable must not land now.
        let middle = GIGABYTE / 2 - 32 * BLOCK..GIGABYTE / 2 + 64 * BLOCK;
        memory.write(middle.start, &vec![0; middle.len()])?;
        run("nft delete table ip cut");
        group.wait_landed(8, 3 * LONG)?;
        while !is_over.load(Relaxed) && start.elapsed() < 4 * LONG {
            assert_fails(group.wait_landed(7, SHORT), TimedOut, "id 7");
        }
        assert!(memory.to_vec(middle.clone())? == vec![0; middle.len()]);
        Ok(())
    });
}

#[test]
fn a_channel_reports_a_partition() {
    let open = |host| {
        Channel::open_with(
            &Domain::open(&info(0, host))?,
            ChannelOptions::default().timeout(Duration::from_secs(1)),
        )
    };
    let (tell, told) = mpsc::channel();
    let client = move || {
        let channel = open(1)?;
        let link = channel.connect(&told.recv()?)?;
        let failure = (0..1000).try_for_each(|_| channel.send(link, vec![0; 60_000]).map(drop));
        assert_fails(failure, TimedOut, "silent for 1s");
        Ok(())
    };
    two_hosts(client, move || {
        let channel = open(2)?;
        tell.send(channel.address().clone())?;
        channel.recv_timeout(Vec::new(), LONG)?.1?;
        cut(0);
        let failure =
            (0..1000).try_for_each(|_| channel.recv_timeout(Vec::new(), LONG)?.1.map(drop));
        assert_fails(failure, TimedOut, "silent for 1s");
        Ok(())
    });
}
