//! Channels. `CHANNEL_MESSAGES` is how many flood a sleeping receiver.

use libfabric::{ErrorKind::*, *};
use libfabric_protocols::{Channel, ChannelOptions};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};
use support::*;

const CAPS: Caps = Caps::MSG.union(Caps::RMA);
const WINDOW: usize = 256 << 10;
const TIMEOUT: Duration = Duration::from_millis(1000);

fn open(info: &Info) -> Result<Channel> {
    Channel::open_with(
        &Domain::open(info)?,
        ChannelOptions::default().window(WINDOW),
    )
}

fn next(channel: &Channel) -> Result<Vec<u8>> {
    channel.recv_timeout(Vec::new(), LONG)?.1
}

#[test]
fn messages_of_any_size_arrive_in_order_and_then_the_end() {
    let lens = [
        0,
        1,
        4080,
        4081,
        8160,
        65_536,
        65_537,
        8,
        WINDOW / 2,
        WINDOW / 2 + 1,
        3 << 20,
        8,
    ];
    each(CAPS, |info| {
        let (server, client) = (open(info)?, open(info)?);
        let link = client.connect(server.address())?;
        thread::scope(|threads| {
            threads.spawn(|| {
                for (seed, len) in (0..).zip(lens) {
                    assert!(client.send(link, pattern(len, seed)).unwrap() == pattern(len, seed));
                }
                client.close(link);
            });
            let mut buffer = Vec::new();
            for (seed, len) in (0..).zip(lens) {
                buffer = smol::block_on(server.recv_async(buffer))?.1?;
                assert!(buffer == pattern(len, seed), "{len} bytes");
            }
            assert_fails(next(&server), Closed, "has been closed");
            Ok::<_, Error>(())
        })?;
        assert_fails(client.send(link, vec![1]), Closed, "");
        assert_fails(
            server.recv_timeout(Vec::new(), SHORT),
            TimedOut,
            "no message came",
        );
        Ok(())
    });
}

#[test]
fn a_long_send_that_is_dropped_arrives_before_what_follows() {
    each(CAPS, |info| {
        let (server, client) = (open(info)?, open(info)?);
        let link = client.connect(server.address())?;
        client.send(link, vec![1])?;
        let long = client.send_async(link, pattern(WINDOW, 2));
        assert!(smol::block_on(smol::future::poll_once(long)).is_none());
        client.send(link, vec![3])?;
        client.close(link);
        thread::sleep(SHORT);
        assert!(
            [next(&server)?, next(&server)?, next(&server)?]
                == [vec![1], pattern(WINDOW, 2), vec![3]]
        );
        assert_fails(next(&server), Closed, "");
        Ok(())
    });
}

fn resident_bytes() -> usize {
    let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
    pages.split(' ').nth(1).unwrap().parse::<usize>().unwrap() * 4096
}

#[test]
fn a_receiver_that_sleeps_stays_within_its_window() {
    let count = std::env::var("CHANNEL_MESSAGES").map_or(5000, |count| count.parse().unwrap());
    isolated(|| {
        each(CAPS, |info| {
            let (server, client) = (open(info)?, open(info)?);
            let link = client.connect(server.address())?;
            let sent = AtomicUsize::new(0);
            thread::scope(|threads| {
                threads.spawn(|| {
                    for number in 0..count {
                        client
                            .send(link, usize::to_le_bytes(number).into())
                            .unwrap();
                        sent.fetch_add(1, Relaxed);
                    }
                });
                let most = WINDOW / (8 + 256);
                wait_until(&[] as &[Domain], Some(LONG), || {
                    (sent.load(Relaxed) >= most).then_some(())
                })?;
                thread::sleep(10 * SHORT);
                assert_eq!(sent.load(Relaxed), most);
                let mut before = 0;
                for number in 0..count {
                    assert_eq!(next(&server)?, usize::to_le_bytes(number));
                    assert!(sent.load(Relaxed) <= number + 1 + most);
                    // By then, the providers' own queues have been touched.
                    if number == 3000 {
                        before = resident_bytes();
                    }
                    if number % 100_000 == 99_999 {
                        thread::sleep(10 * SHORT);
                        println!("{} KiB more", resident_bytes().saturating_sub(before) >> 10);
                        assert!(resident_bytes() < before + (4 << 20));
                    }
                }
                Ok(())
            })
        });
        Ok(())
    });
}

#[test]
fn a_stopped_peer_is_reported_and_an_idle_one_is_not() {
    let open = |info: &Info| {
        Channel::open_with(
            &Domain::open(info)?,
            ChannelOptions::default().timeout(TIMEOUT),
        )
    };
    let server = |info: &Info, other: &mut support::Link| {
        let channel = open(info)?;
        other.send(&channel.address().to_bytes())?;
        assert_eq!(next(&channel)?, b"hello");
        assert_fails(
            channel.recv_timeout(Vec::new(), TIMEOUT * 3 / 2),
            TimedOut,
            "no message came",
        );
        let child = Pid::from_raw(other.child_id().ok_or("it has a child")? as i32);
        kill(child, Signal::SIGSTOP)?;
        let start = Instant::now();
        let reason = next(&channel);
        let elapsed = start.elapsed();
        kill(child, Signal::SIGCONT)?;
        assert_fails(reason, TimedOut, "silent for 1s");
        assert!(elapsed < 3 * TIMEOUT, "{elapsed:?}");
        Ok(other.meet()?)
    };
    two_processes(&tested(), CAPS, server, |info, other| {
        let channel = open(info)?;
        channel.send(
            channel.connect(&Address::from_bytes(&other.receive()?)?)?,
            b"hello".into(),
        )?;
        assert_fails(next(&channel), Closed, "");
        Ok(other.meet()?)
    });
}

/// A frame, as a peer in another language would write it.
fn frame(version: u8, kind: u8, sequence: u32, link: &[u8], body: &[u8]) -> Vec<u8> {
    [
        &b"FC"[..],
        &[version, kind],
        &sequence.to_le_bytes(),
        link,
        body,
    ]
    .concat()
}

#[test]
fn another_version_and_bad_frames_end_only_their_link() {
    each(CAPS, |info| {
        let channel = open(info)?;
        let raw = Endpoint::open(&Domain::open(info)?)?;
        let to_channel = raw.insert(channel.address())?;
        let send = |frame: Vec<u8>| {
            raw.send(to_channel, frame)
                .post()?
                .wait_timeout(LONG)
                .map(drop)
                .map_err(Error::from)
        };
        let receive = || {
            raw.recv(vec![0u8; 4096])
                .post()?
                .wait_timeout(LONG)
                .map_err(Error::from)
        };
        let terms = [7, WINDOW as u64, 60_000].map(u64::to_le_bytes).concat();

        send(frame(
            2,
            0,
            0,
            &[0; 8],
            &[&terms[..], &raw.address()?.to_bytes()].concat(),
        ))?;
        assert_eq!(
            receive()?.message(),
            frame(1, 7, 0, &7u64.to_le_bytes(), &[])
        );
        for junk in [0, 3, 16, 5000] {
            send(pattern(junk, 1))?;
        }
        for (version, kind, sequence, body, error, text) in [
            (
                2,
                1,
                0,
                &terms[..],
                Unsupported,
                "version 2 of the channel protocol",
            ),
            (1, 2, 5, &[][..], Other, "a frame was lost"),
            (1, 99, 0, &[], Other, "malformed"),
            (1, 5, 0, &[], Other, "nothing was offered"),
            (1, 4, 0, &[1, 2], InvalidInput, "ticket"),
        ] {
            channel.connect(&raw.address()?)?;
            send(frame(
                version,
                kind,
                sequence,
                &receive()?.message()[16..24],
                body,
            ))?;
            assert_fails(next(&channel), error, text);
        }
        let client = open(info)?;
        client.send(client.connect(channel.address())?, b"still works".into())?;
        assert_eq!(next(&channel)?, b"still works");
        Ok(())
    });
}

#[test]
fn bad_options_are_refused() -> TestResult {
    let options = ChannelOptions::default;
    let domain = Domain::open(&info(&tested()[0], CAPS))?;
    assert_fails(
        Channel::open_with(&domain, options().window(1000)),
        InvalidInput,
        "at least 262144",
    );
    assert_fails(
        Channel::open_with(&domain, options().timeout(SHORT)),
        InvalidInput,
        "at least 100ms",
    );
    assert_fails(
        Channel::open(&Domain::open(&info("tcp", Caps::MSG))?),
        Unsupported,
        "FI_RMA",
    );
    Ok(())
}

#[test]
fn a_sender_that_stops_halfway_holds_up_no_other() -> TestResult {
    let info = info("tcp", CAPS);
    let (server, client) = (open(&info)?, open(&info)?);
    let stopped = Endpoint::open(&Domain::open(&info)?)?;
    let peer = stopped.insert(server.address())?;
    stopped.send(peer, b"connect").wait()?;
    // Its domain is not polled again.
    let _half = stopped.send(peer, vec![0u8; 64 << 20]).post()?;
    thread::sleep(SHORT);
    let link = client.connect(server.address())?;
    for number in 0..200 {
        client.send(link, vec![number])?;
        assert_eq!(next(&server)?, [number]);
    }
    Ok(())
}
